//! What a node has of a model's weights, layer by layer.

use std::{collections::BTreeSet, path::Path};

use covey_formats::Header;
use covey_model::{
    Spec,
    spec::{self, layer_of},
};
use covey_proto::peer::{PieceBytes, SourceAccess, WeightInventory};

use super::{
    cache::Cache,
    pieces::{PieceId, covering},
    shelf::Shelf,
};

/// Fills in the extents and the room. `folder` is that of the model revision's shelf.
pub(super) fn measure(
    inventory: &mut WeightInventory,
    header: &Header,
    spec: &Spec,
    cache: &Cache,
    folder: &Path,
) {
    let held = Shelf::listing(folder);
    let is_local = inventory.access() == SourceAccess::Local;
    let extent = |pieces: BTreeSet<PieceId>| {
        let missing = pieces.iter().filter(|id| !is_local && !held.contains_key(id));
        PieceBytes {
            bytes: pieces.iter().map(|id| id.bytes(header)).sum(),
            missing_bytes: missing.map(|id| id.bytes(header)).sum(),
        }
    };
    let count = spec.layers.len();
    let mut layers: Vec<Vec<spec::Extent>> = vec![Vec::new(); count];
    for (index, tensor) in header.tensors.iter().enumerate() {
        if let Some(own) = layer_of(tensor).and_then(|layer| layers.get_mut(layer)) {
            own.push((index, 0..tensor.bytes()));
        }
    }
    inventory.layers = layers.into_iter().map(|own| extent(covering(header, own))).collect();
    [inventory.first, inventory.last, inventory.both] =
        [0..1, count - 1..count, 0..count].map(|layers| {
            let mut rest = spec.stage_extents(header, layers);
            rest.retain(|(index, _)| layer_of(&header.tensors[*index]).is_none());
            Some(extent(covering(header, rest)))
        });
    inventory.room_bytes = cache.room_bytes(folder);
}
