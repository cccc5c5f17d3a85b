//! Whose tokens fill a step: decoding sequences first, then one chunk of prefill.

use std::time::Duration;

use covey_proto::peer::{Started, Step, generated::Event};

use super::{
    PAGE, Scheduler,
    pacing::Load,
    results::IssuedStep,
    sequence::{Sequence, SequenceId},
};

/// A step under construction, and the sequence behind each of its spans.
struct Batch {
    step: Step,
    sequences: Vec<SequenceId>,
    now: Duration,
}

impl Scheduler {
    /// The next step to send to the first stage. Call it until it gives `None`, and send the steps
    /// in that order.
    pub fn poll_step(&mut self, now: Duration) -> Option<Step> {
        self.catch_up_with_cache();
        self.admit();
        self.plan_windows(now);
        let load = self.load();
        if !load.has_room() {
            return None;
        }
        let epoch = Some(self.config.epoch);
        let requests = self.next_sequence;
        let step = Step { epoch, id: self.next_step, requests, ..Step::default() };
        let mut batch = Batch { step, sequences: Vec::new(), now };
        // Drafts leave at least half of a step to prefills.
        let spare_rows = (load.most_rows() / 2).saturating_sub(load.decodes());
        self.add_decodes(&mut batch, load.decodes(), spare_rows);
        let chunk_rows = load.chunk_rows(batch.step.spans.iter().map(|it| it.tokens.len()).sum());
        self.add_prefills(&mut batch, chunk_rows);
        if batch.sequences.is_empty() {
            return None;
        }

        // Only now, so that no span reads or copies a page that its own step writes.
        for id in &batch.sequences {
            if let Some(sequence) = self.running.get_mut(id) {
                self.pool.publish_full_pages(&mut sequence.table, &sequence.tokens);
            }
        }
        if self.in_flight.is_empty() {
            self.last_progress = now;
        }
        let step = IssuedStep::new(&batch.step, batch.sequences, &self.running, now);
        self.in_flight.push_back(step);
        self.next_step += 1;
        Some(batch.step)
    }

    /// Lets each prefill skip the pages that others have computed since it last ran.
    fn catch_up_with_cache(&mut self) {
        for sequence in self.running.values_mut().filter(|sequence| sequence.is_prefilling()) {
            let reusable = &sequence.tokens[..sequence.reusable_rows()];
            self.pool.share_full_pages(&mut sequence.table, reusable);
            sequence.note_cache_hit();
        }
    }

    fn load(&self) -> Load {
        let decoding = || self.running.values().filter(|sequence| sequence.is_decoding());
        let prefilling = self.running.values().filter(|sequence| sequence.is_prefilling());
        Load {
            stages: self.config.stages * self.config.open_steps,
            full_rows: self.config.full_rows,
            steps_in_flight: self.in_flight.len(),
            decoding: decoding().count(),
            ready_to_decode: decoding().filter(|sequence| sequence.next_window.is_some()).count(),
            windows: decoding()
                .filter_map(|it| it.speculation.as_ref())
                .map(|it| it.windows())
                .max()
                .unwrap_or(1),
            prefill_rows: prefilling.map(Sequence::prefill_rows).sum(),
        }
    }

    /// Those that have waited longest go first.
    fn add_decodes(&mut self, batch: &mut Batch, mut count: usize, mut spare_rows: usize) {
        let mut ready: Vec<_> = (self.running.iter())
            .filter(|(_, sequence)| sequence.is_decoding() && sequence.next_window.is_some())
            .map(|(id, sequence)| (sequence.last_step, *id))
            .collect();
        ready.sort_unstable();
        for (_, id) in ready {
            if count > 0
                && let rows @ 1.. = self.add_window(batch, id, 1 + spare_rows)
            {
                count = count - 1;
                spare_rows = spare_rows + 1 - rows;
            }
        }
    }

