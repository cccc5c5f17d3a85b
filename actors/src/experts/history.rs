//! How often this node's stages have selected each expert: a file for each model, under the digest of
//! its header. The coordinator sums the nodes' counts.

use std::{
    collections::HashMap,
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use covey_proto::peer::ExpertUsage;
use data_encoding::HEXLOWER;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::weights::Digest;

const FORMAT_VERSION: u32 = 1;

/// The histories of all models.
#[derive(Debug)]
pub struct Histories {
    folder: PathBuf,
    tallies: Mutex<HashMap<Digest, Arc<Tally>>>,
    /// Held while files are written, so that older counts never replace newer ones.
    writing: Mutex<()>,
}

/// One model's counts.
#[derive(Debug)]
pub(crate) struct Tally {
    halves: [Vec<AtomicU64>; 2],
    is_unsaved: AtomicBool,
    /// Absent if the file there must be left as it is.
    path: Option<PathBuf>,
}

#[derive(Deserialize, Serialize)]
struct Stored {
    format_version: u32,
    /// A count for each expert, in each half of the requests.
    halves: [Vec<u64>; 2],
}

#[derive(Deserialize)]
struct Versioned {
    format_version: u32,
}

#[derive(Debug, thiserror::Error)]
enum Unusable {
    #[error(transparent)]
    Unreadable(#[from] io::Error),
    #[error("it is in format {0}, of a later Covey")]
    Newer(u32),
    #[error(transparent)]
    Malformed(#[from] serde_json::Error),
    #[error("it does not have a count for each expert")]
    Misshapen,
}

impl Histories {
    /// This touches no file.
    pub fn new(data_dir: &Path) -> Self {
        Self {
            folder: data_dir.join("experts"),
            tallies: Mutex::default(),
            writing: Mutex::default(),
        }
    }

    /// The counts of a model with this many experts, which are read at the first call.
    pub(crate) fn of(&self, model: &Digest, experts: usize) -> Arc<Tally> {
        let path = self.folder.join(format!("{}.json", HEXLOWER.encode(&model[..16])));
        let mut tallies = self.tallies.lock().unwrap_or_else(PoisonError::into_inner);
        Arc::clone(tallies.entry(*model).or_insert_with(|| Arc::new(Tally::open(path, experts))))
    }

    /// Writes the counts that have changed. Each file is replaced whole, or not at all.
    pub fn save(&self) {
        let _turn = self.writing.lock().unwrap_or_else(PoisonError::into_inner);
        let tallies = self.tallies.lock().unwrap_or_else(PoisonError::into_inner).clone();
        for tally in tallies.values().filter(|tally| tally.is_unsaved.swap(false, Relaxed)) {
            if let Some(path) = &tally.path
                && let Err(error) = self.write(path, tally)
            {
                tracing::warn!("cannot store the experts' usage in {}: {error}", path.display());
            }
        }
    }

    fn write(&self, path: &Path, tally: &Tally) -> io::Result<()> {
        let stored = Stored { format_version: FORMAT_VERSION, halves: tally.counts() };
        fs::create_dir_all(&self.folder)?;
        let mut file = NamedTempFile::new_in(&self.folder)?;
        file.write_all(&serde_json::to_vec(&stored)?)?;
        file.as_file().sync_data()?;
        Ok(file.persist(path).map(drop)?)
    }
}

impl Tally {
    fn open(path: PathBuf, experts: usize) -> Self {
        let (mut halves, mut may_write) = ([vec![0; experts], vec![0; experts]], true);
        match read(&path, experts) {
            Ok(stored) => halves = stored,
            Err(Unusable::Unreadable(error)) if error.kind() == io::ErrorKind::NotFound => {}
            Err(cause @ (Unusable::Unreadable(_) | Unusable::Newer(_))) => {
                tracing::warn!("the usage history {} is left unused: {cause}", path.display());
                may_write = false;
            }
            Err(cause) => may_write = set_aside(&path, &cause),
        }
        let halves = halves.map(|half| half.into_iter().map(AtomicU64::new).collect());
        Self { halves, is_unsaved: AtomicBool::new(false), path: may_write.then_some(path) }
    }

    /// Counts one selection.
    pub fn count(&self, expert: u32, is_second_half: bool) {
        self.halves[usize::from(is_second_half)][expert as usize].fetch_add(1, Relaxed);
        self.is_unsaved.store(true, Relaxed);
    }

    pub fn usage(&self) -> ExpertUsage {
        let [first_half, second_half] = self.counts();
        ExpertUsage { first_half, second_half }
    }

    fn counts(&self) -> [Vec<u64>; 2] {
        self.halves.each_ref().map(|half| half.iter().map(|count| count.load(Relaxed)).collect())
    }
}

fn read(path: &Path, experts: usize) -> Result<[Vec<u64>; 2], Unusable> {
    let bytes = fs::read(path)?;
    let Versioned { format_version } = serde_json::from_slice(&bytes)?;
    if format_version > FORMAT_VERSION {
        return Err(Unusable::Newer(format_version));
    }
    let Stored { halves, .. } = serde_json::from_slice(&bytes)?;
    halves.iter().all(|half| half.len() == experts).then_some(halves).ok_or(Unusable::Misshapen)
}

/// Says whether the file has made way for a new one.
fn set_aside(path: &Path, cause: &Unusable) -> bool {
    let aside = path.with_extension("corrupt");
    let moved = fs::rename(path, &aside);
    let outcome = match &moved {
        Ok(()) => format!("it is set aside as {}, and counting starts again", aside.display()),
        Err(error) => format!("it cannot be set aside ({error}), and is left unused"),
    };
    tracing::warn!("the usage history {} is corrupt ({cause}); {outcome}", path.display());
    moved.is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const MODEL: Digest = [7; 32];

    /// Starts from a file with this text, and counts one selection.
    fn run(folder: &Path, text: Option<&str>) -> (ExpertUsage, PathBuf) {
        let path = folder.join("experts").join("07".repeat(16) + ".json");
        fs::create_dir_all(folder.join("experts")).unwrap();
        text.inspect(|text| fs::write(&path, text).unwrap());
        let histories = Histories::new(folder);
        histories.of(&MODEL, 2).count(1, true);
        histories.save();
        (histories.of(&MODEL, 2).usage(), path)
    }

    #[test]
    fn counts_of_format_1_are_read_added_to_and_read_again() {
        let folder = tempfile::tempdir().unwrap();
        run(folder.path(), Some(r#"{"format_version": 1, "halves": [[5, 6], [7, 8]]}"#));
        let expected = ExpertUsage { first_half: vec![5, 6], second_half: vec![7, 10] };
        assert_eq!(run(folder.path(), None).0, expected);
    }

    #[test]
    fn a_corrupt_file_is_set_aside_whole() {
        for text in ["", r#"{"format_version": 1, "halves": [[5], [7]]}"#, r#"{"format_ver"#] {
            let folder = tempfile::tempdir().unwrap();
            let (usage, path) = run(folder.path(), Some(text));
            assert_eq!(usage.totals().collect::<Vec<_>>(), [0, 1]);
            assert_eq!(fs::read_to_string(path.with_extension("corrupt")).unwrap(), text);
            assert_eq!(read(&path, 2).unwrap(), [[0, 0], [0, 1]]);
        }
    }

    #[test]
    fn a_later_format_is_left_as_it_is() {
        let (folder, text) = (tempfile::tempdir().unwrap(), r#"{"format_version": 2}"#);
        assert_eq!(fs::read_to_string(run(folder.path(), Some(text)).1).unwrap(), text);
    }
}
