//! Speculative decoding: one sequence's drafts, and the spans that verify them.
//!
//! The last stage samples in the place of each draft of a span, and a draft is accepted if it equals the
//! sample, so drafts never change a token. Several such spans may be in flight: the last sample of one
//! verifies the first draft of the next. After a rejection, the results of later spans are dropped, and the
//! next span's position tells the stages where to write again.
//!
//! - `drafters`: what a drafter is, and the two that are models.
//! - `suffix`: the drafter that copies from earlier in the text.
//! - `acceptance`: how often drafts have been right.
//! - `step_times`: how long steps have taken.
//! - `controller`: the depth, and the spans in flight, that give the most tokens a second.

mod acceptance;
mod controller;
mod drafters;
mod step_times;
mod suffix;

use std::{collections::VecDeque, time::Duration};

pub(super) use self::{controller::DraftLimits, step_times::StepTimes};
use self::{
    controller::{DraftShape, Rated},
    drafters::{Drafter, Drafts, ModelDrafter, ModelKind},
    suffix::{MatchStats, SuffixDrafter},
};
use super::draft_calls::DraftCallId;

/// A sequence waits for a draft model this long, plus four times what such a call usually takes.
const CALL_GRACE: Duration = Duration::from_secs(1);

/// How a model's tokens may be drafted.
#[derive(Clone, Debug, Default)]
pub struct DraftConfig {
    /// Fixes the drafts in a span (`--draft-depth`). 0 turns drafting off.
    pub depth: Option<u32>,
    /// Fixes how many of a sequence's spans are in flight (`--draft-windows`).
    pub spans_in_flight: Option<u32>,
    /// The predicted time for one token of the draft model, if there is one.
    pub model_token_us: Option<f64>,
    /// Whether the last stage holds an MTP head.
    pub has_mtp_head: bool,
    /// The predicted time for a step of one token. It is used until steps have been timed.
    pub token_us: f64,
    /// The predicted time for each further row of a step.
    pub row_us: f64,
}

/// What has been learned of a model's drafters.
#[derive(Clone)]
pub(super) struct DrafterStats {
    matches: MatchStats,
    model: Option<ModelDrafter>,
}

impl DrafterStats {
    pub fn new(config: &DraftConfig) -> Self {
        let model = match config.model_token_us {
            Some(token_us) => Some(ModelDrafter::new(ModelKind::DraftModel, token_us)),
            None => config.has_mtp_head.then(|| ModelDrafter::new(ModelKind::MtpHead, 0.0)),
        };
        Self { matches: MatchStats::default(), model }
    }
}

/// The drafts of one sequence, and the drafters that make them.
pub(super) struct Speculation {
    /// The sequence's known tokens, and then its drafts.
    text: Vec<u32>,
    /// The drafter that made each draft.
    sources: VecDeque<Source>,
    suffix: SuffixDrafter,
    model: Option<ModelDrafter>,
    /// How the sequence drafts at present. It is chosen anew after each result.
    choice: Option<Choice>,
    /// The call to the draft model whose tokens are awaited.
    call: Option<Call>,
    call_text: CallText,
    /// How many drafts have been sent to be verified, and how many of those were right.
    pub drafted: u32,
    pub accepted: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Suffix,
    Model,
}

#[derive(Clone, Copy)]
struct Choice {
    source: Source,
    shape: DraftShape,
}

#[derive(Clone, Copy)]
struct Call {
    id: DraftCallId,
    started_at: Duration,
    count: usize,
    /// The length that the text has once the call has given all of its drafts.
    end: usize,
}

/// The copy of a sequence's text that each call lends to the draft model's scheduler.
#[derive(Default)]
struct CallText {
    /// The buffer, which is empty while it is lent.
    tokens: Vec<u32>,
    /// How many tokens were known at the last call. Those never change, so they need no copying again.
    known: usize,
    /// The last call. It has the buffer until it ends, even if its drafts are no longer wanted.
    borrower: Option<DraftCallId>,
}

/// What a sequence has put into steps.
#[derive(Clone, Copy)]
pub(super) struct Issued {
    /// The tokens that have KV, or will once the steps in flight are done.
    pub rows: usize,
    /// The spans in flight that sample.
    pub spans: usize,
}

