//! The KV type to suggest when a context does not fit.

use std::{cmp::Reverse, collections::BTreeMap};

use covey_placement::pack;

use super::{PlanInput, cluster::Cluster};

/// The largest of the profiled types under which a pool of `pages` would fit.
pub(super) fn suggestion(input: &PlanInput, parallel: u32, pages: u32) -> Option<String> {
    let mut sizes = BTreeMap::<&String, u64>::new();
    for (name, packed) in
        input.candidates.first()?.costs.layers.iter().flat_map(|it| &it.packed_states)
    {
        let size = sizes.entry(name).or_default();
        *size = size.saturating_add(packed.states.first().map_or(0, |pages| pages.block_bytes));
    }
    let mut names: Vec<_> = sizes.keys().copied().collect();
    names.sort_by_key(|name| Reverse(sizes[name]));
    let fits = |name: &&String| {
        let mut packed = input.clone();
        for layer in packed.candidates.iter_mut().flat_map(|it| &mut it.costs.layers) {
            if let Some(packed) = layer.packed_states.get(*name) {
                layer.states.clone_from(&packed.states);
            }
        }
        for candidate in &mut packed.candidates {
            let mut is_first = true;
            candidate.costs.devices.retain(|device| {
                std::mem::take(&mut is_first) || device.packed_kv_types.contains(name)
            });
        }
        Cluster::new(&packed, parallel)
            .is_ok_and(|cluster| pack(&cluster.least_problem(pages)).is_ok())
    };
    names.into_iter().find(fits).map(|name| format!("--kv-type {name}"))
}
