//! How a model's memory, time and traffic divide among the ranks of a tensor group.
//!
//! This is plain data, so that a planner can size any rank without the model's spec. Its figures may
//! come from a peer, so all sums saturate.

use covey_backend::{WeightShape, arithmetic::BLOCK};
use covey_formats::BlockType;
use covey_model::{
    LOGIT_ROWS, Rank, RankLimit, Recipients, Spec, Units, gather_row_bytes,
    spec::{Layer, MatrixCut},
};

/// A rank works on this many steps at once, so that one computes while the other's parts travel.
const RANK_PASSES: u64 = 2;

const F32_BYTES: u64 = size_of::<f32>() as u64;

/// How a model splits among ranks on one kind of device.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Split {
    /// How each layer splits.
    pub layers: Vec<LayerSplit>,
    /// How the LM head splits, with its logits and the sampler.
    pub head: LayerSplit,
    /// How the MTP head splits. It is empty if the model has none.
    pub mtp: LayerSplit,
    /// The most ranks that the model allows.
    pub limit: RankLimit,
    /// The buffers that a rank needs beyond those of a whole stage.
    pub scratch_bytes: u64,
    /// No part of a gather is larger than this.
    pub largest_part_bytes: u64,
}

/// How one layer, or a head, splits among ranks.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LayerSplit {
    /// The resident bytes that every rank holds, whatever its share.
    pub replicated_bytes: u64,
    /// The bytes of weights that one token reads on every rank.
    pub replicated_read_bytes: u64,
    /// The weights that are cut.
    pub parts: Vec<SplitPart>,
    /// How the heads of the layer's state are cut.
    pub state: Units,
    /// The gathers that each step makes in the layer.
    pub gathers: Vec<GatherSize>,
}

/// Weights that are cut alike.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SplitPart {
    /// What is cut.
    pub units: Units,
    /// The resident bytes of one piece.
    pub piece_bytes: u64,
    /// The bytes of one piece that one token reads.
    pub piece_read_bytes: u64,
}

/// The traffic of one gather.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GatherSize {
    /// The size of all ranks' parts together, for one token.
    pub row_bytes: u64,
    /// Which ranks the parts go to.
    pub recipients: Recipients,
}

/// The buffers of a whole stage, which a rank needs too.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PassBytes {
    /// The most tokens in one step.
    pub max_rows: usize,
    /// What one pass takes in the layers.
    pub layers: u64,
    /// What it takes in the LM head, with the head's norm.
    pub head: u64,
    /// What it takes in the MTP head, with that head's norms.
    pub mtp: u64,
}

impl Split {
    /// Describes a model on a device that keeps each weight in `weight_bytes`.
    pub(crate) fn new(
        spec: &Spec,
        pass: PassBytes,
        weight_bytes: &dyn Fn(WeightShape) -> u64,
    ) -> Self {
        let to_all = |row_bytes| GatherSize { row_bytes, recipients: Recipients::All };
        let of_layer = |layer: &Layer| {
            let mut split = LayerSplit {
                replicated_bytes: layer.vector_bytes,
                state: layer.mixer.state_units(),
                gathers: gather_row_bytes(layer).into_iter().map(to_all).collect(),
                ..LayerSplit::default()
            };
            for cut in layer.cuts() {
                split.add(&cut, weight_bytes);
            }
            split
        };
        let layers: Vec<_> = spec.layers.iter().map(of_layer).collect();

        let row_bytes = spec.vocabulary_size() as u64 * F32_BYTES;
        let logit_bytes = LOGIT_ROWS.min(pass.max_rows) as u64 * row_bytes;
        let mut head = LayerSplit {
            replicated_bytes: RANK_PASSES * (pass.head + logit_bytes),
            gathers: vec![GatherSize { row_bytes, recipients: Recipients::First }],
            ..LayerSplit::default()
        };
        head.add(&spec.head.output.cut(), weight_bytes);

        let mtp = spec.mtp.as_deref().map_or_else(LayerSplit::default, |mtp| {
            let mut split = of_layer(&mtp.layer);
            split.replicated_bytes += RANK_PASSES * pass.mtp;
            split.gathers.insert(0, to_all(spec.hidden_size() as u64 * F32_BYTES));
            split.add(&mtp.eh_proj.cut(), weight_bytes);
            split
        });

        // Shared KV that crosses a cut is gathered too, and is narrower than all that crosses.
        let gathers = layers.iter().chain([&mtp]).flat_map(|layer| &layer.gathers);
        let widest = gathers.map(|gather| gather.row_bytes).max().unwrap_or(0);
        let part_bytes = pass.max_rows as u64 * widest.max(spec.cut_width() as u64 * F32_BYTES);
        Self {
            limit: spec.max_ranks(),
            // Each pass has its own part, and may have the others' waiting to be taken in.
            scratch_bytes: (RANK_PASSES - 1) * pass.layers + RANK_PASSES * 2 * part_bytes,
            largest_part_bytes: part_bytes.max(logit_bytes),
            layers,
            head,
            mtp,
        }
    }
}

