//! Layer specs, model families, the executor and the sampler.
//!
//! - [`spec`]: what a model is made of, as plain data read from a header.
//! - [`families`]: one short file a family, which gives its spec and maps its checkpoints to GGUF.
//! - `executor`: runs any range of any spec's layers on any backend, over paged KV.
//! - `sampler`: logits to tokens and log-probabilities.
//! - `perplexity`: how well a model predicts a text, under each of some KV types.
//! - `timing`: measures how long a model's layers take on a backend, from its header.
//! - [`synthetic`]: small seeded models of every family, for tests.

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
pub use perplexity::{Scorer, Scores};
pub use sampler::{
    LogitBias, MAX_TOP_LOGPROBS, PenaltyWindow, SampleError, Sampler, Sampling, Token, TokenCount,
    TokenLogprob, TokenMask,
};
pub use spec::{Spec, SpecError};
pub use synthetic::Synthetic;
pub use timing::{LayerTime, Timing};
