//! What a drafter is, and the two that are models: a small one, and a model's own MTP head.

use super::chance::Chance;

/// The most drafts that a sequence has in flight.
pub const HORIZON: usize = 127;

/// A drafter that does not pay is tried again after the first of these numbers of tokens, doubling up
/// to the second.
const PATIENCE_TOKENS: (u32, u32) = (32, 512);

/// Guesses how a text goes on.
pub trait Drafter {
    /// What its drafts after the known text are worth, unless it has none.
    fn outlook(&mut self, known: &[u32]) -> Option<Outlook>;

    /// At most `count` tokens to follow a text, which may end in drafts.
    fn draft(&mut self, text: &[u32], count: usize) -> Drafts;

    /// Takes the token that followed the known text, and whether its own draft there was right.
    fn observe(&mut self, known: &[u32], token: u32, was_right: Option<bool>);
}

pub struct Outlook {
    /// For each draft in turn: the chance that it is right, if all before it are.
    pub chances: [f32; HORIZON],
    /// What a window waits for each of its drafts.
    pub token_us: f64,
    /// Whether it can draft while windows are in flight.
    pub runs_ahead: bool,
}

pub enum Drafts {
    Here(Vec<u32>),
    Later(Origin),
}

/// Where drafts are computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// By a draft model, when it is called.
    Model,
    /// By the last stage, with a step's result. Their time is part of that step's.
    Head,
}

/// A drafter that costs time, and so is judged only by the drafts that it is asked for.
#[derive(Clone, Debug)]
pub struct Learned {
    pub origin: Origin,
    chance: Chance,
    pub token_us: f64,
    /// The tokens since one of its drafts was checked, and how many of those call for a probe.
    idle: u32,
    patience: u32,
    /// The tokens for which it is not asked at all.
    resting: u32,
}

impl Learned {
    pub fn new(origin: Origin, token_us: f64) -> Self {
        let chance = Chance::guessed(0.7);
        let patience = PATIENCE_TOKENS.0;
        Self { origin, chance, token_us: token_us.max(0.0), idle: 0, patience, resting: 0 }
    }

    /// Takes the time of one draft. A call that had a prompt to read first says little of the next.
    pub fn time(&mut self, us: f64) {
        self.token_us += 0.15 * (us.min(2.0 * self.token_us + 100.0) - self.token_us);
    }

    /// Leaves it alone for a while, after a failure.
    pub fn rest(&mut self) {
        self.resting = PATIENCE_TOKENS.0;
    }

    pub fn is_due_for_probe(&self) -> bool {
        self.resting == 0 && self.idle >= self.patience
    }
}

impl Drafter for Learned {
    fn outlook(&mut self, _: &[u32]) -> Option<Outlook> {
        (self.resting == 0).then(|| Outlook {
            chances: [self.chance.value(); HORIZON],
            token_us: self.token_us,
            runs_ahead: self.origin == Origin::Model,
        })
    }

    fn draft(&mut self, _: &[u32], _: usize) -> Drafts {
        Drafts::Later(self.origin)
    }

    fn observe(&mut self, _: &[u32], _: u32, was_right: Option<bool>) {
        self.resting = self.resting.saturating_sub(1);
        let Some(was_right) = was_right else {
            self.idle = self.idle.saturating_add(1);
            return;
        };
        let (least, most) = PATIENCE_TOKENS;
        let was_probe = self.idle >= self.patience;
        match (was_probe, was_right) {
            (true, false) => self.patience = most.min(2 * self.patience),
            // A probe that is right is followed by another at once.
            (true, true) => self.patience = least,
            _ => {}
        }
        self.idle = if was_probe && was_right && self.chance.value() < 0.9 { least } else { 0 };
        self.chance.note(was_right);
    }
}
