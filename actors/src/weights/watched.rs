//! A GGUF file that fails a read rather than return bytes which were written after it was opened.
//!
//! Embedding rows, experts on disk and pieces for peers are read for as long as a model is loaded.
//! A file that is deleted or renamed over keeps its bytes, so it goes on serving.

use std::{
    fs::File,
    io,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use covey_formats::{FormatError, GgufFile, Header, TensorInfo, TensorSource};

use super::{WeightsError, blocking, file_state::FileState, files::parts_of};

/// An open GGUF file whose every read is of the bytes that it had when it was opened.
#[derive(Debug)]
pub struct WatchedFile {
    file: GgufFile,
    parts: Vec<Part>,
}

#[derive(Debug)]
struct Part {
    path: PathBuf,
    handle: File,
    opened: FileState,
}

impl Part {
    fn open(path: PathBuf) -> Result<Self, WeightsError> {
        let handle = File::open(&path).map_err(WeightsError::at(&path))?;
        let opened = FileState::of(&handle.metadata().map_err(WeightsError::at(&path))?);
        Ok(Self { path, handle, opened })
    }

    fn is_intact(&self) -> bool {
        let Ok(now) = self.handle.metadata().map(|found| FileState::of(&found)) else {
            return false;
        };
        // Unlinking a file changes its inode's change time, but not its bytes.
        let has_lost_name =
            || !FileState::at(&self.path).is_ok_and(|named| named.inode == now.inode);
        now == self.opened
            || (FileState { changed_ns: self.opened.changed_ns, ..now } == self.opened
                && has_lost_name())
    }
}

impl WatchedFile {
    pub(super) async fn open(path: &Path) -> Result<Self, WeightsError> {
        let path = path.to_owned();
        blocking(move || {
            let parts = parts_of(&path).map(Part::open).collect::<Result<_, _>>()?;
            let watched = Self { file: GgufFile::open(&path)?, parts };
            watched.check_names().map(|()| watched)
        })
        .await
    }

    /// Where the file, or its first part, is.
    pub fn path(&self) -> &Path {
        self.file.path()
    }

    pub(super) fn paths(&self) -> Vec<PathBuf> {
        self.parts.iter().map(|part| part.path.clone()).collect()
    }

    pub(super) fn states(&self) -> Vec<FileState> {
        self.parts.iter().map(|part| part.opened).collect()
    }

    pub(super) fn shared_header(&self) -> Arc<Header> {
        self.file.shared_header()
    }

    /// Uses `header` in place of the file's own copy, if the two are equal.
    pub(super) fn share_header(&mut self, header: &Arc<Header>) {
        self.file.share_header(header);
    }

    /// Whether reads still give the bytes that the file was opened with.
    pub(super) fn is_intact(&self) -> bool {
        self.parts.iter().all(Part::is_intact)
    }

    /// Checks that whatever was read by the parts' paths since they were opened came from this file.
    pub(super) fn check_names(&self) -> Result<(), WeightsError> {
        let has_changed = |part: &&Part| FileState::at(&part.path).ok() != Some(part.opened);
        let changed = self.parts.iter().find(has_changed);
        changed.map_or(Ok(()), |part| Err(WeightsError::Changing(part.path.clone())))
    }
}

impl TensorSource for WatchedFile {
    fn header(&self) -> &Header {
        self.file.header()
    }

    fn read(&self, tensor: &TensorInfo, offset: u64, out: &mut [u8]) -> Result<(), FormatError> {
        let read = self.file.read(tensor, offset, out);
        // A write sets a file's times before its bytes, so the check follows the read.
        match self.parts.iter().find(|part| !part.is_intact()) {
            None => read,
            Some(part) => {
                let cause = io::Error::other("the file has changed since the model was loaded");
                Err(FormatError::from(cause).in_file(&part.path))
            }
        }
    }

    fn prefetch(&self, tensor: &TensorInfo, bytes: Range<u64>) {
        self.file.prefetch(tensor, bytes);
    }
}
