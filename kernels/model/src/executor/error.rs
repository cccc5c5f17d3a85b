//! Why layers could not be loaded, or a step could not be run.

use std::ops::Range;

use covey_backend::BackendError;
use covey_cache::{BlockRef, CacheKind, TableError};
use covey_formats::{BlockError, FormatError};

use super::gather::PartError;
use crate::{RankLimit, SpecError};

/// Why layers could not be loaded or timed.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    /// The header is not that of a model that can be run.
    #[error(transparent)]
    Spec(#[from] SpecError),
    /// The backend cannot hold one of the weights.
    #[error("tensor {name}: {error}")]
    Weight {
        /// The tensor.
        name: String,
        /// The backend's reason.
        error: BackendError,
    },
    /// The backend cannot hold the KV pool.
    #[error(transparent)]
    Kv(BackendError),
    /// A layer has a state that none of the layout's groups can hold.
    #[error("the plan has no cache group for a state of the kind {0:?}")]
    NoCacheGroup(CacheKind),
    /// The source could not be read.
    #[error(transparent)]
    Read(#[from] FormatError),
    /// The source holds a type that cannot be read.
    #[error(transparent)]
    Block(#[from] BlockError),
    /// The rope's base or divisors are not those of any real model.
    #[error("the model's rope frequencies are not finite numbers; download or convert it again")]
    Rope,
    /// The range is empty or passes the last layer.
    #[error(
        "layers {range:?} are not a possible stage of this model's {count}; choose another cut"
    )]
    Range {
        /// The range that was asked for.
        range: Range<usize>,
        /// How many layers the model has.
        count: usize,
    },
    /// The model cannot be split among so many ranks.
    #[error("the model allows {} ranks and not {ranks}, because {}", .limit.ranks, .limit.reason)]
    Ranks {
        /// The number of ranks in the group.
        ranks: usize,
        /// What the model allows.
        limit: RankLimit,
    },
    /// A rank of a tensor group was to hold its experts apart from their layers.
    #[error("a tensor group holds its experts with their layers; choose another split")]
    RankWithoutExperts,
    /// Not even a part of one layer fits in the memory given for timing it.
    #[error(
        "loading this model needs at least {needed} bytes of memory and {budget} are free; \
         unload another model or raise --memory"
    )]
    Budget {
        /// The least memory that would do.
        needed: u64,
        /// The memory that was given.
        budget: u64,
    },
    /// The progress callback asked to stop.
    #[error("loading was abandoned")]
    Abandoned,
}

/// Why a step was not run.
#[derive(Debug, thiserror::Error)]
pub enum RunError {
    /// No load has finished since the range last changed.
    #[error("the stage's layers are not loaded")]
    NotLoaded,
    /// The KV store does not suit the loaded layers.
    #[error("the KV store was made for other layers")]
    ForeignKv,
    /// The step is larger than scratch memory was counted for.
    #[error("the step has {rows} tokens, and at most {most} are allowed")]
    TooManyRows {
        /// The step's tokens.
        rows: usize,
        /// The executor's limit.
        most: usize,
    },
    /// The activations do not fit the spans.
    #[error("the step has {found} activations, and this stage needs {expected}")]
    Activations {
        /// How many values came.
        found: usize,
        /// How many values the spans call for.
        expected: usize,
    },
    /// A copy names a block that the layout lacks.
    #[error("the step copies block {} of cache group {}, which has no such block", .0.block, .0.group)]
    UnknownBlock(BlockRef),
    /// A span's tables cannot serve it.
    #[error("span {index} of the step {error}")]
    Table {
        /// The span's place in the step.
        index: usize,
        /// What is wrong with its tables.
        error: TableError,
    },
    /// A token id is beyond the vocabulary.
    #[error("token {token} is outside the model's vocabulary of {vocabulary_size}")]
    UnknownToken {
        /// The id.
        token: u32,
        /// How many tokens there are.
        vocabulary_size: usize,
    },
    /// A span contradicts itself.
    #[error("span {index} of the step {fault}")]
    Span {
        /// The span's index in the step.
        index: usize,
        /// What is wrong, in words.
        fault: &'static str,
    },
    /// Another rank sent something that does not fit the step.
    #[error(transparent)]
    Part(#[from] PartError),
    /// A rank was run as if it were alone.
    #[error("the step needs the other ranks of its tensor group")]
    NeedsRanks,
    /// An embedding row could not be read.
    #[error(transparent)]
    Read(#[from] FormatError),
    /// An embedding row could not be expanded.
    #[error(transparent)]
    Block(#[from] BlockError),
}
