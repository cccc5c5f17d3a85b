//! The output constraint of a sequence that has a grammar, or reasoning to bound.
//!
//! Compiling a constraint can take a second, so the scheduler's driver does that on another thread
//! while the sequence waits in the queue. Advancing one takes microseconds a token, and is done here.

use std::time::Duration;

use covey_proto::{Failure, FailureKind, NodeId, peer::TokenMask};
use covey_text::{Allowed, ConstraintError, OutputConstraint};

use super::{
    Scheduler,
    sequence::{Origin, SequenceId},
};

/// Where a sequence stands with its output constraint.
pub(super) enum ConstraintState {
    /// Only the sampling settings decide the tokens.
    Unconstrained,
    /// The sequence may not start until [`Scheduler::set_constraint`] is called.
    Compiling,
    Active {
        constraint: Box<OutputConstraint>,
        /// The mask for the next token, or `None` if any token may come next.
        next_mask: Option<TokenMask>,
    },
}

impl ConstraintState {
    /// Whether the constraint ends the sequence at its present length.
    pub fn is_stopped(&self) -> bool {
        matches!(self, Self::Active { constraint, .. } if constraint.is_stopped())
    }

    /// The mask to send with the step that samples the next token.
    pub fn token_mask(&self) -> Option<TokenMask> {
        self.next_mask().cloned()
    }

    /// Whether the next token must come from a subset of the vocabulary.
    pub fn has_mask(&self) -> bool {
        self.next_mask()
            .is_some_and(|mask| !mask.allowed.is_empty() || !mask.allowed_bits.is_empty())
    }

    /// Whether a token that was sampled without the mask is the one that the mask would have given.
    pub fn admits(&self, token: u32, is_greedy: bool) -> bool {
        let Some(mask) = self.next_mask() else { return true };
        let byte = mask.allowed_bits.get(token as usize / 8);
        let is_allowed =
            mask.allowed.contains(&token) || byte.is_some_and(|byte| byte >> (token % 8) & 1 == 1);
        !mask.replaced.contains(&token) && (!self.has_mask() || is_greedy && is_allowed)
    }

    fn next_mask(&self) -> Option<&TokenMask> {
        match self {
            Self::Active { next_mask, .. } => next_mask.as_ref(),
            Self::Unconstrained | Self::Compiling => None,
        }
    }

    /// Takes the token just sampled, if there is one, and computes the mask for the next.
    fn advance(&mut self, sampled: Option<u32>, end_tokens: &[u32]) -> Result<(), ConstraintError> {
        let Self::Active { constraint, next_mask } = self else { return Ok(()) };
        if let Some(token) = sampled {
            constraint.push(token)?;
        }
        let covey_text::TokenMask { allowed, in_place_of_end } = constraint.token_mask()?;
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
        *next_mask = (token_mask != TokenMask::default()).then_some(token_mask);
        Ok(())
    }
}

impl Scheduler {
    /// Hands a waiting request its compiled constraint, already advanced over the submitted output.
    pub fn set_constraint(
        &mut self,
        gateway: NodeId,
        request: u64,
        constraint: Result<OutputConstraint, Failure>,
        now: Duration,
    ) {
        let Some(id) = self.find(Origin { gateway, request }) else { return };
        let Some(sequence) = self.waiting.get_mut(&id) else { return };
        if !matches!(sequence.constraint, ConstraintState::Compiling) {
            return;
        }
        match constraint {
            Ok(constraint) => {
                sequence.constraint =
                    ConstraintState::Active { constraint: Box::new(constraint), next_mask: None };
                self.advance_constraint(id, None);
                self.finish_if_done(id, now);
            }
            Err(failure) => self.fail(id, failure),
        }
    }

    /// Advances a sequence's constraint. A grammar that cannot be followed fails only that sequence.
    pub(super) fn advance_constraint(&mut self, id: SequenceId, sampled: Option<u32>) {
        let Some(sequence) = self.sequence_mut(id) else { return };
        if sequence.outcome().is_some() {
            return;
        }
        match sequence.constraint.advance(sampled, &sequence.end_tokens) {
            Ok(()) => {}
            // The gateway resubmits the request, and a newly compiled constraint has an empty lexer.
            Err(cause @ ConstraintError::OutOfMemory) => {
                self.fail(id, Failure::new(FailureKind::Overloaded, cause));
            }
            Err(cause) => {
                let message = format!("the schema is too complex to follow ({cause}); simplify it");
                self.fail(id, Failure::new(FailureKind::Invalid, message));
            }
        }
    }

    /// Whether this scheduler holds the request.
    pub fn has(&self, gateway: NodeId, request: u64) -> bool {
        self.find(Origin { gateway, request }).is_some()
    }
}
