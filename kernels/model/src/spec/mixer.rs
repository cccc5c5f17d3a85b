//! How a token sees the ones before it, and what must be remembered for that.

use std::iter;

use covey_backend::{Attention, DeltaShape, KvFloat, KvShape, KvType, PAGE_TOKENS, PackedShape};
use covey_cache::CacheKind;
use covey_formats::TensorInfo;

use super::state::{BlockFormat, State};
use super::{Matrix, MatrixUse, Norm, RopeSpec};

/// How a token sees the ones before it.
#[derive(Clone, Debug)]
pub enum Mixer {
    /// Causal attention in which groups of query heads share keys and values.
    GroupedQuery(Box<GroupedQuery>),
    /// Attention over one compressed vector a token, which all heads share.
    Latent(Box<Latent>),
    /// A recurrence with a state of fixed size.
    DeltaNet(Box<DeltaNet>),
}

/// The parts of grouped-query attention.
#[derive(Clone, Debug)]
pub struct GroupedQuery {
    /// Hidden size to queries.
    pub query: Matrix,
    /// Applied to the queries before they turn.
    pub query_norm: Option<Norm>,
    /// Where keys and values come from.
    pub keys: KeyValues,
    /// Hidden size to a sigmoid gate on the heads' results.
    pub gate: Option<Matrix>,
    /// One more score for each head, which has no value.
    pub sinks: Option<TensorInfo>,
    /// The heads' results to hidden size.
    pub output: Matrix,
    /// The query heads, and what they see.
    pub attention: Attention,
    /// Divides the number of query heads.
    pub kv_heads: usize,
    /// Elements in a head of queries, keys or values.
    pub head_size: usize,
    /// Turns queries and keys.
    pub rope: RopeSpec,
}

/// Where an attention layer's keys and values come from.
#[derive(Clone, Debug)]
pub enum KeyValues {
    /// It makes them.
    Own(Box<KvProjections>),
    /// It reads those of this earlier layer, which has the same heads and window.
    Shared(usize),
}

/// How a layer makes its keys and values.
#[derive(Clone, Debug)]
pub struct KvProjections {
    /// Hidden size to keys.
    pub key: Matrix,
    /// Applied to the keys before they turn.
    pub key_norm: Option<Norm>,
    /// Hidden size to values. Without it, the values are the keys before their norm.
    pub value: Option<Matrix>,
    /// Applied to the values.
    pub value_norm: Option<Norm>,
}

/// The parts of latent attention. Keys are never expanded: queries are taken to the latent's space,
/// and the results back from it.
#[derive(Clone, Debug)]
pub struct Latent {
    /// Narrows the input of the queries, if anything does.
    pub q_lora_a: Option<(Matrix, Norm)>,
    /// To the part of each query that does not turn.
    pub query: Matrix,
    /// To the part that turns.
    pub q_rope: Matrix,
    /// Hidden size to the latent.
    pub latent: Matrix,
    /// Applied to the latent.
    pub latent_norm: Norm,
    /// Hidden size to the key that turns.
    pub k_rope: Matrix,
    /// The first head's query to the latent's space. The others follow in the stack.
    pub w_uk: Matrix,
    /// The first head's result to its value.
    pub w_uv: Matrix,
    /// The heads' values to hidden size.
    pub output: Matrix,
    /// The heads, and the scale of their scores.
    pub attention: Attention,
    /// Turns the parts that turn.
    pub rope: RopeSpec,
}

/// The parts of a gated delta-net.
#[derive(Clone, Debug)]
pub struct DeltaNet {
    /// Its heads.
    pub shape: DeltaShape,
    /// Hidden size to queries, keys and values.
    pub qkv: Matrix,
    /// Hidden size to a gate on the heads' results.
    pub gate: Matrix,
    /// Hidden size to how much each head writes.
    pub beta: Matrix,
    /// Hidden size to how much each head forgets.
    pub alpha: Matrix,
    /// A row of taps for each channel.
    pub convolution: TensorInfo,
    /// Each head's negative rate of decay.
    pub rates: TensorInfo,
    /// Added to the alphas.
    pub alpha_bias: TensorInfo,
    /// Applied to each head's result.
    pub norm: Norm,
    /// The heads' results to hidden size.
    pub output: Matrix,
}

