//! What the planner knows of a model, whichever device runs it.

use covey_cache::StateSize;

/// The model to place. Its sizes and times belong to each [`Device`](crate::Device).
#[derive(Clone, Debug, Default)]
pub struct Model {
    /// Its layers, in order. There is at least one.
    pub layers: Vec<Layer>,
    /// The cache states of its multi-token prediction (MTP) head, if it has such a head.
    pub mtp_states: Option<Vec<StateSize>>,
    /// The packed KV types that the planner may suggest when a context does not fit.
    pub packed_kv_types: Vec<PackedKvType>,
    /// The context that the model was trained on, in tokens. It is positive.
    pub trained_context: u32,
    /// The size of one token's activations between two stages.
    pub activation_bytes: u64,
    /// The size of one routed expert's result for one token.
    pub expert_row_bytes: u64,
    /// How often each routed expert has been selected, layer by layer. It may be empty.
    pub expert_selections: Vec<u64>,
}

/// One layer of a model.
#[derive(Clone, Debug, Default)]
pub struct Layer {
    /// What it keeps in the cache, under the KV type that the model is loaded with.
    pub states: Vec<StateSize>,
    /// Whether later layers read its KV, so that a later stage may need a copy.
    pub is_kv_source: bool,
    /// Its routed experts. A dense layer has none.
    pub experts: Option<RoutedExperts>,
}

/// The routed experts of one layer.
#[derive(Clone, Copy, Debug)]
pub struct RoutedExperts {
    /// How many the layer has. It is positive.
    pub count: u32,
    /// How many the router selects for each token. It is positive.
    pub top_k: u32,
    /// The share of the layer's time that they take, from 0 to 1.
    pub time_share: f64,
}

/// A KV type that takes less memory than the one that the model is loaded with.
#[derive(Clone, Debug)]
pub struct PackedKvType {
    /// What each layer would keep in the cache under this type.
    pub layer_states: Vec<Vec<StateSize>>,
}

impl Model {
    /// Says whether any layer has routed experts.
    pub fn has_experts(&self) -> bool {
        self.layers.iter().any(|layer| layer.experts.is_some())
    }
}
