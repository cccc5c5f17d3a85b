//! Speculative decoding: a sequence's drafts, and its windows in flight.
//!
//! A window is a span of drafts. The last stage draws in the place of each, and a draft is accepted if
//! it equals the draw, so drafts never change a token. A window's last draw checks the first draft of
//! the next. After a miss, the results of later windows are dropped, and the next span's position
//! tells the stages where to write again.
//!
//! - `drafters`: what a drafter is, and the two that are models.
//! - `suffix`: the drafter that copies.
//! - `chance`: how often drafts have been right.
//! - `clock`: what steps have taken.
//! - `profit`: the depth and windows that give the most tokens a second.

mod chance;
mod clock;
mod drafters;
mod profit;
mod suffix;

use std::{collections::VecDeque, time::Duration};

pub(super) use self::{clock::Clock, profit::Bounds};
use self::{
    drafters::{Drafter, Drafts, Learned, Origin},
    profit::Pace,
    suffix::Suffix,
};

/// A sequence waits for a draft model this long, and four times what its drafts usually take.
const CALL_GRACE: Duration = Duration::from_secs(1);

/// How a model's tokens may be drafted.
#[derive(Clone, Debug, Default)]
pub struct DraftConfig {
    /// Fixes the drafts in a window. 0 turns drafting off.
    pub depth: Option<u32>,
    /// Fixes the windows in flight.
    pub windows: Option<u32>,
    /// The predicted time for one token of the draft model, if there is one.
    pub model_token_us: Option<f64>,
    /// Whether its last stage holds an MTP head.
    pub mtp: bool,
    /// The predicted time for a lone token, and for each further row, until steps have been timed.
    pub step_us: (f64, f64),
}

/// What a scheduler has learned of its drafters. A sequence starts from a copy.
#[derive(Clone)]
pub(super) struct Experience {
    suffix: suffix::Record,
    learned: Option<Learned>,
}

impl Experience {
    pub fn new(config: &DraftConfig) -> Self {
        let learned = match config.model_token_us {
            Some(token_us) => Some(Learned::new(Origin::Model, token_us)),
            None => config.mtp.then(|| Learned::new(Origin::Head, 0.0)),
        };
        Self { suffix: suffix::Record::default(), learned }
    }
}

/// One sequence's.
pub(super) struct Speculation {
    /// Its known tokens, and then its drafts.
    text: Vec<u32>,
    /// For each draft, whether the suffix drafter made it.
    is_copied: VecDeque<bool>,
    suffix: Suffix,
    learned: Option<Learned>,
    /// Whether the suffix drafter is the one in use, and how. It is chosen anew after each result.
    choice: Option<(bool, Pace)>,
    /// The call to the draft model that has yet to end.
    pub call: Option<Call>,
    pub drafted: u32,
    pub accepted: u32,
}

#[derive(Clone, Copy)]
pub(super) struct Call {
    pub id: u64,
    since: Duration,
    tokens: usize,
    /// The length that it will give the text.
    until: usize,
}

/// What a sequence needs before its next window.
pub(super) enum Need {
    /// Nothing: so many drafts can go now.
    Window(usize),
    /// So many more tokens from the draft model.
    Drafts(usize),
    /// A result.
    Patience,
}

impl Speculation {
    pub fn new(known: &[u32], Experience { suffix, learned }: Experience) -> Self {
        Self {
            text: known.to_vec(),
            is_copied: VecDeque::new(),
            suffix: Suffix::new(suffix),
            learned,
            choice: None,
            call: None,
            drafted: 0,
            accepted: 0,
        }
    }

    pub fn experience(&self) -> Experience {
        Experience { suffix: self.suffix.record, learned: self.learned.clone() }
    }

    pub fn text(&self) -> &[u32] {
        &self.text
    }

    fn known(&self) -> usize {
        self.text.len() - self.is_copied.len()
    }

    /// The windows that it would have in flight.
    pub fn windows(&self) -> usize {
        self.choice.map_or(1, |(_, pace)| pace.windows)
    }

    /// How many drafts its next span should take from the MTP head.
    pub fn wanted_of_head(&self) -> usize {
        let is_head = self.learned.as_ref().is_some_and(|it| it.origin == Origin::Head);
        let pace = self.choice.filter(|&(copies, _)| is_head && !copies);
        pace.map_or(0, |(_, pace)| pace.rows * pace.windows - 1)
    }

