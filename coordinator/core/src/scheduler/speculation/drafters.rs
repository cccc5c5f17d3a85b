//! What a drafter is, and the two that are models: a small draft model, and a model's own MTP head.

use super::acceptance::AcceptanceRate;

/// The most drafts that a sequence has in flight.
pub const MAX_DRAFTS: usize = 127;

/// A model that does not pay is given a draft again after this many tokens. The interval doubles with each
/// such probe that is wrong, up to the maximum.
const MIN_PROBE_INTERVAL: u32 = 32;
const MAX_PROBE_INTERVAL: u32 = 512;

/// Guesses how a text goes on.
pub trait Drafter {
    /// What its drafts after the known text would be worth. It gives `None` if it has none to offer.
    fn estimate(&mut self, known: &[u32]) -> Option<Estimate>;

    /// At most `count` tokens to follow a text, which may end in drafts.
    fn draft(&mut self, text: &[u32], count: usize) -> Drafts;

    /// Takes the token that followed the known text, and whether this drafter's draft there was right, if
    /// it had made one.
    fn observe(&mut self, known: &[u32], token: u32, was_right: Option<bool>);
}

/// What a drafter expects of its next drafts.
pub struct Estimate {
    /// For each draft in turn, the chance that it is right if all before it are.
    pub acceptance: [f32; MAX_DRAFTS],
    /// How long a span waits for each of its drafts.
    pub token_us: f64,
    /// Whether the drafter can work while spans are in flight.
    pub runs_ahead: bool,
}

pub enum Drafts {
    Ready(Vec<u32>),
    /// The drafts are computed by a stage, and come later.
    Later(ModelKind),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ModelKind {
    /// A pipeline of its own computes the drafts, when it is called.
    DraftModel,
    /// The last stage sends the drafts with a step's result. Their time is part of that step's.
    MtpHead,
}

/// A drafter that costs time, and so is judged only by the drafts that it is asked for.
#[derive(Clone, Debug)]
pub struct ModelDrafter {
    pub kind: ModelKind,
    acceptance: AcceptanceRate,
    /// A moving average of the time for one draft.
    pub token_us: f64,
    /// How many tokens have come since one of its drafts was verified.
    idle_tokens: u32,
    /// After this many idle tokens, it is given a draft even though that is not expected to pay.
    probe_interval: u32,
    /// For this many more tokens it is not asked at all, because a call failed.
    back_off_tokens: u32,
}

impl ModelDrafter {
    pub fn new(kind: ModelKind, token_us: f64) -> Self {
        Self {
            kind,
            acceptance: AcceptanceRate::with_prior(0.7),
            token_us: token_us.max(0.0),
            idle_tokens: 0,
            probe_interval: MIN_PROBE_INTERVAL,
            back_off_tokens: 0,
        }
    }

    /// Takes the time of one draft. A call that first had a prompt to read says little of the next, so a
    /// time counts as at most about twice the average.
    pub fn record_time(&mut self, us: f64) {
        self.token_us += 0.15 * (us.min(2.0 * self.token_us + 100.0) - self.token_us);
    }

    /// Offers no drafts for a while.
    pub fn back_off(&mut self) {
        self.back_off_tokens = MIN_PROBE_INTERVAL;
    }

    pub fn is_due_for_probe(&self) -> bool {
        self.back_off_tokens == 0 && self.idle_tokens >= self.probe_interval
    }
}

impl Drafter for ModelDrafter {
    fn estimate(&mut self, _: &[u32]) -> Option<Estimate> {
        (self.back_off_tokens == 0).then(|| Estimate {
            acceptance: [self.acceptance.value(); MAX_DRAFTS],
            token_us: self.token_us,
            runs_ahead: self.kind == ModelKind::DraftModel,
        })
    }

    fn draft(&mut self, _: &[u32], _: usize) -> Drafts {
        Drafts::Later(self.kind)
    }

    fn observe(&mut self, _: &[u32], _: u32, was_right: Option<bool>) {
        self.back_off_tokens = self.back_off_tokens.saturating_sub(1);
        let Some(was_right) = was_right else {
            self.idle_tokens = self.idle_tokens.saturating_add(1);
            return;
        };
        let was_probe = self.idle_tokens >= self.probe_interval;
        self.idle_tokens = 0;
        if was_probe && was_right {
            self.probe_interval = MIN_PROBE_INTERVAL;
            // Another probe follows at once, so that the average can recover.
            if self.acceptance.value() < 0.9 {
                self.idle_tokens = MIN_PROBE_INTERVAL;
            }
        } else if was_probe {
            self.probe_interval = MAX_PROBE_INTERVAL.min(2 * self.probe_interval);
        }
        self.acceptance.record(was_right);
    }
}
