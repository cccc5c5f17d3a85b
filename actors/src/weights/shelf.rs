//! The pieces that a node has of one model revision: a folder with the header, and a file for each piece.
//!
//! A piece's file is its bytes and then their BLAKE3 hash. It appears whole or not at all, and is
//! checked once in each run before it is used, so nothing here waits for the disk to flush.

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
    files::{entries, write_whole},
    pieces::{Cut, PieceId},
};

const HEADER_FILE: &str = "header";

pub(super) struct Shelf {
    folder: PathBuf,
    header: Arc<Header>,
    /// Each tensor's place in the header, by its offset.
    places: BTreeMap<u64, u32>,
    checked: Mutex<HashSet<PieceId>>,
}

impl Shelf {
    /// The header in a shelf's folder, if that is the one with this digest.
    pub fn stored_header(folder: &Path, wanted: &Digest) -> Option<Header> {
        let header = Header::parse(&fs::read(folder.join(HEADER_FILE)).ok()?).ok()?;
        (digest(&header) == *wanted).then_some(header)
    }

    /// The pieces in a shelf's folder, unchecked, and their files.
    pub fn listing(folder: &Path) -> BTreeMap<PieceId, PathBuf> {
        let piece = |path: PathBuf| {
            let (tensor, index) = path.file_name()?.to_str()?.split_once('-')?;
            Some((PieceId { tensor: tensor.parse().ok()?, index: index.parse().ok()? }, path))
        };
        entries(folder).filter_map(piece).collect()
    }

    /// This touches no file.
    pub fn new(folder: PathBuf, header: Arc<Header>) -> Self {
        let places = header.tensors.iter().map(|tensor| tensor.offset).zip(0..).collect();
        Self { folder, header, places, checked: Mutex::default() }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Stores the header in the folder, which exists, unless it is there.
    pub fn keep_header(&self) -> Result<(), WeightsError> {
        match Self::stored_header(&self.folder, &digest(&self.header)) {
            Some(_) => Ok(()),
            None => write_whole(&self.folder.join(HEADER_FILE), &[&self.header.encode()]),
        }
    }

    /// Whether it has a sound copy of the piece.
    pub fn has(&self, id: PieceId) -> bool {
        (self.is_checked(id) && self.path(id).exists()) || self.get(id).is_some()
    }

    /// Whether the piece has been found sound in this run. This touches no file.
    pub fn is_checked(&self, id: PieceId) -> bool {
        self.checked().contains(&id)
    }

    /// A piece, checked against its hash. A corrupt one is deleted.
    pub fn get(&self, id: PieceId) -> Option<Piece> {
        self.read_piece(id, &self.path(id)).inspect(|_| _ = self.checked().insert(id))
    }

    /// The same, from a file that may be another shelf's.
    pub fn read_piece(&self, id: PieceId, path: &Path) -> Option<Piece> {
        let len = id.bytes(&self.header) as usize;
        let mut data = Bytes::from(fs::read(path).ok()?);
        let hash = data.split_off(len.min(data.len()));
        let piece = Piece { data, hash };
        if self.is_sound(id, &piece) {
            return Some(piece);
        }
        tracing::warn!("{} is corrupt, and will be fetched again", path.display());
        fs::remove_file(path).ok();
        None
    }

    /// Whether a piece has the right length, and the hash that came with it.
    pub fn is_sound(&self, id: PieceId, Piece { data, hash }: &Piece) -> bool {
        data.len() as u64 == id.bytes(&self.header) && blake3::hash(data) == hash[..]
    }

    /// Stores a sound piece.
    pub fn put(&self, id: PieceId, Piece { data, hash }: &Piece) -> Result<(), WeightsError> {
        write_whole(&self.path(id), &[data, hash])?;
        self.checked().insert(id);
        Ok(())
    }

    /// Moves a piece's file here from another shelf, and says whether it could.
    pub fn adopt(&self, id: PieceId, file: &Path) -> bool {
        fs::rename(file, self.path(id)).is_ok()
    }

    fn path(&self, PieceId { tensor, index }: PieceId) -> PathBuf {
        self.folder.join(format!("{tensor}-{index}"))
    }

    fn checked(&self) -> MutexGuard<'_, HashSet<PieceId>> {
        self.checked.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The files behind some of a tensor's bytes, each with its own part of them.
    fn files(
        &self,
        tensor: &TensorInfo,
        mut bytes: Range<u64>,
    ) -> impl Iterator<Item = (PathBuf, Range<u64>)> {
        let cut = Cut::of(tensor);
        let place = self.places.get(&tensor.offset).copied();
        std::iter::from_fn(move || {
            let id = PieceId { tensor: place?, index: cut.index_at(bytes.start) };
            let piece = cut.range(id.index);
            let own = Some(bytes.start..bytes.end.min(piece.end)).filter(|own| !own.is_empty())?;
            bytes.start = own.end;
            Some((self.path(id), own.start - piece.start..own.end - piece.start))
        })
    }
}

impl TensorSource for Shelf {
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
            File::open(path)
                .into_iter()
                .for_each(|file| advise(&file, own.clone(), Advice::WillNeed));
        }
    }
}
