//! The pieces that a node has of one model revision: a folder with the header, and a file for each
//! piece or part of one. Parts may overlap, and a read takes each byte from any file that has it.
//!
//! A piece's file is its bytes and then their BLAKE3 hash. The file is written atomically, and is
//! verified once in each run before it is used, so nothing here waits for the disk to flush.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io,
    ops::Range,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, Once, PoisonError},
};

use bytes::Bytes;
use covey_formats::{Advice, FormatError, Header, TensorInfo, TensorSource, advise, read_at};
use covey_proto::peer::Piece;

use super::{
    Digest, WeightsError, digest,
    files::{entries, write_atomically},
    pieces::{Part, PieceId, PieceSize},
};

const HEADER_FILE: &str = "header";

pub(super) struct PieceCache {
    folder: PathBuf,
    header: Arc<Header>,
    piece_size: PieceSize,
    /// Each tensor's index in the header, by its offset.
    indices: BTreeMap<u64, u32>,
    /// The files that are known to have been there, each with whether it was verified in this run.
    stored: Mutex<BTreeMap<PieceId, Check>>,
    first_scan: Once,
}

#[derive(Clone, Copy, PartialEq)]
enum Check {
    Pending,
    Passed,
}

impl PieceCache {
    /// The header that is stored in a piece cache's folder, if it has this digest.
    pub fn stored_header(folder: &Path, wanted: &Digest) -> Option<Header> {
        let header = Header::parse(&fs::read(folder.join(HEADER_FILE)).ok()?).ok()?;
        (digest(&header) == *wanted).then_some(header)
    }

    /// The pieces in a piece cache's folder, unverified, with their files.
    pub fn listing(folder: &Path) -> BTreeMap<PieceId, PathBuf> {
        let piece = |path: PathBuf| {
            let numbers = path.file_name()?.to_str()?.split('-').map(|number| number.parse().ok());
            let id = match numbers.collect::<Option<Vec<u32>>>()?[..] {
                [tensor, index] => PieceId::new(tensor, index),
                [tensor, index, start, end] => {
                    PieceId { tensor, index, part: Some(Part { start, end }) }
                }
                _ => return None,
            };
            Some((id, path))
        };
        entries(folder).filter_map(piece).collect()
    }

    /// Creates the handle, without touching any file.
    pub fn new(folder: PathBuf, header: Arc<Header>, piece_size: PieceSize) -> Self {
        let indices = header.tensors.iter().map(|tensor| tensor.offset).zip(0..).collect();
        Self {
            folder,
            header,
            piece_size,
            indices,
            stored: Mutex::default(),
            first_scan: Once::new(),
        }
    }

    pub fn piece_size(&self) -> PieceSize {
        self.piece_size
    }

    /// A piece's tensor and its byte range there, if the revision has such a piece.
    pub fn locate(&self, id: PieceId) -> Option<(&TensorInfo, Range<u64>)> {
        self.piece_size.locate(&self.header, id)
    }

