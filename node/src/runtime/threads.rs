//! The number of compute threads: that of `--threads`, or else one that is measured once and stored.

use std::{fs, io, path::PathBuf};

use covey_cpu::{fastest_threads, usable_cores};
use covey_device::cpu_brand;
use serde::{Deserialize, Serialize};

use crate::settings::{Settings, memory};

const FORMAT_VERSION: u32 = 1;

/// A measured count. The file is only a cache, so one that cannot be read or written costs no more
/// than another measurement.
#[derive(Deserialize, Serialize)]
struct Stored {
    format_version: u32,
    /// Everything that the count depends on.
    machine: String,
    threads: usize,
    /// Another program can make fewer threads win, so such a count is final only once two starts
    /// have measured it.
    is_final: bool,
}

/// Returns the count to compute with, and measures it first if need be.
pub fn choose(settings: &Settings) -> usize {
    match (settings.threads, stored(settings)) {
        (Some(threads), _) | (None, Some(Stored { threads, is_final: true, .. })) => threads,
        (None, earlier) => measure(settings, earlier.map(|stored| stored.threads)),
    }
}

/// Returns the count that the user gave, or that was last measured on this machine.
pub fn known(settings: &Settings) -> Option<usize> {
    settings.threads.or_else(|| Some(stored(settings)?.threads))
}

fn stored(settings: &Settings) -> Option<Stored> {
    let stored: Stored = serde_json::from_slice(&fs::read(path(settings)).ok()?).ok()?;
    let is_sound =
        stored.format_version == FORMAT_VERSION && (1..=usable_cores()).contains(&stored.threads);
    (is_sound && stored.machine == machine(settings)).then_some(stored)
}

/// A machine that is too slow or too small to be measured uses all of its cores.
fn measure(settings: &Settings, earlier_threads: Option<usize>) -> usize {
    let cores = usable_cores();
    let budget_bytes = memory::for_models(settings.memory_cap_bytes).unwrap_or(0);
    let threads = fastest_threads(cores, settings.isa, budget_bytes).unwrap_or(cores);
    if threads < cores {
        tracing::info!("{threads} of {cores} cores measured fastest; --threads overrides that");
    }
    let is_final = threads == cores || earlier_threads == Some(threads);
    let machine = machine(settings);
    store(settings, &Stored { format_version: FORMAT_VERSION, machine, threads, is_final }).ok();
    threads
}

fn store(settings: &Settings, stored: &Stored) -> io::Result<()> {
    let path = path(settings);
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(path, serde_json::to_vec(stored)?)
}

fn path(settings: &Settings) -> PathBuf {
    settings.data_dir.join("profiles").join("threads.json")
}

fn machine(settings: &Settings) -> String {
    let version = env!("CARGO_PKG_VERSION");
    format!("{}, {}, {} cores, Covey {version}", cpu_brand().trim(), settings.isa, usable_cores())
}
