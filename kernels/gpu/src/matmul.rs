//! Matrix products with one weight, or with the experts that each row has selected.
//!
//! A *slot* is a row of output: a token, or one of its choices.

use std::sync::Arc;

use covey_backend::{Combine, FeedForward, Projection};

use crate::buffer::Buffer;
use crate::command::{Cost, Dispatch, params};
use crate::device::Allocation;
use crate::format::QUAD_BYTES;
use crate::kernel::{
    Accumulation, EXPERT_TILE_SLOTS, Kernel, MIN_TEAM, OUTPUTS, PRODUCT_THREADS, TEAM_ROWS,
    TILE_ROWS,
};
use crate::prepared::Input;
use crate::recorder::Recorder;
use crate::weight::Weight;

/// The matrix-vector kernel multiplies this many tokens by each block that it reads, unless there
/// is only one token.
const BATCH_SLOTS: usize = 8;
/// With more tokens than this, tiles are faster than passes of the matrix-vector kernel.
const MAX_VECTOR_TOKENS: usize = 2 * BATCH_SLOTS;
/// The number of slots in a tile of a dense product.
const TILE_SLOTS: usize = 64;
/// Up to this many slots for each expert, each slot reads its expert for itself.
const MAX_VECTOR_SLOTS_PER_EXPERT: usize = 4;
/// Teams of the matrix-vector kernel grow until a dispatch has this many threads, which fill a
/// large GPU.
const WANTED_THREADS: usize = 1 << 17;

/// The buffers between the dispatches of an MLP.
#[derive(Default)]
pub(crate) struct Scratch {
    groups: Buffer,
    gates: Buffer,
    ups: Buffer,
}

/// The routes that say which weight each slot takes.
#[derive(Clone, Copy)]
pub(crate) struct Routing<'a> {
    pub choices: &'a Buffer,
    pub top_k: usize,
}

/// How the slots of a product are shared among workgroups.
#[derive(Clone, Copy)]
struct Slots<'a> {
    count: usize,
    /// The number of slots that read each row of the input.
    per_input: usize,
    is_tiled: bool,
    /// The most slots that a workgroup takes.
    per_workgroup: usize,
    /// The number of workgroups that all the slots take.
    workgroups: usize,
    /// The routes or, for tiles, the slots grouped by expert.
    routing: Option<&'a Buffer>,
}

/// One projection: its weight (or that of each expert that is on this device), and where its result
/// goes.
struct Target<'a> {
    weights: &'a [Option<&'a Weight>],
    /// One of the weights, which all have one type and shape.
    first: &'a Weight,
    output: &'a Buffer,
    combine: Combine,
}

/// What a dispatch reads of one chunk: each weight's `Piece` there, target by target.
struct ChunkTable<'a> {
    chunk: &'a Arc<Allocation>,
    pieces: Vec<[u32; 3]>,
}

impl Slots<'_> {
    fn dense(count: usize) -> Self {
        let is_tiled = count > MAX_VECTOR_TOKENS;
        let per_workgroup = match count {
            _ if is_tiled => TILE_SLOTS,
            1 => 1,
            _ => BATCH_SLOTS,
        };
        let workgroups = count.div_ceil(per_workgroup);
        Self { count, per_input: 1, is_tiled, per_workgroup, workgroups, routing: None }
    }
}

