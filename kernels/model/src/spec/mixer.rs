//! How a token sees the ones before it, and what must be remembered for that.

use covey_backend::{Attention, DeltaShape, KvFloat, KvShape, KvType, PAGE_TOKENS, PackedShape};
use covey_formats::TensorInfo;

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

/// What a mixer remembers of a sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Keys and values, in pages.
    Paged {
        /// Of one token.
        shape: KvShape,
        /// Present if only the last so many tokens are needed.
        window: Option<usize>,
        /// Present if its pages are packed. Those of `shape` are then only its exact tail.
        packed: Option<PackedShape>,
    },
    /// One slot.
    Recurrent(DeltaShape),
}

/// How much state a stage has room for. Ids are below these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pools {
    /// KV pages.
    pub pages: usize,
    /// The pages of windowed layers. With none, those use `pages` as other layers do.
    pub window_pages: usize,
    /// The exact pages of layers that pack the rest.
    pub tail_pages: usize,
    /// The slots of recurrent layers.
    pub slots: usize,
}

impl State {
    /// One page or slot, in the form that every backend reads.
    pub fn unit_bytes(self) -> usize {
        match self {
            Self::Paged { packed: Some(shape), .. } => shape.page_bytes() as usize,
            Self::Paged { shape, .. } => shape.page_bytes() as usize,
            Self::Recurrent(shape) => shape.state_len() * size_of::<f32>(),
        }
    }

    /// One page of its exact tail; 0 if it has none.
    pub fn tail_bytes(self) -> usize {
        match self {
            Self::Paged { shape, packed: Some(_), .. } => shape.page_bytes() as usize,
            _ => 0,
        }
    }

    /// How much it grows with each token that it holds.
    pub fn bytes_per_token(self) -> u64 {
        match self {
            Self::Paged { .. } => self.unit_bytes().div_ceil(PAGE_TOKENS) as u64,
            Self::Recurrent(_) => 0,
        }
    }

    /// Whether it is in the pages that windowed layers have to themselves.
    pub fn is_in_window_pages(self, pools: Pools) -> bool {
        matches!(self, Self::Paged { window: Some(_), .. }) && pools.window_pages > 0
    }

    /// How many pages or slots it has.
    pub fn units(self, pools: Pools) -> usize {
        match self {
            Self::Paged { .. } if self.is_in_window_pages(pools) => pools.window_pages,
            Self::Paged { .. } => pools.pages,
            Self::Recurrent(_) => pools.slots,
        }
    }

    /// The memory that it takes once all of those have been written.
    pub fn bytes(self, pools: Pools) -> u64 {
        let unit = match self {
            Self::Paged { .. } => self.unit_bytes() as u64,
            Self::Recurrent(shape) => shape.slot_bytes(),
        };
        let tail = (self.tail_bytes() as u64).saturating_mul(pools.tail_pages as u64);
        unit.saturating_mul(self.units(pools) as u64).saturating_add(tail)
    }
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

    /// The state that it reads.
    pub fn state(&self, ty: KvType) -> State {
        match self.exact_state(ty.float()) {
            State::Paged { shape, window, .. } => {
                State::Paged { shape, window, packed: self.packing(ty).and_then(Result::ok) }
            }
            recurrent => recurrent,
        }
    }

    /// If the type packs and the layer has pages: their shape, or why they stay f16.
    pub fn packing(&self, ty: KvType) -> Option<Result<PackedShape, &'static str>> {
        match (self.exact_state(ty.float()), ty) {
            (State::Paged { window: Some(window), .. }, KvType::Packed(_))
                if window <= 2 * PAGE_TOKENS =>
            {
                Some(Err("the window is no longer than the exact tail"))
            }
            (State::Paged { shape, .. }, KvType::Packed(codecs)) => {
                Some(PackedShape::new(shape, codecs))
            }
            _ => None,
        }
    }

    fn exact_state(&self, ty: KvFloat) -> State {
        match self {
            Self::GroupedQuery(mixer) => {
                let GroupedQuery { kv_heads: heads, head_size: size, attention, .. } = **mixer;
                let shape =
                    KvShape { ty, heads, key_size: size, value_size: size, values_in_keys: false };
                State::Paged { shape, window: attention.window, packed: None }
            }
            Self::Latent(mixer) => {
                let value_size = mixer.latent.shape.rows;
                let key_size = value_size + mixer.k_rope.shape.rows;
                let shape = KvShape { ty, heads: 1, key_size, value_size, values_in_keys: true };
                State::Paged { shape, window: None, packed: None }
            }
            Self::DeltaNet(mixer) => State::Recurrent(mixer.shape),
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
