//! The cache of converted checkpoints.
//!
//! A file's name comes from where its checkpoint is and what state that is in, so finding it reads
//! nothing of the checkpoint, and an edited checkpoint is converted again.

use std::{
    fs,
    ops::ControlFlow,
    path::{Path, PathBuf},
    sync::Arc,
    time::UNIX_EPOCH,
};

use covey_convert::{CONVERTER_VERSION, Conversion, small_files};
use covey_formats::{BlockType, GgufFile};
use covey_proto::peer::{HubModel, ModelSource};

use super::{
    Report, WeightsError, blocking,
    cache::{CONVERTED, write_label},
    files,
    library::open_gguf,
    lock::{Lock, bytes_so_far},
    progress,
};

/// The place of one checkpoint's conversion to one type.
pub(super) struct Converted {
    pub ty: BlockType,
    /// Holds this file, its lock, and outdated conversions until the next one is made.
    folder: PathBuf,
    path: PathBuf,
}

impl Converted {
    pub fn of_commit(cache_dir: &Path, model: &HubModel, ty: BlockType) -> Self {
        let name = model.repo.rsplit('/').next().unwrap_or_default();
        Self::new(cache_dir, name, model.repo.as_bytes(), &model.revision, ty)
    }

    /// Its state is the size and time of each file that conversion may read.
    pub fn of_folder(cache_dir: &Path, folder: &Path, ty: BlockType) -> Result<Self, WeightsError> {
        let folder = folder.canonicalize().map_err(WeightsError::at(folder))?;
        let entries = fs::read_dir(&folder).map_err(WeightsError::at(&folder))?;
        let state = |entry: fs::DirEntry| {
            let (name, found) = (entry.file_name(), fs::metadata(entry.path()).ok()?);
            let name = name.to_string_lossy();
            let time = found.modified().ok()?.duration_since(UNIX_EPOCH).unwrap_or_default();
            let is_read = name.ends_with(".safetensors") || small_files().any(|it| it == name);
            is_read.then(|| format!("{name} {} {}", found.len(), time.as_nanos()))
        };
        let mut files: Vec<_> = entries.flatten().filter_map(state).collect();
        files.sort();
        let name = folder.file_name().unwrap_or_default().to_string_lossy();
        Ok(Self::new(
            cache_dir,
            &name,
            folder.as_os_str().as_encoded_bytes(),
            &files.join("\n"),
            ty,
        ))
    }

    fn new(cache_dir: &Path, name: &str, place: &[u8], state: &str, ty: BlockType) -> Self {
        let short = |bytes: &[u8]| blake3::hash(bytes).to_hex()[..16].to_owned();
        let name: String = name.chars().take(48).collect();
        let folder = format!("{name}-{}-{}", ty.name().to_lowercase(), short(place));
        let folder = cache_dir.join(CONVERTED).join(folder);
        let file = short(format!("{CONVERTER_VERSION}\n{state}").as_bytes());
        Self { ty, path: folder.join(file).with_extension("gguf"), folder }
    }

    /// Differs whenever the checkpoint does.
    pub fn state(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// A damaged file counts as absent, since it can be made again.
    pub async fn cached(&self) -> Option<GgufFile> {
        open_gguf(&self.path).await.ok()
    }

    /// Converts, unless another process does so first.
    pub async fn make(
        &self,
        source: &ModelSource,
        plan: Conversion,
        report: Report,
    ) -> Result<GgufFile, WeightsError> {
        write_label(&self.folder, source, Vec::new())?;
        let total = plan.header().file_bytes();
        let waiting =
            || report(progress("converting", bytes_so_far(&self.folder, "partial"), total));
        let lock = Lock::take(&self.folder.join("lock"), waiting).await?;
        if let Some(file) = self.cached().await {
            return Ok(file);
        }
        let (folder, path) = (self.folder.clone(), self.path.clone());
        let caller = Arc::new(());
        let waiter = Arc::downgrade(&caller);
        blocking(move || {
            let _lock = lock;
            // Only a process that was killed leaves a partial file behind its lock.
            remove_others(&folder, "partial", &path);
            plan.write(&path, |done, total| {
                report(progress("converting", done, total));
                waiter.upgrade().map_or(ControlFlow::Break(()), |_| ControlFlow::Continue(()))
            })?;
            remove_others(&folder, "gguf", &path);
            drop(plan);
            Ok(GgufFile::open(path)?)
        })
        .await
    }
}

/// Reads a checkpoint's small files.
pub(super) async fn plan(folder: &Path, ty: BlockType) -> Result<Conversion, WeightsError> {
    let folder = folder.to_owned();
    blocking(move || Ok(Conversion::plan(&folder, ty)?)).await
}

/// A file that cannot be removed, as an open one on Windows, goes at a later conversion.
fn remove_others(folder: &Path, extension: &str, kept: &Path) {
    for path in files::with_extension(folder, extension).filter(|path| path != kept) {
        fs::remove_file(path).ok();
    }
}