/// Whether a sequence's next span can go.
pub(super) enum NextSpan {
    /// It can go now, with this many drafts.
    Ready { drafts: usize },
    /// It needs this many more tokens from the draft model.
    CallDraftModel { count: usize },
    /// It waits for a step's result, or for a call that is under way.
    Wait,
}

impl Speculation {
    pub fn new(known: &[u32], stats: DrafterStats) -> Self {
        Self {
            text: known.to_vec(),
            sources: VecDeque::new(),
            suffix: SuffixDrafter::new(stats.matches),
            model: stats.model,
            choice: None,
            call: None,
            call_text: CallText::default(),
            drafted: 0,
            accepted: 0,
        }
    }

    pub fn stats(&self) -> DrafterStats {
        DrafterStats { matches: self.suffix.stats, model: self.model.clone() }
    }

    /// The sequence's known tokens, and then its drafts.
    pub fn text(&self) -> &[u32] {
        &self.text
    }

    /// How many spans the sequence would like to have in flight.
    pub fn spans_in_flight(&self) -> usize {
        self.choice.map_or(1, |choice| choice.shape.spans)
    }

    /// How many drafts the next span should take from the MTP head.
    pub fn mtp_drafts(&self) -> usize {
        let has_head = self.model.as_ref().is_some_and(|model| model.kind == ModelKind::MtpHead);
        match self.choice {
            Some(Choice { source: Source::Model, shape }) if has_head => {
                shape.rows * shape.spans - 1
            }
            _ => 0,
        }
    }

    /// Works out the sequence's next span. None of its rows may lie at `row_limit` or beyond.
    pub fn next_span(
        &mut self,
        issued: Issued,
        row_limit: usize,
        step_times: &StepTimes,
        limits: DraftLimits,
    ) -> NextSpan {
        let choice = self.choice.unwrap_or_else(|| self.choose(step_times, limits));
        self.choice = Some(choice);
        let start = issued.rows.max(self.known());
        let end = row_limit.min(issued.rows + choice.shape.rows);
        let is_cut_short = end < issued.rows + choice.shape.rows;
        if issued.spans >= choice.shape.spans || issued.spans > 0 && is_cut_short {
            return NextSpan::Wait;
        }
        if let Some(count @ 1..) = end.checked_sub(self.text.len()) {
            if self.is_calling() {
                return NextSpan::Wait;
            }
            let drafter: &mut dyn Drafter = match &mut self.model {
                Some(model) if choice.source == Source::Model => model,
                _ => &mut self.suffix,
            };
            match drafter.draft(&self.text, count) {
                Drafts::Ready(tokens) => {
                    self.extend(self.text.len(), &tokens, Source::Suffix);
                }
                Drafts::Later(ModelKind::DraftModel) => return NextSpan::CallDraftModel { count },
                Drafts::Later(ModelKind::MtpHead) => {}
            }
        }
        match end.min(self.text.len()).saturating_sub(start) {
            0 if issued.spans > 0 => NextSpan::Wait,
            drafts => NextSpan::Ready { drafts },
        }
    }

    /// Takes drafts of the draft model or the MTP head, from `position` on, if they agree with the text.
    /// Says whether they do.
    pub fn extend_from_model(&mut self, position: usize, drafts: &[u32]) -> bool {
        self.extend(position, drafts, Source::Model)
    }

    /// Takes the next true token, and says whether the drafts after it still stand. `was_issued` says
    /// whether a draft in its place had been sent to be verified.
    pub fn confirm(&mut self, token: u32, was_issued: bool) -> bool {
        let known = self.known();
        let is_right = self.text.get(known).map(|&draft| draft == token);
        let is_from_model = self.sources.pop_front() == Some(Source::Model);
        self.accepted += u32::from(was_issued && is_right == Some(true));
        self.suffix.observe(&self.text[..known], token, None);
        if let Some(model) = &mut self.model {
            model.observe(&self.text[..known], token, if is_from_model { is_right } else { None });
        }
        self.choice = None;
        if is_right != Some(true) {
            self.text.truncate(known);
            self.text.push(token);
            self.sources.clear();
        }
        is_right != Some(false)
    }

    /// Drops every draft.
    pub fn retract(&mut self) {
        self.text.truncate(self.known());
        self.sources.clear();
        self.choice = None;
    }

