//! Reading tensors from a file.

use std::{
    fs::{self, File},
    io::{self, BufReader},
    path::{Path, PathBuf},
    sync::Arc,
};

use crate::{FormatError, Header, TensorInfo, decode};

/// A header, and the bytes of the tensors that it lists.
pub trait TensorSource: Send + Sync {
    /// The metadata and the tensor table.
    fn header(&self) -> &Header;

    /// Fills `out` with the tensor's bytes from `offset` on.
    fn read(&self, tensor: &TensorInfo, offset: u64, out: &mut [u8]) -> Result<(), FormatError>;
}

/// An open GGUF file. It is read and never mapped, so its pages do not count as this process's
/// resident memory, and a file that shrinks gives an error and not a signal.
#[derive(Debug)]
pub struct GgufFile {
    path: PathBuf,
    file: File,
    header: Arc<Header>,
    data_offset: u64,
}

impl GgufFile {
    /// Reads and checks the header, and checks that the file is long enough for every tensor.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, FormatError> {
        let path = path.as_ref();
        Self::open_unnamed(path).map_err(|error| error.in_file(path))
    }

    fn open_unnamed(path: &Path) -> Result<Self, FormatError> {
        // Opening a pipe would wait for its writer.
        if !fs::metadata(path)?.is_file() {
            return Err(FormatError::Foreign);
        }
        let file = File::open(path)?;
        let have = file.metadata()?.len();
        let header = decode::header(BufReader::with_capacity(1 << 16, &file), have)?;
        let need = header.file_bytes();
        if have < need {
            return Err(FormatError::Truncated { have, need });
        }
        let data_offset = header.data_offset();
        Ok(Self { path: path.to_owned(), file, header: Arc::new(header), data_offset })
    }

    /// Where the file is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The header, for a holder that outlives the file.
    pub fn shared_header(&self) -> Arc<Header> {
        Arc::clone(&self.header)
    }

    /// Uses `header` in place of this file's own copy, if the two are equal. Returns whether they
    /// are.
    pub fn share_header(&mut self, header: &Arc<Header>) -> bool {
        let equal = self.header == *header;
        if equal {
            self.header = Arc::clone(header);
        }
        equal
    }
}

impl TensorSource for GgufFile {
    fn header(&self) -> &Header {
        &self.header
    }

    fn read(&self, tensor: &TensorInfo, offset: u64, out: &mut [u8]) -> Result<(), FormatError> {
        tensor.check_range(offset, out.len())?;
        let start = self.data_offset.saturating_add(tensor.offset).saturating_add(offset);
        read_at(&self.file, start, out).map_err(|error| {
            let error = match self.file.metadata() {
                Ok(now) if error.kind() == io::ErrorKind::UnexpectedEof => {
                    FormatError::Truncated { have: now.len(), need: self.header.file_bytes() }
                }
                _ => error.into(),
            };
            error.in_file(&self.path)
        })
    }
}

/// Fills `out` from `offset` of a file that other threads may be reading too.
#[cfg(unix)]
pub fn read_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, out, offset)
}

/// Fills `out` from `offset` of a file that other threads may be reading too.
#[cfg(windows)]
pub fn read_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    let mut done = 0;
    while done < out.len() {
        let at = offset + done as u64;
        match std::os::windows::fs::FileExt::seek_read(file, &mut out[done..], at)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            read => done += read,
        }
    }
    Ok(())
}
