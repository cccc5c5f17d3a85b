//! The number of compute threads: that of `--threads`, or else one that is measured once and stored.

use std::{fs, path::PathBuf};

use covey_cpu::{fastest_threads, usable_cores};
use covey_device::cpu_brand;
use serde::{Deserialize, Serialize};

use crate::settings::{Settings, memory};

/// A measured count. The file is only a cache, so one that cannot be read or written costs no more
/// than another measurement.
#[derive(Deserialize, Serialize)]
struct Stored {
    /// Everything that the count depends on.
    machine: String,
    threads: usize,
}

/// Returns the count to compute with, and measures it first if need be.
pub fn choose(settings: &Settings) -> usize {
    known(settings).or_else(|| measure(settings)).unwrap_or_else(usable_cores)
}

/// Returns the count that the user gave, or that was measured on this machine before.
pub fn known(settings: &Settings) -> Option<usize> {
    settings.threads.or_else(|| {
        let stored: Stored = serde_json::from_slice(&fs::read(path(settings)).ok()?).ok()?;
        let is_sound = (1..=usable_cores()).contains(&stored.threads);
        (is_sound && stored.machine == machine(settings)).then_some(stored.threads)
    })
}

fn measure(settings: &Settings) -> Option<usize> {
    let cores = usable_cores();
    let budget_bytes = memory::for_models(settings.memory_cap_bytes).ok()?;
    let threads = fastest_threads(cores, settings.isa, budget_bytes)?;
    if threads < cores {
        tracing::info!("{threads} of {cores} cores measured fastest; --threads overrides that");
    }
    let path = path(settings);
    let json = serde_json::to_vec(&Stored { machine: machine(settings), threads }).ok()?;
    fs::create_dir_all(path.parent()?).and_then(|()| fs::write(&path, json)).ok();
    Some(threads)
}

fn path(settings: &Settings) -> PathBuf {
    settings.data_dir.join("profiles").join("threads.json")
}

fn machine(settings: &Settings) -> String {
    let version = env!("CARGO_PKG_VERSION");
    format!("{}, {}, {} cores, Covey {version}", cpu_brand().trim(), settings.isa, usable_cores())
}
