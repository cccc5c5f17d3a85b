//! Reads `--kv-type`, and says what a packed type would do to a model.

use std::collections::BTreeMap;

use covey_backend::{Codec, KvType};
use covey_model::{Spec, spec::Layer};
use covey_proto::{Failure, FailureKind};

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

/// Lists a layer's KV bytes for each token, under each suggested type that the layer can use.
pub(super) fn packed_sizes(layer: &Layer) -> impl Iterator<Item = (String, u64)> {
    SUGGESTED_KV_TYPES.into_iter().filter_map(|kv_type| {
        let state = layer.own_state(kv_type).filter(|state| state.tail_bytes() > 0)?;
        Some((kv_type.to_string(), state.bytes_per_token()))
    })
}
