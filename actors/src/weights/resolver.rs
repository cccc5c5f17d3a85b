//! Reads a source's header, and opens its file. This needs no actor and no cluster.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use covey_convert::{Conversion, ConvertError, check_config, read_vocabulary, shard_names};
use covey_formats::{BlockType, Header, Metadata, TensorSource};
use covey_model::Spec;
use covey_proto::peer::{
    ModelSource, Progress, SourceAccess, WantedModel, WeightInventory, model_source::Place,
};

use super::{
    Digest, HubConfig, ProgressFn, SharedProgressFn, WatchedFile, WeightsError, blocking,
    cache::{DiskCache, Priority, Removal},
    checksums::Algorithm,
    choice::Choice,
    conversions::CachedConversion,
    digest,
    hub::{self, Downloader, Snapshot},
    model_revision::{self, Kind},
    names::conversion_type,
    pieces::PieceSize,
};

/// Where models come from, and where conversions go.
#[derive(Clone, Debug)]
pub struct WeightsConfig {
    /// The folder for conversions and for weights from peers. Nodes and processes may share it.
    pub cache_dir: PathBuf,
    /// A cap on that folder, together with what this node downloads into the hub's cache.
    pub disk_bytes: Option<u64>,
    /// The hub and its own cache.
    pub hub: HubConfig,
    /// The size of the pieces in which weights are fetched and cached.
    pub piece_size: PieceSize,
}

/// A model's header, and what this machine has of its weights.
#[derive(Clone, Debug)]
pub struct ModelDescription {
    /// The source, with a hub name pinned to a commit and a file, so that all nodes read the same.
    pub source: ModelSource,
    /// The header. For a checkpoint, it is that of the file which the checkpoint converts to.
    pub header: Arc<Header>,
    /// The header's digest.
    pub digest: Digest,
    /// What this machine has of the weights.
    pub inventory: WeightInventory,
}

/// Finds, downloads, converts and opens the models that this machine can reach.
#[derive(Clone, Debug)]
pub struct SourceResolver {
    hub: HubConfig,
    pub(super) cache: Arc<DiskCache>,
}

/// A source that has been looked up. If it is on the hub, its files may have yet to be fetched.
struct ResolvedSource<'a> {
    cache: &'a DiskCache,
    report: ProgressFn<'a>,
    pinned: ModelSource,
    /// A GGUF file, or a checkpoint's folder.
    path: PathBuf,
    /// The type that a checkpoint is converted to.
    conversion: Option<BlockType>,
    snapshot: Option<Snapshot>,
}

impl SourceResolver {
    /// Creates a resolver, without touching the disk or the network.
    pub fn new(config: WeightsConfig) -> Self {
        Self {
            hub: config.hub,
            cache: Arc::new(DiskCache::new(config.cache_dir, config.disk_bytes, config.piece_size)),
        }
    }

    /// Deletes what has been downloaded, converted or fetched of a model. The user's files stay, and
    /// so does whatever the `wanted` models use.
    pub fn remove(&self, source: &ModelSource, wanted: &[WantedModel]) -> Removal {
        self.cache.remove(source, wanted)
    }

