//! Reading tensors from a file.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::BufReader,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use crate::{Advice, FormatError, Header, PartName, TensorInfo, advise, decode, read_at};

/// A header, and the bytes of the tensors that it lists.
pub trait TensorSource: Send + Sync {
    /// The metadata and the tensor table.
    fn header(&self) -> &Header;

    /// Fills `out` with the tensor's bytes from `offset` on.
    fn read(&self, tensor: &TensorInfo, offset: u64, out: &mut [u8]) -> Result<(), FormatError>;

    /// Hints that some of the tensor's bytes will be read soon. It does not wait for them.
    fn prefetch(&self, _tensor: &TensorInfo, _bytes: Range<u64>) {}
}

/// An open GGUF file, or all parts of a split one. It is read and never mapped, so its pages do not
/// count as this process's resident memory, and a file that shrinks gives an error and not a signal.
#[derive(Debug)]
pub struct GgufFile {
    header: Arc<Header>,
    parts: Vec<Part>,
    /// Where each tensor's bytes are, keyed by the tensor's offset in the joined header.
    locations: HashMap<u64, Location>,
}

/// Where a tensor's bytes are on disk.
#[derive(Clone, Copy, Debug)]
struct Location {
    /// The index of the part that has the tensor.
    part: usize,
    /// The tensor's offset from the start of that part.
    start: u64,
}

/// One file of a model.
#[derive(Debug)]
struct Part {
    path: PathBuf,
    file: File,
    /// The smallest length at which the file holds all of its tensors.
    min_len: u64,
}

impl Part {
    fn open(path: &Path) -> Result<(Self, Header), FormatError> {
        // Opening a pipe would wait for its writer.
        if !fs::metadata(path)?.is_file() {
            return Err(FormatError::NotGguf);
        }
        let file = File::open(path)?;
        let header =
            decode::header(BufReader::with_capacity(1 << 16, &file), file.metadata()?.len())?;
        Ok((Self { path: path.to_owned(), file, min_len: header.file_bytes() }, header))
    }

    fn check_length(&self) -> Result<(), FormatError> {
        match self.file.metadata()?.len() {
            have if have < self.min_len => Err(FormatError::Truncated { have, need: self.min_len }),
            _ => Ok(()),
        }
    }
}

impl GgufFile {
    /// Reads and checks the header, and checks that the file is long enough for every tensor. The
    /// path of any part of a split model opens the whole model.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, FormatError> {
        let file = Self::open_parts(path.as_ref())?;
        for part in &file.parts {
            part.check_length().map_err(|error| error.in_file(&part.path))?;
        }
        Ok(file)
    }

    /// Reads only the header, so the file's tensors need not be there.
    pub fn read_header(path: impl AsRef<Path>) -> Result<Arc<Header>, FormatError> {
        Self::open_parts(path.as_ref()).map(|file| file.header)
    }

    fn open_parts(path: &Path) -> Result<Self, FormatError> {
        let open = |path: &Path| Part::open(path).map_err(|error| error.in_file(path));
        let mut opened = vec![open(path)?];
        if opened[0].1.part_count() > 1 {
            let names = PartName::all(&path.file_name().unwrap_or_default().to_string_lossy());
            let sibling = |name| match path.with_file_name(name) {
                path if path.exists() => open(&path),
                path => Err(FormatError::MissingPart.in_file(path)),
            };
            opened.clear();
            for name in &names {
                opened.push(sibling(name)?);
                Header::check_parts(opened.iter().map(|part| &part.1))
                    .map_err(|error| error.in_file(path))?;
            }
        }
        let (parts, headers): (Vec<_>, Vec<Header>) = opened.into_iter().unzip();
        let in_order = headers.iter().enumerate().flat_map(|(index, header)| {
            let data_offset = header.data_offset();
            header
                .tensors
                .iter()
                .map(move |tensor| Location { part: index, start: data_offset + tensor.offset })
        });
        let in_order: Vec<_> = in_order.collect();
        let header = Header::join(headers).map_err(|error| error.in_file(path))?;
        let locations = header.tensors.iter().map(|tensor| tensor.offset).zip(in_order).collect();
        Ok(Self { header: Arc::new(header), parts, locations })
    }

    /// The path of the file, or of its first part.
    pub fn path(&self) -> &Path {
        &self.parts[0].path
    }

    /// Returns the header, for a holder that outlives the file.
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
        let Some(&Location { part, start }) = self.locations.get(&tensor.offset) else {
            return Err(FormatError::Malformed(format!("it has no tensor {}", tensor.name)));
        };
        let part = &self.parts[part];
        read_at(&part.file, start + offset, out)
            .map_err(|error| part.check_length().err().unwrap_or(error.into()).in_file(&part.path))
    }

    fn prefetch(&self, tensor: &TensorInfo, bytes: Range<u64>) {
        if let Some(&Location { part, start }) = self.locations.get(&tensor.offset) {
            advise(
                &self.parts[part].file,
                start + bytes.start..start + bytes.end,
                Advice::WillNeed,
            );
        }
    }
}
