//! The guide of a sequence that has a grammar, or reasoning to bound.
//!
//! Making a guide can take a second, so the caller does that elsewhere, and the sequence waits in
//! the queue meanwhile. Following one takes microseconds a token, and is done here.

use std::time::Duration;

use covey_proto::{Failure, FailureKind, NodeId, peer::TokenMask};
use covey_text::{Allowed, Guide, GuideError};

use super::{
    Scheduler,
    sequence::{Origin, SequenceId},
};

pub(super) enum Guidance {
    Free,
    Awaited,
    /// With the token mask of the next draw.
    Guided(Box<Guide>, Option<TokenMask>),
}

impl Guidance {
    pub fn is_stopped(&self) -> bool {
        matches!(self, Self::Guided(guide, _) if guide.is_stopped())
    }

    pub fn token_mask(&self) -> Option<TokenMask> {
        if let Self::Guided(_, token_mask) = self { token_mask.clone() } else { None }
    }

    pub fn has_mask(&self) -> bool {
        matches!(self, Self::Guided(_, Some(it)) if !(it.allowed.is_empty() && it.allowed_bits.is_empty()))
    }

    /// Whether a token that was drawn with no token mask is the one that token mask would have given.
    pub fn admits(&self, token: u32, is_greedy: bool) -> bool {
        let Self::Guided(_, Some(token_mask)) = self else { return true };
        let byte = token_mask.allowed_bits.get(token as usize / 8);
        let is_allowed = token_mask.allowed.contains(&token)
            || byte.is_some_and(|it| it >> (token % 8) & 1 == 1);
        !token_mask.replaced.contains(&token) && (!self.has_mask() || is_greedy && is_allowed)
    }

    /// Takes the token just drawn, if there is one, and works out the next draw.
    fn advance(&mut self, drawn: Option<u32>, end_tokens: &[u32]) -> Result<(), GuideError> {
        let Self::Guided(guide, next) = self else { return Ok(()) };
        drawn.map(|token| guide.push(token)).transpose()?;
        let covey_text::TokenMask { allowed, in_place_of_end } = guide.token_mask()?;
        let mut token_mask = TokenMask::default();
        match allowed {
            Allowed::All => {}
            Allowed::Listed(tokens) => token_mask.allowed = tokens,
            Allowed::Bits(bits) => token_mask.allowed_bits = bits.into(),
        }
        if let Some(token) = in_place_of_end {
            token_mask.replaced = end_tokens.to_vec();
            token_mask.replacement = token;
        }
        *next = Some(token_mask).filter(|token_mask| *token_mask != TokenMask::default());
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
