//! Keeps the counts of this node's expert selections in a file for each model, which is named by the
//! digest of the model's header. The coordinator sums the nodes' counts.
//!
//! A new converter gives a checkpoint a new header. So each file is labelled with its model's source,
//! and a conversion starts from the counts of an earlier converter's.

use std::{
    collections::HashMap,
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
};

use covey_formats::Header;
use covey_proto::peer::{ModelSource, WantedModel};
use data_encoding::HEXLOWER;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::counts::ExpertCounts;
use crate::weights::{
    CONVERTER_KEY, Digest, ModelDescription, conversion_type, converter_version, digest,
};

const FORMAT_VERSION: u32 = 1;

/// Files without a label date from this converter, which did not write the key below.
const UNLABELLED_CONVERTER: u32 = 2;
const LATER_KEY: &str = "tokenizer.ggml.suppress_tokens";

/// The histories of all models.
#[derive(Debug)]
pub struct Histories {
    folder: PathBuf,
    by_model: Mutex<HashMap<Digest, History>>,
    /// This is held while files are written, so that older counts never replace newer ones.
    writing: Mutex<()>,
}

/// One model's counts, and the file that they go to.
#[derive(Clone, Debug)]
struct History {
    counts: Arc<ExpertCounts>,
    /// This is absent if the file there must be left as it is.
    path: Option<PathBuf>,
    label: Option<Label>,
}

#[derive(Deserialize, Serialize)]
struct Stored {
    format_version: u32,
    /// A count for each expert, in each half of the requests.
    halves: [Vec<u64>; 2],
    label: Option<Label>,
}

/// Says which model some counts are of, in terms that outlast its header.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
struct Label {
    /// The path or the hub name, with the type.
    source: String,
    converter_version: Option<u32>,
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
    /// Makes the histories of a data folder. This touches no file.
    pub fn new(data_dir: &Path) -> Self {
        Self {
            folder: data_dir.join("experts"),
            by_model: Mutex::default(),
            writing: Mutex::default(),
        }
    }

    /// Labels the files that these models had before there were labels. It must be given the stored
    /// catalog before any model is placed, since that replaces outdated digests.
    pub fn label(&self, models: &[WantedModel]) {
        for model in models {
            let Ok(digest) = Digest::try_from(&model.header_digest[..]) else { continue };
            let path = self.path(&digest);
            if let Ok(mut stored @ Stored { label: None, .. }) = read(&path) {
                stored.label = model.source.as_ref().map(|source| Label::new(source, None));
                self.write(&path, &stored);
            }
        }
    }

    /// Gives the counts of a model with this many experts, which are read at the first call. A model
    /// that has none yet inherits those of its earlier conversion.
    pub(crate) fn open(&self, model: &ModelDescription, experts: usize) -> Arc<ExpertCounts> {
        self.counts(&model.digest, |path| {
            let label = Label::new(&model.source, converter_version(&model.header));
            let inherited =
                if path.exists() { None } else { self.predecessor(&model.header, &label, experts) };
            let mut history = History { label: Some(label), ..History::open(path, experts) };
            if let Some(halves) = inherited {
                history.counts = Arc::new(ExpertCounts::from_halves(halves));
                history.counts.mark_changed();
            }
            history
        })
    }

    /// Gives the counts of a model that has been opened, or else those of the model's own file.
    pub(crate) fn of(&self, model: &Digest, experts: usize) -> Arc<ExpertCounts> {
        self.counts(model, |path| History::open(path, experts))
    }

    fn counts(&self, model: &Digest, open: impl FnOnce(PathBuf) -> History) -> Arc<ExpertCounts> {
        let mut by_model = self.by_model.lock().unwrap_or_else(PoisonError::into_inner);
        Arc::clone(&by_model.entry(*model).or_insert_with(|| open(self.path(model))).counts)
    }

    fn path(&self, model: &Digest) -> PathBuf {
        self.folder.join(format!("{}.json", HEXLOWER.encode(&model[..16])))
    }

    /// Finds the counts that the same checkpoint had under the latest earlier converter.
    fn predecessor(&self, header: &Header, own: &Label, experts: usize) -> Option<[Vec<u64>; 2]> {
        let version = Some(own.converter_version?);
        let files = fs::read_dir(&self.folder).ok()?.flatten();
        let labelled = files.filter_map(|file| {
            let Stored { halves, label, .. } = read_fitting(&file.path(), experts).ok()?;
            let label = label.filter(|label| label.source == own.source)?;
            (label.converter_version < version).then_some((label.converter_version, halves))
        });
        if let Some((_, halves)) = labelled.max_by_key(|(version, _)| *version) {
            return Some(halves);
        }
        // A model that was not loaded at the upgrade got no label, so its old digest is worked out.
        let mut old = header.clone();
        old.metadata.remove(LATER_KEY);
        old.metadata.insert(CONVERTER_KEY, UNLABELLED_CONVERTER);
        read_fitting(&self.path(&digest(&old)), experts).ok().map(|stored| stored.halves)
    }

    /// Writes the counts that have changed. Each file is replaced whole, or not at all.
    pub fn save(&self) {
        let _turn = self.writing.lock().unwrap_or_else(PoisonError::into_inner);
        let by_model = self.by_model.lock().unwrap_or_else(PoisonError::into_inner).clone();
        for History { counts, path, label } in by_model.into_values() {
            if let Some(path) = path
                && counts.take_changed()
            {
                let halves = counts.halves();
                self.write(&path, &Stored { format_version: FORMAT_VERSION, halves, label });
            }
        }
    }

