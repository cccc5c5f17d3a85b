//! What a node has of a model's weights, layer by layer.

use std::path::Path;

use covey_formats::Header;
use covey_model::{
    Spec,
    spec::{self, layer_of},
};
use covey_proto::peer::{PieceBytes, SourceAccess, WeightInventory};

use super::{cache::DiskCache, piece_cache::PieceCache, pieces::PieceId};

/// Fills in the sizes of the pieces and the room for them. `folder` is that of the revision's piece
/// cache.
pub(super) fn measure(
    inventory: &mut WeightInventory,
    header: &Header,
    spec: &Spec,
    cache: &DiskCache,
    folder: &Path,
) {
    let held = PieceCache::listing(folder);
    let is_local = inventory.access() == SourceAccess::Local;
    let piece_size = cache.piece_size;
    let measure_extents = |extents: Vec<spec::Extent>| {
        let pieces = piece_size.covering(header, extents);
        let gaps = |&id: &PieceId| {
            piece_size.gaps(header, id, held.range(id.relatives()).map(|(&other, _)| other))
        };
        let missing = pieces.iter().filter(|_| !is_local).flat_map(gaps);
        PieceBytes {
            bytes: pieces.iter().map(|&id| piece_size.bytes_of(header, id)).sum(),
            missing_bytes: missing.map(|id| piece_size.bytes_of(header, id)).sum(),
        }
    };
    let count = spec.layers.len();
    let mut layers: Vec<Vec<spec::Extent>> = vec![Vec::new(); count];
    for (index, tensor) in header.tensors.iter().enumerate() {
        if let Some(own) = layer_of(tensor).and_then(|layer| layers.get_mut(layer)) {
            own.push(spec::Extent { tensor: index, bytes: 0..tensor.bytes() });
        }
    }

    inventory.layers = layers.into_iter().map(&measure_extents).collect();
    let outside_layers = |layers| {
        let mut rest = spec.stage_extents(header, layers);
        rest.retain(|extent| layer_of(&header.tensors[extent.tensor]).is_none());
        Some(measure_extents(rest))
    };
    inventory.first = outside_layers(0..1);
    inventory.last = outside_layers(count - 1..count);
    inventory.both = outside_layers(0..count);
    inventory.room_bytes = cache.room_bytes(folder);
}
