//! What the cache folder holds, within `--disk`, and its removal.
//!
//! Each folder two levels down has a label that names its model. Conversions and downloads stay until
//! they are removed. Pieces can be fetched again, so those that no part has leased make way: first
//! the pieces of models that are not in the catalog, and then spare copies.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError, Weak},
};

use bytesize::ByteSize;
use covey_proto::peer::{CacheLabel, ModelSource, WantedModel};
use data_encoding::HEXLOWER;
use prost::Message;
use tokio::sync::watch;

use super::{
    WeightsError,
    files::{entries, size, write_whole},
    hub_cache::discard,
    pieces::PieceId,
    shelf::Shelf,
    source::{is_named, is_same_model, is_same_place},
};

/// Each number is the version of the layout below it.
pub(super) const CONVERTED: &str = "converted-v1";
const PIECES: &str = "pieces-v1";
const DOWNLOADS: &str = "downloads-v1";

const LABEL_FILE: &str = "label";
const LABEL_VERSION: u32 = 1;

/// A tenth of the free space, and no more than this, is left to other programs.
const MOST_RESERVE_BYTES: u64 = 2 << 30;

#[derive(Debug)]
pub(super) struct Cache {
    pub folder: PathBuf,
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
pub(crate) struct Lease {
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

impl Cache {
    pub fn new(folder: PathBuf, cap_bytes: Option<u64>) -> Self {
        let (leases, wanted, evicted) = Default::default();
        Self { folder, cap_bytes, leases, wanted, evicted }
    }

    /// Where an edition's pieces go.
    pub fn shelf_folder(&self, edition: &[u8]) -> PathBuf {
        self.folder.join(PIECES).join(HEXLOWER.encode(&edition[..edition.len().min(16)]))
    }

    pub fn lease(&self, folder: &Path, pieces: BTreeSet<PieceId>) -> Lease {
        let leased = Arc::new(Leased { folder: folder.to_owned(), pieces });
        let mut leases = self.leases.lock().unwrap_or_else(PoisonError::into_inner);
        leases.retain(|lease| lease.strong_count() > 0);
        leases.push(Arc::downgrade(&leased));
        Lease { _leased: leased }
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
        let (mut slack, mut victims) = (self.slack_bytes(), Vec::new());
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

    /// Deletes what this node has fetched or made of a model, unless the catalog still wants it.
    /// Says whether there was any.
    pub fn remove(&self, source: &ModelSource) -> bool {
        let mut was_there = false;
        let wanted: Vec<_> =
            self.wanted.borrow().iter().filter_map(|it| it.source.clone()).collect();
        for (kind, folder) in
            [CONVERTED, PIECES, DOWNLOADS].into_iter().flat_map(|it| self.folders(it))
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
            if (is_same(&own, source) || is_named(&own, source))
                && !wanted.iter().any(|wanted| is_same(&own, wanted))
            {
                tracing::info!("removing {} of {own}", folder.display());
                was_there = true;
                let mut files = downloads.iter().map(Path::new).filter(|file| file.exists());
                let removed = files.try_for_each(discard);
                if let Err(error) = removed.and_then(|()| fs::remove_dir_all(&folder)) {
                    tracing::warn!("cannot remove all of {}: {error}", folder.display());
                }
            }
        }
        was_there
    }

    /// What can be written now. It is negative beyond the cap.
    pub fn slack_bytes(&self) -> i64 {
        let free = self.folder.ancestors().find_map(|folder| fs4::available_space(folder).ok());
        let free = free
            .map_or(i64::MAX, |free| (free - (free / 10).min(MOST_RESERVE_BYTES)).cast_signed());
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
            self.wanted.borrow().iter().map(|it| self.shelf_folder(&it.edition)).collect();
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
