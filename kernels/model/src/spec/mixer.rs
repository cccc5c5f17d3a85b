//! The token mixers: attention and recurrence, and the state that each keeps of a sequence.

use std::iter;

use covey_backend::{Attention, DeltaShape, KvFloat, KvShape, KvType, PAGE_TOKENS, PackedShape};
use covey_cache::CacheKind;
use covey_formats::TensorInfo;

use super::state::{BlockFormat, State};
use super::{Matrix, MatrixUse, Norm, RopeSpec};

/// The part of a layer through which a token sees the ones before it.
#[derive(Clone, Debug)]
pub enum Mixer {
    /// Grouped-query attention (GQA), in which groups of query heads share keys and values.
    GroupedQuery(Box<GroupedQuery>),
    /// Multi-head latent attention (MLA), over one compressed vector for each token, which all
    /// heads share.
    Latent(Box<Latent>),
    /// Gated DeltaNet, a linear attention whose state has a fixed size.
    DeltaNet(Box<DeltaNet>),
}

/// The weights and settings of grouped-query attention.
#[derive(Clone, Debug)]
pub struct GroupedQuery {
    /// `q_proj`, from the hidden size to the queries.
    pub query: Matrix,
    /// The norm of the queries, which comes before RoPE.
    pub query_norm: Option<Norm>,
    /// Where keys and values come from.
    pub keys: KeyValues,
    /// The projection from the hidden size to a sigmoid gate on the heads' outputs.
    pub gate: Option<Matrix>,
    /// The attention sinks: one more score for each head, which has no value.
    pub sinks: Option<TensorInfo>,
    /// `o_proj`, from the heads' outputs to the hidden size.
    pub output: Matrix,
    /// The query heads, and their scale, window and soft cap.
    pub attention: Attention,
    /// The number of KV heads, which divides the number of query heads.
    pub kv_heads: usize,
    /// The number of elements in a head of queries, keys or values.
    pub head_size: usize,
    /// The RoPE of the queries and keys.
    pub rope: RopeSpec,
}

/// Where an attention layer's keys and values come from.
#[derive(Clone, Debug)]
pub enum KeyValues {
    /// The layer computes its own.
    Own(Box<KvProjections>),
    /// The layer shares the KV of this earlier layer, which has the same heads and window.
    Shared(usize),
}

/// The weights with which a layer computes its keys and values.
#[derive(Clone, Debug)]
pub struct KvProjections {
    /// `k_proj`, from the hidden size to the keys.
    pub key: Matrix,
    /// The norm of the keys, which comes before RoPE.
    pub key_norm: Option<Norm>,
    /// `v_proj`, from the hidden size to the values. Without it, the values are the keys before
    /// their norm.
    pub value: Option<Matrix>,
    /// The norm of the values.
    pub value_norm: Option<Norm>,
}

/// The weights and settings of multi-head latent attention, in its absorbed form. Keys and values
/// are never expanded: queries are projected into the latent's space, and the outputs back from it.
#[derive(Clone, Debug)]
pub struct Latent {
    /// The low-rank projection that the queries' input goes through first, with its norm, if the
    /// model has one.
    pub q_lora_a: Option<QueryLora>,
    /// The projection to the part of each query that RoPE leaves alone (`q_nope`).
    pub query: Matrix,
    /// The projection to the part of each query that RoPE rotates (`q_pe`).
    pub q_rope: Matrix,
    /// The projection from the hidden size to the latent (`kv_c`).
    pub latent: Matrix,
    /// The norm of the latent.
    pub latent_norm: Norm,
    /// The projection from the hidden size to the one rotated key that all heads share (`k_pe`).
    pub k_rope: Matrix,
    /// The first head's `W_UK`, which takes its query into the latent's space. The other heads'
    /// follow it in the stack.
    pub w_uk: Matrix,
    /// The first head's `W_UV`, which takes its output from the latent's space to a value.
    pub w_uv: Matrix,
    /// `o_proj`, from the heads' values to the hidden size.
    pub output: Matrix,
    /// The heads, and the scale of their scores.
    pub attention: Attention,
    /// The RoPE of `q_rope` and `k_rope`.
    pub rope: RopeSpec,
}

/// The first half of MLA's low-rank query projection.
#[derive(Clone, Debug)]
pub struct QueryLora {
    /// `q_a_proj`, from the hidden size to `q_lora_rank`.
    pub down: Matrix,
    /// The norm of its output (`q_a_layernorm`).
    pub norm: Norm,
}

/// The weights and settings of a Gated DeltaNet layer.
#[derive(Clone, Debug)]
pub struct DeltaNet {
    /// The numbers and sizes of the heads.
    pub shape: DeltaShape,
    /// The projection from the hidden size to queries, keys and values.
    pub qkv: Matrix,
    /// The projection from the hidden size to a gate on the heads' outputs (`z`).
    pub gate: Matrix,
    /// The projection to the logit of how strongly each head writes to its state.
    pub beta: Matrix,
    /// The projection to the input of each head's decay gate.
    pub alpha: Matrix,
    /// The causal convolution's weights, with a row of taps for each channel.
    pub convolution: TensorInfo,
    /// Each head's negative decay rate (`-exp(A_log)`).
    pub rates: TensorInfo,
    /// The bias of the alphas (`dt_bias`).
    pub alpha_bias: TensorInfo,
    /// The norm of each head's output.
    pub norm: Norm,
    /// The projection from the heads' outputs to the hidden size.
    pub output: Matrix,
}

impl Latent {
    /// The number of elements that RoPE rotates in a query or key.
    pub(crate) fn rope_size(&self) -> usize {
        self.q_rope.shape.rows / self.attention.heads
    }
}

impl Mixer {
    /// The settings of the mixer's attention. A recurrence has none.
    pub fn attention(&self) -> Option<Attention> {
        match self {
            Self::GroupedQuery(mixer) => Some(mixer.attention),
            Self::Latent(mixer) => Some(mixer.attention),
            Self::DeltaNet(_) => None,
        }
    }

    /// The earlier layer whose KV this mixer shares, if it has none of its own.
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
                // A rank may hold only some rows of `latent` and `k_rope`, yet caches all of both.
                let value_size = mixer.w_uv.shape.columns;
                let key_size = value_size + mixer.rope_size();
                let shape = KvShape { ty, heads: 1, key_size, value_size, values_in_keys: true };
                State { kind: CacheKind::Full, format: BlockFormat::Kv(shape) }
            }
            Self::DeltaNet(mixer) => {
                State { kind: CacheKind::Slot, format: BlockFormat::Recurrent(mixer.shape) }
            }
        }
    }

    /// Lists every matrix of the mixer.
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
                if let Some(lora) = &mixer.q_lora_a {
                    all.push(MatrixUse::once(&lora.down));
                }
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
