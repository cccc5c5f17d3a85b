//! Layer specs, model families, the executor and the sampler.
//!
//! - [`spec`]: what a model is made of, as plain data read from a header.
//! - [`families`]: one short file for each family, which gives its spec and maps its checkpoints to
//!   GGUF.
//! - `executor`: runs any range of any spec's layers on any backend, over paged KV, alone or as
//!   one rank of a tensor group.
//! - `sampler`: logits to tokens and log-probabilities.
//! - `perplexity`: how well a model predicts a text, under each of some KV types.
//! - `timing`: measures how long a model's layers take on a backend, from its header.
//! - [`synthetic`]: small seeded models of every family, for tests.
//!
//! This loads every layer of a model, runs a prompt through it, and samples the next token:
//!
//! ```
//! use std::ops::ControlFlow;
//! use std::sync::Arc;
//!
//! use covey_backend::{KvType, Scalar};
//! use covey_model::synthetic::{Synthetic, VOCABULARY_SIZE};
//! use covey_model::{CacheLayout, Executor, ExecutorConfig, ExpertLocation, ForwardPass, Output};
//! use covey_model::{Readout, Sample, Sampling, Span, Step, TokenReadout};
//!
//! // A `GgufFile` would serve as the source of the weights just as well.
//! let model = Arc::new(Synthetic::dense().build()?);
//! let experts = ExpertLocation::WithLayer;
//! let config = ExecutorConfig { max_rows: 16, context: 128, experts, mtp: false };
//! let mut executor = Executor::new(Arc::new(Scalar), model, config)?;
//! executor.load(0..executor.spec().layers.len(), |_, _| ControlFlow::Continue(()))?;
//!
//! // The cache has one page, and the sequence's page table lists it.
//! let layout = CacheLayout::simple(1);
//! let mut kv = executor.new_kv(KvType::F16, &layout)?;
//! let tables = &layout.simple_tables(&[0]);
//!
//! let greedy = Sampling::default();
//! let sample = Some(Sample::default());
//! let readout = Readout::Tokens(TokenReadout { sampling: greedy, scored: &[], sample });
//! let spans = &[Span { tokens: &[72, 105], tables, readout, ..Span::default() }];
//! let step = Step { spans, ..Step::default() };
//! let mut pass = ForwardPass::new(&Scalar);
//! let Output::Tokens(mut results) = executor.run(&mut kv, &step, &mut pass)? else {
//!     unreachable!("the stage that has the last layer gives tokens");
//! };
//! let token = results.remove(0)?.sampled.ok_or("no token was sampled")?;
//! assert!(token.id < VOCABULARY_SIZE);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod executor;
pub mod families;
mod perplexity;
mod sampler;
pub mod spec;
pub mod synthetic;
#[cfg(test)]
mod tests;
mod timing;

pub use covey_cache::{BlockTable, CacheLayout};
pub use executor::head::LOGIT_ROWS;
pub use executor::{
    Executor, ExecutorConfig, ExpertLocation, ExpertOutput, ExpertSource, ForwardPass, KvStore,
    LoadError, NoSuchBlock, Output, Readout, RoutedRows, RunError, Sample, Span, SpanResult, Step,
    TokenReadout, Yield,
};
pub use executor::{Outgoing, PartError, RankSet, Recipients, gather_row_bytes};
pub use perplexity::{Scorer, Scores};
pub use sampler::{
    LogitBias, MAX_TOP_LOGPROBS, PenaltyWindow, SampleError, Sampler, Sampling, Token, TokenCount,
    TokenLogprob, TokenMask,
};
pub use spec::{
    InvalidShares, MAX_RANKS, Rank, RankLimit, RankLimitReason, Shares, Spec, SpecError, Units,
};
pub use synthetic::Synthetic;
pub use timing::{DepthTime, LayerTime, Limits, Timing, attention_operations, matrix_operations};