    fn write(&self, path: &Path, stored: &Stored) {
        let replace = || {
            fs::create_dir_all(&self.folder)?;
            let mut file = NamedTempFile::new_in(&self.folder)?;
            file.write_all(&serde_json::to_vec(stored)?)?;
            file.as_file().sync_data()?;
            io::Result::Ok(file.persist(path)?)
        };
        if let Err(error) = replace() {
            tracing::warn!("cannot store the experts' usage in {}: {error}", path.display());
        }
    }
}

impl Label {
    fn new(source: &ModelSource, converter_version: Option<u32>) -> Self {
        let place = ModelSource { place: source.place.clone(), quant: String::new() };
        let ty = conversion_type(&source.quant).map_or(source.quant.as_str(), |ty| ty.name());
        Self { source: format!("{place}:{ty}"), converter_version }
    }
}

impl History {
    fn open(path: PathBuf, experts: usize) -> Self {
        let mut halves = [vec![0; experts], vec![0; experts]];
        let mut may_write = true;
        let mut label = None;
        match read_fitting(&path, experts) {
            Ok(stored) => (halves, label) = (stored.halves, stored.label),
            Err(Unusable::Unreadable(error)) if error.kind() == io::ErrorKind::NotFound => {}
            Err(cause @ (Unusable::Unreadable(_) | Unusable::Newer(_))) => {
                tracing::warn!("the usage history {} is left unused: {cause}", path.display());
                may_write = false;
            }
            Err(cause) => may_write = set_aside(&path, &cause),
        }
        let path = may_write.then_some(path);
        Self { counts: Arc::new(ExpertCounts::from_halves(halves)), path, label }
    }
}

fn read(path: &Path) -> Result<Stored, Unusable> {
    let bytes = fs::read(path)?;
    let Versioned { format_version } = serde_json::from_slice(&bytes)?;
    if format_version > FORMAT_VERSION {
        return Err(Unusable::Newer(format_version));
    }
    Ok(serde_json::from_slice(&bytes)?)
}

fn read_fitting(path: &Path, experts: usize) -> Result<Stored, Unusable> {
    let stored = read(path)?;
    let fits = stored.halves.iter().all(|half| half.len() == experts);
    fits.then_some(stored).ok_or(Unusable::Misshapen)
}

/// Renames a corrupt file, and says whether it has made way for a new one.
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
    use covey_proto::peer::ExpertUsage;

    use super::*;

    const MODEL: Digest = [7; 32];

    /// Starts from a file with this text, and counts one selection.
    fn run(folder: &Path, text: Option<&str>) -> (ExpertUsage, PathBuf) {
        let path = folder.join("experts").join("07".repeat(16) + ".json");
        fs::create_dir_all(folder.join("experts")).unwrap();
        text.inspect(|text| fs::write(&path, text).unwrap());
        let histories = Histories::new(folder);
        histories.of(&MODEL, 2).add(1, true);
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

    /// A conversion of the checkpoint at `path`. `mark` stands for whatever else its header has.
    fn conversion(path: &str, version: u32, mark: u32) -> ModelDescription {
        let mut header = Header::default();
        header.metadata.insert(CONVERTER_KEY, version);
        header.metadata.insert("mark", mark);
        let place = Some(covey_proto::peer::model_source::Place::Path(path.into()));
        let source = ModelSource { place, quant: String::new() };
        let inventory = Default::default();
        ModelDescription { source, digest: digest(&header), header: header.into(), inventory }
    }

    #[test]
    fn a_checkpoints_counts_outlive_each_new_converter_and_go_to_no_other_model() {
        for is_in_catalog in [true, false] {
            let folder = tempfile::tempdir().unwrap();
            // Each run counts one selection, and gives the total.
            let run = |counts: &dyn Fn(&Histories) -> Arc<ExpertCounts>| {
                let histories = Histories::new(folder.path());
                let counts = counts(&histories);
                counts.add(1, true);
                histories.save();
                counts.usage().second_half[1]
            };
            let open = |model: ModelDescription| run(&|histories| histories.open(&model, 2));
            let ModelDescription { source, digest, .. } = conversion("/m", 2, 0);
            assert_eq!(run(&|histories| histories.of(&digest, 2)), 1);
            if is_in_catalog {
                let header_digest = digest.to_vec().into();
                let model =
                    WantedModel { source: Some(source), header_digest, ..Default::default() };
                Histories::new(folder.path()).label(&[model]);
            }
            assert_eq!(open(conversion("/m", 3, is_in_catalog.into())), 2);
            assert_eq!(open(conversion("/m", 4, 7)), 3);
            assert_eq!(open(conversion("/m", 5, 8)), 4);
            assert_eq!(open(conversion("/other", 5, 9)), 1);
        }
    }

    #[test]
    fn a_corrupt_file_is_set_aside_whole() {
        for text in ["", r#"{"format_version": 1, "halves": [[5], [7]]}"#, r#"{"format_ver"#] {
            let folder = tempfile::tempdir().unwrap();
            let (usage, path) = run(folder.path(), Some(text));
            assert_eq!(usage.totals().collect::<Vec<_>>(), [0, 1]);
            assert_eq!(fs::read_to_string(path.with_extension("corrupt")).unwrap(), text);
            assert_eq!(read(&path).unwrap().halves, [[0, 0], [0, 1]]);
        }
    }

    #[test]
    fn a_later_format_is_left_as_it_is() {
        let folder = tempfile::tempdir().unwrap();
        let text = r#"{"format_version": 2}"#;
        assert_eq!(fs::read_to_string(run(folder.path(), Some(text)).1).unwrap(), text);
    }
}
