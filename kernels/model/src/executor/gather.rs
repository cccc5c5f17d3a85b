//! The all-gathers of a tensor group: what a rank sends, and what it makes of the others' parts.
//!
//! A part has, for each buffer in turn and each row of it, the columns that its rank owns. Every
//! rank knows every part's length from the step alone, so a part has no header.

use std::ops::Range;
use std::sync::Arc;

use covey_backend::{Backend, Transfer};

use super::program::{BufferId, Plane};
use crate::spec::{MAX_RANKS, Rank};

/// Which ranks a gather's parts go to. No rank sends to itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Recipients {
    /// Every rank gets every other rank's part.
    #[default]
    All,
    /// Only rank 0 gets the parts, and the others wait for nothing.
    First,
}

/// A rank's own part of the open gather. It is sent even if it is empty, which keeps any rank from
/// running far ahead of another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outgoing<'a> {
    /// The number of gathers that the step has made before this one.
    pub index: u32,
    /// Which ranks need the part.
    pub recipients: Recipients,
    /// The part.
    pub bytes: &'a [u8],
}

/// Some ranks of one group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RankSet(u64);

/// Why a part of a gather was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PartError {
    /// The rank is not in the group, its part has come already, or no gather is open.
    #[error("rank {0} sent a part that no gather waits for")]
    NotAwaited(usize),
    /// The part is not that of this gather.
    #[error("rank {rank} sent a part of {found} bytes, and the gather needs {expected}")]
    Length {
        /// The rank that sent the part.
        rank: usize,
        /// The part's size.
        found: usize,
        /// The size that the step calls for.
        expected: usize,
    },
    /// Rank 0 chose a token or a row that the step cannot have.
    #[error("rank 0 chose a draft that the step cannot have")]
    Choice,
}

impl RankSet {
    /// Whether the set has no rank.
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// Whether the set has the rank with this index.
    pub fn contains(self, rank: usize) -> bool {
        rank < MAX_RANKS && self.0 >> rank & 1 == 1
    }

    /// The ranks' indices, in order.
    pub fn iter(self) -> impl Iterator<Item = usize> {
        (0..MAX_RANKS).filter(move |&rank| self.contains(rank))
    }
}

/// Indices beyond [`MAX_RANKS`] name no rank, and are left out.
impl FromIterator<usize> for RankSet {
    fn from_iter<I: IntoIterator<Item = usize>>(ranks: I) -> Self {
        let ranks = ranks.into_iter().filter(|&rank| rank < MAX_RANKS);
        Self(ranks.fold(0, |set, rank| set | 1 << rank))
    }
}

/// One gather of a model, as one rank makes it in every step.
pub(crate) struct Gather {
    pub rank: Rank,
    recipients: Recipients,
    pub planes: Vec<CutPlane>,
}

/// One buffer of a gather, with each rank's columns.
pub(crate) struct CutPlane {
    pub buffer: BufferId,
    rows_per_token: usize,
    transfer: Transfer,
    /// The columns of the whole buffer.
    width: usize,
    /// The columns that this rank's buffer has before the gather.
    held_width: usize,
    /// The columns that each rank sends: those that it holds, or none if it only repeats another's.
    sent: Vec<Vec<Range<usize>>>,
}

impl Gather {
    pub fn new(planes: &[Plane], recipients: Recipients, rank: &Rank) -> Arc<Self> {
        let cut = |Plane { buffer, axis, rows_per_token, transfer }: &Plane| {
            let sent = |rank: Rank| {
                if axis.units.has_any_for(&rank) { axis.held(&rank).runs } else { Vec::new() }
            };
            CutPlane {
                buffer: *buffer,
                rows_per_token: *rows_per_token,
                transfer: *transfer,
                width: axis.width(),
                held_width: axis.held(rank).count(),
                sent: rank.shares().ranks().map(sent).collect(),
            }
        };
        Arc::new(Self { rank: rank.clone(), recipients, planes: planes.iter().map(cut).collect() })
    }

    /// Whether this rank gets the other ranks' parts.
    pub fn is_recipient(&self) -> bool {
        self.recipients == Recipients::All || self.rank.index() == 0
    }

    /// The size of one rank's part.
    pub fn part_bytes(&self, rank: usize, tokens: usize) -> usize {
        self.planes.iter().map(|plane| plane.part_bytes(rank, tokens)).sum()
    }
}

impl CutPlane {
    pub fn part_bytes(&self, rank: usize, tokens: usize) -> usize {
        let columns = self.sent[rank].iter().map(Range::len).sum();
        tokens * self.rows_per_token * self.transfer.bytes(columns)
    }

    /// Appends this rank's part of a buffer, which has only the columns that the rank holds.
    /// It returns the number of tokens in the buffer.
    pub fn encode<B: Backend>(
        &self,
        backend: &B,
        buffer: &B::Buffer,
        rank: usize,
        part: &mut Part,
    ) -> usize {
        let mut tokens = 0;
        backend.view(buffer, |values| {
            tokens = values.len() / (self.held_width * self.rows_per_token);
            self.transfer.encode(values, part.grow(self.part_bytes(rank, tokens)));
        });
        tokens
    }

