//! One repository's folder in the cache that all Hugging Face clients share.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use super::{
    WeightsError,
    choice::Listing,
    names::{is_commit, is_sha256},
};

/// Repositories sort their GGUF files into folders, but no deeper than this.
const MAX_DEPTH: usize = 3;

#[derive(Clone)]
pub(super) struct RepoCache {
    folder: PathBuf,
    locks: PathBuf,
}

/// The repositories that have files in the cache.
pub(super) fn repos(cache_dir: &Path) -> Vec<String> {
    let folders = fs::read_dir(cache_dir).into_iter().flatten().flatten();
    let used = folders.filter(|folder| folder.path().join("snapshots").is_dir());
    let repo = |name: &str| Some(name.strip_prefix("models--")?.replace("--", "/"));
    used.filter_map(|folder| repo(folder.file_name().to_str()?)).collect()
}

impl RepoCache {
    /// The caller must have checked `repo` with `is_repo_name`, because it becomes a path.
    pub(super) fn new(cache_dir: &Path, repo: &str) -> Self {
        let name = format!("models--{}", repo.replace('/', "--"));
        Self { folder: cache_dir.join(&name), locks: cache_dir.join(".locks").join(name) }
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub(super) fn blobs(&self) -> PathBuf {
        self.folder.join("blobs")
    }

    /// The path of a file while it is being downloaded.
    pub(super) fn partial(&self, commit: &str, name: &str) -> PathBuf {
        let hash = blake3::hash(format!("{commit}/{name}").as_bytes()).to_hex();
        self.blobs().join(format!("covey-{}.incomplete", &hash[..16]))
    }

    /// The path of the lock that guards one file's download.
    pub(super) fn lock(&self, name: &str) -> PathBuf {
        self.locks.join(format!("covey-{}.lock", &blake3::hash(name.as_bytes()).to_hex()[..16]))
    }

    /// The commit that `main` was at when a client last looked.
    pub(super) fn main(&self) -> Option<String> {
        let text = fs::read_to_string(self.folder.join("refs").join("main")).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    pub(super) fn set_main(&self, commit: &str) -> Result<(), WeightsError> {
        let refs = self.folder.join("refs");
        let write = || {
            fs::create_dir_all(&refs)?;
            // The file gets ordinary permissions, since users may share the cache.
            let create = |path: &Path| fs::File::create_new(path);
            let mut file = tempfile::Builder::new().make_in(&self.folder, create)?;
            file.write_all(commit.as_bytes())?;
            file.persist(refs.join("main"))?;
            Ok(())
        };
        write().map_err(WeightsError::at(&refs))
    }

    /// The files of a commit that are here in full.
    pub(super) fn listing(&self, commit: &str) -> Listing {
        listing(&self.snapshot(commit))
    }
}

/// The SHA-256 of a large file that another client has downloaded, which names the blob behind it.
pub(super) fn blob_hash(file: &Path) -> Option<String> {
    let blob = fs::read_link(file).ok()?;
    blob.file_name()?.to_str().filter(|name| is_sha256(name)).map(str::to_lowercase)
}

/// The files in a folder and in those below it, by their `/`-separated paths.
pub(super) fn listing(folder: &Path) -> Listing {
    let mut files = Listing::new();
    list(folder, "", MAX_DEPTH, &mut files);
    files
}

/// Removes a file of the cache and the blob behind it, so that the next download fetches it again.
pub(super) fn discard(file: &Path) -> io::Result<()> {
    let mut snapshots = file.ancestors().filter(|folder| folder.ends_with("snapshots"));
    let blobs =
        snapshots.next().and_then(|folder| folder.with_file_name("blobs").canonicalize().ok());
    if let Some((blob, blobs)) = file.canonicalize().ok().zip(blobs)
        && blob.starts_with(blobs)
    {
        fs::remove_file(blob)?;
    }
    fs::remove_file(file)
}

fn list(folder: &Path, prefix: &str, depth: usize, files: &mut Listing) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
        // This follows the link, and fails if its blob is gone.
        match fs::metadata(entry.path()) {
            Ok(found) if found.is_file() => drop(files.insert(name, found.len())),
            Ok(_) if depth > 0 => list(&entry.path(), &format!("{name}/"), depth - 1, files),
            _ => {}
        }
    }
}
