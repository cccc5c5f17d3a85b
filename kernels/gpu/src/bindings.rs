//! The bind group of each dispatch. Steps repeat each other, so bind groups are made once and
//! cached.

use std::collections::HashMap;

use crate::WgpuDevice;
use crate::command::Launch;
use crate::device::{Allocation, AllocationId};
use crate::kernel::{BINDINGS, INPUTS};

/// The cache is cleared when it has more bind groups than this, since many will be of allocations
/// that are gone.
const MAX_GROUPS: usize = 1 << 14;

#[derive(Default)]
pub(crate) struct BindGroups {
    known: HashMap<[AllocationId; BINDINGS], wgpu::BindGroup>,
}

impl BindGroups {
    /// Returns the bind group of a launch, which is made on its first use.
    pub fn get(
        &mut self,
        device: &WgpuDevice,
        tables: &Allocation,
        launch: &Launch,
    ) -> &wgpu::BindGroup {
        if self.known.len() > MAX_GROUPS {
            self.known.clear();
        }
        // A binding that the kernel does not use must still be bound.
        let mut allocations = [tables; BINDINGS];
        for (binding, input) in allocations[1..].iter_mut().zip(&launch.inputs) {
            *binding = input.as_deref().unwrap_or(tables);
        }
        for (binding, output) in allocations[1 + INPUTS..].iter_mut().zip(&launch.outputs) {
            *binding = output;
        }
        self.known.entry(allocations.map(|memory| memory.id)).or_insert_with(|| {
            let entries = (0..).zip(allocations).map(|(binding, memory)| wgpu::BindGroupEntry {
                binding,
                resource: memory.buffer.as_entire_binding(),
            });
            device.raw.create_bind_group(&wgpu::BindGroupDescriptor {
                label: None,
                layout: &device.bindings,
                entries: &entries.collect::<Vec<_>>(),
            })
        })
    }
}
