//! Listing and writing the files of a cache, which other processes may be changing too.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use covey_formats::PartName;
use tempfile::NamedTempFile;

use super::WeightsError;

/// The entries of a folder. A folder that cannot be read counts as empty.
pub(super) fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The entries of a folder that have this extension.
pub(super) fn with_extension(folder: &Path, extension: &str) -> impl Iterator<Item = PathBuf> {
    entries(folder).filter(move |path| path.extension().is_some_and(|found| found == extension))
}

/// The existing files of the GGUF model at `path`, which may be split into parts.
pub(super) fn parts_of(path: &Path) -> impl Iterator<Item = PathBuf> {
    let names = PartName::all(&path.file_name().unwrap_or_default().to_string_lossy());
    names.into_iter().map(|name| path.with_file_name(name)).filter(|part| part.is_file())
}

/// A file's size, or 0 if it has gone.
pub(super) fn size(file: &Path) -> u64 {
    fs::metadata(file).map_or(0, |found| found.len())
}

/// Writes a file atomically.
pub(super) fn write_atomically(path: &Path, parts: &[&[u8]]) -> Result<(), WeightsError> {
    let write = || {
        let mut file = NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        parts.iter().try_for_each(|part| file.write_all(part))?;
        io::Result::Ok(file.persist(path).map(drop)?)
    };
    write().map_err(WeightsError::at(path))
}
