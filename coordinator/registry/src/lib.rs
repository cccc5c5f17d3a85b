//! Each served model's tokenizer and chat template, built once on a node and shared.
//!
//! The gateway tokenizes prompts and parses output with them, and the scheduler's grammars are
//! compiled against the same vocabulary. Both are given the registry at start, so neither calls the
//! other.
//!
//! - `generation`: the sampling settings that a model's file recommends.
//! - `assets`: what a node keeps of one model's header.
//! - `registry`: fetches headers, and caches the assets that are built from them.
//! - `compiler`: compiles a request's output constraint, within the node's memory for requests.
//!
//! ```no_run
//! use covey_actors::WeightStore;
//! use covey_memory::RequestMemory;
//! use covey_proto::peer::{ServedModel, Submit};
//! use covey_registry::{ConstraintCompiler, TokenizerRegistry};
//!
//! # async fn example(weights: WeightStore, memory: RequestMemory, model: ServedModel, submit: Submit)
//! # -> Result<(), Box<dyn std::error::Error>> {
//! let registry = TokenizerRegistry::new(weights);
//!
//! // The gateway's side:
//! let assets = registry.load(&model).await?;
//! let prompt = assets.tokenizer.encode_prompt("The capital of France is");
//!
//! // The scheduler's side:
//! let compiler = ConstraintCompiler::new(registry, memory);
//! let mut constraint = compiler.compile(Some(&model), &submit).await?;
//! let mask = constraint.token_mask()?;
//! # Ok(())
//! # }
//! ```

#![forbid(unsafe_code)]

mod assets;
mod compiler;
pub mod generation;
mod registry;

pub use assets::{ModelAssets, ModelSummary};
pub use compiler::ConstraintCompiler;
pub use registry::{HeaderSource, LoadError, PendingAssets, TokenizerRegistry};
