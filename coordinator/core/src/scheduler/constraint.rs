//! The output constraint of a sequence that has a grammar, or reasoning to bound.
//!
//! Compiling a constraint can take a second, so the scheduler's driver does that on another thread
//! while the sequence waits in the queue. Advancing one takes microseconds a token, and is done here.

use covey_proto::{Failure, FailureKind, peer::TokenMask};
use covey_text::{Allowed, ConstraintError, OutputConstraint};

/// Where a sequence stands with its output constraint.
pub(super) enum ConstraintState {
    /// Only the sampling settings decide the tokens.
    Unconstrained,
    /// The sequence may not start until `Scheduler::set_constraint` is called.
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
    pub fn advance(&mut self, sampled: Option<u32>, end_tokens: &[u32]) -> Result<(), Failure> {
        let Self::Active { constraint, next_mask } = self else { return Ok(()) };
        if let Some(token) = sampled {
            constraint.push(token).map_err(failure)?;
        }
        let covey_text::TokenMask { allowed, in_place_of_end } =
            constraint.token_mask().map_err(failure)?;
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

fn failure(error: ConstraintError) -> Failure {
    match error {
        // The gateway resubmits the request, and a newly compiled constraint has an empty lexer.
        ConstraintError::OutOfMemory => Failure::new(FailureKind::Overloaded, error),
        _ => {
            let message = format!("the schema is too complex to follow ({error}); simplify it");
            Failure::new(FailureKind::Invalid, message)
        }
    }
}