impl LayerSplit {
    fn add(&mut self, cut: &MatrixCut, weight_bytes: &dyn Fn(WeightShape) -> u64) {
        let &MatrixCut { ref matrix, units, piece_rows, held, read } = cut;
        let shape = matrix.shape;
        let of_piece = |bytes: u64| (bytes * piece_rows as u64).div_ceil(shape.rows as u64);
        let piece_bytes = of_piece(weight_bytes(shape)) * held as u64;
        let piece_read_bytes = of_piece(matrix.file_bytes()) * read as u64;
        if units.pieces() == 1 {
            self.replicated_bytes += piece_bytes;
            self.replicated_read_bytes += piece_read_bytes;
            return;
        }
        // A rank's rows are rounded up to whole pages, as the least weight is, and perhaps to panels.
        let rounding = if piece_rows.is_multiple_of(BLOCK) {
            WeightShape { ty: BlockType::F32, rows: 1, columns: 1 }
        } else {
            WeightShape { rows: 1, ..shape }
        };
        self.replicated_bytes += weight_bytes(rounding) * held as u64;
        match self.parts.iter_mut().find(|part| part.units == units) {
            Some(part) => {
                part.piece_bytes += piece_bytes;
                part.piece_read_bytes += piece_read_bytes;
            }
            None => self.parts.push(SplitPart { units, piece_bytes, piece_read_bytes }),
        }
    }

    /// The most bytes that a rank keeps resident, without its KV.
    pub fn bytes(&self, rank: &Rank) -> u64 {
        let held =
            |part: &SplitPart| part.piece_bytes.saturating_mul(held_pieces(part.units, rank));
        self.parts.iter().map(held).fold(self.replicated_bytes, u64::saturating_add)
    }

    /// The fraction of the whole's time that a rank takes, without its gathers. Work that ranks
    /// repeat counts for each, so the fractions may sum to more than 1.
    pub fn time_share(&self, rank: &Rank) -> f64 {
        let mut own = self.replicated_read_bytes as f64;
        let mut whole = own;
        for part in &self.parts {
            own += part.piece_read_bytes as f64 * held_pieces(part.units, rank) as f64;
            whole += part.piece_read_bytes as f64 * part.units.pieces() as f64;
        }
        if whole > 0.0 { own / whole } else { fraction_of(rank) }
    }

    /// A rank's part of any amount of the layer's state, such as a block or a token's KV.
    pub fn state_bytes(&self, rank: &Rank, whole_bytes: u64) -> u64 {
        let own = u128::from(whole_bytes) * u128::from(held_pieces(self.state, rank));
        own.div_ceil(self.state.pieces() as u128) as u64
    }
}

impl GatherSize {
    /// About the bytes that a rank sends for one token, to all of its recipients together.
    pub fn sent_bytes(&self, rank: &Rank) -> u64 {
        let recipients = match self.recipients {
            Recipients::All => rank.count() - 1,
            Recipients::First => usize::from(rank.index() > 0),
        };
        self.part_bytes(rank).saturating_mul(recipients as u64)
    }