impl Recorder {
    pub fn matmul(&mut self, input: &Buffer, projections: &mut [Projection<'_, Weight, Buffer>]) {
        for Projection { weight, combine, output } in projections.iter_mut() {
            self.prepare_output(*combine, output, input.rows, weight.shape.rows);
        }
        let weights: Vec<_> =
            projections.iter().map(|projection| [Some(projection.weight)]).collect();
        let targets = projections.iter().zip(&weights).map(|(projection, weights)| Target {
            weights,
            first: projection.weight,
            output: projection.output,
            combine: projection.combine,
        });
        self.multiply(Input::plain(input), &targets.collect::<Vec<_>>(), Slots::dense(input.rows));
    }

    /// Runs each slot through its MLP. A slot whose MLP is absent gets no result.
    pub fn feed_forward(
        &mut self,
        Scratch { groups, gates, ups }: &mut Scratch,
        input: &Buffer,
        mlps: &[Option<&FeedForward<Weight>>],
        routing: Option<Routing<'_>>,
        combine: Combine,
        output: &mut Buffer,
    ) {
        let Some(&first) = mlps.iter().flatten().next() else {
            return;
        };
        let slots = match routing {
            Some(routing) => self.group(routing, mlps.len(), groups),
            None => Slots::dense(input.rows),
        };
        let all = |part: fn(&FeedForward<Weight>) -> &Weight| -> Vec<_> {
            mlps.iter().map(|mlp| mlp.map(part)).collect()
        };
        self.reshape(gates, slots.count, first.gate.shape.rows);
        self.reshape(ups, slots.count, first.up.shape.rows);
        self.prepare_output(combine, output, slots.count, first.down.shape.rows);

        let gate = Target {
            weights: &all(|mlp| &mlp.gate),
            first: &first.gate,
            output: gates,
            combine: Combine::Replace,
        };
        let up = Target { weights: &all(|mlp| &mlp.up), first: &first.up, output: ups, ..gate };
        self.multiply(Input::plain(input), &[gate, up], slots);

        let inner = Input { values: ups, gates: Some((gates, first.activation)) };
        let down = Target { weights: &all(|mlp| &mlp.down), first: &first.down, output, combine };
        self.multiply(inner, &[down], Slots { per_input: 1, ..slots });
    }

    /// Sorts the slots into tiles of one expert each, if there are enough of them for that to pay.
    fn group<'a>(
        &mut self,
        Routing { choices, top_k }: Routing<'a>,
        experts: usize,
        groups: &'a mut Buffer,
    ) -> Slots<'a> {
        let count = choices.rows * top_k;
        let alone = Slots {
            count,
            per_input: top_k,
            is_tiled: false,
            per_workgroup: 1,
            workgroups: count,
            routing: Some(choices),
        };
        if count <= MAX_VECTOR_SLOTS_PER_EXPERT * experts {
            return alone;
        }
        let tiles = count / EXPERT_TILE_SLOTS + experts;
        self.reshape(groups, 1, count + 3 * tiles);
        self.by_rows(Kernel::GroupByExpert, [choices], groups, 1, params![count, experts, tiles]);
        Slots {
            is_tiled: true,
            per_workgroup: EXPERT_TILE_SLOTS,
            workgroups: tiles,
            routing: Some(groups),
            ..alone
        }
    }

    /// Multiplies the input by each target. Neighbouring targets of one type share their
    /// dispatches, of which there is one for each chunk that their weights lie in.
    fn multiply(&mut self, input: Input<'_>, targets: &[Target<'_>], slots: Slots<'_>) {
        let can_follow = |before: &Target<'_>, next: &Target<'_>| {
            before.first.shape.ty == next.first.shape.ty && matches!(next.combine, Combine::Replace)
        };
        for shared in targets.chunk_by(can_follow).flat_map(|alike| alike.chunks(OUTPUTS)) {
            let fits = |target: &Target<'_>| target.first.shape.columns == input.values.columns;
            assert!(shared.iter().all(fits), "the input fits the weight");
            let prepared = self.prepare(input, shared[0].first.format);
            for table in tables_by_chunk(shared) {
                self.multiply_chunk(prepared.as_ref(), shared, &table, slots);
            }
        }
    }

    fn multiply_chunk(
        &mut self,
        prepared: Option<&Arc<Allocation>>,
        targets: &[Target<'_>],
        table: &ChunkTable<'_>,
        slots: Slots<'_>,
    ) {
        let weight = targets[0].first;
        let weights = targets[0].weights.len();
        let piece_rows = table.pieces.iter().map(|&[.., rows]| rows as usize);
        let max_rows = piece_rows.clone().max().unwrap_or(0);
        // A slot takes one of the weights, so this is what it reads of the chunk on average.
        let mean_rows = piece_rows.sum::<usize>().div_ceil(weights);
        let blocks = weight.format.blocks(weight.shape.columns);

        let ty = weight.shape.ty;
        let per_workgroup = slots.per_workgroup;
        let team = team_size(mean_rows * slots.workgroups * per_workgroup, blocks);
        let (kernel, workgroup_rows) = if slots.is_tiled {
            (Kernel::MatMul { ty, slots: per_workgroup }, TILE_ROWS)
        } else {
            (Kernel::MatVec { ty, slots: per_workgroup }, TEAM_ROWS * PRODUCT_THREADS / team)
        };
        let Accumulation { adds, scale } = targets[0].combine.into();
        let target = |index: usize| targets.get(index).unwrap_or(&targets[0]);
        let outputs: [_; OUTPUTS] = std::array::from_fn(|index| target(index).output);
        let pieces = self.table(table.pieces.as_flattened());
        self.dispatch(Dispatch {
            kernel,
            inputs: &[Some(table.chunk), prepared, slots.routing.and_then(Buffer::memory)],
            outputs: &outputs.map(Buffer::memory),
            params: params![
                pieces,
                weights,
                slots.routing.is_some(),
                blocks,
                weight.row_quads(),
                slots.count,
                slots.per_input,
                adds,
                scale,
                team.ilog2(),
                outputs[0].columns,
                outputs[1].columns,
                outputs[2].columns,
            ],
            workgroups: [max_rows.div_ceil(workgroup_rows), slots.workgroups, targets.len()],
            cost: Cost {
                bytes: mean_rows * weight.row_quads() * QUAD_BYTES * weights.min(slots.count),
                multiplications: mean_rows * weight.shape.columns * slots.count,
            },
        });
    }
}

/// Returns the number of threads that share four rows in the matrix-vector kernel, when it computes
/// this many values in all.
fn team_size(values: usize, blocks: usize) -> usize {
    let wanted = (WANTED_THREADS * TEAM_ROWS).div_ceil(values.max(1));
    wanted.min(blocks).next_power_of_two().clamp(MIN_TEAM, PRODUCT_THREADS)
}

/// Makes a table for each chunk that holds some of the targets' weights.
fn tables_by_chunk<'a>(targets: &[Target<'a>]) -> Vec<ChunkTable<'a>> {
    let weights = targets.iter().flat_map(|target| target.weights);
    let count = weights.clone().count();
    let mut tables = Vec::<ChunkTable<'_>>::new();
    for (index, weight) in weights.enumerate() {
        for piece in weight.iter().flat_map(|weight| &weight.pieces) {
            let known = tables.iter().rposition(|table| Arc::ptr_eq(table.chunk, &piece.chunk));
            let at = known.unwrap_or_else(|| {
                tables.push(ChunkTable { chunk: &piece.chunk, pieces: vec![[0; 3]; count] });
                tables.len() - 1
            });
            let entry = [piece.first_quad, piece.rows.start, piece.rows.len()];
            tables[at].pieces[index] = entry.map(|value| value as u32);
        }
    }
    tables
}
