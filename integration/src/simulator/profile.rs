//! What every node says that the toy model would cost it.

use covey_proto::{
    PAGE_TOKENS,
    peer::{
        DeviceProfile, ExpertCosts, GatherSize, HeadCost, LayerCost, LayerProfile, LayerSplit,
        ModelProfile, ProfileReply, ProfileRequest, SplitPart, SplitUnits, StateSize, TensorSplit,
        profile_reply::Outcome,
    },
};

use super::model::{EXPERT_LAYERS, LAYER_EXPERTS, LAYERS, QUERY_HEADS, TOP_K, VOCABULARY};

pub const DIGEST: &[u8] = b"digest";

/// Every layer has this size, with its experts.
const LAYER_BYTES: u64 = 100 << 20;
const EXPERT_BYTES: u64 = 10 << 20;

/// Answers a request for a profile. Unless `lists_experts` is set, the planner takes the model for a
/// dense one, and so every expert stays with its layer. Unless `allows_ranks` is, it plans no tensor group.
pub fn profile(
    request: ProfileRequest,
    kv_bytes_per_token: u64,
    lists_experts: bool,
    allows_ranks: bool,
) -> ProfileReply {
    let block_bytes = kv_bytes_per_token * u64::from(PAGE_TOKENS);
    let states = vec![StateSize { block_bytes, ..StateSize::default() }];
    let cost = LayerCost {
        trunk_bytes: LAYER_BYTES,
        decode_us: 1000.0,
        prefill_us: 50.0,
        ..LayerCost::default()
    };
    let mut layers = vec![LayerProfile { states, ..LayerProfile::default() }; LAYERS];
    let mut costs = vec![cost; LAYERS];
    if lists_experts {
        for layer in EXPERT_LAYERS {
            layers[layer].experts = Some(ExpertCosts {
                count: LAYER_EXPERTS,
                chosen: TOP_K as u32,
                bytes: EXPERT_BYTES,
                time_share: 0.5,
            });
            costs[layer].expert_bytes = EXPERT_BYTES;
            costs[layer].trunk_bytes -= u64::from(LAYER_EXPERTS) * EXPERT_BYTES;
        }
    }
    let cpu = DeviceProfile {
        kind: "cpu".into(),
        label: "cpu".into(),
        name: "cpu".into(),
        has_expert_store: true,
        can_migrate_kv: true,
        layers: costs,
        split: allows_ranks.then(split),
        head: Some(HeadCost { us: 500.0, ..HeadCost::default() }),
        ..DeviceProfile::default()
    };
    let profile = ModelProfile {
        source: request.model_revision.and_then(|revision| revision.source),
        header_digest: DIGEST.into(),
        trained_context: 2048,
        vocabulary_size: VOCABULARY,
        hidden_size: 1024,
        layers,
        devices: vec![cpu],
        cut_bytes_per_token: 4096,
        disk_bytes_per_second: 1e9,
        ..ModelProfile::default()
    };
    ProfileReply { id: request.id, outcome: Some(Outcome::Profile(profile)) }
}

/// Every weight is divided by rows, and each layer and the LM head has one gather.
fn split() -> TensorSplit {
    const ROWS: u32 = 1024;
    let divided = |bytes: u64, is_to_first| {
        let piece_bytes = bytes / u64::from(ROWS);
        let units = Some(SplitUnits { count: ROWS, group: 1 });
        LayerSplit {
            parts: vec![SplitPart { units, piece_bytes, piece_read_bytes: piece_bytes }],
            state: Some(SplitUnits { count: QUERY_HEADS.count, group: QUERY_HEADS.group }),
            gathers: vec![GatherSize { row_bytes: 4096, is_to_first }],
            ..LayerSplit::default()
        }
    };
    TensorSplit {
        layers: vec![divided(LAYER_BYTES, false); LAYERS],
        head: Some(divided(ROWS.into(), true)),
        max_ranks: QUERY_HEADS.count,
        ..TensorSplit::default()
    }
}