    /// About the bytes that a rank receives for one token.
    pub fn received_bytes(&self, rank: &Rank) -> u64 {
        let is_recipient = self.recipients == Recipients::All || rank.index() == 0;
        if is_recipient { self.row_bytes.saturating_sub(self.part_bytes(rank)) } else { 0 }
    }

    fn part_bytes(&self, rank: &Rank) -> u64 {
        (self.row_bytes as f64 * fraction_of(rank)).round() as u64
    }
}

fn held_pieces(units: Units, rank: &Rank) -> u64 {
    units.held(rank).len() as u64
}

/// A rank's share, as a fraction of its group's.
fn fraction_of(rank: &Rank) -> f64 {
    let weights = rank.shares().weights();
    f64::from(weights[rank.index()]) / weights.iter().map(|&weight| f64::from(weight)).sum::<f64>()
}

#[cfg(test)]
mod tests {
    use covey_backend::{Backend, KvType};
    use covey_cpu::{Cpu, Isa};
    use covey_formats::TensorSource;
    use covey_model::{Shares, Synthetic, spec::MatrixUse, synthetic};

    use super::*;
    use crate::{CpuDevice, Device};

    /// The bytes that a rank's weights of a layer take once they are loaded.
    fn loaded_bytes(cpu: &CpuDevice, own: &Layer) -> u64 {
        let bytes = |usage: &MatrixUse<'_>| {
            cpu.backend().weight_bytes(usage.matrix.shape).unwrap() * usage.held as u64
        };
        own.matrices().iter().map(bytes).sum::<u64>() + own.vector_bytes
    }

    #[test]
    fn a_rank_of_any_family_fits_its_footprint_and_has_the_stated_part_of_the_kv() {
        let cpu = CpuDevice::new(Cpu::new(1, Isa::best()).unwrap());
        for recipe in Synthetic::every_family() {
            let name = recipe.family.model_type;
            let recipe = Synthetic { hidden_size: 960, heads: 60, kv_heads: 4, ..recipe };
            let spec = Spec::from_header(&recipe.header().unwrap()).unwrap();
            let split = cpu.footprint(&spec, 64).unwrap().split.unwrap();
            for rank in Shares::new(vec![7, 1, 30, 4, 9]).unwrap().ranks() {
                let share = spec.shard(&rank);
                for ((own, whole), layer) in
                    share.layers.iter().zip(&spec.layers).zip(&split.layers)
                {
                    assert!(loaded_bytes(&cpu, own) <= layer.bytes(&rank), "{name}");
                    let state_bytes = |layer: &Layer| -> u64 {
                        layer
                            .own_states(KvType::F16)
                            .map(|state| state.portable_bytes() as u64)
                            .sum()
                    };
                    assert_eq!(
                        layer.state_bytes(&rank, state_bytes(whole)),
                        state_bytes(own),
                        "{name}"
                    );
                }
            }
        }
    }

    #[test]
    fn a_rank_of_a_real_model_takes_little_more_than_its_share_and_sends_int8_where_it_can() {
        let cpu = CpuDevice::new(Cpu::new(1, Isa::best()).unwrap());
        let model = synthetic::random(synthetic::llama_8b(), BlockType::Q4_0.into()).unwrap();
        let spec = Spec::from_header(model.header()).unwrap();
        let whole = cpu.footprint(&spec, 64).unwrap();
        let layer = &whole.split.as_ref().unwrap().layers[0];
        for rank in Shares::new(vec![2, 3, 3]).unwrap().ranks() {
            let bytes = whole.of_rank(&rank).unwrap().layers[0].total_bytes() as f64;
            let loaded = loaded_bytes(&cpu, &spec.shard(&rank).layers[0]) as f64;
            let share = fraction_of(&rank) * whole.layers[0].total_bytes() as f64;
            assert!(bytes < 1.01 * loaded && bytes < 1.02 * share);
            assert!((layer.time_share(&rank) - fraction_of(&rank)).abs() < 0.01);
        }
        let row_bytes: Vec<_> = layer.gathers.iter().map(|gather| gather.row_bytes).collect();
        assert_eq!(row_bytes, [4096 / 32 * 36, 4096 * 4, 14_336 / 32 * 36, 4096 * 4]);
    }
}
