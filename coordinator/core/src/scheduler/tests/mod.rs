//! The scheduler against a pipeline in virtual time, whose answers depend on all that its KV holds.
//!
//! - `pipeline`: the stages, and the answer that a request must get.
//! - `rig`: drives a scheduler and a pipeline, and checks both at every step.
//! - `requests`, `caching`, `pacing`, `drafts`, `constraint`, `pooling`, `recovery`: one behaviour a test.
//! - `soak`: seeded crowds on small pools.

mod caching;
mod constraint;
mod drafts;
mod pacing;
mod pipeline;
mod pooling;
mod recovery;
mod requests;
mod rig;
mod soak;
