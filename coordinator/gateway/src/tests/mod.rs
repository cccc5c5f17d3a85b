//! The router, driven as a client drives it, with the test in the coordinator's place.

mod access;
mod bodies;
mod chat;
mod completions;
mod fixture;
mod harness;
mod lifecycle;
mod models;
