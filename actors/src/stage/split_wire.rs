//! Converts the description of how a model splits between ranks to its wire form and back.

use covey_device::{GatherSize, LayerSplit, Split, SplitPart};
use covey_model::{MAX_RANKS, RankLimit, RankLimitReason, Recipients, Units};
use covey_proto::peer::{self, tensor_split::LimitReason};

/// No layer has nearly this many parts or gathers.
const MAX_ENTRIES: usize = 64;

/// No size in a layer is nearly this large, and sums of sizes below it do not overflow.
const MAX_BYTES: u64 = 1 << 44;

pub(super) fn to_wire(split: &Split) -> peer::TensorSplit {
    let reason = match split.limit.reason {
        RankLimitReason::GroupSize => LimitReason::GroupSize,
        RankLimitReason::Rows => LimitReason::Rows,
        RankLimitReason::SharedKvHeads => LimitReason::SharedKvHeads,
    };
    peer::TensorSplit {
        layers: split.layers.iter().map(layer_to_wire).collect(),
        head: Some(layer_to_wire(&split.head)),
        mtp: (split.mtp != LayerSplit::default()).then(|| layer_to_wire(&split.mtp)),
        max_ranks: split.limit.ranks as u32,
        limit_reason: reason.into(),
        scratch_bytes: split.scratch_bytes,
        largest_part_bytes: split.largest_part_bytes,
    }
}

/// Reads what a peer says of how a model of `layer_count` layers splits. There is no answer if that
/// makes no sense.
pub fn split_from_wire(split: &peer::TensorSplit, layer_count: usize) -> Option<Split> {
    let ranks = split.max_ranks as usize;
    if split.layers.len() != layer_count
        || !(1..=MAX_RANKS).contains(&ranks)
        || split.scratch_bytes > MAX_BYTES
    {
        return None;
    }
    let reason = match split.limit_reason() {
        LimitReason::GroupSize => RankLimitReason::GroupSize,
        LimitReason::Rows => RankLimitReason::Rows,
        LimitReason::SharedKvHeads => RankLimitReason::SharedKvHeads,
    };
    Some(Split {
        layers: split.layers.iter().map(layer_from_wire).collect::<Option<_>>()?,
        head: layer_from_wire(split.head.as_ref()?)?,
        mtp: split.mtp.as_ref().map_or(Some(LayerSplit::default()), layer_from_wire)?,
        limit: RankLimit { ranks, reason },
        scratch_bytes: split.scratch_bytes,
        largest_part_bytes: split.largest_part_bytes,
    })
}

fn layer_to_wire(layer: &LayerSplit) -> peer::LayerSplit {
    let units = |Units { count, group }| Some(peer::SplitUnits { count, group });
    let part = |part: &SplitPart| peer::SplitPart {
        units: units(part.units),
        piece_bytes: part.piece_bytes,
        piece_read_bytes: part.piece_read_bytes,
    };
    let gather = |gather: &GatherSize| peer::GatherSize {
        row_bytes: gather.row_bytes,
        is_to_first: matches!(gather.recipients, Recipients::First),
    };
    peer::LayerSplit {
        replicated_bytes: layer.replicated_bytes,
        replicated_read_bytes: layer.replicated_read_bytes,
        parts: layer.parts.iter().map(part).collect(),
        state: units(layer.state),
        gathers: layer.gathers.iter().map(gather).collect(),
    }
}

fn layer_from_wire(layer: &peer::LayerSplit) -> Option<LayerSplit> {
    let units = |peer::SplitUnits { count, group }| Units { count, group };
    let part = |&peer::SplitPart { units: cut, piece_bytes, piece_read_bytes }| {
        let units = units(cut?);
        let bytes = piece_bytes.max(piece_read_bytes).saturating_mul(units.count.into());
        (bytes <= MAX_BYTES).then_some(SplitPart { units, piece_bytes, piece_read_bytes })
    };
    let gather = |&peer::GatherSize { row_bytes, is_to_first }| {
        let recipients = if is_to_first { Recipients::First } else { Recipients::All };
        (row_bytes <= MAX_BYTES).then_some(GatherSize { row_bytes, recipients })
    };
    if layer.parts.len().max(layer.gathers.len()) > MAX_ENTRIES
        || layer.replicated_bytes.max(layer.replicated_read_bytes) > MAX_BYTES
    {
        return None;
    }
    Some(LayerSplit {
        replicated_bytes: layer.replicated_bytes,
        replicated_read_bytes: layer.replicated_read_bytes,
        parts: layer.parts.iter().map(part).collect::<Option<_>>()?,
        state: units(layer.state.unwrap_or_default()),
        gathers: layer.gathers.iter().map(gather).collect::<Option<_>>()?,
    })
}

#[cfg(test)]
mod tests {
    use covey_cpu::{Cpu, Isa};
    use covey_device::{CpuDevice, Device};
    use covey_model::{Spec, Synthetic};

    use super::*;

    #[test]
    fn every_family_s_split_comes_back_whole_and_nonsense_does_not() {
        let cpu = CpuDevice::new(Cpu::new(1, Isa::best()).unwrap());
        for recipe in Synthetic::every_family() {
            let spec = Spec::from_header(&recipe.header().unwrap()).unwrap();
            let layers = spec.layers.len();
            let split = cpu.footprint(&spec, 64).unwrap().split.unwrap();
            let wire = to_wire(&split);
            assert_eq!(split_from_wire(&wire, layers), Some(split), "{}", recipe.family.model_type);

            let faults: [fn(&mut peer::TensorSplit); 5] = [
                |wire| drop(wire.layers.pop()),
                |wire| wire.head = None,
                |wire| wire.max_ranks = 0,
                |wire| wire.layers[0].parts[0].piece_bytes = u64::MAX,
                |wire| wire.layers[0].gathers[0].row_bytes = u64::MAX,
            ];
            for fault in faults {
                let mut broken = wire.clone();
                fault(&mut broken);
                assert_eq!(split_from_wire(&broken, layers), None);
            }
        }
    }
}
