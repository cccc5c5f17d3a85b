//! How often some drafts have been right, lately.

/// What each trial leaves of the weight of those before it.
const MEMORY: f32 = 0.975;

/// A first guess counts as this many trials.
const PRIOR_TRIALS: f32 = 6.0;

#[derive(Clone, Copy, Debug)]
pub struct Chance {
    hits: f32,
    trials: f32,
}

impl Chance {
    pub const fn guessed(chance: f32) -> Self {
        Self { hits: chance * PRIOR_TRIALS, trials: PRIOR_TRIALS }
    }

    pub fn note(&mut self, was_right: bool) {
        self.hits = self.hits * MEMORY + f32::from(was_right);
        self.trials = self.trials * MEMORY + 1.0;
    }

    pub fn value(self) -> f32 {
        self.hits / self.trials
    }
}
