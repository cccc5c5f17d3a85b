//! A file's metadata, which differs after any write to it.

use std::{
    fs::{self, Metadata},
    path::Path,
    time::{SystemTime, UNIX_EPOCH},
};

use serde::{Deserialize, Serialize};

use super::WeightsError;

/// A file's size, times and inode. The device is left out, since its number may change at a reboot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct FileState {
    pub bytes: u64,
    pub modified_ns: u64,
    /// On Windows this is the time of the file's creation.
    pub inode: u64,
    /// The inode's last change, which no program can set back. It is 0 on Windows.
    pub changed_ns: u64,
}

impl FileState {
    pub fn at(path: &Path) -> Result<Self, WeightsError> {
        fs::metadata(path).map(|found| Self::of(&found)).map_err(WeightsError::at(path))
    }

    #[cfg(unix)]
    pub fn of(found: &Metadata) -> Self {
        use std::os::unix::fs::MetadataExt;
        let changed_ns = found.ctime().wrapping_mul(1_000_000_000).wrapping_add(found.ctime_nsec());
        Self {
            bytes: found.len(),
            modified_ns: found.modified().map_or(0, nanoseconds),
            inode: found.ino(),
            changed_ns: changed_ns.cast_unsigned(),
        }
    }

    #[cfg(not(unix))]
    pub fn of(found: &Metadata) -> Self {
        Self {
            bytes: found.len(),
            modified_ns: found.modified().map_or(0, nanoseconds),
            inode: found.created().map_or(0, nanoseconds),
            changed_ns: 0,
        }
    }
}

fn nanoseconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64
}