    /// Records a call to the draft model for `count` tokens, and returns the text to lend it.
    pub fn begin_call(&mut self, id: DraftCallId, count: usize, now: Duration) -> Vec<u32> {
        self.call = Some(Call { id, started_at: now, count, end: self.text.len() + count });
        let fresh = CallText { tokens: Vec::new(), known: self.known(), borrower: Some(id) };
        let CallText { mut tokens, known, .. } = std::mem::replace(&mut self.call_text, fresh);
        tokens.truncate(known);
        tokens.extend_from_slice(&self.text[tokens.len()..]);
        tokens
    }

    /// Whether this was the sequence's last call to the draft model.
    pub fn made_call(&self, id: DraftCallId) -> bool {
        self.call_text.borrower == Some(id)
    }

    /// Whether the sequence awaits tokens of the draft model.
    pub fn is_calling(&self) -> bool {
        self.call.is_some()
    }

    pub fn is_call_overdue(&self, now: Duration) -> bool {
        self.call.zip(self.model.as_ref()).is_some_and(|(call, model)| {
            let usual = Duration::from_micros((model.token_us * call.count as f64) as u64);
            now.saturating_sub(call.started_at) > CALL_GRACE + 4 * usual
        })
    }

    /// Stops awaiting the draft model's tokens. Returns the call that was under way, if one was.
    pub fn cancel_call(&mut self) -> Option<DraftCallId> {
        self.call.take().map(|call| call.id)
    }

    /// Cancels the call likewise, and leaves the draft model alone for a while.
    pub fn fail_call(&mut self) -> Option<DraftCallId> {
        let id = self.cancel_call()?;
        if let Some(model) = &mut self.model {
            model.back_off();
        }
        self.choice = None;
        Some(id)
    }

    /// Takes back the text that the last call was lent, and learns from the call if it was still awaited.
    pub fn end_call(&mut self, text: Vec<u32>, now: Duration) {
        self.call_text.tokens = text;
        let Some(call) = self.call else { return };
        // A call falls short if it was refused, or if the draft model's context is the shorter one.
        if self.text.len() < call.end {
            self.fail_call();
        } else if let Some(model) = &mut self.model {
            self.call = None;
            let elapsed = now.saturating_sub(call.started_at);
            model.record_time(elapsed.as_secs_f64() * 1e6 / call.count as f64);
        }
    }

    /// How many tokens of the text are known, and no drafts.
    fn known(&self) -> usize {
        self.text.len() - self.sources.len()
    }

    /// Picks the drafter and the shape that promise the most tokens a second. A model that does not pay is
    /// still given a draft now and then, to see whether that has changed.
    fn choose(&mut self, step_times: &StepTimes, limits: DraftLimits) -> Choice {
        let known = &self.text[..self.known()];
        let rate = |drafter: &mut dyn Drafter| {
            Some(controller::best_shape(&drafter.estimate(known)?, step_times, limits))
        };
        let by_suffix = rate(&mut self.suffix);
        let by_model = self.model.as_mut().and_then(|model| rate(model));
        let model_speedup = by_model.map_or(0.0, |rated| rated.speedup);
        let is_probe_due = self.model.as_ref().is_some_and(ModelDrafter::is_due_for_probe);
        match (by_suffix, by_model) {
            (Some(Rated { shape, speedup }), _)
                if shape != DraftShape::PLAIN && speedup >= model_speedup =>
            {
                Choice { source: Source::Suffix, shape }
            }
            (_, Some(Rated { shape: DraftShape::PLAIN, .. })) if is_probe_due => {
                Choice { source: Source::Model, shape: DraftShape::PROBE }
            }
            (_, Some(Rated { shape, .. })) => Choice { source: Source::Model, shape },
            (_, None) => Choice { source: Source::Suffix, shape: DraftShape::PLAIN },
        }
    }

    fn extend(&mut self, position: usize, drafts: &[u32], source: Source) -> bool {
        let Some(held) = self.text.get(position..) else { return false };
        if held.iter().zip(drafts).any(|(held, draft)| held != draft) {
            return false;
        }
        let new = drafts.get(held.len()..).unwrap_or_default();
        self.text.extend(new);
        self.sources.extend(new.iter().map(|_| source));
        true
    }
}
