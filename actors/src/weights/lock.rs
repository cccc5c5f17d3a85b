//! File locks, by which processes take turns at a download or a conversion.

use std::{
    fs::{self, File, TryLockError},
    path::Path,
    time::Duration,
};

use super::{WeightsError, files};

const RETRY: Duration = Duration::from_millis(100);

/// The operating system's lock on a file, which is released however its holder ends.
pub(super) struct Lock {
    _file: File,
}

impl Lock {
    /// Waits for as long as a live process holds the lock, calling `waiting` now and then. It polls,
    /// since a thread blocked on the lock could not be cancelled.
    pub(super) async fn take(path: &Path, waiting: impl Fn()) -> Result<Self, WeightsError> {
        let folder = path.parent().unwrap_or(path);
        fs::create_dir_all(folder).map_err(WeightsError::at(folder))?;
        let file = File::create(path).map_err(WeightsError::at(path))?;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Self { _file: file }),
                Err(TryLockError::WouldBlock) => waiting(),
                Err(TryLockError::Error(error)) => return Err(WeightsError::at(path)(error)),
            }
            tokio::time::sleep(RETRY).await;
        }
    }
}

/// The total size of a folder's files with this extension, which shows the progress of the lock's
/// holder.
pub(super) fn bytes_so_far(folder: &Path, extension: &str) -> u64 {
    files::with_extension(folder, extension).map(|file| files::size(&file)).sum()
}
