//! Tests of whole plans.
//!
//! - `clusters`: seeded problems, and every pipeline of a small one.
//! - `optimal`: the integer program and the search against brute force.
//! - `postconditions`: what holds of every answer.
//! - `scenarios`: clusters whose best pipeline is known.
//! - `experts`: plans that hold experts apart.
//! - `devices`: nodes that have several devices.
//! - `offices`: whole requests for a model that can be split between ranks.
//! - `groups`: plans with tensor groups.
//! - `preferences`: each term of the cost function, through whole requests.

mod clusters;
mod devices;
mod experts;
mod groups;
mod offices;
mod optimal;
mod postconditions;
mod preferences;
mod scenarios;
