//! What the cache folder holds, within `--disk`, and its removal.
//!
//! Each folder two levels down has a label that names its model. Conversions and downloads stay until
//! they are removed. Pieces can be fetched again, so those that no part has leased make way: first
//! the pieces of models that are not in the catalog, and then spare copies.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError, Weak},
};

use bytesize::ByteSize;
use covey_formats::TensorSource;
use covey_proto::peer::{CacheLabel, ModelSource, WantedModel, model_source::Place};
use data_encoding::HEXLOWER;
use prost::Message;
use tokio::sync::watch;

use super::{
    WeightsError,
    checksums::Checksums,
    digest,
    files::{entries, parts_of, size, write_whole},
    hub_cache::{discard, listing},
    pieces::PieceId,
    shelf::Shelf,
    source::{is_named, is_same_model, is_same_place},
};

/// Each number is the version of the layout below it.
pub(super) const CONVERTED: &str = "converted-v1";
const PIECES: &str = "pieces-v1";
const DOWNLOADS: &str = "downloads-v1";
const CHECKSUMS: &str = "checksums-v1";

const LABEL_FILE: &str = "label";
const LABEL_VERSION: u32 = 1;

/// A tenth of the free space, and no more than this, is left to other programs.
const MAX_RESERVE_BYTES: u64 = 2 << 30;

#[derive(Debug)]
pub(super) struct Cache {
    pub folder: PathBuf,
    pub checksums: Checksums,
    cap_bytes: Option<u64>,
    leases: Mutex<Vec<Weak<Leased>>>,
    /// The catalog's models.
    pub wanted: watch::Sender<Vec<WantedModel>>,
    /// Changes when pieces have made way.
    pub evicted: watch::Sender<()>,
}

#[derive(Debug)]
struct Leased {
    folder: PathBuf,
    pieces: BTreeSet<PieceId>,
}

/// Keeps some pieces on the disk.
pub(crate) struct PieceLease {
    _leased: Arc<Leased>,
}

/// Which pieces may make way for new bytes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Urgency {
    /// Those of models that are not in the catalog.
    Spare,
    /// All that are not leased.
    Needed,
}

/// What came of removing a model from a machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Removal {
    /// The machine had nothing of it.
    Absent,
    /// All of it was deleted.
    Removed,
    /// Some of it stays, since a model of the catalog uses that.
    InUse,
}

impl Cache {
    pub fn new(folder: PathBuf, cap_bytes: Option<u64>) -> Self {
        let (leases, wanted, evicted) = Default::default();
        let checksums = Checksums::new(folder.join(CHECKSUMS));
        Self { folder, checksums, cap_bytes, leases, wanted, evicted }
    }

    /// Where a model revision's pieces go.
    pub fn shelf_folder(&self, model_revision: &[u8]) -> PathBuf {
        self.folder
            .join(PIECES)
            .join(HEXLOWER.encode(&model_revision[..model_revision.len().min(16)]))
    }

    pub fn lease(&self, folder: &Path, pieces: BTreeSet<PieceId>) -> PieceLease {
        let leased = Arc::new(Leased { folder: folder.to_owned(), pieces });
        let mut leases = self.leases.lock().unwrap_or_else(PoisonError::into_inner);
        leases.retain(|lease| lease.strong_count() > 0);
        leases.push(Arc::downgrade(&leased));
        PieceLease { _leased: leased }
    }

    /// Records that `file` is about to be downloaded into the hub's cache, which others share.
    pub fn note_download(&self, source: &ModelSource, file: &Path) -> Result<(), WeightsError> {
        let name = blake3::hash(&source.encode_to_vec()).to_hex();
        let folder = self.folder.join(DOWNLOADS).join(&name[..32]);
        let mut downloads = read_label(&folder).unwrap_or_default().downloads;
        let file = file.to_string_lossy().into_owned();
        downloads.retain(|earlier| *earlier != file);
        downloads.push(file);
        write_label(&folder, source, downloads)
    }

