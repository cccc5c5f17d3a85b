//! Reading a source's header, and opening its file. This needs no actor and no cluster.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use covey_formats::{BlockType, GgufFile, Header, TensorSource};
use covey_proto::peer::{Access, Holdings, ModelSource, Progress, model_source::Place};

use super::{
    Digest, HubConfig, Report, WeightsError, blocking,
    cache::{Cache, Urgency},
    choice::Choice,
    conversions::{self, Converted},
    digest,
    hub::{self, Snapshot},
    source::conversion_type,
};

/// Where models come from, and where conversions go.
#[derive(Clone, Debug)]
pub struct WeightsConfig {
    /// For conversions, and for weights from peers. Nodes and processes may share it.
    pub cache_dir: PathBuf,
    /// A cap on those, and on what this node downloads into the hub's cache.
    pub disk_bytes: Option<u64>,
    /// The hub and its own cache.
    pub hub: HubConfig,
}

/// A model's header.
#[derive(Clone, Debug)]
pub struct Described {
    /// The source, with a hub name pinned to a commit and a file, so that all nodes read the same.
    pub source: ModelSource,
    /// For a checkpoint, that of the file which it converts to.
    pub header: Arc<Header>,
    /// Of the header.
    pub digest: Digest,
    /// What this machine has of the weights.
    pub holdings: Holdings,
}

/// A model whose tensors can be read.
#[derive(Debug)]
pub struct Opened {
    /// The GGUF file: the user's own, the hub's, or a conversion.
    pub file: GgufFile,
    /// Which file it is.
    pub stamp: Stamp,
}

/// Tells files apart even when their headers are equal, as those of two fine-tunes may be.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stamp {
    /// Of the header.
    pub digest: Digest,
    pub(super) path: PathBuf,
    pub(super) modified: Option<SystemTime>,
}

/// The models that this machine can reach.
#[derive(Clone, Debug)]
pub struct Library {
    hub: HubConfig,
    pub(super) cache: Arc<Cache>,
}

/// A source that has been looked up. If it is on the hub, its files may have yet to be fetched.
struct Found {
    cache: Arc<Cache>,
    pinned: ModelSource,
    /// A GGUF file, or a checkpoint's folder.
    path: PathBuf,
    converted: Option<Converted>,
    snapshot: Option<Snapshot>,
}

impl Library {
    /// This touches neither disk nor network.
    pub fn new(config: WeightsConfig) -> Self {
        Self { hub: config.hub, cache: Arc::new(Cache::new(config.cache_dir, config.disk_bytes)) }
    }

    /// Deletes what has been downloaded, converted or fetched of a model. The user's files stay.
    /// Says whether there was any.
    pub fn remove(&self, source: &ModelSource) -> bool {
        self.cache.remove(source)
    }

    /// What the cache can take without deleting anything.
    pub fn room_bytes(&self) -> u64 {
        self.cache.slack_bytes().max(0).cast_unsigned()
    }

    /// The repositories that any client has downloaded from the hub to this machine.
    pub fn cached_repos(&self) -> Vec<String> {
        super::hub_cache::repos(&self.hub.cache_dir)
    }

    /// Whether a pinned source can be read with no download, if at all.
    pub(super) fn needs_no_hub(&self, source: &ModelSource) -> bool {
        match &source.place {
            Some(Place::Hub(model)) => hub::is_cached(&self.hub, model, &source.quant),
            _ => true,
        }
    }

    /// A GGUF file of the hub, whose ranges can be read.
    pub(super) async fn snapshot(&self, source: &ModelSource) -> Result<Snapshot, WeightsError> {
        let snapshot = self.find(source).await?.snapshot;
        snapshot.ok_or_else(|| WeightsError::Invalid(format!("{source} is not on the hub")))
    }

    /// The header alone. No weights are downloaded or converted.
    pub async fn read_header(&self, source: &ModelSource) -> Result<Described, WeightsError> {
        let found = self.find(source).await?;
        let (mut converted_bytes, mut access) = (0, Access::Local);
        let header = match (&found.converted, &found.snapshot) {
            (Some(converted), _) => match converted.cached().await {
                Some(file) => file.shared_header(),
                None => {
                    found.fetch_small().await?;
                    let header = conversions::plan(&found.path, converted.ty).await?.into_header();
                    (converted_bytes, access) = (header.file_bytes(), Access::HubCheckpoint);
                    Arc::new(header)
                }
            },
            (None, Some(snapshot)) if !snapshot.is_cached() => {
                access = Access::HubFile;
                Arc::new(snapshot.gguf_header().await?.0)
            }
            (None, _) => open_gguf(&found.path).await?.shared_header(),
        };
        let (digest, is_local) = (digest(&header), access == Access::Local);
        let download_bytes = if is_local { 0 } else { found.missing_bytes()? };
        let edition = blake3::keyed_hash(&digest, found.state().as_bytes());
        let holdings = Holdings {
            access: if download_bytes == 0 { Access::Local } else { access }.into(),
            own_edition: edition.as_bytes().to_vec().into(),
            download_bytes,
            prepare_bytes: download_bytes.saturating_add(converted_bytes),
            ..Holdings::default()
        };
        Ok(Described { source: found.pinned, digest, header, holdings })
    }

