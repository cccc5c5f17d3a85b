//! The cache of converted checkpoints.
//!
//! A file's name is derived from its checkpoint's location and contents, so an edited checkpoint is
//! converted again.

use std::{
    fs,
    ops::ControlFlow,
    path::{Path, PathBuf},
    sync::Arc,
};

use covey_convert::{CONVERTER_VERSION, Conversion, small_files};
use covey_formats::{BlockType, Header};
use covey_proto::peer::{ModelSource, model_source::Place};

use super::{
    Digest, ProgressFn, SharedProgressFn, WatchedFile, WeightsError, blocking,
    cache::{CONVERTED, DiskCache, write_label},
    checksums::{Algorithm::Blake3, Checksums},
    file_state::FileState,
    files,
    lock::{Lock, bytes_so_far},
    progress,
};

/// The key under which the converter states its version.
pub(crate) const CONVERTER_KEY: &str = "covey.converter_version";

/// The version of the converter that made a header, if one did.
pub(crate) fn converter_version(header: &Header) -> Option<u32> {
    header.metadata.optional(CONVERTER_KEY).ok().flatten()
}

/// The cache entry for one checkpoint's conversion to one type.
pub(super) struct CachedConversion<'a> {
    checksums: &'a Checksums,
    /// The folder holds the file, its lock, and outdated conversions until the next one is made.
    folder: PathBuf,
    path: PathBuf,
}

impl<'a> CachedConversion<'a> {
    /// Finds the entry for a checkpoint's current state. That state is the hash of its weights and,
    /// in a user's folder, the size and time of each other file that conversion may read.
    pub fn new(
        cache: &'a DiskCache,
        source: &ModelSource,
        ty: BlockType,
        weights: &Digest,
    ) -> Self {
        let mut state = blake3::Hasher::new_keyed(weights);
        state.update(&CONVERTER_VERSION.to_le_bytes());
        if let Some(Place::Path(checkpoint)) = &source.place {
            for name in small_files() {
                let found = FileState::at(&Path::new(checkpoint).join(name)).unwrap_or_default();
                state.update(&found.bytes.to_le_bytes()).update(&found.modified_ns.to_le_bytes());
            }
        }
        let folder = folder_of(cache, source, ty);
        let path = folder.join(&state.finalize().to_hex()[..16]).with_extension("gguf");
        Self { checksums: &cache.checksums, folder, path }
    }

    /// Whether the checkpoint has been converted to this type, in any state.
    pub fn has_any(cache: &DiskCache, source: &ModelSource, ty: BlockType) -> bool {
        files::with_extension(&folder_of(cache, source, ty), "gguf").next().is_some()
    }

    /// Opens the converted file. One that is damaged, or has changed since it was made, counts as
    /// absent.
    pub async fn cached(
        &self,
        report: ProgressFn<'_>,
    ) -> Result<Option<WatchedFile>, WeightsError> {
        let Ok(file) = WatchedFile::open(&self.path).await else { return Ok(None) };
        let found = self.checksums.of(&self.path, Blake3, report).await?;
        if self.checksums.expected(&self.path, Blake3).is_some_and(|expected| expected != found) {
            return Ok(None);
        }
        self.checksums.expect(&self.path, Blake3, found);
        Ok(Some(file))
    }

    /// Converts the checkpoint, unless another process does so first.
    pub async fn make(
        &self,
        source: &ModelSource,
        plan: Conversion,
        report: &SharedProgressFn,
    ) -> Result<WatchedFile, WeightsError> {
        write_label(&self.folder, source, Vec::new())?;
        let total = plan.header().file_bytes();
        let waiting =
            || report(progress("converting", bytes_so_far(&self.folder, "partial"), total));
        let lock = Lock::take(&self.folder.join("lock"), waiting).await?;
        if let Some(file) = self.cached(&**report).await? {
            return Ok(file);
        }
        for earlier in files::with_extension(&self.folder, "gguf") {
            self.checksums.forget(&earlier);
        }
        let folder = self.folder.clone();
        let path = self.path.clone();
        let on_progress = Arc::clone(report);
        // The conversion stops when this future, and `caller` with it, is dropped.
        let caller = Arc::new(());
        let waiter = Arc::downgrade(&caller);
        let write = move || {
            // Only a process that was killed leaves a partial file behind its lock.
            remove_others(&folder, "partial", &path);
            plan.write(&path, |done, total| {
                on_progress(progress("converting", done, total));
                waiter.upgrade().map_or(ControlFlow::Break(()), |_| ControlFlow::Continue(()))
            })?;
            remove_others(&folder, "gguf", &path);
            Ok(lock)
        };
        let _lock = blocking(write).await?;
        let file = WatchedFile::open(&self.path).await?;
        let hash = self.checksums.of(&self.path, Blake3, &**report).await?;
        self.checksums.expect(&self.path, Blake3, hash);
        Ok(file)
    }
}

fn folder_of(cache: &DiskCache, source: &ModelSource, ty: BlockType) -> PathBuf {
    let place = match &source.place {
        Some(Place::Path(path)) => fs::canonicalize(path).unwrap_or_else(|_| path.into()),
        Some(Place::Hub(model)) => PathBuf::from(&model.repo),
        None => PathBuf::new(),
    };
    let name: String =
        place.file_name().unwrap_or_default().to_string_lossy().chars().take(48).collect();
    let hash = blake3::hash(place.as_os_str().as_encoded_bytes()).to_hex();
    let folder = format!("{name}-{}-{}", ty.name().to_lowercase(), &hash[..16]);
    cache.folder.join(CONVERTED).join(folder)
}

/// Removes the other files with this extension. One that cannot be removed, such as an open file on
/// Windows, goes at a later conversion.
fn remove_others(folder: &Path, extension: &str, kept: &Path) {
    for path in files::with_extension(folder, extension).filter(|path| path != kept) {
        fs::remove_file(path).ok();
    }
}
