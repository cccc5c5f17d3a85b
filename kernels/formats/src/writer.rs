//! Writing a GGUF file, a tensor at a time.

use std::{
    collections::VecDeque,
    ffi::OsString,
    fs::File,
    io::{self, BufWriter, Read, Write},
    path::{Path, PathBuf},
};

use tempfile::NamedTempFile;

use crate::{FormatError, Header, MAX_HEADER_BYTES, TensorInfo};

/// Writes a header, then its tensors' bytes in the order of their offsets. The file appears under
/// its name only when [`finish`](Self::finish) succeeds; until then it is a `.partial` file beside
/// it, which is removed if the writer is dropped.
#[derive(Debug)]
pub struct Writer {
    path: PathBuf,
    out: BufWriter<NamedTempFile>,
    /// The tensors that are not yet written in full.
    pending: VecDeque<TensorInfo>,
    /// The number of bytes of the first pending tensor that have been written.
    written: u64,
    alignment: u64,
}

impl Writer {
    /// Starts a file that will replace whatever is at `path`.
    pub fn create(path: impl AsRef<Path>, header: &Header) -> Result<Self, FormatError> {
        let path = path.as_ref();
        Self::create_unnamed(path, header).map_err(|error| error.in_file(path))
    }

    fn create_unnamed(path: &Path, header: &Header) -> Result<Self, FormatError> {
        header.check()?;
        let encoded = header.encode();
        let header_bytes = encoded.len() as u64;
        if header_bytes > MAX_HEADER_BYTES {
            return Err(FormatError::Malformed(format!("it has {header_bytes} bytes")));
        }
        let mut prefix = path.file_name().map(OsString::from).unwrap_or_default();
        prefix.push(".");
        // `File::create_new` gives the permissions of an ordinary file; `tempfile`'s are private.
        let file = tempfile::Builder::new()
            .prefix(&prefix)
            .suffix(".partial")
            .make_in(path.parent().unwrap_or(path), |path| File::create_new(path))?;
        let mut writer = Self {
            path: path.to_owned(),
            out: BufWriter::with_capacity(1 << 18, file),
            pending: header.in_file_order().into_iter().cloned().collect(),
            written: 0,
            alignment: header.alignment(),
        };
        writer.out.write_all(&encoded)?;
        let first = writer.pending.front().map_or(0, |tensor| tensor.offset);
        writer.pad(header_bytes.next_multiple_of(writer.alignment) - header_bytes + first)?;
        Ok(writer)
    }

    /// Appends to the first tensor that is not yet whole. A tensor may come in any number of
    /// pieces, but no piece may run past its end.
    pub fn write(&mut self, bytes: &[u8]) -> Result<(), FormatError> {
        self.append(bytes).map_err(|error| error.in_file(&self.path))
    }

    fn append(&mut self, bytes: &[u8]) -> Result<(), FormatError> {
        let Some(tensor) = self.pending.front() else {
            return Err(io::Error::other("every tensor is already written").into());
        };
        tensor.check_range(self.written, bytes.len())?;
        self.out.write_all(bytes)?;
        self.written += bytes.len() as u64;
        if self.written == tensor.bytes() {
            let end = tensor.end();
            self.pending.pop_front();
            self.written = 0;
            // llama.cpp reads the padding after the last tensor too.
            let next = self.pending.front().map(|tensor| tensor.offset);
            self.pad(next.unwrap_or(end.next_multiple_of(self.alignment)) - end)?;
        }
        Ok(())
    }

    fn pad(&mut self, bytes: u64) -> io::Result<()> {
        io::copy(&mut io::repeat(0).take(bytes), &mut self.out).map(drop)
    }

    /// Syncs the file to disk, and gives it its final name.
    pub fn finish(self) -> Result<(), FormatError> {
        let Self { path, out, mut pending, .. } = self;
        let finished = match pending.pop_front() {
            Some(tensor) => Err(FormatError::Unfinished(tensor.name)),
            None => persist(out, &path).map_err(FormatError::from),
        };
        finished.map_err(|error| error.in_file(path))
    }
}

fn persist(out: BufWriter<NamedTempFile>, path: &Path) -> io::Result<()> {
    let file = out.into_inner()?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}
