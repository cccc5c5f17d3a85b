//! What a grammar, or a bound on reasoning, asks of one draw.

/// The logit of a token that may not be drawn.
const BARRED: f32 = f32::MIN;

/// Every token that may be drawn reaches this, even one that a bias has banned.
pub(super) const LOWEST_ALLOWED: f32 = BARRED.next_up();

/// The default leaves a draw alone.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TokenMask {
    /// The tokens to draw from.
    pub allowed: Vec<u32>,
    /// The same as bit `i % 8` of byte `i / 8`. If this and the list are empty, all may be drawn.
    pub allowed_bits: Vec<u8>,
    /// If one of these is drawn, `replacement` stands in its place.
    pub replaced: Vec<u32>,
    /// The token that stands in.
    pub replacement: u32,
}

impl TokenMask {
    pub(super) fn bars_any(&self) -> bool {
        !(self.allowed.is_empty() && self.allowed_bits.is_empty())
    }

    pub(super) fn bar(&self, logits: &mut [f32]) {
        if !self.allowed.is_empty() {
            let kept =
                |&id: &u32| Some((id as usize, logits.get(id as usize)?.max(LOWEST_ALLOWED)));
            let kept: Vec<_> = self.allowed.iter().filter_map(kept).collect();
            logits.fill(BARRED);
            kept.into_iter().for_each(|(id, logit)| logits[id] = logit);
        } else if !self.allowed_bits.is_empty() {
            let bytes = self.allowed_bits.iter().copied().chain(std::iter::repeat(0));
            for (group, bits) in logits.chunks_mut(8).zip(bytes) {
                for (bit, logit) in group.iter_mut().enumerate() {
                    let allowed = if *logit > LOWEST_ALLOWED { *logit } else { LOWEST_ALLOWED };
                    *logit = if bits >> bit & 1 == 1 { allowed } else { BARRED };
                }
            }
        }
    }

    pub(super) fn replace(&self, token: u32) -> u32 {
        if self.replaced.contains(&token) { self.replacement } else { token }
    }
}
