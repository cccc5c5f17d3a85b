//! The actors that every node runs, whoever coordinates.
//!

#![forbid(unsafe_code)]
