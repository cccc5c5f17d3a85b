//! Where each head lies in a block's portable form, so that blocks can move between ranks that hold
//! different heads.

use std::ops::Range;

use covey_backend::{DeltaShape, KvShape, MAX_UNDOABLE, PAGE_TOKENS};

use crate::spec::BlockFormat;

/// Lists the bytes of a block that belong to the head with this index among the block's own.
pub(super) fn head_ranges(format: BlockFormat, head: usize) -> Vec<Range<usize>> {
    let (heads, sections) = match format {
        BlockFormat::Kv(shape) => (shape.heads, page_sections(shape)),
        BlockFormat::Packed(shape) => (shape.heads, vec![shape.head_bytes()]),
        BlockFormat::Recurrent(shape) => (shape.key_heads, slot_sections(shape)),
    };
    let mut start = 0;
    let range = |head_bytes: usize| {
        let own = start + head * head_bytes;
        start += heads * head_bytes;
        own..own + head_bytes
    };
    sections.into_iter().map(range).collect()
}

/// A block is a list of sections, each with some bytes of every head in turn. This gives those
/// sizes for a page.
fn page_sections(shape: KvShape) -> Vec<usize> {
    let values = (!shape.values_in_keys).then_some(shape.value_size);
    let token = [shape.key_size].into_iter().chain(values).map(|size| size * shape.ty.bytes());
    Vec::from_iter(token).repeat(PAGE_TOKENS)
}

/// Gives the sections of a slot. A key head goes with one value head of each cycle through them.
fn slot_sections(shape: DeltaShape) -> Vec<usize> {
    let DeltaShape { key_heads, value_heads, key_size, value_size, taps } = shape;
    let cycles = value_heads / key_heads;
    let matrices = vec![value_size * key_size; cycles];
    let channels = [vec![key_size; 2], vec![value_size; cycles]].concat();
    let logged = [channels.clone(), vec![1; 2 * cycles]].concat();
    let values = [matrices, channels.repeat(taps - 1), logged.repeat(MAX_UNDOABLE)].concat();
    values.into_iter().map(|values| values * size_of::<f32>()).collect()
}
