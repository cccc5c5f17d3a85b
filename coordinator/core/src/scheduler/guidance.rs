//! The guide of a sequence that has a grammar, or reasoning to bound.
//!
//! Making a guide can take a second, so the caller does that elsewhere, and the sequence waits in
//! the queue meanwhile. Following one takes microseconds a token, and is done here.

use std::time::Duration;

use covey_proto::{Failure, FailureKind, NodeId, peer::Steering};
use covey_text::{Allowed, Guide, GuideError};

use super::{
    Scheduler,
    sequence::{Origin, SequenceId},
};

pub(super) enum Guidance {
    Free,
    Awaited,
    /// With the steering of the next draw.
    Guided(Box<Guide>, Option<Steering>),
}

impl Guidance {
    pub fn is_stopped(&self) -> bool {
        matches!(self, Self::Guided(guide, _) if guide.is_stopped())
    }

    pub fn steering(&self) -> Option<Steering> {
        if let Self::Guided(_, steering) = self { steering.clone() } else { None }
    }

    pub fn has_mask(&self) -> bool {
        matches!(self, Self::Guided(_, Some(it)) if !(it.allowed.is_empty() && it.allowed_bits.is_empty()))
    }

    /// Whether a token that was drawn with no steering is the one that steering would have given.
    pub fn admits(&self, token: u32, is_greedy: bool) -> bool {
        let Self::Guided(_, Some(steering)) = self else { return true };
        let byte = steering.allowed_bits.get(token as usize / 8);
        let is_allowed =
            steering.allowed.contains(&token) || byte.is_some_and(|it| it >> (token % 8) & 1 == 1);
        !steering.replaced.contains(&token) && (!self.has_mask() || is_greedy && is_allowed)
    }

    /// Takes the token just drawn, if there is one, and works out the next draw.
    fn advance(&mut self, drawn: Option<u32>, end_tokens: &[u32]) -> Result<(), GuideError> {
        let Self::Guided(guide, next) = self else { return Ok(()) };
        drawn.map(|token| guide.push(token)).transpose()?;
        let covey_text::Steering { allowed, in_place_of_end } = guide.steering()?;
        let mut steering = Steering::default();
        match allowed {
            Allowed::All => {}
            Allowed::Listed(tokens) => steering.allowed = tokens,
            Allowed::Bits(bits) => steering.allowed_bits = bits.into(),
        }
        if let Some(token) = in_place_of_end {
            steering.replaced = end_tokens.to_vec();
            steering.replacement = token;
        }
        *next = Some(steering).filter(|steering| *steering != Steering::default());
        Ok(())
    }
}

impl Scheduler {
    /// Gives a request with guidance its guide, which has been given the submitted output.
    pub fn guide(
        &mut self,
        gateway: NodeId,
        request: u64,
        guide: Result<Guide, Failure>,
        now: Duration,
    ) {
        let Some(id) = self.find(Origin { gateway, request }) else { return };
        let waiting = self.waiting.get_mut(&id);
        match (waiting.filter(|it| matches!(it.guidance, Guidance::Awaited)), guide) {
            (Some(sequence), Ok(guide)) => {
                sequence.guidance = Guidance::Guided(Box::new(guide), None);
                self.follow_guide(id, None);
                self.finish_if_done(id, now);
            }
            (Some(_), Err(failure)) => self.fail(id, failure),
            (None, _) => {}
        }
    }

    /// A grammar that cannot be followed fails its own sequence, and no other.
    pub(super) fn follow_guide(&mut self, id: SequenceId, drawn: Option<u32>) {
        let Some(sequence) = self.sequence_mut(id).filter(|it| it.outcome().is_none()) else {
            return;
        };
        match sequence.guidance.advance(drawn, &sequence.end_tokens) {
            Ok(()) => {}
            // Its gateway submits it again, and the new guide starts with an empty lexer.
            Err(cause @ GuideError::OutOfMemory) => {
                self.fail(id, Failure::new(FailureKind::Overloaded, cause));
            }
            Err(cause) => {
                let message = format!("the schema is too complex to follow ({cause}); simplify it");
                self.fail(id, Failure::new(FailureKind::Invalid, message));
            }
        }
    }

    /// Whether it has a request of this id.
    pub fn has(&self, gateway: NodeId, request: u64) -> bool {
        self.find(Origin { gateway, request }).is_some()
    }
}
