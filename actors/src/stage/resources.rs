//! What a stage worker's tasks share: the node's devices, and its links to the other actors.

use std::{collections::HashMap, io, path::Path, sync::Arc};

use actix::Addr;
use covey_device::{Device, DeviceInfo, MemoryLimit, MemoryPool};

use super::{compute::Compute, timing_cache::TimingCache};
use crate::{budget::Budget, experts::Histories, kv::KvOwner, mesh::Mesh, weights::WeightStore};

/// What the profiler and the loaders of one node work with.
pub(super) struct Resources {
    /// A device's number is its index here. The list starts with the CPU, and so is never empty.
    pub devices: Vec<Arc<LocalDevice>>,
    /// The budget of the node's main memory, which is memory pool 0.
    pub host_budget: Budget,
    pub mesh: Mesh,
    pub store: WeightStore,
    pub kv_owner: Addr<KvOwner>,
    pub histories: Arc<Histories>,
    pub headroom_bytes: Box<dyn Fn() -> i64 + Send + Sync>,
}

/// One of this node's devices, with the budget and the thread that the worker keeps for it.
pub(super) struct LocalDevice {
    pub device: Arc<dyn Device>,
    pub number: u32,
    /// Users name the device `NODE/LABEL`.
    pub label: String,
    pub budget: Budget,
    pub compute: Compute,
    pub timings: TimingCache,
}

impl Resources {
    /// Returns device 0, which is the only one that has an expert store.
    pub fn cpu(&self) -> &LocalDevice {
        &self.devices[0]
    }
}

impl LocalDevice {
    /// Numbers the devices in their order, and starts a compute thread for each.
    pub fn start_all(
        devices: Vec<Arc<dyn Device>>,
        host_budget: &Budget,
        data_dir: &Path,
        mesh: &Mesh,
        kv_owner: &Addr<KvOwner>,
    ) -> io::Result<Vec<Arc<Self>>> {
        let labels = labels(devices.iter().map(|device| device.info().kind));
        let mut started = Vec::new();
        for (number, (device, label)) in (0..).zip(devices.into_iter().zip(labels)) {
            let budget = budget_of(device.info(), host_budget)?;
            // A panic on a thread whose name starts with "covey-" ends the node. The node can do
            // without any device but the first, so a panic in another's driver must not.
            let owner_name = if number == 0 { "covey" } else { &label };
            started.push(Arc::new(Self {
                compute: Compute::start(mesh, kv_owner, &device, &format!("{owner_name}-compute"))?,
                timings: TimingCache::new(data_dir),
                device,
                number,
                label,
                budget,
            }));
        }
        Ok(started)
    }
}

/// Labels devices by their kinds. From the second of a kind on, the label has a count: `gpu`, `gpu2`.
fn labels<'a>(kinds: impl Iterator<Item = &'a str>) -> Vec<String> {
    let mut counts = HashMap::<&str, u32>::new();
    let mut labels = Vec::new();
    for kind in kinds {
        let count = counts.entry(kind).or_default();
        *count += 1;
        labels.push(if *count == 1 { kind.to_owned() } else { format!("{kind}{count}") });
    }
    labels
}

fn budget_of(info: &DeviceInfo, host_budget: &Budget) -> io::Result<Budget> {
    match (info.pool, info.limit) {
        (MemoryPool::Host, None) => Ok(host_budget.clone()),
        (MemoryPool::Host, Some(MemoryLimit { bytes, flag })) => {
            Ok(Budget::of_device(bytes, flag, Some(host_budget)))
        }
        (MemoryPool::Dedicated, Some(MemoryLimit { bytes, flag })) => {
            Ok(Budget::of_device(bytes, flag, None))
        }
        (MemoryPool::Dedicated, None) => {
            Err(io::Error::other(format!("{} does not say how much memory it has", info.name)))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_are_counted_within_their_kind() {
        let kinds = ["cpu", "npu", "gpu", "gpu", "npu", "gpu"];
        assert_eq!(labels(kinds.into_iter()), ["cpu", "npu", "gpu", "gpu2", "npu2", "gpu3"]);
    }
}
