//! Request bodies and their JSON, within the request's memory.
//!
//! - `body`: receives a body under a memory lease.
//! - `fields`: a body's fields, taken out one at a time.
//! - `field`: a value inside a body, with the path that errors name.
//! - `json`: parses JSON, within bounds on its depth and size.

pub(crate) mod body;
pub(crate) mod field;
pub(crate) mod fields;
pub(crate) mod json;
