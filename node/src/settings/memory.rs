//! How much memory a node may take, and how much of that is left for models.

use std::{fs, path::Path};

use anyhow::{Result, ensure};
use sysinfo::System;

use crate::terminal::text::bytes;

/// What the process holds beside its models: code, thread stacks, queues and the minimum share of
/// requests.
pub const PROCESS_BYTES: u64 = 64 << 20;

/// The memory that is set aside for requests is the first of these on a small node, and grows to
/// the second.
const MIN_REQUEST_BYTES: u64 = 16 << 20;
const MAX_REQUEST_BYTES: u64 = 256 << 20;

/// Requests get a sixteenth of the cap's part above this.
const SMALL_CAP_BYTES: u64 = 1 << 30;

/// How a node's `--memory` is divided.
#[derive(Debug, PartialEq)]
pub struct Shares {
    pub model_bytes: u64,
    /// The memory that is set aside for requests. They also borrow what models leave.
    pub request_bytes: u64,
}

/// The shares of a node with this `--memory`.
pub fn shares(cap_bytes: Option<u64>) -> Result<Shares> {
    let cap_bytes = cap_bytes.unwrap_or_else(|| default_cap(free_bytes()));
    ensure!(
        cap_bytes > PROCESS_BYTES,
        "only {} of memory is free to use, and the process itself takes up to {}; close other \
         programs, or set --memory",
        bytes(cap_bytes),
        bytes(PROCESS_BYTES)
    );
    let added_bytes = cap_bytes.saturating_sub(SMALL_CAP_BYTES) / 16;
    let added_bytes = added_bytes.min(MAX_REQUEST_BYTES - MIN_REQUEST_BYTES);
    Ok(Shares {
        model_bytes: cap_bytes - PROCESS_BYTES - added_bytes,
        request_bytes: MIN_REQUEST_BYTES + added_bytes,
    })
}

/// What a node with this `--memory` may give to models.
pub fn for_models(cap_bytes: Option<u64>) -> Result<u64> {
    Ok(shares(cap_bytes)?.model_bytes)
}

/// Returns a function that tells how much more memory the machine can give before it runs short, or
/// how much it lacks. The machine is short with less than a twentieth of what is free now, or than
/// 1 GiB.
pub fn headroom() -> impl Fn() -> i64 {
    let reserve_bytes = (free_bytes() / 20).min(1 << 30);
    move || free_bytes().cast_signed() - reserve_bytes.cast_signed()
}

/// The machine's RAM.
pub fn total_bytes() -> u64 {
    let mut system = System::new();
    system.refresh_memory();
    system.total_memory()
}

/// The default of `--memory`, which leaves a tenth to the machine's other programs.
fn default_cap(free_bytes: u64) -> u64 {
    free_bytes - free_bytes / 10
}

fn free_bytes() -> u64 {
    let mut system = System::new();
    system.refresh_memory();
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let room = cgroup_room(&groups, Path::new("/sys/fs/cgroup"));
    let stats = MemoryStats {
        total_bytes: system.total_memory(),
        used_bytes: system.used_memory(),
        available_bytes: system.available_memory(),
    };
    stats.free_bytes(std::env::consts::OS).min(room.unwrap_or(u64::MAX))
}

/// What sysinfo says of the machine's memory.
struct MemoryStats {
    total_bytes: u64,
    used_bytes: u64,
    available_bytes: u64,
}

impl MemoryStats {
    /// The memory that is really free. On macOS the available memory includes the active pages of
    /// other programs, so the used memory is subtracted instead. That is what Activity Monitor
    /// shows: programs' own pages, wired ones and compressed ones.
    fn free_bytes(&self, system: &str) -> u64 {
        match system {
            "macos" => self.total_bytes.saturating_sub(self.used_bytes),
            _ => self.available_bytes,
        }
    }
}

/// The least room under any limit of the process's control group or its ancestors. sysinfo reads
/// only the root group, which misses a systemd unit's limit, and it counts the page cache, which
/// the kernel gives back, as used.
fn cgroup_room(groups: &str, mount: &Path) -> Option<u64> {
    let hierarchies = groups.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let files = match controllers {
            "" => ("", "memory.max", "anon "),
            "memory" => ("memory", "memory.limit_in_bytes", "total_rss "),
            _ => return None,
        };
        Some((Path::new(group.trim_start_matches('/')), files))
    });
    let rooms = hierarchies.flat_map(|(group, (hierarchy, limit_file, used_key))| {
        group.ancestors().filter_map(move |group| {
            let read = |file| fs::read_to_string(mount.join(hierarchy).join(group).join(file)).ok();
            let limit: u64 = read(limit_file)?.trim().parse().ok()?;
            let statistics = read("memory.stat")?;
            let used = statistics.lines().find_map(|line| line.strip_prefix(used_key))?;
            Some(limit.saturating_sub(used.parse().ok()?))
        })
    });
    rooms.min()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn room(groups: &str, files: &[(&str, &str)]) -> Option<u64> {
        let mount = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = mount.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        cgroup_room(groups, mount.path())
    }

    #[test]
    fn a_limit_on_an_ancestor_group_binds_and_the_page_cache_counts_as_free() {
        let files = [
            ("slice/unit/memory.max", "max\n"),
            ("slice/unit/memory.stat", "anon 10\n"),
            ("slice/memory.max", "1000\n"),
            ("slice/memory.stat", "anon_thp 5\nanon 300\nfile 600\n"),
        ];
        assert_eq!(room("0::/slice/unit\n", &files), Some(700));
    }

    #[test]
    fn a_version_1_container_has_its_limit_at_the_root_of_the_mount() {
        let files = [
            ("memory/memory.limit_in_bytes", "500\n"),
            ("memory/memory.stat", "rss 1\ntotal_rss 100\n"),
        ];
        assert_eq!(room("5:cpu:/\n4:memory:/docker/abc\n0::/\n", &files), Some(400));
    }

    #[test]
    fn a_system_without_control_groups_has_no_limit() {
        assert_eq!(room("", &[]), None);
    }

    #[test]
    fn on_macos_the_memory_that_other_programs_use_is_not_free() {
        let stats = MemoryStats { total_bytes: 16, used_bytes: 11, available_bytes: 13 };
        assert_eq!(["macos", "linux"].map(|system| stats.free_bytes(system)), [5, 13]);
    }

    #[test]
    fn requests_get_more_of_a_larger_cap_up_to_a_bound() {
        let mebibytes = |cap: u64| {
            let Shares { model_bytes, request_bytes } = shares(Some(cap << 20)).unwrap();
            [model_bytes >> 20, request_bytes >> 20]
        };
        assert_eq!([256, 2048, 16_384].map(mebibytes), [[192, 16], [1920, 80], [16_080, 256]]);
    }

    #[test]
    fn models_get_the_cap_less_the_process() {
        assert_eq!(for_models(Some(PROCESS_BYTES + 5)).unwrap(), 5);
        assert_eq!(default_cap(1000), 900);
    }
}
