//! Real `covey` processes. Tests that are not ignored use small seeded models that they make.

#![cfg(test)]

mod bits;
mod clients;
mod described;
mod experts;
mod failover;
mod joining;
mod load;
mod pinning;
mod real_models;
mod support;
mod vocabularies;
