//! The restrictions that a grammar, or a bound on reasoning, puts on one sampled token.

/// The logit that a masked token is given.
const MASKED: f32 = f32::MIN;

/// The lowest logit of an allowed token. Even one that a bias has banned stays above the masked
/// tokens.
pub(super) const LOWEST_ALLOWED: f32 = MASKED.next_up();

/// The tokens that may be sampled at one position. The default allows all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TokenMask {
    /// The allowed tokens, as a list.
    pub allowed: Vec<u32>,
    /// The allowed tokens, as a bitmask in which token `i` is bit `i % 8` of byte `i / 8`. If both
    /// this and the list are empty, every token is allowed.
    pub allowed_bits: Vec<u8>,
    /// If one of these tokens is sampled, `replacement` is emitted in its place.
    pub replaced: Vec<u32>,
    /// The token that stands in for any of `replaced`.
    pub replacement: u32,
}

impl TokenMask {
    pub(super) fn masks_any(&self) -> bool {
        !(self.allowed.is_empty() && self.allowed_bits.is_empty())
    }

    pub(super) fn apply(&self, logits: &mut [f32]) {
        if !self.allowed.is_empty() {
            let kept =
                |&id: &u32| Some((id as usize, logits.get(id as usize)?.max(LOWEST_ALLOWED)));
            let kept: Vec<_> = self.allowed.iter().filter_map(kept).collect();
            logits.fill(MASKED);
            for (id, logit) in kept {
                logits[id] = logit;
            }
        } else if !self.allowed_bits.is_empty() {
            let bytes = self.allowed_bits.iter().copied().chain(std::iter::repeat(0));
            for (group, bits) in logits.chunks_mut(8).zip(bytes) {
                for (bit, logit) in group.iter_mut().enumerate() {
                    let allowed = if *logit > LOWEST_ALLOWED { *logit } else { LOWEST_ALLOWED };
                    *logit = if bits >> bit & 1 == 1 { allowed } else { MASKED };
                }
            }
        }
    }

    pub(super) fn replace(&self, token: u32) -> u32 {
        if self.replaced.contains(&token) { self.replacement } else { token }
    }
}