impl Mixer {
    /// The layer whose state it reads, if that is not its own.
    pub fn kv_source(&self) -> Option<usize> {
        match self {
            Self::GroupedQuery(mixer) => match mixer.keys {
                KeyValues::Shared(layer) => Some(layer),
                KeyValues::Own(_) => None,
            },
            _ => None,
        }
    }

    /// The states that the mixer reads. Attention has its pages, and after them an exact tail if the
    /// KV type packs them.
    pub fn states(&self, ty: KvType) -> impl Iterator<Item = State> + use<> {
        let exact = self.exact_state(ty.float());
        let Some(Ok(shape)) = self.packing(ty) else { return iter::once(exact).chain(None) };
        let packed = State { format: BlockFormat::Packed(shape), ..exact };
        iter::once(packed).chain(Some(State { kind: CacheKind::ExactTail, ..exact }))
    }

    /// The shape of the layer's packed pages, or why they stay f16. It is `None` if the KV type does
    /// not pack or the layer has no pages.
    pub fn packing(&self, ty: KvType) -> Option<Result<PackedShape, &'static str>> {
        let State { kind, format } = self.exact_state(ty.float());
        let (BlockFormat::Kv(shape), KvType::Packed(codecs)) = (format, ty) else { return None };
        Some(match kind {
            CacheKind::Window { tokens } if tokens as usize <= 2 * PAGE_TOKENS => {
                Err("the window is no longer than the exact tail")
            }
            _ => PackedShape::new(shape, codecs),
        })
    }

    /// The state that the mixer reads when nothing is packed.
    pub fn exact_state(&self, ty: KvFloat) -> State {
        match self {
            Self::GroupedQuery(mixer) => {
                let GroupedQuery { kv_heads: heads, head_size: size, attention, .. } = **mixer;
                let shape =
                    KvShape { ty, heads, key_size: size, value_size: size, values_in_keys: false };
                let kind = attention.window.map_or(CacheKind::Full, |tokens| CacheKind::Window {
                    tokens: u32::try_from(tokens).unwrap_or(u32::MAX),
                });
                State { kind, format: BlockFormat::Kv(shape) }
            }
            Self::Latent(mixer) => {
                let value_size = mixer.latent.shape.rows;
                let key_size = value_size + mixer.k_rope.shape.rows;
                let shape = KvShape { ty, heads: 1, key_size, value_size, values_in_keys: true };
                State { kind: CacheKind::Full, format: BlockFormat::Kv(shape) }
            }
            Self::DeltaNet(mixer) => {
                State { kind: CacheKind::Slot, format: BlockFormat::Recurrent(mixer.shape) }
            }
        }
    }

    /// Every matrix.
    pub fn matrices(&self) -> Vec<MatrixUse<'_>> {
        let mut all = Vec::new();
        match self {
            Self::GroupedQuery(mixer) => {
                all.extend(
                    [&mixer.query, &mixer.output]
                        .into_iter()
                        .chain(&mixer.gate)
                        .map(MatrixUse::once),
                );
                if let KeyValues::Own(own) = &mixer.keys {
                    all.extend([&own.key].into_iter().chain(&own.value).map(MatrixUse::once));
                }
            }
            Self::Latent(mixer) => {
                let Latent { query, q_rope, latent, k_rope, output, .. } = &**mixer;
                all.extend([query, q_rope, latent, k_rope, output].map(MatrixUse::once));
                all.extend(mixer.q_lora_a.iter().map(|(matrix, _)| MatrixUse::once(matrix)));
                let heads = mixer.attention.heads;
                all.extend([&mixer.w_uk, &mixer.w_uv].map(|matrix| MatrixUse {
                    matrix,
                    held: heads,
                    read: heads,
                }));
            }
            Self::DeltaNet(mixer) => {
                let DeltaNet { qkv, gate, beta, alpha, output, .. } = &**mixer;
                all.extend([qkv, gate, beta, alpha, output].map(MatrixUse::once));
            }
        }
        all
    }
}

impl From<GroupedQuery> for Mixer {
    fn from(mixer: GroupedQuery) -> Self {
        Self::GroupedQuery(Box::new(mixer))
    }
}