    /// What the pieces in `own` may take, those that are there included, if all else made way.
    pub fn room_bytes(&self, own: &Path) -> u64 {
        let others = self.loose(Urgency::Needed).into_iter().filter(|file| !file.starts_with(own));
        let freed: u64 = others.chain(Shelf::listing(own).into_values()).map(|it| size(&it)).sum();
        self.slack_bytes().saturating_add_unsigned(freed).max(0).cast_unsigned()
    }

    /// Deletes pieces until `bytes` more can be written. If that cannot be, it deletes none.
    pub fn make_room(&self, bytes: u64, urgency: Urgency) -> Result<(), WeightsError> {
        let mut slack = self.slack_bytes();
        let mut victims = Vec::new();
        let is_short = |slack: i64| bytes > 0 && i128::from(slack) < i128::from(bytes);
        let mut loose = if is_short(slack) { self.loose(urgency) } else { Vec::new() }.into_iter();
        while is_short(slack) {
            let Some(file) = loose.next() else {
                return Err(WeightsError::Unavailable(format!(
                    "{} must be written to {}, which has room for {}; raise --disk, free some \
                     space, or drop a model with `covey model remove`",
                    ByteSize(bytes),
                    self.folder.display(),
                    ByteSize(slack.max(0).cast_unsigned()),
                )));
            };
            slack = slack.saturating_add_unsigned(size(&file));
            victims.push(file);
        }
        for file in &victims {
            fs::remove_file(file).map_err(WeightsError::at(file))?;
        }
        self.evicted.send_if_modified(|()| !victims.is_empty());
        Ok(())
    }

    /// The pieces that other model revisions of `source` with the same header have left, and that may
    /// make way.
    pub fn former_pieces(
        &self,
        source: &ModelSource,
        own: &Shelf,
        urgency: Urgency,
    ) -> BTreeMap<PieceId, PathBuf> {
        let is_former = |folder: &PathBuf| {
            folder != own.folder()
                && read_label(folder).is_some_and(|label| label.source.as_ref() == Some(source))
                && Shelf::stored_header(folder, &digest(own.header())).is_some()
        };
        let folders = self.folders(PIECES).map(|(_, folder)| folder).filter(is_former);
        let pieces: Vec<_> = folders.flat_map(|folder| Shelf::listing(&folder)).collect();
        if pieces.is_empty() {
            return BTreeMap::new();
        }
        let loose = BTreeSet::from_iter(self.loose(urgency));
        pieces.into_iter().filter(|(_, file)| loose.contains(file)).collect()
    }

    /// Deletes what this node has fetched or made of a model, but for what the `wanted` models use.
    pub fn remove(&self, source: &ModelSource, wanted: &[WantedModel]) -> Removal {
        let wanted: Vec<_> = wanted.iter().filter_map(|model| model.source.as_ref()).collect();
        let in_use: BTreeSet<_> = wanted.iter().flat_map(|source| files_of(source)).collect();
        let is_in_use =
            |file: &PathBuf| file.canonicalize().is_ok_and(|real| in_use.contains(&real));
        let mut removal = Removal::Absent;
        for (kind, folder) in
            [CONVERTED, PIECES, DOWNLOADS].into_iter().flat_map(|kind| self.folders(kind))
        {
            let Some(CacheLabel { source: Some(own), downloads, .. }) = read_label(&folder) else {
                continue;
            };
            // All types of a checkpoint are made from the same downloads.
            let is_same = if kind == DOWNLOADS && !super::is_gguf(&own.quant) {
                is_same_place
            } else {
                is_same_model
            };
            if !is_same(&own, source) && !is_named(&own, source) {
                continue;
            }
            let downloads: Vec<_> = downloads.into_iter().map(PathBuf::from).collect();
            let made = entries(&folder).filter(|_| kind == CONVERTED);
            let files: Vec<_> = made.chain(downloads.iter().cloned()).collect();
            if wanted.iter().any(|wanted| is_same(&own, wanted)) || files.iter().any(is_in_use) {
                tracing::info!("keeping {} of {own}, which a model uses", folder.display());
                removal = Removal::InUse;
                continue;
            }
            tracing::info!("removing {} of {own}", folder.display());
            removal = removal.max(Removal::Removed);
            files.iter().for_each(|file| self.checksums.forget(file));
            let mut present = downloads.iter().filter(|file| file.exists());
            let removed = present.try_for_each(|file| discard(file));
            if let Err(error) = removed.and_then(|()| fs::remove_dir_all(&folder)) {
                tracing::warn!("cannot remove all of {}: {error}", folder.display());
            }
        }
        removal
    }

