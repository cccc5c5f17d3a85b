//! The router, driven as a client drives it, with the test in the coordinator's place.

mod access;
mod agents;
mod anthropic;
mod bodies;
mod chat;
mod cluster;
mod completions;
mod conformance;
mod constraints;
mod embeddings;
mod fixture;
mod harness;
mod history;
mod lifecycle;
mod memory;
mod models;
mod ollama;
mod responses;
mod streamed_calls;
mod tools;
