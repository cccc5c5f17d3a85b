//! The members' GPUs, as further nodes of a placement problem.

use bytesize::ByteSize;
use covey_placement::{Gpu, Kernels, LayerTime, Node, Stage};
use covey_proto::{
    DeviceId,
    admin::UnusedNode,
    peer::{GpuCosts, GpuLayer},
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
    pub costs: &'a GpuCosts,
}

/// The GPUs of some nodes that can be used, and the rest.
pub(super) fn sort_out<'a>(members: &[&'a Candidate]) -> (Vec<Member<'a>>, Vec<UnusedNode>) {
    let mut usable = Vec::new();
    let mut left_out = Vec::new();
    for (host, node) in members.iter().enumerate() {
        for (number, costs) in (1..).zip(&node.costs.gpus) {
            let label = match number {
                1 => format!("{}/gpu", node.name),
                _ => format!("{}/gpu{number}", node.name),
            };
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

fn refusal(node: &Candidate, gpu: &GpuCosts) -> Option<String> {
    let times = gpu.layers.iter().flat_map(|layer| [layer.decode_us, layer.prefill_us]);
    let is_sound = gpu.layers.len() == node.costs.layers.len()
        && times.chain([gpu.head_us, gpu.wait_us]).all(is_time);
    let needed_bytes = gpu.host_bytes.saturating_add(node.costs.text_bytes);
    if !gpu.refusal.is_empty() {
        Some(gpu.refusal.clone())
    } else if !is_sound {
        Some("its measurements of the model are not usable; restart its node".into())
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
        let &GpuCosts { host_bytes, is_shared, is_forced, .. } = self.costs;
        let kernels = |layer: &GpuLayer| match (&layer.lack[..], &layer.expert_lack[..]) {
            ("", "") => Kernels::All,
            ("", _) => Kernels::Trunk,
            _ => Kernels::None,
        };
        // Where it has no time, the CPU's keeps it from seeming the fastest.
        let time = |(own, on_cpu): (&GpuLayer, &LayerTime)| match own.decode_us > 0.0 {
            true => LayerTime { decode_us: own.decode_us, prefill_us: own.prefill_us },
            false => *on_cpu,
        };
        let pool_bytes = cpu.free_bytes.saturating_sub(host_bytes.saturating_add(text_bytes));
        let kernels = self.costs.layers.iter().map(kernels).collect();
        Node {
            free_bytes: self.costs.free_bytes.min(if is_shared { pool_bytes } else { u64::MAX }),
            overhead_bytes: self.costs.scratch_bytes.saturating_add(copy_bytes),
            layers: self.costs.layers.iter().zip(&cpu.layers).map(time).collect(),
            head_us: self.costs.head_us,
            gpu: Some(Gpu { host: self.host, host_bytes, is_shared, is_forced, kernels }),
            ..cpu.clone()
        }
    }
}

/// For each GPU, a note for each thing that it has no kernels for.
pub(super) fn notes(cluster: &Cluster) -> Vec<String> {
    let mut notes = Vec::new();
    for Member { label, costs, .. } in &cluster.gpus {
        let mut lacks = Vec::<((&str, &String), Vec<usize>)>::new();
        for (index, layer) in costs.layers.iter().enumerate() {
            let parts = [("", &layer.lack), ("the experts of ", &layer.expert_lack)];
            let Some(lack) = parts.into_iter().find(|(_, it)| !it.is_empty()) else { continue };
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
