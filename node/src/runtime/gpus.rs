//! The GPUs that a node uses, and how much of their memory.

use covey_actors::GpuConfig;
use covey_gpu::{Info, may_have_gpu, open_all};
use covey_proto::peer::GpuCard;

use crate::{
    settings::{DeviceChoice, Settings},
    terminal::{self, text::bytes},
};

/// What the drivers and their shader compilers are given of `--memory`.
const DRIVER_BYTES: u64 = 256 << 20;

/// A GPU keeps a tenth of what is free for other programs, and at least this.
const MIN_RESERVE_BYTES: u64 = 512 << 20;

/// What a discrete GPU is taken to have free when its driver does not tell.
const ASSUMED_BYTES: u64 = 2 << 30;

/// A machine's GPUs, once they are open and checked.
pub struct Gpus {
    pub usable: Vec<GpuConfig>,
    /// Theirs, and then those of the GPUs that are left out.
    pub cards: Vec<GpuCard>,
    /// What their drivers leave for models, of the node's memory.
    pub memory_bytes: u64,
}

impl Gpus {
    /// Without them, models would have `memory_bytes`.
    pub fn open(settings: &Settings, memory_bytes: u64) -> Self {
        let mut gpus = Self { usable: Vec::new(), cards: Vec::new(), memory_bytes };
        let is_forced = settings.device == DeviceChoice::Gpu;
        let is_wanted = is_forced || settings.device == DeviceChoice::Auto && may_have_gpu();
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
                    gpus.usable.push(GpuConfig { device, memory_bytes, is_forced });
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

    /// Logs them, and tells a user who asked for one if there is none.
    pub fn announce(&self, settings: &Settings) {
        for GpuCard { name, driver, memory_bytes, refusal, .. } in &self.cards {
            match refusal.is_empty() {
                true => tracing::info!("using {} of {name} ({driver})", bytes(*memory_bytes)),
                false => tracing::warn!("the GPU {name} is left out: {refusal}"),
            }
        }
        if settings.device == DeviceChoice::Gpu && self.usable.is_empty() {
            let why = self.absence(settings);
            terminal::note(format_args!("Despite --device gpu, the CPU does all the work: {why}."));
        }
    }

    /// Why none is usable, and the remedy.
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

/// Unless the user insists, they may take no more than half.
fn has_room_for_drivers(settings: &Settings, memory_bytes: u64) -> bool {
    memory_bytes > DRIVER_BYTES * if settings.device == DeviceChoice::Gpu { 1 } else { 2 }
}

/// What models may take of a GPU, on a node that has `memory_bytes` for them.
fn share_bytes(info: &Info, cap_bytes: Option<u64>, memory_bytes: u64) -> u64 {
    let is_shared = info.is_shared();
    let default_bytes = match info.free_bytes {
        Some(free) => free - (free / 10).max(MIN_RESERVE_BYTES).min(free / 2),
        None if is_shared => memory_bytes / 3 * 2,
        None => ASSUMED_BYTES,
    };
    cap_bytes.unwrap_or(default_bytes).min(if is_shared { memory_bytes } else { u64::MAX })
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
                Info { name, kind, driver, features, free_bytes: free_mib.map(|it| it << 20) };
            share_bytes(&info, cap_mib.map(|it| it << 20), 3000 << 20) >> 20
        };
        assert_eq!(share(Kind::Discrete, Some(10_000), None), 9000);
        assert_eq!(share(Kind::Discrete, Some(2000), None), 1488);
        assert_eq!(share(Kind::Discrete, None, Some(5000)), 5000);
        assert_eq!(share(Kind::Integrated, Some(10_000), Some(5000)), 3000);
        assert_eq!(share(Kind::Integrated, None, None), 2000);
    }
}
