//! The pieces that a node has of one model revision: a folder with the header, and a file for each
//! piece.
//!
//! A piece's file is its bytes and then their BLAKE3 hash. The file is written atomically, and is
//! verified once in each run before it is used, so nothing here waits for the disk to flush.

use std::{
    collections::{BTreeMap, HashSet},
    fs::{self, File},
    io,
    ops::Range,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use bytes::Bytes;
use covey_formats::{Advice, FormatError, Header, TensorInfo, TensorSource, advise, read_at};
use covey_proto::peer::Piece;

use super::{
    Digest, WeightsError, digest,
    files::{entries, write_atomically},
    pieces::{PieceId, PieceSize},
};

const HEADER_FILE: &str = "header";

pub(super) struct PieceCache {
    folder: PathBuf,
    header: Arc<Header>,
    piece_size: PieceSize,
    /// Each tensor's index in the header, by its offset.
    indices: BTreeMap<u64, u32>,
    verified: Mutex<HashSet<PieceId>>,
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
            let (tensor, index) = path.file_name()?.to_str()?.split_once('-')?;
            Some((PieceId { tensor: tensor.parse().ok()?, index: index.parse().ok()? }, path))
        };
        entries(folder).filter_map(piece).collect()
    }

    /// Creates the handle, without touching any file.
    pub fn new(folder: PathBuf, header: Arc<Header>, piece_size: PieceSize) -> Self {
        let indices = header.tensors.iter().map(|tensor| tensor.offset).zip(0..).collect();
        Self { folder, header, piece_size, indices, verified: Mutex::default() }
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

    /// Whether the cache has a valid copy of the piece.
    pub fn has(&self, id: PieceId) -> bool {
        (self.is_verified(id) && self.path(id).exists()) || self.get(id).is_some()
    }

    /// Whether the piece has been verified in this run. This touches no file.
    pub fn is_verified(&self, id: PieceId) -> bool {
        self.verified().contains(&id)
    }

    /// Reads a piece and verifies its hash. A corrupt piece is deleted.
    pub fn get(&self, id: PieceId) -> Option<Piece> {
        self.read_piece(id, &self.path(id)).inspect(|_| _ = self.verified().insert(id))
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
        self.verified().insert(id);
        Ok(())
    }

    /// Moves a piece's file here from another revision's folder, and returns whether that
    /// succeeded.
    pub fn adopt(&self, id: PieceId, file: &Path) -> bool {
        fs::rename(file, self.path(id)).is_ok()
    }

    fn path(&self, PieceId { tensor, index }: PieceId) -> PathBuf {
        self.folder.join(format!("{tensor}-{index}"))
    }

    fn verified(&self) -> MutexGuard<'_, HashSet<PieceId>> {
        self.verified.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The files behind a byte range of a tensor, each with the range to read from it.
    fn files(
        &self,
        tensor: &TensorInfo,
        mut bytes: Range<u64>,
    ) -> impl Iterator<Item = (PathBuf, Range<u64>)> {
        let cut = self.piece_size.cut(tensor);
        let tensor_index = self.indices.get(&tensor.offset).copied();
        std::iter::from_fn(move || {
            let id = PieceId { tensor: tensor_index?, index: cut.index_at(bytes.start) };
            let piece = cut.range(id.index);
            let own = Some(bytes.start..bytes.end.min(piece.end)).filter(|own| !own.is_empty())?;
            bytes.start = own.end;
            Some((self.path(id), own.start - piece.start..own.end - piece.start))
        })
    }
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
            || FormatError::from(io::Error::other(format!("it has no tensor {}", tensor.name)));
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