    /// A piece's length, or 0 if the revision has no such piece.
    pub fn piece_bytes(&self, id: PieceId) -> u64 {
        self.piece_size.bytes_of(&self.header, id)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Stores the header unless it is there. The folder must exist.
    pub fn store_header(&self) -> Result<(), WeightsError> {
        match Self::stored_header(&self.folder, &digest(&self.header)) {
            Some(_) => Ok(()),
            None => write_atomically(&self.folder.join(HEADER_FILE), &[&self.header.encode()]),
        }
    }

    /// Verifies what the cache has of these pieces, and lists the parts of them that it lacks.
    pub fn lacking(&self, wanted: BTreeSet<PieceId>) -> Vec<PieceId> {
        self.scan();
        wanted.into_iter().flat_map(|id| self.gaps(id)).collect()
    }

    /// Whether the piece has been verified in this run. This touches no file.
    pub fn is_verified(&self, id: PieceId) -> bool {
        self.stored().get(&id) == Some(&Check::Passed)
    }

    /// Records that the piece's file is sound.
    pub fn mark_verified(&self, id: PieceId) {
        self.stored().insert(id, Check::Passed);
    }

    /// Reads a piece for a peer, and verifies it. One that has no file of its own is put together
    /// from those that have its bytes.
    pub fn get(&self, id: PieceId) -> Option<Piece> {
        let (_, range) = self.locate(id)?;
        if let Some(piece) = self.read_own_file(id) {
            return Some(piece);
        }
        self.first_scan.call_once(|| self.scan());
        let mut data = Vec::new();
        let mut at = range.start;
        for (other, own) in self.relatives(id) {
            if at < range.end
                && own.contains(&at)
                && let Some(piece) = self.read_own_file(other)
            {
                let end = own.end.min(range.end);
                data.extend(&piece.data[(at - own.start) as usize..(end - own.start) as usize]);
                at = end;
            }
        }
        (at == range.end).then(|| hashed(data.into()))
    }

    /// Reads and verifies a piece from any file, which may belong to another revision. A corrupt
    /// file is deleted.
    pub fn read_piece(&self, id: PieceId, path: &Path) -> Option<Piece> {
        let len = self.piece_bytes(id) as usize;
        let mut data = Bytes::from(fs::read(path).ok()?);
        let hash = data.split_off(len.min(data.len()));
        let piece = Piece { data, hash };
        if self.is_valid(id, &piece) {
            return Some(piece);
        }
        tracing::warn!("{} is corrupt, and will be fetched again", path.display());
        fs::remove_file(path).ok();
        None
    }

    /// Whether a piece has the right length, and the hash that came with it.
    pub fn is_valid(&self, id: PieceId, Piece { data, hash }: &Piece) -> bool {
        data.len() as u64 == self.piece_bytes(id) && blake3::hash(data) == hash[..]
    }

    /// Stores a piece that has been verified.
    pub fn put(&self, id: PieceId, Piece { data, hash }: &Piece) -> Result<(), WeightsError> {
        write_atomically(&self.path(id), &[data, hash])?;
        self.mark_verified(id);
        Ok(())
    }

    /// Moves a piece's file here from another revision's folder, and returns whether that
    /// succeeded.
    pub fn adopt(&self, id: PieceId, file: &Path) -> bool {
        fs::rename(file, self.path(id)).is_ok()
    }

    /// Learns of the files that an earlier run or another process has written.
    fn scan(&self) {
        let listing = Self::listing(&self.folder);
        let mut stored = self.stored();
        for id in listing.into_keys() {
            stored.entry(id).or_insert(Check::Pending);
        }
    }

    /// The known files of the same piece as `id`, in order, each with its byte range in the tensor.
    fn relatives(&self, id: PieceId) -> Vec<(PieceId, Range<u64>)> {
        let located = |(&other, _)| Some((other, self.locate(other)?.1));
        self.stored().range(id.relatives()).filter_map(located).collect()
    }

    /// The parts of `id` that no sound file has.
    fn gaps(&self, id: PieceId) -> Vec<PieceId> {
        let is_sound = |&other: &PieceId| {
            (self.is_verified(other) && self.path(other).exists())
                || self.read_own_file(other).is_some()
        };
        let held = self.relatives(id).into_iter().map(|(other, _)| other).filter(is_sound);
        self.piece_size.gaps(&self.header, id, held)
    }

    /// Reads a piece's own file and verifies its hash. A corrupt file is deleted.
    fn read_own_file(&self, id: PieceId) -> Option<Piece> {
        let path = self.path(id);
        let piece = self.read_piece(id, &path);
        let mut stored = self.stored();
        if piece.is_some() {
            stored.insert(id, Check::Passed);
        } else if !path.exists() {
            // The lock is held, so a file that was written meanwhile is not forgotten.
            stored.remove(&id);
        }
        piece
    }

    fn path(&self, PieceId { tensor, index, part }: PieceId) -> PathBuf {
        self.folder.join(match part {
            None => format!("{tensor}-{index}"),
            Some(Part { start, end }) => format!("{tensor}-{index}-{start}-{end}"),
        })
    }

    fn stored(&self) -> MutexGuard<'_, BTreeMap<PieceId, Check>> {
        self.stored.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The verified files behind a byte range of a tensor, each with the range to read from it. They
    /// end at the first byte that none has.
    fn files(
        &self,
        tensor: &TensorInfo,
        mut bytes: Range<u64>,
    ) -> impl Iterator<Item = (PathBuf, Range<u64>)> {
        let cut = self.piece_size.cut(tensor);
        let tensor_index = self.indices.get(&tensor.offset).copied();
        std::iter::from_fn(move || {
            let at = bytes.clone().next()?;
            let mut files =
                self.relatives(PieceId::new(tensor_index?, cut.index_at(at))).into_iter();
            let (id, own) = files.find(|(id, own)| own.contains(&at) && self.is_verified(*id))?;
            bytes.start = bytes.end.min(own.end);
            Some((self.path(id), at - own.start..bytes.start - own.start))
        })
    }
}

/// Makes a piece of bytes that have been read from the source, or from verified pieces.
pub(super) fn hashed(data: Bytes) -> Piece {
    Piece { hash: blake3::hash(&data).as_bytes().to_vec().into(), data }
}

impl TensorSource for PieceCache {
    fn header(&self) -> &Header {
        &self.header
    }

    fn read(
        &self,
        tensor: &TensorInfo,
        offset: u64,
        mut out: &mut [u8],
    ) -> Result<(), FormatError> {
        tensor.check_range(offset, out.len())?;
        for (path, own) in self.files(tensor, offset..offset + out.len() as u64) {
            let (part, rest) = out.split_at_mut((own.end - own.start) as usize);
            let read = File::open(&path).and_then(|file| read_at(&file, own.start, part));
            read.map_err(|error| FormatError::from(error).in_file(path))?;
            out = rest;
        }
        let absent =
            || FormatError::from(io::Error::other(format!("it lacks a piece of {}", tensor.name)));
        if out.is_empty() { Ok(()) } else { Err(absent().in_file(&self.folder)) }
    }

    fn prefetch(&self, tensor: &TensorInfo, bytes: Range<u64>) {
        for (path, own) in self.files(tensor, bytes) {
            if let Ok(file) = File::open(path) {
                advise(&file, own, Advice::WillNeed);
            }
        }
    }
}
