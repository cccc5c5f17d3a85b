//! Finds out what else uses this node's computer. A tensor group waits for its slowest rank several
//! times a layer, so it suffers from other programs and other nodes far more than a lone device does.

use std::{
    fs,
    time::{Duration, Instant},
};

use covey_proto::peer::Machine;
use sysinfo::{CpuRefreshKind, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System};

/// One look for interruptions lasts this long, which is the period of a Linux CPU quota.
const WINDOW: Duration = Duration::from_millis(100);

/// Only what shows in this many windows in a row counts, so that a passing burst does not.
const WINDOWS: usize = 4;

/// A thread that cannot read the clock for this long has lost its core.
const MIN_GAP: Duration = Duration::from_micros(200);

/// Any system takes about this share of the time now and then, and it counts as none.
const USUAL_SHARE: f64 = 0.05;

/// No computer has a core with a higher number than this.
const MAX_CORE: u32 = 8191;

/// Describes the computer of a node that computes with `threads` threads. This reads a few small files.
pub(super) fn describe(threads: usize, fingerprint: &str) -> Machine {
    // Containers share their host's boot id. Elsewhere, the name and the time of the boot stand for it.
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| {
        format!("{} {}", System::host_name().unwrap_or_default(), System::boot_time() / 60)
    });
    let mut id = [0; 8];
    id.copy_from_slice(&blake3::hash(boot.as_bytes()).as_bytes()[..8]);
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let allowed = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
    let cores = allowed.and_then(core_list).unwrap_or_else(|| {
        let wanted = RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing());
        (0..System::new_with_specifics(wanted).cpus().len() as u32).collect()
    });
    Machine {
        id: u64::from_le_bytes(id),
        threads: threads as u32,
        cores,
        fingerprint: fingerprint.into(),
    }
}

/// Reads a list such as `0-3,8`.
fn core_list(text: &str) -> Option<Vec<u32>> {
    let mut cores = Vec::new();
    for run in text.trim().split(',') {
        let (first, last) = run.split_once('-').unwrap_or((run, run));
        cores.extend(first.parse::<u32>().ok()?..=last.parse::<u32>().ok()?.min(MAX_CORE));
    }
    Some(cores)
}

/// Returns the share of the time for which other programs keep the calling thread from its core. It
/// spins for a tenth of a second, and for four tenths if there are such programs.
pub(super) fn interrupted_share() -> f64 {
    let mut least: f64 = 1.0;
    for _ in 0..WINDOWS {
        least = least.min(interrupted_in_window());
        if least <= USUAL_SHARE {
            return 0.0;
        }
    }
    least
}

fn interrupted_in_window() -> f64 {
    let used_before = process_time();
    let start = Instant::now();
    let mut last = start;
    let mut lost = Duration::ZERO;
    while last - start < WINDOW {
        let now = Instant::now();
        if now - last >= MIN_GAP {
            lost += now - last;
        }
        last = now;
    }
    let elapsed = last - start;
    // What this node's other threads took, as they may while it starts, is no other program's.
    if let Some((after, before)) = process_time().zip(used_before) {
        lost = lost.min(elapsed.saturating_sub(after.saturating_sub(before)));
    }
    lost.div_duration_f64(elapsed)
}

/// Returns how long all threads of this process have run.
fn process_time() -> Option<Duration> {
    let pid = sysinfo::get_current_pid().ok()?;
    let mut system = System::new();
    let wanted = ProcessRefreshKind::nothing().without_tasks().with_cpu();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, wanted);
    Some(Duration::from_millis(system.process(pid)?.accumulated_cpu_time()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_cores_is_read_as_linux_writes_it() {
        assert_eq!(core_list("\t0-2,8\n"), Some(vec![0, 1, 2, 8]));
        assert_eq!(core_list("one"), None);
        assert_eq!(core_list(""), None);
    }

    #[test]
    fn two_nodes_of_one_computer_have_its_id_and_some_core() {
        let (first, second) = (describe(1, ""), describe(2, ""));
        assert_eq!((first.id, second.threads), (second.id, 2));
        assert!(!first.cores.is_empty());
    }
}
