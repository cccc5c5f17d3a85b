//! The cache folder: its limit (`--disk`), eviction, and the removal of a model.
//!
//! Each folder two levels down has a label that names its model. Conversions and downloads stay
//! until they are removed. Pieces can be fetched again, so those that no shard has leased are
//! evicted when space is short: first the pieces of models that are not in the catalog, and then
//! spare copies.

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
    files::{entries, parts_of, size, write_atomically},
    hub_cache::{discard, listing},
    piece_cache::PieceCache,
    pieces::{PieceId, PieceSize},
    source::{is_named, is_same_model, is_same_place},
};

/// The top-level folders. Each name ends with the version of the layout inside it.
pub(super) const CONVERTED: &str = "converted-v1";
const PIECES: &str = "pieces-v1";
const DOWNLOADS: &str = "downloads-v1";
const CHECKSUMS: &str = "checksums-v1";

const LABEL_FILE: &str = "label";
const LABEL_VERSION: u32 = 1;

/// A tenth of the free space, and no more than this, is left to other programs.
const MAX_RESERVE_BYTES: u64 = 2 << 30;

#[derive(Debug)]
pub(super) struct DiskCache {
    pub folder: PathBuf,
    pub checksums: Checksums,
    pub piece_size: PieceSize,
    cap_bytes: Option<u64>,
    leases: Mutex<Vec<Weak<LeasedPieces>>>,
    /// The catalog's models.
    pub wanted: watch::Sender<Vec<WantedModel>>,
    /// This changes whenever pieces have been evicted.
    pub evicted: watch::Sender<()>,
}

#[derive(Debug)]
struct LeasedPieces {
    folder: PathBuf,
    pieces: BTreeSet<PieceId>,
}

/// Protects some pieces from eviction until it is dropped.
pub(crate) struct PieceLease {
    _leased: Arc<LeasedPieces>,
}

/// Why bytes are written, which decides the pieces that may be evicted for them.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Priority {
    /// Spare copies may evict only the pieces of models that are not in the catalog.
    Prefetch,
    /// A load may evict every piece that is not leased.
    Load,
}

/// The result of removing a model from a machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Removal {
    /// The machine had nothing of the model.
    Absent,
    /// Everything of the model was deleted.
    Removed,
    /// Some files stay, because a model of the catalog uses them.
    InUse,
}

impl DiskCache {
    pub fn new(folder: PathBuf, cap_bytes: Option<u64>, piece_size: PieceSize) -> Self {
        Self {
            checksums: Checksums::new(folder.join(CHECKSUMS)),
            folder,
            piece_size,
            cap_bytes,
            leases: Mutex::default(),
            wanted: watch::Sender::default(),
            evicted: watch::Sender::default(),
        }
    }

    /// The folder of a model revision's pieces.
    pub fn piece_folder(&self, model_revision: &[u8]) -> PathBuf {
        self.folder
            .join(PIECES)
            .join(HEXLOWER.encode(&model_revision[..model_revision.len().min(16)]))
    }

    /// Protects these pieces, and every other part of them, since a read may use any.
    pub fn lease(&self, folder: &Path, pieces: &BTreeSet<PieceId>) -> PieceLease {
        let pieces = pieces.iter().map(|id| id.whole()).collect();
        let leased = Arc::new(LeasedPieces { folder: folder.to_owned(), pieces });
        let mut leases = self.leases.lock().unwrap_or_else(PoisonError::into_inner);
        leases.retain(|lease| lease.strong_count() > 0);
        leases.push(Arc::downgrade(&leased));
        PieceLease { _leased: leased }
    }

    /// Records that `file` is about to be downloaded into the hub's cache, which others share.
    pub fn record_download(&self, source: &ModelSource, file: &Path) -> Result<(), WeightsError> {
        let name = blake3::hash(&source.encode_to_vec()).to_hex();
        let folder = self.folder.join(DOWNLOADS).join(&name[..32]);
        let mut downloads = read_label(&folder).unwrap_or_default().downloads;
        let file = file.to_string_lossy().into_owned();
        downloads.retain(|earlier| *earlier != file);
        downloads.push(file);
        write_label(&folder, source, downloads)
    }

    /// How many bytes the pieces in the folder `own` may take, including those that are there, if
    /// all other evictable pieces were evicted.
    pub fn room_bytes(&self, own: &Path) -> u64 {
        let others =
            self.evictable(Priority::Load).into_iter().filter(|file| !file.starts_with(own));
        let freed: u64 =
            others.chain(PieceCache::listing(own).into_values()).map(|file| size(&file)).sum();
        self.free_bytes().saturating_add_unsigned(freed).max(0).cast_unsigned()
    }

