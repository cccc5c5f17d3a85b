//! Small text files in the data folder that only their owner can read.
//!
//! The first line is `covey-NAME VERSION`, and the rest belongs to the caller.

use std::{
    fs::{DirBuilder, File},
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use tempfile::NamedTempFile;

/// Far above any real file. What lies beyond is not read, so the file reads as damaged.
const MAX_FILE_BYTES: u64 = 1 << 20;

/// A file in the data folder could not be used. It is left as it was.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum FileError {
    #[error("cannot {action} {path}: {cause}; check its permissions, or choose another --data-dir")]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error(
        "{path} has format version {found}, and this Covey reads up to version {known}; \
         upgrade Covey, or choose another --data-dir"
    )]
    Newer { path: PathBuf, found: u32, known: u32 },
    #[error("{path} is damaged; {remedy}")]
    Damaged { path: PathBuf, remedy: &'static str },
}

/// One kind of file, with its name and format version.
pub(crate) struct DataFile {
    pub name: &'static str,
    pub version: u32,
    /// What the user should do about a damaged file.
    pub remedy: &'static str,
}

impl DataFile {
    /// Parses what follows the first line, or gives `None` if there is no file.
    pub fn read<T>(
        &self,
        data_dir: &Path,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>, FileError> {
        let path = data_dir.join(self.name);
        let mut bytes = Vec::new();
        match File::open(&path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)) {
            Ok(_) => {}
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
            Err(cause) => return Err(FileError::Io { action: "read", path, cause }),
        }
        let text = String::from_utf8_lossy(&bytes);
        let parsed = match self.split(&text) {
            Some((found, _)) if found > self.version => {
                return Err(FileError::Newer { path, found, known: self.version });
            }
            Some((_, body)) => parse(body),
            None => None,
        };
        parsed.map(Some).ok_or(FileError::Damaged { path, remedy: self.remedy })
    }

    /// Replaces the file atomically, unless a newer Covey wrote it.
    pub fn replace(&self, data_dir: &Path, body: &str) -> Result<(), FileError> {
        match self.read(data_dir, |_| Some(())) {
            Ok(_) | Err(FileError::Damaged { .. }) => {}
            Err(error) => return Err(error),
        }
        self.write(data_dir, body, |file, path| Ok(file.persist(path).map(drop)?))
    }

    /// Writes the file atomically, unless it exists. Of two racing processes, exactly one succeeds.
    pub fn create(&self, data_dir: &Path, body: &str) -> Result<(), FileError> {
        self.write(data_dir, body, |file, path| match file.persist_noclobber(path) {
            Err(failed) if failed.error.kind() != io::ErrorKind::AlreadyExists => Err(failed.error),
            _ => Ok(()),
        })
    }

    pub fn remove(&self, data_dir: &Path) -> Result<(), FileError> {
        let path = data_dir.join(self.name);
        std::fs::remove_file(&path).map_err(|cause| FileError::Io { action: "delete", path, cause })
    }

    fn split<'a>(&self, text: &'a str) -> Option<(u32, &'a str)> {
        let (first, body) = text.trim_start_matches('\u{feff}').split_once('\n')?;
        let version = first.strip_prefix("covey-")?.strip_prefix(self.name)?;
        Some((version.trim().parse().ok()?, body.trim()))
    }

    fn write(
        &self,
        data_dir: &Path,
        body: &str,
        persist: impl FnOnce(NamedTempFile, &Path) -> io::Result<()>,
    ) -> Result<(), FileError> {
        let path = data_dir.join(self.name);
        let write = || {
            let mut folder = DirBuilder::new();
            #[cfg(unix)]
            std::os::unix::fs::DirBuilderExt::mode(&mut folder, 0o700);
            folder.recursive(true).create(data_dir)?;
            // A temporary file is private to its owner from the moment that it exists.
            let mut file = NamedTempFile::new_in(data_dir)?;
            writeln!(file, "covey-{} {}\n{body}", self.name, self.version)?;
            file.as_file().sync_all()?;
            persist(file, &path)
        };
        write().map_err(|cause| FileError::Io { action: "write", path, cause })
    }
}
