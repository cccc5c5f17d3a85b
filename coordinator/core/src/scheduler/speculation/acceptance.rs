//! How often some kind of draft has been accepted, lately.

/// Each trial multiplies the weight of all earlier ones by this.
const DECAY: f32 = 0.975;

/// The first guess counts as this many trials.
const PRIOR_TRIALS: f32 = 6.0;

/// A moving average of the share of drafts that were right.
#[derive(Clone, Copy, Debug)]
pub struct AcceptanceRate {
    accepted: f32,
    trials: f32,
}

impl AcceptanceRate {
    /// An average that starts from a guess.
    pub const fn with_prior(rate: f32) -> Self {
        Self { accepted: rate * PRIOR_TRIALS, trials: PRIOR_TRIALS }
    }

    pub fn record(&mut self, was_right: bool) {
        self.accepted = self.accepted * DECAY + f32::from(was_right);
        self.trials = self.trials * DECAY + 1.0;
    }

    pub fn value(self) -> f32 {
        self.accepted / self.trials
    }
}
