//! The hashes of whole files. Each is computed once, and remembered for as long as the file's size,
//! times and inode stay the same.

use std::{
    collections::HashMap,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use covey_formats::read_at;
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, time::timeout};

use super::{
    ProgressFn, REPORT_PERIOD, WeightsError, file_state::FileState, files::write_atomically,
    hashing, progress,
};

const FORMAT_VERSION: u32 = 1;

/// File times advance in ticks no longer than this, so a write that comes later gives a new time.
const CLOCK_TICK: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug)]
pub(super) enum Algorithm {
    Blake3,
    /// The hub publishes this hash of each large file.
    Sha256,
}

/// What is stored of one file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Record {
    format_version: u32,
    state: FileState,
    /// The file's hash in that state, in hex.
    hash: String,
    /// The hash that a download or a conversion must keep.
    expected: Option<String>,
}

#[derive(Clone, Debug)]
enum Hashing {
    Busy { done_bytes: u64 },
    Done(String),
    Failed(String),
}

#[derive(Debug)]
struct Job {
    state: FileState,
    hashing: watch::Receiver<Hashing>,
}

#[derive(Debug)]
pub(super) struct Checksums {
    folder: PathBuf,
    /// The latest job for each record's path. A job outlives its callers, so that a profile request
    /// which cannot wait for a large file finds the hash next time, even if the record cannot be
    /// written.
    jobs: Mutex<HashMap<PathBuf, Job>>,
}

impl Checksums {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, jobs: Mutex::default() }
    }

    /// The hash of a file as it is now, in hex.
    pub async fn of(
        &self,
        file: &Path,
        algorithm: Algorithm,
        report: ProgressFn<'_>,
    ) -> Result<String, WeightsError> {
        let state = FileState::at(file)?;
        let record_path = self.record_path(file, algorithm);
        if let Some(record) = read(&record_path).filter(|record| record.state == state) {
            return Ok(record.hash);
        }
        let mut hashing = self.start(file, algorithm, state, record_path);
        loop {
            let has_ended = |hashing: &Hashing| !matches!(hashing, Hashing::Busy { .. });
            if let Ok(Err(_)) = timeout(REPORT_PERIOD, hashing.wait_for(has_ended)).await {
                return Err(WeightsError::Stopped);
            }
            let latest = hashing.borrow().clone();
            match latest {
                Hashing::Busy { done_bytes } => {
                    report(progress("checking", done_bytes, state.bytes))
                }
                Hashing::Done(hash) => return Ok(hash),
                Hashing::Failed(message) => return Err(WeightsError::Unavailable(message)),
            }
        }
    }

    /// The hash that was last given to [`expect`](Self::expect) for this file.
    pub fn expected(&self, file: &Path, algorithm: Algorithm) -> Option<String> {
        read(&self.record_path(file, algorithm))?.expected
    }

    /// Records that a file has this hash now, and must keep it.
    pub fn expect(&self, file: &Path, algorithm: Algorithm, hash: String) {
        if let Ok(state) = FileState::at(file) {
            let expected = Some(hash.clone());
            let record = Record { format_version: FORMAT_VERSION, state, hash, expected };
            write(&self.record_path(file, algorithm), &record);
        }
    }

    /// Drops what is known of a file that is about to be deleted or renamed.
    pub fn forget(&self, file: &Path) {
        for algorithm in [Algorithm::Blake3, Algorithm::Sha256] {
            let record_path = self.record_path(file, algorithm);
            self.jobs().remove(&record_path);
            fs::remove_file(record_path).ok();
        }
    }

    /// Joins the job that hashes the file in this state, or else starts one.
    fn start(
        &self,
        file: &Path,
        algorithm: Algorithm,
        state: FileState,
        record_path: PathBuf,
    ) -> watch::Receiver<Hashing> {
        let mut jobs = self.jobs();
        if let Some(job) = jobs.get(&record_path).filter(|job| job.state == state)
            && !matches!(*job.hashing.borrow(), Hashing::Failed(_))
        {
            return job.hashing.clone();
        }
        let (sender, hashing) = watch::channel(Hashing::Busy { done_bytes: 0 });
        jobs.insert(record_path.clone(), Job { state, hashing: hashing.clone() });
        let file = file.to_owned();
        // This is a plain thread, because tokio would wait for a blocking task before it let the
        // process end.
        thread::spawn(move || {
            let outcome = match hash_in_state(&file, algorithm, state, &sender) {
                Ok(hash) => {
                    let earlier = read(&record_path).unwrap_or_default();
                    let record = Record {
                        format_version: FORMAT_VERSION,
                        state,
                        hash: hash.clone(),
                        ..earlier
                    };
                    write(&record_path, &record);
                    Hashing::Done(hash)
                }
                Err(error) => Hashing::Failed(error.to_string()),
            };
            sender.send_replace(outcome);
        });
        hashing
    }

    /// The path of a file's record.
    fn record_path(&self, file: &Path, algorithm: Algorithm) -> PathBuf {
        let file = file.canonicalize().unwrap_or_else(|_| file.to_owned());
        let name = blake3::hash(file.as_os_str().as_encoded_bytes()).to_hex();
        let extension = match algorithm {
            Algorithm::Blake3 => "blake3.json",
            Algorithm::Sha256 => "sha256.json",
        };
        self.folder.join(&name[..32]).with_extension(extension)
    }

    fn jobs(&self) -> MutexGuard<'_, HashMap<PathBuf, Job>> {
        self.jobs.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Hashes a file, and fails as soon as the file is no longer in `state`.
