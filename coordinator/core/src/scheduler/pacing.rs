//! How many steps are in flight, and how large each is.

use std::collections::BTreeMap;

use covey_placement::prefill_chunk_rows;
use covey_proto::MAX_STEP_ROWS;

use super::{
    config::SchedulerConfig,
    sequence::{Sequence, SequenceId},
};

const MAX_ROWS: usize = MAX_STEP_ROWS as usize;

/// Running streams wait for the chunk that they travel with, so such a chunk is shorter.
pub(super) const SHARED_CHUNK_ROWS: usize = 128;

/// The work that there is at the moment when a step could be issued, and the step's share of it.
pub(super) struct Pacing {
    /// How many steps it takes to keep every stage busy.
    depth: usize,
    groups: usize,
    full_rows: Option<usize>,
    steps_in_flight: usize,
    /// The most spans of drafts that any one sequence would have in flight.
    spans_per_sequence: usize,
    /// How many sequences decode.
    decoding: usize,
    /// How many of those have a span that could go now.
    ready_to_decode: usize,
    /// The whole length of the prefills under way.
    prefill_rows: usize,
}

impl Pacing {
    pub fn new(
        running: &BTreeMap<SequenceId, Sequence>,
        steps_in_flight: usize,
        config: &SchedulerConfig,
    ) -> Self {
        let mut pacing = Self {
            depth: config.pipeline_depth(),
            groups: config.groups,
            full_rows: config.full_rows,
            steps_in_flight,
            spans_per_sequence: 1,
            decoding: 0,
            ready_to_decode: 0,
            prefill_rows: 0,
        };
        for sequence in running.values() {
            if sequence.is_decoding() {
                pacing.decoding += 1;
                pacing.ready_to_decode += usize::from(sequence.decode.ready_drafts.is_some());
                if let Some(speculation) = &sequence.decode.speculation {
                    pacing.spans_per_sequence =
                        pacing.spans_per_sequence.max(speculation.spans_in_flight());
                }
            } else if sequence.is_prefilling() {
                pacing.prefill_rows += sequence.prefill_rows();
            }
        }
        pacing
    }

    /// Whether another step may be issued. One step a stage keeps each busy, and any more would make
    /// streams queue behind a second chunk. With no stream to delay, each link gets a step too, and
    /// each tensor group a second one, which computes while the first one's gathers travel.
    pub fn has_room(&self) -> bool {
        let max_steps = if self.decoding > 0 {
            self.depth.max(self.spans_per_sequence)
        } else {
            2 * self.depth - 1 + self.groups
        };
        self.steps_in_flight < max_steps
    }

    /// How many sequences decode in this step. The first limit breaks up a batch that has more than
    /// its share, and the second leaves something for each step that could follow at once.
    pub fn decodes(&self) -> usize {
        let free_steps = self.depth.saturating_sub(self.steps_in_flight).max(1);
        let share = self.decoding.div_ceil(self.depth);
        share.min(self.ready_to_decode.div_ceil(free_steps)).min(MAX_ROWS)
    }

    /// How many rows drafts may add to those of the decodes. They leave half of a step to prefills.
    pub fn draft_rows(&self) -> usize {
        (self.max_rows() / 2).saturating_sub(self.decodes())
    }

    /// How many rows of prefill go beside `decode_rows`.
    pub fn chunk_rows(&self, decode_rows: usize) -> usize {
        let alone = self
            .full_rows
            .unwrap_or_else(|| prefill_chunk_rows(self.prefill_rows, self.depth, MAX_ROWS));
        let rows = if self.decoding > 0 { alone.min(SHARED_CHUNK_ROWS) } else { alone };
        rows.min(self.max_rows() - decode_rows)
    }

    fn max_rows(&self) -> usize {
        self.full_rows.unwrap_or(MAX_ROWS)
    }
}
