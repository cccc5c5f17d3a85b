//! The bind group of each dispatch. Steps repeat each other, so groups are made once and kept.

use std::collections::HashMap;

use crate::WgpuDevice;
use crate::device::{Block, BlockId};
use crate::kernel::{INPUTS, OUTPUTS};
use crate::recorder::Run;

/// The tables, the inputs and the outputs.
const BINDINGS: usize = 1 + INPUTS + OUTPUTS;

/// With more groups than this, all are forgotten, since many will be of blocks that are gone.
const MAX_GROUPS: usize = 1 << 14;

#[derive(Default)]
pub(crate) struct BindGroups {
    known: HashMap<[BlockId; BINDINGS], wgpu::BindGroup>,
}

impl BindGroups {
    pub fn of(&mut self, device: &WgpuDevice, tables: &Block, run: &Run) -> &wgpu::BindGroup {
        if self.known.len() > MAX_GROUPS {
            self.known.clear();
        }
        // A binding that the kernel does not use must still be bound.
        let mut blocks = [tables; BINDINGS];
        for (binding, input) in blocks[1..].iter_mut().zip(&run.inputs) {
            *binding = input.as_deref().unwrap_or(tables);
        }
        for (binding, output) in blocks[1 + INPUTS..].iter_mut().zip(&run.outputs) {
            *binding = output;
        }
        self.known.entry(blocks.map(|block| block.id)).or_insert_with(|| {
            let entries = (0..).zip(blocks).map(|(binding, block)| wgpu::BindGroupEntry {
                binding,
                resource: block.buffer.as_entire_binding(),
            });
            device.raw.create_bind_group(&wgpu::BindGroupDescriptor {
                label: None,
                layout: &device.bindings,
                entries: &entries.collect::<Vec<_>>(),
            })
        })
    }
}

/// The layout that every kernel has.
pub(crate) fn layout(raw: &wgpu::Device) -> wgpu::BindGroupLayout {
    let entries: [_; BINDINGS] = std::array::from_fn(|binding| {
        let ty = wgpu::BufferBindingType::Storage { read_only: binding <= INPUTS };
        wgpu::BindGroupLayoutEntry {
            binding: binding as u32,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
            count: None,
        }
    });
    raw.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
        label: None,
        entries: &entries,
    })
}