    /// Writes one rank's part, of the right length, to its columns of the whole buffer.
    pub fn decode<B: Backend>(
        &self,
        backend: &B,
        mut bytes: &[u8],
        rank: usize,
        tokens: usize,
        buffer: &mut B::Buffer,
    ) {
        backend.edit(buffer, tokens * self.rows_per_token, self.width, |values| {
            for row in values.chunks_mut(self.width) {
                for run in &self.sent[rank] {
                    let (own, rest) = bytes.split_at(self.transfer.bytes(run.len()));
                    self.transfer.decode(own, &mut row[run.clone()]);
                    bytes = rest;
                }
            }
        });
    }
}

/// Bytes that keep their memory when they shrink, and are not cleared when they grow again.
#[derive(Default)]
pub(crate) struct Part {
    bytes: Vec<u8>,
    len: usize,
}

impl Part {
    /// Adds `len` bytes of unspecified contents, and returns them.
    fn grow(&mut self, len: usize) -> &mut [u8] {
        let start = self.len;
        self.len += len;
        if self.bytes.len() < self.len {
            self.bytes.resize(self.len, 0);
        }
        &mut self.bytes[start..self.len]
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

/// What the open gather moves.
#[derive(Clone)]
pub(crate) enum Cargo {
    /// Each rank sends its columns of some buffers, for this many tokens.
    Columns { gather: Arc<Gather>, tokens: usize },
    /// Rank 0 sends its [`choices`](Exchange::choices), and the other parts are empty.
    Choices,
}

/// One forward pass's gathers, of which at most one is open.
#[derive(Default)]
pub(crate) struct Exchange {
    /// The number of gathers that the step has opened.
    opened: u32,
    open: Option<Cargo>,
    awaited: RankSet,
    pub part: Part,
    /// What only rank 0 can know, since it alone samples, and the others need in order to go on.
    pub choices: Vec<u32>,
}

impl Exchange {
    /// Forgets the last step's gathers.
    pub fn reset(&mut self) {
        self.opened = 0;
        self.awaited = RankSet::default();
        self.close();
    }

    /// Opens a gather whose own part is in `part`.
    pub fn open(&mut self, cargo: Cargo, rank: &Rank) {
        let waits = match &cargo {
            Cargo::Columns { gather, .. } => gather.is_recipient(),
            Cargo::Choices => true,
        };
        self.awaited = (0..rank.count()).filter(|&other| waits && other != rank.index()).collect();
        self.open = Some(cargo);
        self.opened += 1;
    }

    /// Gives all ranks the `count` choices that rank 0 has made, and says whether that opened a gather.
    pub fn send_choices(&mut self, count: usize, rank: &Rank) -> bool {
        if rank.is_alone() {
            return false;
        }
        self.choices.resize(count, 0);
        if rank.index() == 0 {
            let words = self.part.grow(size_of_val(&self.choices[..])).as_chunks_mut().0;
            for (word, choice) in words.iter_mut().zip(&self.choices) {
                *word = choice.to_le_bytes();
            }
        }
        self.open(Cargo::Choices, rank);
        true
    }

    /// Closes the open gather unless it still waits, and says whether the pass may go on.
    pub fn close(&mut self) -> bool {
        if self.awaited.is_empty() {
            self.open = None;
            self.part.len = 0;
        }
        self.awaited.is_empty()
    }

    pub fn awaited(&self) -> RankSet {
        self.awaited
    }

    pub fn outgoing(&self) -> Option<Outgoing<'_>> {
        let recipients = match self.open.as_ref()? {
            Cargo::Columns { gather, .. } => gather.recipients,
            Cargo::Choices => Recipients::All,
        };
        Some(Outgoing { index: self.opened - 1, recipients, bytes: self.part.bytes() })
    }

    /// Checks a part and counts it as received. It takes in choices, and leaves columns to the caller.
    pub fn accept(&mut self, rank: usize, part: &[u8]) -> Result<Cargo, PartError> {
        let cargo = self.open.clone().filter(|_| self.awaited.contains(rank));
        let cargo = cargo.ok_or(PartError::NotAwaited(rank))?;
        let expected = match &cargo {
            Cargo::Columns { gather, tokens } => gather.part_bytes(rank, *tokens),
            Cargo::Choices if rank == 0 => size_of_val(&self.choices[..]),
            Cargo::Choices => 0,
        };
        if part.len() != expected {
            return Err(PartError::Length { rank, found: part.len(), expected });
        }
        if matches!(cargo, Cargo::Choices) {
            for (choice, word) in self.choices.iter_mut().zip(part.as_chunks().0) {
                *choice = u32::from_le_bytes(*word);
            }
        }
        self.awaited.0 &= !(1 << rank);
        Ok(cargo)
    }
}