    /// The model as a GGUF file, downloaded and converted first if need be. Dropping the future
    /// stops that work.
    pub async fn open(
        &self,
        source: &ModelSource,
        progress: impl Fn(Progress) + Send + Sync + 'static,
    ) -> Result<Opened, WeightsError> {
        let (found, report): (_, Report) = (self.find(source).await?, Arc::new(progress));
        let file = match &found.converted {
            Some(converted) => match converted.cached().await {
                Some(file) => file,
                None => {
                    // A model that cannot be converted is refused before its weights are fetched.
                    found.fetch_small().await?;
                    let conversion = conversions::plan(&found.path, converted.ty).await?;
                    found.make_room(conversion.header().file_bytes())?;
                    found.fetch_weights(&report).await?;
                    converted.make(&found.pinned, conversion, report).await?
                }
            },
            None => {
                found.make_room(0)?;
                found.fetch_weights(&report).await?;
                open_gguf(&found.path).await?
            }
        };
        let (digest, path) = (digest(file.header()), file.path().to_owned());
        let modified = fs::metadata(&path).and_then(|found| found.modified()).ok();
        Ok(Opened { file, stamp: Stamp { digest, path, modified } })
    }

    /// Where the source is on this machine, downloaded first if need be but not converted: a GGUF
    /// file, or a checkpoint's folder. Without `with_weights`, the folder may lack its shards.
    pub async fn fetch(
        &self,
        source: &ModelSource,
        with_weights: bool,
        progress: impl Fn(Progress) + Send + Sync + 'static,
    ) -> Result<PathBuf, WeightsError> {
        let found = self.find(source).await?;
        found.fetch_small().await?;
        if with_weights || found.converted.is_none() {
            found.fetch_weights(&(Arc::new(progress) as Report)).await?;
        }
        Ok(found.path)
    }

    async fn find(&self, source: &ModelSource) -> Result<Found, WeightsError> {
        let (cache, mut pinned) = (Arc::clone(&self.cache), source.clone());
        let cache_dir = &self.cache.folder;
        let ty = || -> Result<BlockType, _> { conversion_type(&source.quant) };
        match &mut pinned.place {
            Some(Place::Path(path)) => {
                let path = PathBuf::from(&path);
                let converted = match is_folder(&path)? {
                    true => Some(Converted::of_folder(cache_dir, &path, ty()?)?),
                    false => None,
                };
                Ok(Found { cache, pinned, path, converted, snapshot: None })
            }
            Some(Place::Hub(model)) => {
                let snapshot = Snapshot::find(&self.hub, model, &source.quant).await?;
                model.revision.clone_from(&snapshot.commit);
                let (path, converted) = match &snapshot.choice {
                    Choice::Checkpoint => {
                        (snapshot.folder(), Some(Converted::of_commit(cache_dir, model, ty()?)))
                    }
                    Choice::Gguf(name) => {
                        pinned.quant.clone_from(name);
                        (snapshot.folder().join(name), None)
                    }
                };
                Ok(Found { cache, pinned, path, converted, snapshot: Some(snapshot) })
            }
            None => {
                Err(WeightsError::Invalid("no model was named; give a path or a hub name".into()))
            }
        }
    }
}

impl Found {
    /// Differs whenever the weights do.
    fn state(&self) -> String {
        match (&self.converted, &self.snapshot) {
            (Some(converted), _) => converted.state(),
            (None, Some(snapshot)) => format!("{} {}", snapshot.commit, self.pinned.quant),
            (None, None) => {
                let modified = fs::metadata(&self.path).and_then(|found| found.modified()).ok();
                let age = modified.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
                format!("{} {}", self.path.display(), age.unwrap_or_default().as_nanos())
            }
        }
    }

    fn missing_bytes(&self) -> Result<u64, WeightsError> {
        self.snapshot.as_ref().map_or(Ok(0), Snapshot::missing_bytes)
    }

    /// For what has yet to be downloaded, and `converted_bytes`.
    fn make_room(&self, converted_bytes: u64) -> Result<(), WeightsError> {
        self.cache.make_room(self.missing_bytes()?.saturating_add(converted_bytes), Urgency::Needed)
    }

    async fn fetch_small(&self) -> Result<(), WeightsError> {
        let Some(snapshot) = &self.snapshot else { return Ok(()) };
        snapshot.fetch_small(&|file| self.cache.note_download(&self.pinned, file)).await
    }

    async fn fetch_weights(&self, report: &Report) -> Result<(), WeightsError> {
        let Some(snapshot) = &self.snapshot else { return Ok(()) };
        snapshot.fetch_weights(&|file| self.cache.note_download(&self.pinned, file), report).await
    }
}

fn is_folder(path: &Path) -> Result<bool, WeightsError> {
    match fs::metadata(path) {
        Ok(found) => Ok(found.is_dir()),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            Err(WeightsError::NotFound(format!(
                "there is no file or folder {}; put the model at that path, or give a hub name",
                path.display()
            )))
        }
        Err(error) => Err(WeightsError::at(path)(error)),
    }
}

pub(super) async fn open_gguf(path: &Path) -> Result<GgufFile, WeightsError> {
    let path = path.to_owned();
    blocking(move || Ok(GgufFile::open(path)?)).await
}
