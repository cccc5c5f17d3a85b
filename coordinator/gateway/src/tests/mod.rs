//! The router, driven as a client drives it, with the test in the coordinator's place.

mod access;
mod agents;
mod anthropic;
mod bodies;
mod chat;
mod cluster;
mod completions;
mod embeddings;
mod fixture;
mod guidance;
mod harness;
mod lifecycle;
mod models;
mod ollama;
mod responses;
mod tools;
