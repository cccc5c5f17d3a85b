//! Tensor groups: several nodes that each hold a share of every layer of a stage.
//!
//! A group with fixed ranks and shares is a *virtual device*. Its times and sizes are derived from its
//! ranks' and from their links, and the search and the cost function then treat it as any other.
//!
//! - `participant`: the devices that may be ranks, and what keeps two of them apart.
//! - `islands`: the sets of nodes whose links are all good.
//! - `timing`: how long a group takes for a layer.
//! - `device`: a group as a virtual device.
//! - `shares`: shares that follow the ranks' speeds, within their memory.

mod device;
mod islands;
mod participant;
mod shares;
mod timing;

pub use self::{
    device::TensorGroup,
    islands::partitions,
    participant::{Participant, obstacle, rank_limit},
    shares::{Demand, fitting_shares, shares_by_memory, shares_by_speed},
};
