//! Opens the GPUs that a node uses, and decides how much of their memory models may take.

use std::sync::Arc;

use covey_device::Device;
use covey_gpu::{GpuDevice, Info, may_have_gpu, open_all};
use covey_proto::peer::GpuCard;

use crate::{
    settings::{DeviceChoice, Settings},
    terminal::{self, text::bytes},
};

/// The drivers and their shader compilers are given this much of `--memory`.
const DRIVER_BYTES: u64 = 256 << 20;

/// A tenth of a GPU's free memory is left to other programs, and at least this much.
const MIN_RESERVE_BYTES: u64 = 512 << 20;

/// A discrete GPU is taken to have this much free when its driver does not say.
const ASSUMED_BYTES: u64 = 2 << 30;

/// A machine's GPUs, once they are open and checked.
pub struct Gpus {
    pub usable: Vec<Arc<dyn Device>>,
    /// The cards of the usable GPUs in the same order, and then those of the GPUs that are left out.
    pub cards: Vec<GpuCard>,
    /// The part of the node's main memory that the drivers leave for models.
    pub memory_bytes: u64,
}

impl Gpus {
    /// Opens the GPUs that the settings allow. Without any, models would have `memory_bytes`.
    pub fn open(settings: &Settings, memory_bytes: u64) -> Self {
        let mut gpus = Self { usable: Vec::new(), cards: Vec::new(), memory_bytes };
        let is_forced = settings.device == DeviceChoice::Gpu;
        let is_wanted = is_forced || (settings.device == DeviceChoice::Auto && may_have_gpu());
        if !is_wanted || !has_room_for_drivers(settings, memory_bytes) {
            return gpus;
        }
        let left_bytes = memory_bytes - DRIVER_BYTES;
        let share = |info: &Info| share_bytes(info, settings.gpu_memory_cap_bytes, left_bytes);
        for (info, device) in open_all(is_forced, share) {
            let memory_bytes = share(&info);
            let Info { name, kind, driver, .. } = info;
            let kind = format!("{kind:?}").to_lowercase();
            let mut card = GpuCard { name, kind, driver, ..GpuCard::default() };
            match device {
                Ok(device) => {
                    gpus.usable.push(Arc::new(GpuDevice::new(device, memory_bytes, is_forced)));
                    // The GPUs follow the CPU, which is device 0.
                    card.device = Some(gpus.usable.len() as u32);
                    card.memory_bytes = memory_bytes;
                    gpus.memory_bytes = left_bytes;
                }
                Err(error) => card.refusal = error.to_string(),
            }
            gpus.cards.push(card);
        }
        gpus.cards.sort_by_key(|card| !card.refusal.is_empty());
        gpus
    }

    /// Logs each GPU, and tells a user who asked for one if none is usable.
    pub fn announce(&self, settings: &Settings) {
        for GpuCard { name, driver, memory_bytes, refusal, .. } in &self.cards {
            if refusal.is_empty() {
                tracing::info!("using {} of {name} ({driver})", bytes(*memory_bytes));
            } else {
                tracing::warn!("the GPU {name} is left out: {refusal}");
            }
        }
        if settings.device == DeviceChoice::Gpu && self.usable.is_empty() {
            let why = self.absence(settings);
            terminal::note(format_args!("Despite --device gpu, the CPU does all the work: {why}."));
        }
    }

    /// Says why no GPU is usable, with the remedy if there is one.
    pub fn absence(&self, settings: &Settings) -> String {
        match self.cards.first() {
            Some(GpuCard { name, refusal, .. }) => format!("{name} is left out: {refusal}"),
            None if settings.device == DeviceChoice::Cpu => "--device cpu uses none".into(),
            None if !has_room_for_drivers(settings, self.memory_bytes) => {
                format!("a GPU's driver needs {} of memory; raise --memory", bytes(DRIVER_BYTES))
            }
            None => "no GPU with a Vulkan, DirectX 12 or Metal driver was found".into(),
        }
    }
}

/// The drivers may take no more than half of the node's memory, unless the user insists on a GPU.
fn has_room_for_drivers(settings: &Settings, memory_bytes: u64) -> bool {
    let min_bytes =
        if settings.device == DeviceChoice::Gpu { DRIVER_BYTES } else { 2 * DRIVER_BYTES };
    memory_bytes > min_bytes
}

/// Returns what models may take of a GPU, on a node that has `memory_bytes` of main memory for them.
fn share_bytes(info: &Info, cap_bytes: Option<u64>, memory_bytes: u64) -> u64 {
    let is_shared = info.is_shared();
    let default_bytes = match info.free_bytes {
        Some(free) => free - (free / 10).max(MIN_RESERVE_BYTES).min(free / 2),
        None if is_shared => memory_bytes / 3 * 2,
        None => ASSUMED_BYTES,
    };
    let wanted_bytes = cap_bytes.unwrap_or(default_bytes);
    if is_shared { wanted_bytes.min(memory_bytes) } else { wanted_bytes }
}

#[cfg(test)]
mod tests {
    use covey_gpu::Kind;

    use super::*;

    #[test]
    fn a_gpu_keeps_a_reserve_and_an_integrated_one_stays_within_the_nodes_memory() {
        let share = |kind, free_mib: Option<u64>, cap_mib: Option<u64>| {
            let (name, driver, features) = Default::default();
            let info =
                Info { name, kind, driver, features, free_bytes: free_mib.map(|mib| mib << 20) };
            share_bytes(&info, cap_mib.map(|mib| mib << 20), 3000 << 20) >> 20
        };
        assert_eq!(share(Kind::Discrete, Some(10_000), None), 9000);
        assert_eq!(share(Kind::Discrete, Some(2000), None), 1488);
        assert_eq!(share(Kind::Discrete, None, Some(5000)), 5000);
        assert_eq!(share(Kind::Integrated, Some(10_000), Some(5000)), 3000);
        assert_eq!(share(Kind::Integrated, None, None), 2000);
    }
}
