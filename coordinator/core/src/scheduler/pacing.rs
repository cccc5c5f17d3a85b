//! How many steps are in flight, and how large each is.

use covey_proto::MAX_STEP_ROWS;

const MAX_ROWS: usize = MAX_STEP_ROWS as usize;

/// Below this, a chunk no longer pays for reading the weights.
const MIN_CHUNK_ROWS: usize = 64;

/// Running streams wait for the chunk that they travel with, so it is shorter.
pub(super) const SHARED_CHUNK_ROWS: usize = 128;

/// Filling and draining a pipeline of `s` stages idles it for `s - 1` chunks. With this many chunks
/// for each of those, a prefill loses a seventeenth of the pipeline's speed.
const CHUNKS_PER_IDLE_CHUNK: usize = 16;

/// The size of the chunks for a prefill of `prefill_rows` tokens that has the pipeline to itself.
pub(crate) fn chunk_rows(prefill_rows: usize, stages: usize) -> usize {
    if stages <= 1 {
        return MAX_ROWS;
    }
    let even = prefill_rows / (CHUNKS_PER_IDLE_CHUNK * (stages - 1));
    // Powers of two divide a page, and fill the kernels' tiles.
    1 << even.clamp(MIN_CHUNK_ROWS, MAX_ROWS).ilog2()
}

/// What there is to do, at the moment a step could be issued.
pub(super) struct Load {
    /// A stage counts once for each step that it works on at once.
    pub stages: usize,
    pub full_rows: Option<usize>,
    pub steps_in_flight: usize,
    /// The most windows that a sequence would have in flight.
    pub windows: usize,
    /// Decoding sequences, and those of them that have no step in flight.
    pub decoding: usize,
    pub ready_to_decode: usize,
    /// The whole length of the prefills under way.
    pub prefill_rows: usize,
}

impl Load {
    /// One step a stage keeps each busy, and any more would make streams queue behind a second
    /// chunk. With no stream to delay, each link between stages gets a step too.
    pub fn has_room(&self) -> bool {
        let window =
            if self.decoding > 0 { self.stages.max(self.windows) } else { 2 * self.stages - 1 };
        self.steps_in_flight < window
    }

    /// How many sequences decode in this step. The first limit breaks up a batch that has more than
    /// its share, and the second leaves something for each step that could follow at once.
    pub fn decodes(&self) -> usize {
        let free_steps = self.stages.saturating_sub(self.steps_in_flight).max(1);
        let share = self.decoding.div_ceil(self.stages);
        share.min(self.ready_to_decode.div_ceil(free_steps)).min(MAX_ROWS)
    }

    /// How many rows of prefill go beside `decode_rows`.
    pub fn chunk_rows(&self, decode_rows: usize) -> usize {
        let alone = self.full_rows.unwrap_or_else(|| chunk_rows(self.prefill_rows, self.stages));
        let rows = if self.decoding > 0 { alone.min(SHARED_CHUNK_ROWS) } else { alone };
        rows.min(self.most_rows() - decode_rows)
    }

    pub fn most_rows(&self) -> usize {
        self.full_rows.unwrap_or(MAX_ROWS)
    }
}
