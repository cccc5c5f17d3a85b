//! JSON as models write and read it.
//!
//! - `dumps`: writes JSON as Python does, which is how models have seen it in prompts.
//! - `long_integers`: keeps the digits of integers that a `Value` would round.
//! - `literal`: reads the loose JSON that models write.
//! - `schema`: walks JSON schemas.

pub(crate) mod dumps;
pub(crate) mod literal;
pub(crate) mod long_integers;
pub(crate) mod schema;