    /// Works out the next window of a sequence that has `issued` rows and `in_flight` windows. No row
    /// may lie at `limit` or beyond.
    pub fn need(
        &mut self,
        (issued, in_flight): (usize, usize),
        limit: usize,
        clock: &Clock,
        bounds: Bounds,
    ) -> Need {
        let (copies, pace) = self.choice.unwrap_or_else(|| self.choose(clock, bounds));
        self.choice = Some((copies, pace));
        let start = issued.max(self.known());
        let end = limit.min(issued + pace.rows);
        if in_flight >= pace.windows || in_flight > 0 && end < issued + pace.rows {
            return Need::Patience;
        }
        if let Some(lacking @ 1..) = end.checked_sub(self.text.len()) {
            if self.call.is_some() {
                return Need::Patience;
            }
            let drafter: &mut dyn Drafter = match &mut self.learned {
                Some(learned) if !copies => learned,
                _ => &mut self.suffix,
            };
            match drafter.draft(&self.text, lacking) {
                Drafts::Here(tokens) => _ = self.extend(self.text.len(), &tokens, true),
                Drafts::Later(Origin::Model) => return Need::Drafts(lacking),
                Drafts::Later(Origin::Head) => {}
            }
        }
        match end.min(self.text.len()).saturating_sub(start) {
            0 if in_flight > 0 => Need::Patience,
            drafts => Need::Window(drafts),
        }
    }

    fn choose(&mut self, clock: &Clock, bounds: Bounds) -> (bool, Pace) {
        let known = &self.text[..self.known()];
        let best =
            |drafter: &mut dyn Drafter| Some(profit::best(&drafter.outlook(known)?, clock, bounds));
        let copying = best(&mut self.suffix);
        let learned = self.learned.as_mut().and_then(|it| best(it));
        let gain = |choice: Option<(Pace, f64)>| choice.map_or(0.0, |(_, gain)| gain);
        match copying.filter(|it| it.0 != Pace::PLAIN && it.1 >= gain(learned)).or(learned) {
            Some((Pace::PLAIN, _))
                if self.learned.as_ref().is_some_and(Learned::is_due_for_probe) =>
            {
                (false, Pace::PROBE)
            }
            Some(choice) => (Some(choice) == copying, choice.0),
            None => (true, Pace::PLAIN),
        }
    }

    /// Takes drafts from `position` on if they agree with the text, and says whether they do.
    pub fn extend(&mut self, position: usize, drafts: &[u32], is_copied: bool) -> bool {
        let held = self.text.get(position..);
        let Some(held) = held.filter(|held| held.iter().zip(drafts).all(|(a, b)| a == b)) else {
            return false;
        };
        let new = drafts.get(held.len()..).unwrap_or_default();
        self.text.extend(new);
        self.is_copied.extend(new.iter().map(|_| is_copied));
        true
    }

    /// Takes the next true token, and says whether the drafts after it still stand.
    pub fn confirm(&mut self, token: u32, was_issued: bool) -> bool {
        let known = self.known();
        let is_right = self.text.get(known).map(|&draft| draft == token);
        let verdict = is_right.filter(|_| self.is_copied.pop_front() == Some(false));
        self.accepted += u32::from(was_issued && is_right == Some(true));
        self.suffix.observe(&self.text[..known], token, None);
        self.learned.iter_mut().for_each(|it| it.observe(&self.text[..known], token, verdict));
        self.choice = None;
        if is_right != Some(true) {
            self.text.truncate(known);
            self.text.push(token);
            self.is_copied.clear();
        }
        is_right != Some(false)
    }

    /// Drops every draft.
    pub fn retract(&mut self) {
        self.text.truncate(self.known());
        self.is_copied.clear();
        self.choice = None;
    }

    pub fn begin_call(&mut self, id: u64, tokens: usize, now: Duration) {
        self.call = Some(Call { id, since: now, tokens, until: self.text.len() + tokens });
    }

    /// Gives up a call that has taken too long, and returns its id.
    pub fn expire_call(&mut self, now: Duration) -> Option<u64> {
        let (call, learned) = self.call.zip(self.learned.as_ref())?;
        let usual = Duration::from_micros((learned.token_us * call.tokens as f64) as u64);
        (now.saturating_sub(call.since) > CALL_GRACE + 4 * usual).then(|| {
            self.end_call(true, now);
            call.id
        })
    }

    pub fn end_call(&mut self, has_failed: bool, now: Duration) {
        let Some((call, learned)) = self.call.take().zip(self.learned.as_mut()) else { return };
        // The draft model's context may be the shorter.
        let has_failed = has_failed || self.text.len() < call.until;
        match has_failed {
            true => learned.rest(),
            false => learned
                .time(now.saturating_sub(call.since).as_secs_f64() * 1e6 / call.tokens as f64),
        }
        self.choice.take_if(|_| has_failed);
    }
}
