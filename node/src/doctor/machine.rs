//! Checks the machine's CPU, GPUs, memory, disk and UDP buffers.

use covey_actors::{
    SourceResolver,
    diagnostics::{SOCKET_BUFFER_BYTES, socket_buffer_bytes},
};
use covey_cpu::Isa;
use covey_device::cpu_brand;
use covey_proto::peer::GpuCard;

use super::Finding;
use crate::{
    runtime::{gpus::Gpus, threads},
    settings::{DeviceChoice, Settings, memory},
    terminal::text::bytes,
};

/// With less memory than this, only the smallest models fit.
const LITTLE_MEMORY_BYTES: u64 = 1 << 30;

/// A model of 8 billion weights takes this much at 8 bits.
const LITTLE_DISK_BYTES: u64 = 8 << 30;

pub fn examine(settings: &Settings) -> Vec<Finding> {
    let rest = [memory(settings), disk(settings), buffers()];
    [cpu(settings)].into_iter().chain(gpus(settings)).chain(rest).collect()
}

fn cpu(settings: &Settings) -> Finding {
    let brand = cpu_brand();
    let brand = Some(brand.trim()).filter(|brand| !brand.is_empty());
    let brand = brand.unwrap_or(std::env::consts::ARCH);
    let isa = settings.isa;
    let cores = covey_cpu::usable_cores();
    let threads = threads::known(settings).unwrap_or(cores);
    let finding = Finding::ok("cpu", format_args!("{brand}: {isa}, {threads} of {cores} cores"));
    if Isa::best() == Isa::Scalar {
        finding.warn(
            "It has neither AVX2 nor NEON's dot product, so it computes slowly. In a virtual \
             machine, pass the host's CPU through.",
        )
    } else if isa != Isa::best() {
        finding.warn(format_args!("It could use {}. Drop --isa.", Isa::best()))
    } else if threads > cores {
        finding.warn("Threads that share a core wait for each other. Drop --threads.")
    } else {
        finding
    }
}

/// Opens and checks the GPUs, as a node does when it starts.
fn gpus(settings: &Settings) -> Vec<Finding> {
    let gpus = Gpus::open(settings, memory::for_models(settings.memory_cap_bytes).unwrap_or(0));
    if !gpus.cards.is_empty() {
        return gpus.cards.iter().map(gpu).collect();
    }
    let finding = Finding::ok("gpu", gpus.absence(settings));
    vec![match settings.device {
        DeviceChoice::Gpu => {
            finding.warn("The CPU does all the work. Fix that, or drop --device gpu.")
        }
        DeviceChoice::Auto | DeviceChoice::Cpu => finding,
    }]
}

fn gpu(GpuCard { name, kind, driver, memory_bytes, refusal, .. }: &GpuCard) -> Finding {
    let about = |found| Finding::ok("gpu", format_args!("{name} ({kind}, {driver}): {found}"));
    if !refusal.is_empty() {
        return about(refusal.clone()).warn("It is left out. A newer driver may fix that.");
    }
    let finding = about(format!("agrees with the CPU, {} for models", bytes(*memory_bytes)));
    if kind == "software" {
        return finding.warn("It runs on the CPU, and far more slowly. Drop --device gpu.");
    }
    finding
}

fn memory(settings: &Settings) -> Finding {
    let remedy = "Close other programs, or raise --memory.";
    match memory::for_models(settings.memory_cap_bytes) {
        Err(_) => Finding::ok("memory", "none is left for models").fail(remedy),
        Ok(room) => {
            let finding = Finding::ok("memory", format_args!("{} for models", bytes(room)));
            if room > memory::total_bytes() {
                finding.fail("That is more than the machine has. Lower --memory.")
            } else if room < LITTLE_MEMORY_BYTES {
                finding.warn(remedy)
            } else {
                finding
            }
        }
    }
}

fn disk(settings: &Settings) -> Finding {
    let room = SourceResolver::new(settings.weights.clone()).room_bytes();
    let folder = settings.weights.cache_dir.display();
    let finding = Finding::ok("disk", format_args!("{} for weights in {folder}", bytes(room)));
    if room >= LITTLE_DISK_BYTES {
        return finding;
    }
    finding.warn("Free some with `covey model remove`, raise --disk, or move it with --cache-dir.")
}

fn buffers() -> Finding {
    let granted = match socket_buffer_bytes() {
        Ok(granted) => granted,
        Err(error) => {
            let finding = Finding::ok("udp", format_args!("no socket can be opened: {error}"));
            return finding.fail("Let this program use the network.");
        }
    };
    let finding = Finding::ok("udp", format_args!("buffers of {}", bytes(granted as u64)));
    if granted >= SOCKET_BUFFER_BYTES {
        return finding;
    }
    let wanted = SOCKET_BUFFER_BYTES;
    let command = match std::env::consts::OS {
        "linux" => format!("sudo sysctl -w net.core.rmem_max={wanted} net.core.wmem_max={wanted}"),
        // The limit on macOS counts the kernel's bookkeeping too.
        "macos" => format!("sudo sysctl -w kern.ipc.maxsockbuf={}", wanted + wanted / 4),
        _ => "raise the system's limit on socket buffers".into(),
    };
    finding.warn(format_args!(
        "A long prompt's bursts overflow them, and are sent again. To lift the limit:\n  {command}"
    ))
}
