//! What every dialect needs of HTTP.
//!
//! - `access`, `auth`: Host and Origin checks, and API keys.
//! - `body`: request bodies, within a budget.
//! - `json`, `fields`, `part`: JSON, with errors that name the field.
//! - `deliver`: a reply, whole or streamed.

pub(crate) mod access;
mod auth;
pub(crate) mod body;
pub(crate) mod deliver;
pub(crate) mod fields;
pub(crate) mod json;
pub(crate) mod part;
