//! The members' GPUs, as further nodes of a placement problem.

use bytesize::ByteSize;
use covey_placement::{Gpu, Kernels, LayerTime, Node, Stage};
use covey_proto::{
    DeviceId,
    admin::UnusedNode,
    peer::{DeviceProfile, LayerCost, ModelProfile},
};

use super::{
    Candidate,
    cluster::{Cluster, is_time},
};

/// A GPU that a plan may use.
#[derive(Clone)]
pub(super) struct Member<'a> {
    /// An index into the cluster's members.
    pub host: usize,
    pub id: DeviceId,
    /// As users name it.
    pub label: String,
    pub costs: &'a DeviceProfile,
}

/// The GPUs of some nodes that can be used, and the rest.
pub(super) fn sort_out<'a>(members: &[&'a Candidate]) -> (Vec<Member<'a>>, Vec<UnusedNode>) {
    let mut usable = Vec::new();
    let mut left_out = Vec::new();
    for (host, node) in members.iter().enumerate() {
        for (number, costs) in (0..).zip(&node.costs.devices).skip(1) {
            let label = format!("{}/{}", node.name, costs.label);
            match refusal(node, costs) {
                Some(reason) => left_out.push(UnusedNode { node: label, reason }),
                None => usable.push(Member {
                    host,
                    id: DeviceId { node: node.id, number },
                    label,
                    costs,
                }),
            }
        }
    }
    (usable, left_out)
}

pub(super) fn head_us(device: &DeviceProfile) -> f64 {
    device.head.as_ref().map_or(0.0, |head| head.us)
}

pub(super) fn is_sound(model: &ModelProfile, device: &DeviceProfile) -> bool {
    let times = device.layers.iter().flat_map(|layer| [layer.decode_us, layer.prefill_us]);
    device.layers.len() == model.layers.len()
        && times.chain([head_us(device), device.wait_us]).all(is_time)
}

/// What a device has no kernels for in a layer's trunk, or in the head that follows the last.
pub(super) fn lack(device: &DeviceProfile, layer: usize) -> Option<String> {
    if let Some(unsupported) = &device.layers[layer].unsupported {
        return Some(unsupported.to_string());
    }
    let in_head = device.head.as_ref()?.unsupported.as_ref()?;
    (layer + 1 == device.layers.len()).then(|| format!("the head's {in_head}"))
}

fn refusal(node: &Candidate, gpu: &DeviceProfile) -> Option<String> {
    let needed_bytes = gpu.host_bytes.saturating_add(node.costs.text_bytes);
    if let Some(failure) = &gpu.failure {
        Some(failure.message.clone())
    } else if !is_sound(&node.costs, gpu) {
        Some("its measurements of the model are not usable; restart its node".into())
    } else if (0..gpu.layers.len()).all(|layer| lack(gpu, layer).is_some()) {
        Some(format!("it has no kernels for {}", lack(gpu, 0)?))
    } else {
        (needed_bytes > node.free_bytes).then(|| {
            let needed = ByteSize(needed_bytes);
            let free = ByteSize(node.free_bytes);
            format!("a stage on it needs {needed} of its node's memory too, and {free} is free")
        })
    }
}

impl Member<'_> {
    /// The node that it is, given its host's. That holds `text_bytes` with or without a stage, and a
    /// stage takes `copy_bytes` for KV that earlier layers lend it.
    pub fn node(&self, cpu: &Node, text_bytes: u64, copy_bytes: u64) -> Node {
        let &DeviceProfile { host_bytes, is_forced, .. } = self.costs;
        let is_shared = self.costs.memory_pool == 0;
        let kernels = |(index, layer): (usize, &LayerCost)| match lack(self.costs, index) {
            Some(_) => Kernels::None,
            None if layer.experts_unsupported.is_some() => Kernels::Trunk,
            None => Kernels::All,
        };
        // Where it has no time, the CPU's keeps it from seeming the fastest.
        let time = |(own, on_cpu): (&LayerCost, &LayerTime)| match own.decode_us > 0.0 {
            true => LayerTime { decode_us: own.decode_us, prefill_us: own.prefill_us },
            false => *on_cpu,
        };
        let pool_bytes = cpu.free_bytes.saturating_sub(host_bytes.saturating_add(text_bytes));
        let kernels = self.costs.layers.iter().enumerate().map(kernels).collect();
        Node {
            free_bytes: self.costs.limit_bytes.unwrap_or(u64::MAX).min(if is_shared {
                pool_bytes
            } else {
                u64::MAX
            }),
            overhead_bytes: self.costs.scratch_bytes.saturating_add(copy_bytes),
            layers: self.costs.layers.iter().zip(&cpu.layers).map(time).collect(),
            head_us: head_us(self.costs),
            gpu: Some(Gpu { host: self.host, host_bytes, is_shared, is_forced, kernels }),
            ..cpu.clone()
        }
    }
}

/// For each GPU, a note for each thing that it has no kernels for.
pub(super) fn notes(cluster: &Cluster) -> Vec<String> {
    let mut notes = Vec::new();
    for Member { label, costs, .. } in &cluster.gpus {
        let mut lacks = Vec::<((&str, String), Vec<usize>)>::new();
        for (index, layer) in costs.layers.iter().enumerate() {
            let lack = match (lack(costs, index), &layer.experts_unsupported) {
                (Some(lack), _) => ("", lack),
                (None, Some(lack)) => ("the experts of ", lack.to_string()),
                (None, None) => continue,
            };
            match lacks.iter_mut().find(|(known, _)| *known == lack) {
                Some((_, layers)) => layers.push(index),
                None => lacks.push((lack, vec![index])),
            }
        }
        notes.extend(lacks.iter().map(|((part, lack), layers)| {
            format!("{label} has no kernels for {lack}, so a CPU runs {part}{}", listed(layers))
        }));
    }
    notes
}

fn listed(layers: &[usize]) -> String {
    let runs = layers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let noun = if layers.len() == 1 { "layer" } else { "layers" };
    format!("{noun} {}", runs.collect::<Vec<_>>().join(", "))
}

/// How many layers some stages have on GPUs.
pub(super) fn layers_on_gpus(cluster: &Cluster, stages: &[Stage]) -> usize {
    stages.iter().filter(|it| cluster.gpu(it.node).is_some()).map(|it| it.layers.len()).sum()
}
