//! Products with one weight, or with the experts that each row has chosen.
//!
//! A *slot* is a row of output: a token, or one of its choices.

use std::sync::Arc;

use covey_backend::{Activation, Combine, FeedForward, Projection};

use crate::buffer::Buffer;
use crate::device::Block;
use crate::format::Format;
use crate::kernel::{FOLD, Kernel, TILE_ROWS, TILE_SLOTS, VECTOR_ROWS};
use crate::recorder::{Dispatch, Recorder, params};
use crate::rows::activation_words;
use crate::weight::Weight;

/// Up to this many slots for each weight, each slot reads the weight for itself.
const MOST_VECTOR_SLOTS: usize = 4;

/// Reading a weight takes about as long as this many multiplications.
const READ_WORK: usize = 16;

/// The buffers between the dispatches of one operation.
#[derive(Default)]
pub(crate) struct Scratch {
    prepared: Buffer,
    groups: Buffer,
    gates: Buffer,
    ups: Buffer,
}

/// The routes that say which weight each slot takes.
#[derive(Clone, Copy)]
pub(crate) struct Routing<'a> {
    pub choices: &'a Buffer,
    pub chosen: usize,
}

/// How the slots of a product are shared among workgroups.
#[derive(Clone, Copy)]
struct Slots<'a> {
    count: usize,
    per_input: usize,
    /// None for the vector kernel.
    tiles: Option<usize>,
    /// The routes, or for tiles their groups.
    routing: Option<&'a Buffer>,
}

/// Rows on their way into products.
struct Input<'a> {
    values: &'a Buffer,
    gates: Option<(&'a Buffer, Activation)>,
    prepared: &'a mut Buffer,
    /// Whether `prepared` has them as int8 or as floats, once it has.
    is_int8: Option<bool>,
}

impl<'a> Input<'a> {
    fn new(values: &'a Buffer, prepared: &'a mut Buffer) -> Self {
        Self { values, gates: None, prepared, is_int8: None }
    }
}

impl Slots<'_> {
    fn dense(count: usize) -> Self {
        let tiles = (count > MOST_VECTOR_SLOTS).then(|| count.div_ceil(TILE_SLOTS));
        Self { count, per_input: 1, tiles, routing: None }
    }
}

impl Recorder {
    pub fn matmul(
        &mut self,
        scratch: &mut Scratch,
        input: &Buffer,
        projections: &mut [Projection<'_, Weight, Buffer>],
    ) {
        let (slots, mut input) =
            (Slots::dense(input.rows), Input::new(input, &mut scratch.prepared));
        for Projection { weight, combine, output } in projections {
            self.multiply(&mut input, &[Some(*weight)], slots, *combine, output);
        }
    }

    /// Runs each slot through its network. Those whose network is absent get no result.
    pub fn feed_forward(
        &mut self,
        Scratch { prepared, groups, gates, ups }: &mut Scratch,
        input: &Buffer,
        (networks, routing): (&[Option<&FeedForward<Weight>>], Option<Routing<'_>>),
        combine: Combine,
        output: &mut Buffer,
    ) {
        let Some(&&FeedForward { activation, .. }) = networks.iter().flatten().next() else {
            return;
        };
        let slots = match routing {
            Some(routing) => self.group(routing, networks.len(), groups),
            None => Slots::dense(input.rows),
        };
        let all = |part: fn(&FeedForward<Weight>) -> &Weight| -> Vec<_> {
            networks.iter().map(|network| network.map(part)).collect()
        };
        let mut outer = Input::new(input, prepared);
        self.multiply(&mut outer, &all(|it| &it.gate), slots, Combine::Replace, gates);
        self.multiply(&mut outer, &all(|it| &it.up), slots, Combine::Replace, ups);
        let mut inner = Input { gates: Some((gates, activation)), ..Input::new(ups, prepared) };
        let slots = Slots { per_input: 1, ..slots };
        self.multiply(&mut inner, &all(|it| &it.down), slots, combine, output);
    }

    /// Sorts slots into tiles of one expert each, if they are enough for that to pay.
    fn group<'a>(
        &mut self,
        Routing { choices, chosen }: Routing<'a>,
        experts: usize,
        groups: &'a mut Buffer,
    ) -> Slots<'a> {
        let count = choices.rows * chosen;
        let slots = Slots { count, per_input: chosen, tiles: None, routing: Some(choices) };
        if count <= MOST_VECTOR_SLOTS * experts {
            return slots;
        }
        let tiles = count / TILE_SLOTS + experts;
        self.reshape(groups, 1, count + 3 * tiles);
        self.by_rows(Kernel::Group, ([choices], groups), 1, params![count, experts, tiles]);
        Slots { tiles: Some(tiles), routing: Some(groups), ..slots }
    }

