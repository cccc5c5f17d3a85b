//! The crate through its public interface, and against the `gguf` Python package.

#![cfg(test)]

mod blocks;
mod files;
mod gguf_package;
