//! Builds a step from the tokens of decoding sequences first, and then one chunk of prefill.

use std::time::Duration;

use covey_cache::PAGE_TOKENS;
use covey_proto::peer::{Started, Step, generated::Event};

use super::{
    admission::make_room, config::SchedulerConfig, in_flight::IssuedSpan, pacing::Pacing,
    queues::Queues, sequence::SequenceId,
};

/// A step that has been filled.
pub(super) struct Batch {
    pub step: Step,
    /// What must be remembered of each of the step's spans.
    pub spans: Vec<IssuedSpan>,
    /// How many of the step's rows are prefill.
    pub prefill_rows: usize,
}

/// Fills an empty step, unless no sequence has anything to run.
pub(super) fn fill(
    step: Step,
    queues: &mut Queues,
    pacing: &Pacing,
    config: &SchedulerConfig,
    now: Duration,
) -> Option<Batch> {
    let batch = Batch { step, spans: Vec::new(), prefill_rows: 0 };
    let mut builder = BatchBuilder { batch, queues, prefix_cache: config.prefix_cache, now };
    let decode_rows = builder.add_decodes(pacing.decodes(), pacing.draft_rows());
    builder.add_prefills(pacing.chunk_rows(decode_rows));

    // Pages are published only now, so that no span reads or copies one that its own step writes.
    let BatchBuilder { batch, queues, .. } = builder;
    for span in &batch.spans {
        if let Some(sequence) = queues.running.get_mut(&span.sequence) {
            queues.cache.publish_full_pages(&mut sequence.kv, &sequence.tokens);
        }
    }
    (!batch.spans.is_empty()).then_some(batch)
}

/// Any span that is added may pre-empt a sequence, so each method looks its own sequence up anew.
struct BatchBuilder<'a> {
    batch: Batch,
    queues: &'a mut Queues,
    prefix_cache: bool,
    now: Duration,
}

impl BatchBuilder<'_> {
    /// Adds up to `count` decoding sequences, with up to `draft_rows` further rows among them, and
    /// returns how many rows that makes. Those that have waited longest go first.
    fn add_decodes(&mut self, mut count: usize, mut draft_rows: usize) -> usize {
        let mut ready: Vec<_> = (self.queues.running.iter())
            .filter(|(_, sequence)| {
                sequence.is_decoding() && sequence.decode.ready_drafts.is_some()
            })
            .map(|(&id, sequence)| (sequence.last_step, id))
            .collect();
        ready.sort_unstable();
        let mut total_rows = 0;
        for (_, id) in ready {
            if count == 0 {
                break;
            }
            let rows = self.add_decode(id, 1 + draft_rows);
            if rows > 0 {
                count -= 1;
                draft_rows -= rows - 1;
                total_rows += rows;
            }
        }
        total_rows
    }

    /// Adds a sequence's newest token and its drafts, in at most `max_rows` rows, and returns how
    /// many it took. Drafts pre-empt nobody: they take only the pages that are available.
    fn add_decode(&mut self, id: SequenceId, max_rows: usize) -> usize {
        let Some(sequence) = self.queues.running.get(&id) else { return 0 };
        let known_rows = sequence.ready_rows();
        make_room(self.queues, id, known_rows, self.batch.step.id);

        let Some(sequence) = self.queues.running.get_mut(&id) else { return 0 };
        let wanted = max_rows.min(known_rows + sequence.decode.ready_drafts.unwrap_or(0));
        // The MTP head writes its KV beyond the span's end.
        let with_mtp = wanted + sequence.mtp_drafts();
        let rows = self.queues.cache.grow(&mut sequence.kv, with_mtp).min(wanted);
        self.push_span(id, rows);
        rows
    }

    /// Fills a chunk of `rows` tokens. The shortest prefills go first, so that a short prompt does not
    /// wait for a long one. Half of the chunk is kept for the oldest, so that a run of short prompts
    /// cannot starve it either.
    fn add_prefills(&mut self, mut rows: usize) {
        let mut ready: Vec<_> = (self.queues.running.iter())
            .filter(|&(&id, sequence)| sequence.is_prefilling() && !self.follows_another(id))
            .map(|(&id, sequence)| (sequence.ready_rows(), id))
            .collect();
        let Some(&(oldest_rows, oldest)) = ready.first() else { return };
        let mut kept = oldest_rows.min(rows.div_ceil(2));
        ready.sort_unstable();
        for (_, id) in ready {
            if id == oldest {
                kept = 0;
            }
            if rows > kept {
                rows -= self.add_prefill(id, rows - kept);
            }
        }
    }

    /// Whether an older prefill is about to compute the very page that the sequence `id` needs next.
    fn follows_another(&self, id: SequenceId) -> bool {
        let sequence = &self.queues.running[&id];
        let page_end = (sequence.kv.len() / PAGE_TOKENS + 1) * PAGE_TOKENS;
        self.prefix_cache
            && page_end <= sequence.reusable_rows()
            && self.queues.running.range(..id).any(|(_, older)| {
                older.is_prefilling()
                    && (older.kv.len() + 1..=older.rows_needed()).contains(&page_end)
                    && older.tokens[..page_end] == sequence.tokens[..page_end]
            })
    }

    /// Adds up to `max_rows` tokens of a prefill, as far as pages can be had, and returns how many.
    fn add_prefill(&mut self, id: SequenceId, max_rows: usize) -> usize {
        let Some(sequence) = self.queues.running.get(&id) else { return 0 };
        let max_rows = max_rows.min(self.queues.cache.span_limit(&sequence.kv));
        let wanted = max_rows.min(sequence.span_limit());
        make_room(self.queues, id, wanted, self.batch.step.id);

        let Some(sequence) = self.queues.running.get_mut(&id) else { return 0 };
        let reusable = &sequence.tokens[..sequence.reusable_rows()];
        if let Some(copy) = self.queues.cache.copy_partial_page(&mut sequence.kv, reusable) {
            self.batch.step.cache_ops.get_or_insert_default().copies.push(copy);
        }
        sequence.note_cache_hit();
        let wanted = max_rows.min(sequence.span_limit());
        let rows = self.queues.cache.grow(&mut sequence.kv, wanted);
        self.push_span(id, rows);
        rows
    }

    fn push_span(&mut self, id: SequenceId, rows: usize) {
        let Some(sequence) = self.queues.running.get_mut(&id) else { return };
        if rows == 0 {
            return;
        }
        let Batch { step, spans, prefill_rows } = &mut self.batch;
        if sequence.last_step == 0 {
            self.queues.events.push(sequence.origin, Event::Started(Started {}));
        }
        let is_prefill = sequence.is_prefilling();
        if is_prefill {
            *prefill_rows += rows;
        }
        step.traceparents.extend(sequence.stats.trace.step(is_prefill));
        let mut span = sequence.issue(rows, step.id, self.now);
        span.tables = self.queues.cache.block_tables(&sequence.kv, span.position as usize);
        spans.push(IssuedSpan::new(id, sequence, &span));
        step.spans.push(span);
    }
}
