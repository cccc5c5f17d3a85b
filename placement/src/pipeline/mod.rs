//! Finds the cheapest pipeline for one [`Problem`](crate::problem::Problem).
//!
//! The task is to choose some devices, put them in a ring, and give each a run of consecutive layers
//! that it can run and hold. For a given ring the best cuts can be found exactly, so the search is
//! over rings. It gives each device at most one stage.
//!
//! - `ring`: orders devices, and lists the rings that are worth trying.
//! - `packing`: finds any pipeline that fits, or the least shortfall.
//! - `cut`: finds the best cuts for one ring.
//! - `ilp`: an integer program proposes a ring.
//! - `search`: gathers the rings, and keeps the best.
//! - `unused`: explains why a device has no stage.

mod cut;
pub mod ilp;
mod packing;
pub mod ring;
mod search;
mod unused;

pub use self::{
    packing::{pack, pack_along},
    search::{place, place_from},
    unused::why_unused,
};