    /// Adds a sequence's newest token or its drafts, in at most `most` rows, and returns how many.
    /// Drafts take only the pages that are free.
    fn add_window(&mut self, batch: &mut Batch, id: SequenceId, most: usize) -> usize {
        // An earlier span of this step may have pre-empted it.
        let Some(known_rows) = self.running.get(&id).map(Sequence::ready_rows) else { return 0 };
        self.make_room(id, known_rows);
        let Some(sequence) = self.running.get_mut(&id) else { return 0 };
        let wanted = most.min(known_rows + sequence.next_window.unwrap_or(0));
        let ahead = sequence.speculation.as_ref().map_or(0, |it| it.wanted_of_head());
        let rows = self.pool.grow(&mut sequence.table, wanted + ahead).min(wanted);
        self.push_span(batch, id, rows);
        rows
    }

    /// The shortest go first, so that a short prompt does not wait for a long one. Half of the
    /// chunk is kept for the oldest, so that a run of short prompts cannot starve it either.
    fn add_prefills(&mut self, batch: &mut Batch, mut rows: usize) {
        let mut ready: Vec<_> = (self.running.iter())
            .filter(|(id, sequence)| sequence.is_prefilling() && !self.follows_another(**id))
            .map(|(id, sequence)| (sequence.ready_rows(), *id))
            .collect();
        let Some(&(oldest_rows, oldest)) = ready.first() else { return };
        let mut kept = oldest_rows.min(rows.div_ceil(2));
        ready.sort_unstable();
        for (_, id) in ready {
            if id == oldest {
                kept = 0;
            }
            rows -= self.add_span(batch, id, rows - kept);
        }
    }

    /// Whether an older prefill is about to compute the very page that `id` needs next.
    fn follows_another(&self, id: SequenceId) -> bool {
        let sequence = &self.running[&id];
        let page_end = (sequence.table.len() / PAGE + 1) * PAGE;
        self.config.prefix_cache
            && page_end <= sequence.reusable_rows()
            && self.running.range(..id).any(|(_, older)| {
                older.is_prefilling()
                    && (older.table.len() + 1..=older.rows_needed()).contains(&page_end)
                    && older.tokens[..page_end] == sequence.tokens[..page_end]
            })
    }

    /// Adds up to `rows` tokens of a sequence, as far as pages can be had, and returns how many.
    fn add_span(&mut self, batch: &mut Batch, id: SequenceId, rows: usize) -> usize {
        // An earlier span of this step may have pre-empted it.
        let Some(sequence) = self.running.get(&id).filter(|_| rows > 0) else { return 0 };
        let rows = rows.min(self.pool.span_limit(&sequence.table));
        self.make_room(id, rows.min(sequence.span_limit()));
        let Some(sequence) = self.running.get_mut(&id) else { return 0 };

        if sequence.is_prefilling() {
            let reusable = &sequence.tokens[..sequence.reusable_rows()];
            batch.step.copies.extend(self.pool.copy_partial_page(&mut sequence.table, reusable));
            sequence.note_cache_hit();
        }
        let wanted = rows.min(sequence.span_limit());
        let rows = self.pool.grow(&mut sequence.table, wanted);
        self.push_span(batch, id, rows);
        rows
    }

    fn push_span(&mut self, batch: &mut Batch, id: SequenceId, rows: usize) {
        if let Some(sequence) = self.running.get_mut(&id).filter(|_| rows > 0) {
            let is_prefill = sequence.is_prefilling();
            let is_first = sequence.last_step == 0;
            let origin = sequence.origin;
            self.work.prefill_tokens += if is_prefill { rows as u64 } else { 0 };
            batch.step.traceparents.extend(sequence.spotlight.step(is_prefill));
            let mut span = sequence.issue(rows, batch.step.id, batch.now);
            self.pool.equip(&mut sequence.table, &mut span);
            batch.step.spans.push(span);
            batch.sequences.push(id);
            if is_first {
                self.emit(origin, Event::Started(Started {}));
            }
        }
    }
}