    fn prepare(&mut self, input: &mut Input<'_>, format: Format) {
        let is_int8 = format.is_int8();
        if input.is_int8.replace(is_int8) == Some(is_int8) {
            return;
        }
        let (values, unread) = (input.values, Buffer::default());
        let (blocks, block_words) = (format.blocks(values.columns), if is_int8 { 12 } else { 8 });
        let (gates, (kind, limit, alpha)) = match input.gates {
            Some((gates, activation)) => (gates, activation_words(activation)),
            None => (&unread, Default::default()),
        };
        self.reshape(input.prepared, values.rows, blocks * block_words);
        let params = params![values.columns, blocks, kind, limit, alpha];
        self.by_rows(
            Kernel::Prepare { is_int8 },
            ([values, gates], input.prepared),
            blocks,
            params,
        );
    }

    /// One dispatch for each chunk that holds some of the weights, which have one type and shape.
    fn multiply(
        &mut self,
        input: &mut Input<'_>,
        weights: &[Option<&Weight>],
        slots: Slots<'_>,
        combine: Combine,
        output: &mut Buffer,
    ) {
        let Some(first @ &&Weight { shape, format, .. }) = weights.iter().flatten().next() else {
            return;
        };
        assert_eq!(input.values.columns, shape.columns, "the input fits the weight");
        self.prepare(input, format);
        let (adds, scale) = self.receive(combine, output, (slots.count, shape.rows));
        for (chunk, table) in tables_by_chunk(weights) {
            let rows = table.iter().map(|&[.., rows]| rows as usize).max().unwrap_or(0);
            let (kernel, x, y, work) = match slots.tiles {
                Some(tiles) => (Kernel::Tile(shape.ty), TILE_ROWS, tiles, TILE_SLOTS),
                None => (Kernel::Vector(shape.ty), VECTOR_ROWS, slots.count, READ_WORK),
            };
            let pieces = self.table(table.as_flattened());
            self.dispatch(Dispatch {
                kernel,
                inputs: &[
                    Some(chunk),
                    input.prepared.block(),
                    slots.routing.and_then(Buffer::block),
                ],
                output: output.block(),
                params: params![
                    pieces,
                    format.blocks(shape.columns),
                    first.row_quads(),
                    slots.count,
                    slots.per_input,
                    shape.rows,
                    slots.routing.is_some(),
                    adds,
                    scale,
                ],
                workgroups: fold(rows.div_ceil(x), y),
                work: work * rows * shape.columns,
            });
        }
    }
}

/// The workgroups along the rows, which may be more than one axis allows, go along x and then z.
fn fold(along_rows: usize, y: usize) -> [usize; 3] {
    [along_rows.min(FOLD), y, along_rows.div_ceil(FOLD)]
}

/// Each chunk that holds some of the weights, with each weight's `Piece` there.
fn tables_by_chunk<'a>(weights: &[Option<&'a Weight>]) -> Vec<(&'a Arc<Block>, Vec<[u32; 3]>)> {
    let mut tables = Vec::<(&Arc<Block>, Vec<_>)>::new();
    for (index, weight) in weights.iter().enumerate() {
        for piece in weight.iter().flat_map(|weight| &weight.pieces) {
            let known = tables.iter().rposition(|(chunk, _)| Arc::ptr_eq(chunk, &piece.chunk));
            let at = known.unwrap_or_else(|| {
                tables.push((&piece.chunk, vec![[0; 3]; weights.len()]));
                tables.len() - 1
            });
            let entry = [piece.first_quad, piece.rows.start, piece.rows.len()];
            tables[at].1[index] = entry.map(|value| value as u32);
        }
    }
    tables
}