    /// How many more bytes the cache can take without evicting anything.
    pub fn room_bytes(&self) -> u64 {
        self.cache.free_bytes().max(0).cast_unsigned()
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

    /// Connects to the hub for a GGUF file, so that its ranges can be read.
    pub(super) async fn snapshot(
        &self,
        source: &ModelSource,
        report: ProgressFn<'_>,
    ) -> Result<Snapshot, WeightsError> {
        let elsewhere = || WeightsError::Invalid(format!("{source} is not on the hub"));
        let mut snapshot = self.find(source, report).await?.snapshot.ok_or_else(elsewhere)?;
        snapshot.connect(report).await.map(|()| snapshot)
    }

    /// Reads only the header. No weights are read, so the inventory is left empty.
    pub async fn read_header(
        &self,
        source: &ModelSource,
        progress: impl Fn(Progress) + Sync,
    ) -> Result<ModelDescription, WeightsError> {
        let resolved = self.find(source, &progress).await?;
        let header = match resolved.conversion {
            Some(ty) => Arc::new(resolved.plan(ty).await?.into_header()),
            None => resolved.gguf_header().await?,
        };
        let digest = digest(&header);
        Ok(ModelDescription {
            source: resolved.pinned,
            header,
            digest,
            inventory: WeightInventory::default(),
        })
    }

    /// The keys of a model's tokenizer and template, even if its architecture is not supported.
    pub async fn read_vocabulary(
        &self,
        source: &ModelSource,
        progress: impl Fn(Progress) + Sync,
    ) -> Result<Metadata, WeightsError> {
        let resolved = self.find(source, &progress).await?;
        let Some(ty) = resolved.conversion else {
            return Ok(Arc::unwrap_or_clone(resolved.gguf_header().await?).metadata);
        };
        match resolved.plan(ty).await {
            Err(WeightsError::Convert(ConvertError::Config(_) | ConvertError::Tensor { .. })) => {
                let folder = resolved.path;
                blocking(move || Ok(read_vocabulary(&folder).map_err(ConvertError::from)?)).await
            }
            plan => Ok(plan?.into_header().metadata),
        }
    }

    /// Finds the header, the revision that this machine would read, and what reading it would cost.
    /// Weights that are here are hashed, once. None are downloaded or converted.
    pub(super) async fn identify(
        &self,
        source: &ModelSource,
        report: ProgressFn<'_>,
    ) -> Result<ModelDescription, WeightsError> {
        let mut resolved = self.find(source, report).await?;
        if let Some(ty) = resolved.conversion {
            return resolved.identify_checkpoint(ty).await;
        }
        resolved.verify().await?;
        if let Some(snapshot) = resolved.snapshot.as_ref().filter(|snapshot| !snapshot.is_cached())
        {
            let header = Arc::new(snapshot.layout(report).await?.header);
            let weights = resolved.weights_hash(&[]).await?;
            return resolved.describe(header, &weights, SourceAccess::HubFile);
        }
        let file = WatchedFile::open(&resolved.path).await?;
        // A file that cannot run is refused before it is read from end to end.
        Spec::from_header(file.header())
            .map_err(|error| WeightsError::Invalid(error.to_string()))?;
        let weights = resolved.weights_hash(&file.paths()).await?;
        file.check_names()?;
        resolved.describe(file.shared_header(), &weights, SourceAccess::Local)
    }

    /// Opens the model as a GGUF file, downloading and converting it first if need be. Dropping the
    /// future stops that work.
    pub async fn open(
        &self,
        source: &ModelSource,
        progress: impl Fn(Progress) + Send + Sync + 'static,
    ) -> Result<WatchedFile, WeightsError> {
        let report: SharedProgressFn = Arc::new(progress);
        let mut resolved = self.find(source, &*report).await?;
        match resolved.conversion {
            Some(ty) => Ok(resolved.open_checkpoint(ty, &report).await?.0),
            None => resolved.open_gguf().await,
        }
    }

    /// Does what [`open`](Self::open) does, and also returns the id of the file's revision.
    pub(super) async fn open_identified(
        &self,
        source: &ModelSource,
        report: SharedProgressFn,
    ) -> Result<(WatchedFile, Bytes), WeightsError> {
        let mut resolved = self.find(source, &*report).await?;
        let (file, weights) = match resolved.conversion {
            Some(ty) => resolved.open_checkpoint(ty, &report).await?,
            None => {
                let file = resolved.open_gguf().await?;
                let weights = resolved.weights_hash(&file.paths()).await?;
                (file, weights)
            }
        };
        file.check_names()?;
        let model_revision = resolved.model_revision(&digest(file.header()), &weights);
        Ok((file, model_revision))
    }

    /// Returns the source's path on this machine, which is a GGUF file or a checkpoint's folder.
    /// The source is downloaded first if need be, but not converted.
    pub async fn fetch(
        &self,
        source: &ModelSource,
        progress: impl Fn(Progress) + Sync,
    ) -> Result<PathBuf, WeightsError> {
        let mut resolved = self.find(source, &progress).await?;
        resolved.fetch_small().await?;
        resolved.verify().await?;
        resolved.fetch_weights().await?;
        Ok(resolved.path)
    }

    async fn find<'a>(
        &'a self,
        source: &ModelSource,
        report: ProgressFn<'a>,
    ) -> Result<ResolvedSource<'a>, WeightsError> {
        let mut pinned = source.clone();
        let (path, is_checkpoint, snapshot) = match &mut pinned.place {
            Some(Place::Path(path)) => (PathBuf::from(&path), is_folder(Path::new(path))?, None),
            Some(Place::Hub(model)) => {
                let snapshot = Snapshot::find(&self.hub, model, &source.quant, report).await?;
                model.revision.clone_from(&snapshot.commit);
                match &snapshot.choice {
                    Choice::Checkpoint => (snapshot.folder(), true, Some(snapshot)),
                    Choice::Gguf(name) => {
                        pinned.quant.clone_from(name);
                        (snapshot.folder().join(name), false, Some(snapshot))
                    }
                }
            }
            None => {
                let message = "no model was named; give a path or a hub name";
                return Err(WeightsError::Invalid(message.into()));
            }
        };
        let conversion = is_checkpoint.then(|| conversion_type(&source.quant)).transpose()?;
        Ok(ResolvedSource { cache: &self.cache, report, pinned, path, conversion, snapshot })
    }
}

