//! Reads `--kv-type`, and says what a packed type would do to a model.

use std::collections::BTreeMap;

use covey_backend::{Codec, KvType};
use covey_model::{
    Spec,
    spec::{BlockFormat, Layer, State},
};
use covey_proto::{
    Failure, FailureKind,
    peer::{StateSize, StateSizes},
};

use crate::kv;

/// The packed types that the planner may suggest when a context does not fit.
pub(super) const SUGGESTED_KV_TYPES: [KvType; 2] =
    [KvType::Packed([Codec::Q8_0; 2]), KvType::Packed([Codec::Kvarn(4); 2])];

/// Reads the name of a KV type. An empty name means the default, which is f16.
pub(super) fn parse_kv_type(name: &str) -> Result<KvType, Failure> {
    if name.is_empty() {
        return Ok(KvType::F16);
    }
    name.parse().map_err(|error| Failure::new(FailureKind::Invalid, error))
}

/// Returns a note for the user on each reason that keeps some layers from packing their KV.
///
/// # Errors
///
/// `Invalid` if the type is a packed one and no layer can use it.
pub fn kv_notes(spec: &Spec, kv_type: KvType) -> Result<Vec<String>, Failure> {
    let mut layers_by_reason = BTreeMap::<_, usize>::new();
    let mut is_used = false;
    let owners = spec.layers.iter().filter(|layer| layer.mixer.kv_source().is_none());
    for packing in owners.filter_map(|layer| layer.mixer.packing(kv_type)) {
        match packing {
            Ok(_) => is_used = true,
            Err(reason) => *layers_by_reason.entry(reason).or_default() += 1,
        }
    }
    if !is_used && let Some(reason) = layers_by_reason.keys().next() {
        let message =
            format!("no layer of this model can use --kv-type {kv_type}: {reason}; use f16");
        return Err(Failure::new(FailureKind::Invalid, message));
    }
    let note =
        |(reason, count)| format!("{count} of its layers use f16 in place of {kv_type}: {reason}");
    Ok(layers_by_reason.into_iter().map(note).collect())
}

/// Lists a layer's states under each suggested type that the layer can use.
pub(super) fn packed_states(layer: &Layer) -> impl Iterator<Item = (String, StateSizes)> {
    SUGGESTED_KV_TYPES.into_iter().filter_map(|kv_type| {
        let is_packed = |state: State| matches!(state.format, BlockFormat::Packed(_));
        let states = state_sizes(layer.own_states(kv_type));
        layer
            .own_states(kv_type)
            .any(is_packed)
            .then(|| (kv_type.to_string(), StateSizes { states }))
    })
}

/// The sizes of some states, as a profile reports them.
pub(super) fn state_sizes(states: impl IntoIterator<Item = State>) -> Vec<StateSize> {
    states.into_iter().map(|state| kv::wire::wire_state_size(state.size())).collect()
}
