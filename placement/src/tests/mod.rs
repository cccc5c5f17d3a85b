//! Tests of whole plans.
//!
//! - `clusters`: seeded problems, and every plan of a small one.
//! - `experts`: plans that hold experts apart.
//! - `gpus`: machines that have GPUs.
//! - `optimal`: the program and the search against brute force.
//! - `postconditions`: what holds of every answer.
//! - `scenarios`: clusters whose best plan is known.

mod clusters;
mod experts;
mod gpus;
mod optimal;
mod postconditions;
mod scenarios;