impl ResolvedSource<'_> {
    async fn identify_checkpoint(&self, ty: BlockType) -> Result<ModelDescription, WeightsError> {
        // A checkpoint that cannot be converted is refused before it is read from end to end.
        let is_new = !CachedConversion::has_any(self.cache, &self.pinned, ty);
        let plan = if is_new { Some(self.plan(ty).await?) } else { None };
        let weights = self.checkpoint_hash().await?;
        let converted = CachedConversion::new(self.cache, &self.pinned, ty, &weights);
        if let Some(file) = converted.cached(self.report).await? {
            return self.describe(file.shared_header(), &weights, SourceAccess::Local);
        }
        let plan = match plan {
            Some(plan) => plan,
            None => self.plan(ty).await?,
        };
        self.describe(Arc::new(plan.into_header()), &weights, SourceAccess::HubCheckpoint)
    }

    /// Describes the source. `access` is [`SourceAccess::Local`] if the GGUF file is here, and
    /// otherwise says how to get it.
    fn describe(
        &self,
        header: Arc<Header>,
        weights: &Digest,
        access: SourceAccess,
    ) -> Result<ModelDescription, WeightsError> {
        let digest = digest(&header);
        let download_bytes = if access == SourceAccess::Local { 0 } else { self.missing_bytes()? };
        let converted_bytes =
            if access == SourceAccess::HubCheckpoint { header.file_bytes() } else { 0 };
        let inventory = WeightInventory {
            access: if download_bytes == 0 { SourceAccess::Local } else { access }.into(),
            model_revision: self.model_revision(&digest, weights),
            download_bytes,
            prepare_bytes: download_bytes.saturating_add(converted_bytes),
            ..WeightInventory::default()
        };
        Ok(ModelDescription { source: self.pinned.clone(), digest, header, inventory })
    }

    fn model_revision(&self, header: &Digest, weights: &Digest) -> Bytes {
        let kind = if self.conversion.is_some() { Kind::Checkpoint } else { Kind::Gguf };
        model_revision::id(&self.pinned, header, kind, weights)
    }

    /// A hash that differs whenever the weights do. It covers `files`, or else a hub model's
    /// commit.
    async fn weights_hash(&self, files: &[PathBuf]) -> Result<Digest, WeightsError> {
        let mut hasher = blake3::Hasher::new();
        if let Some(Snapshot { commit, choice, .. }) = &self.snapshot {
            hasher.update(commit.as_bytes());
            if let Choice::Gguf(name) = choice {
                hasher.update(name.as_bytes());
            }
        } else {
            for file in files {
                let hash = self.cache.checksums.of(file, Algorithm::Blake3, self.report).await?;
                hasher.update(hash.as_bytes());
            }
        }
        Ok(hasher.finalize().into())
    }

    /// The hash of a checkpoint's weights. A checkpoint can be planned without its weight files, so
    /// absent ones are left out.
    async fn checkpoint_hash(&self) -> Result<Digest, WeightsError> {
        let shards = shard_names(&self.path)?.into_iter().map(|name| self.path.join(name));
        self.weights_hash(&shards.filter(|shard| shard.is_file()).collect::<Vec<_>>()).await
    }

    async fn gguf_header(&self) -> Result<Arc<Header>, WeightsError> {
        match self.snapshot.as_ref().filter(|snapshot| !snapshot.is_cached()) {
            Some(snapshot) => Ok(Arc::new(snapshot.layout(self.report).await?.header)),
            None => Ok(WatchedFile::open(&self.path).await?.shared_header()),
        }
    }

    async fn open_gguf(&mut self) -> Result<WatchedFile, WeightsError> {
        self.verify().await?;
        self.make_room(0)?;
        self.fetch_weights().await?;
        WatchedFile::open(&self.path).await
    }

    /// Opens the converted file, and returns it with the hash of the weights that it was made from.
    async fn open_checkpoint(
        &mut self,
        ty: BlockType,
        report: &SharedProgressFn,
    ) -> Result<(WatchedFile, Digest), WeightsError> {
        let weights = self.checkpoint_hash().await?;
        let converted = CachedConversion::new(self.cache, &self.pinned, ty, &weights);
        if let Some(file) = converted.cached(self.report).await? {
            return Ok((file, weights));
        }
        // A model that cannot be converted is refused before its weights are fetched.
        let plan = self.plan(ty).await?;
        self.verify().await?;
        self.make_room(plan.header().file_bytes())?;
        self.fetch_weights().await?;
        let file = converted.make(&self.pinned, plan, report).await?;
        if self.checkpoint_hash().await.ok() != Some(weights) {
            fs::remove_file(file.path()).map_err(WeightsError::at(file.path()))?;
            return Err(WeightsError::Changing(self.path.clone()));
        }
        Ok((file, weights))
    }

    /// Plans a checkpoint's conversion from its small files, which are fetched first if need be,
    /// and its list of tensors.
    async fn plan(&self, ty: BlockType) -> Result<Conversion, WeightsError> {
        self.fetch_small().await?;
        let folder = self.path.clone();
        let Some(snapshot) = self.snapshot.as_ref().filter(|hub| hub.lacks_single_shard()) else {
            return blocking(move || Ok(Conversion::plan(&folder, ty)?)).await;
        };
        check_config(&folder)?;
        let start = snapshot.single_shard_start(self.report).await?;
        blocking(move || Ok(Conversion::plan_remote(&folder, ty, &start)?)).await
    }

    fn missing_bytes(&self) -> Result<u64, WeightsError> {
        self.snapshot.as_ref().map_or(Ok(0), Snapshot::missing_bytes)
    }

    /// Makes room for what has yet to be downloaded, and for `converted_bytes`.
    fn make_room(&self, converted_bytes: u64) -> Result<(), WeightsError> {
        self.cache.make_room(self.missing_bytes()?.saturating_add(converted_bytes), Priority::Load)
    }

    async fn verify(&mut self) -> Result<(), WeightsError> {
        let Some(snapshot) = &mut self.snapshot else { return Ok(()) };
        snapshot.verify(&self.cache.checksums, self.report).await
    }

    async fn fetch_small(&self) -> Result<(), WeightsError> {
        let Some(snapshot) = &self.snapshot else { return Ok(()) };
        snapshot.fetch_small(self.downloader()).await
    }

    async fn fetch_weights(&self) -> Result<(), WeightsError> {
        let Some(snapshot) = &self.snapshot else { return Ok(()) };
        snapshot.fetch_weights(self.downloader()).await
    }

    fn downloader(&self) -> Downloader<'_> {
        Downloader { cache: self.cache, source: &self.pinned, report: self.report }
    }
}

fn is_folder(path: &Path) -> Result<bool, WeightsError> {
    match fs::metadata(path) {
        Ok(resolved) => Ok(resolved.is_dir()),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            Err(WeightsError::NotFound(format!(
                "there is no file or folder {}; put the model at that path, or give a hub name",
                path.display()
            )))
        }
        Err(error) => Err(WeightsError::at(path)(error)),
    }
}