    /// What can be written now. It is negative beyond the cap.
    pub fn slack_bytes(&self) -> i64 {
        let free = self.folder.ancestors().find_map(|folder| fs4::available_space(folder).ok());
        let free =
            free.map_or(i64::MAX, |free| (free - (free / 10).min(MAX_RESERVE_BYTES)).cast_signed());
        let Some(cap) = self.cap_bytes else { return free };
        let folders =
            [CONVERTED, PIECES, DOWNLOADS].into_iter().flat_map(|kind| self.folders(kind));
        let used = folders.flat_map(|(_, folder)| {
            let downloads = read_label(&folder).unwrap_or_default().downloads;
            entries(&folder).chain(downloads.into_iter().map(PathBuf::from))
        });
        let used: u64 = used.collect::<BTreeSet<_>>().iter().map(|file| size(file)).sum();
        free.min(i64::try_from(cap).unwrap_or(i64::MAX).saturating_sub_unsigned(used))
    }

    /// The files of the pieces that may make way, in the order in which they do.
    fn loose(&self, urgency: Urgency) -> Vec<PathBuf> {
        let wanted: Vec<_> =
            self.wanted.borrow().iter().map(|it| self.shelf_folder(&it.model_revision)).collect();
        let leases = self.leases.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let leases: Vec<_> = leases.iter().filter_map(Weak::upgrade).collect();
        let mut folders: Vec<_> = self.folders(PIECES).map(|(_, folder)| folder).collect();
        folders.retain(|folder| urgency == Urgency::Needed || !wanted.contains(folder));
        folders.sort_by_key(|folder| wanted.contains(folder));
        let unleased = |folder: &PathBuf| {
            let mut pieces = Shelf::listing(folder);
            pieces.retain(|id, _| {
                !leases.iter().any(|it| it.folder == *folder && it.pieces.contains(id))
            });
            pieces.into_values()
        };
        folders.iter().flat_map(unleased).collect()
    }

    fn folders(&self, kind: &'static str) -> impl Iterator<Item = (&'static str, PathBuf)> + use<> {
        entries(&self.folder.join(kind)).map(move |folder| (kind, folder))
    }
}

/// The files that a model which was loaded by its path may read, with their links resolved.
fn files_of(source: &ModelSource) -> Vec<PathBuf> {
    let Some(Place::Path(path)) = &source.place else { return Vec::new() };
    let path = Path::new(path);
    let within = listing(path).into_keys().map(|name| path.join(name));
    parts_of(path).chain(within).filter_map(|file| file.canonicalize().ok()).collect()
}

/// Makes a folder, and labels it.
pub(super) fn write_label(
    folder: &Path,
    source: &ModelSource,
    downloads: Vec<String>,
) -> Result<(), WeightsError> {
    let label =
        CacheLabel { format_version: LABEL_VERSION, source: Some(source.clone()), downloads };
    if read_label(folder).as_ref() == Some(&label) {
        return Ok(());
    }
    fs::create_dir_all(folder).map_err(WeightsError::at(folder))?;
    write_whole(&folder.join(LABEL_FILE), &[&label.encode_to_vec()])
}

fn read_label(folder: &Path) -> Option<CacheLabel> {
    let label = CacheLabel::decode(&fs::read(folder.join(LABEL_FILE)).ok()?[..]).ok();
    label.filter(|label| label.format_version == LABEL_VERSION)
}
