//! What users are told of a KV type that packs.

use std::collections::BTreeMap;

use covey_backend::{Codec, KvType};
use covey_model::{Spec, spec::Layer};
use covey_proto::{Failure, FailureKind};

/// The types that a plan may suggest.
const SUGGESTED: [Codec; 2] = [Codec::Q8_0, Codec::Kvarn(4)];

/// A note for each reason that keeps some layers from packing.
///
/// # Errors
///
/// `Invalid` if the type packs and no layer can.
pub fn kv_notes(spec: &Spec, ty: KvType) -> Result<Vec<String>, Failure> {
    let (mut reasons, mut is_used) = (BTreeMap::<_, usize>::new(), false);
    let owners = spec.layers.iter().filter(|layer| layer.mixer.kv_source().is_none());
    for packing in owners.filter_map(|layer| layer.mixer.packing(ty)) {
        match packing {
            Ok(_) => is_used = true,
            Err(reason) => *reasons.entry(reason).or_default() += 1,
        }
    }
    if let Some(reason) = reasons.keys().next().filter(|_| !is_used) {
        let message = format!("no layer of this model can use --kv-type {ty}: {reason}; use f16");
        return Err(Failure::new(FailureKind::Invalid, message));
    }
    let note =
        |(reason, count)| format!("{count} of its layers use f16 in place of {ty}: {reason}");
    Ok(reasons.into_iter().map(note).collect())
}

/// A layer's bytes a token under each suggested type that it can use.
pub(super) fn packed_sizes(layer: &Layer) -> impl Iterator<Item = (String, u64)> {
    SUGGESTED.into_iter().filter_map(|codec| {
        let state = layer.own_state(KvType::Packed([codec; 2])).filter(|it| it.tail_bytes() > 0)?;
        Some((codec.to_string(), state.bytes_per_token()))
    })
}