fn hash_in_state(
    path: &Path,
    algorithm: Algorithm,
    state: FileState,
    status: &watch::Sender<Hashing>,
) -> Result<String, WeightsError> {
    thread::sleep(CLOCK_TICK);
    let file = File::open(path).map_err(WeightsError::at(path))?;
    let done_bytes = AtomicU64::new(0);
    let has_changed = AtomicBool::new(false);
    let check = || {
        if FileState::of(&file.metadata()?) != state {
            has_changed.store(true, Relaxed);
            return Err(io::ErrorKind::Interrupted.into());
        }
        io::Result::Ok(())
    };
    let read = |offset, bytes: &mut [u8]| {
        let outcome = read_at(&file, offset, bytes);
        check().and(outcome)?;
        done_bytes.fetch_add(bytes.len() as u64, Relaxed);
        // Waiters poll the progress, so they are not woken for it.
        status.send_if_modified(|hashing| {
            *hashing = Hashing::Busy { done_bytes: done_bytes.load(Relaxed) };
            false
        });
        Ok(())
    };
    let hash = check().and_then(|()| match algorithm {
        Algorithm::Blake3 => hashing::blake3(state.bytes, &read),
        Algorithm::Sha256 => hashing::sha256(state.bytes, &read),
    });
    if has_changed.into_inner() {
        return Err(WeightsError::Changing(path.to_owned()));
    }
    hash.map_err(WeightsError::at(path))
}

fn read(record_path: &Path) -> Option<Record> {
    let record: Record = serde_json::from_slice(&fs::read(record_path).ok()?).ok()?;
    (record.format_version == FORMAT_VERSION).then_some(record)
}

/// Stores a record. A failure costs only the time to hash the file again in the next run.
fn write(record_path: &Path, record: &Record) {
    if read(record_path).as_ref() != Some(record)
        && let Some(folder) = record_path.parent()
        && let Ok(json) = serde_json::to_vec(record)
        && fs::create_dir_all(folder).is_ok()
    {
        write_atomically(record_path, &[&json]).ok();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[actix::test]
    async fn a_hash_is_remembered_between_runs_until_the_file_is_written_to() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("file");
        let run = || Checksums::new(folder.path().join("records"));
        let hash = async || run().of(&file, Algorithm::Sha256, &drop).await.unwrap();
        fs::write(&file, "abc").unwrap();
        assert!(hash().await.starts_with("ba7816bf8f01cfea414140de5dae2223"));

        run().expect(&file, Algorithm::Sha256, "remembered".into());
        assert_eq!(hash().await, "remembered");
        fs::write(&file, "abd").unwrap();
        assert!(hash().await.starts_with("a52d159f262b2c6ddb724a61840befc3"));
        assert_eq!(run().expected(&file, Algorithm::Sha256).unwrap(), "remembered");
    }
}