    /// Evicts pieces until `bytes` more can be written. If that is impossible, it evicts none and
    /// fails.
    pub fn make_room(&self, bytes: u64, priority: Priority) -> Result<(), WeightsError> {
        let mut free = self.free_bytes();
        let mut victims = Vec::new();
        let is_short = |free: i64| bytes > 0 && i128::from(free) < i128::from(bytes);
        let mut evictable =
            if is_short(free) { self.evictable(priority) } else { Vec::new() }.into_iter();
        while is_short(free) {
            let Some(file) = evictable.next() else {
                return Err(WeightsError::Unavailable(format!(
                    "{} must be written to {}, which has room for {}; raise --disk, free some \
                     space, or drop a model with `covey model remove`",
                    ByteSize(bytes),
                    self.folder.display(),
                    ByteSize(free.max(0).cast_unsigned()),
                )));
            };
            free = free.saturating_add_unsigned(size(&file));
            victims.push(file);
        }
        for file in &victims {
            fs::remove_file(file).map_err(WeightsError::at(file))?;
        }
        self.evicted.send_if_modified(|()| !victims.is_empty());
        Ok(())
    }

    /// The evictable pieces that other revisions of `source` with the same header have left.
    pub fn former_pieces(
        &self,
        source: &ModelSource,
        own: &PieceCache,
        priority: Priority,
    ) -> BTreeMap<PieceId, PathBuf> {
        let is_former = |folder: &PathBuf| {
            folder != own.folder()
                && read_label(folder).is_some_and(|label| label.source.as_ref() == Some(source))
                && PieceCache::stored_header(folder, &digest(own.header())).is_some()
        };
        let folders = self.folders(PIECES).map(|(_, folder)| folder).filter(is_former);
        let pieces: Vec<_> = folders.flat_map(|folder| PieceCache::listing(&folder)).collect();
        if pieces.is_empty() {
            return BTreeMap::new();
        }
        let evictable = BTreeSet::from_iter(self.evictable(priority));
        pieces.into_iter().filter(|(_, file)| evictable.contains(file)).collect()
    }

    /// Deletes what this node has fetched or converted of a model, except what the `wanted` models
    /// use.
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
            let mut files = if kind == CONVERTED { entries(&folder).collect() } else { Vec::new() };
            files.extend(downloads.iter().cloned());
            if wanted.iter().any(|wanted| is_same(&own, wanted)) || files.iter().any(is_in_use) {
                tracing::info!("keeping {} of {own}, which a model uses", folder.display());
                removal = Removal::InUse;
                continue;
            }
            tracing::info!("removing {} of {own}", folder.display());
            removal = removal.max(Removal::Removed);
            for file in &files {
                self.checksums.forget(file);
            }
            let mut present = downloads.iter().filter(|file| file.exists());
            let removed = present.try_for_each(|file| discard(file));
            if let Err(error) = removed.and_then(|()| fs::remove_dir_all(&folder)) {
                tracing::warn!("cannot remove all of {}: {error}", folder.display());
            }
        }
        removal
    }

    /// How many bytes can be written now. The number is negative when the cache is over its cap.
    pub fn free_bytes(&self) -> i64 {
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

    /// The files of the pieces that may be evicted, in the order of eviction.
    fn evictable(&self, priority: Priority) -> Vec<PathBuf> {
        let wanted: Vec<_> = self
            .wanted
            .borrow()
            .iter()
            .map(|model| self.piece_folder(&model.model_revision))
            .collect();
        let leases = self.leases.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let leases: Vec<_> = leases.iter().filter_map(Weak::upgrade).collect();
        let mut folders: Vec<_> = self.folders(PIECES).map(|(_, folder)| folder).collect();
        folders.retain(|folder| priority == Priority::Load || !wanted.contains(folder));
        folders.sort_by_key(|folder| wanted.contains(folder));
        let unleased = |folder: &PathBuf| {
            let mut pieces = PieceCache::listing(folder);
            pieces.retain(|id, _| {
                !leases
                    .iter()
                    .any(|lease| lease.folder == *folder && lease.pieces.contains(&id.whole()))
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

/// Creates a folder and writes its label.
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
    write_atomically(&folder.join(LABEL_FILE), &[&label.encode_to_vec()])
}

fn read_label(folder: &Path) -> Option<CacheLabel> {
    let label = CacheLabel::decode(&fs::read(folder.join(LABEL_FILE)).ok()?[..]).ok();
    label.filter(|label| label.format_version == LABEL_VERSION)
}
