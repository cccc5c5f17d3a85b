//! A seeded run of loads and unloads of one name, on nodes that do not all hear of each other's.
//!
//! A load or an unload deletes the loads that its side had heard of. Of those that are left, each side
//! must serve the latest. The loads differ in `--parallel`, which status shows.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Result, ensure};
use covey_proto::{
    admin::UnloadRequest,
    peer::{LoadOptions, admin_call::Request},
};
use rand::{RngExt, rngs::StdRng};

use super::{ROOMY, Tally};
use crate::simulator::{bug::Bug, world::World};

const SETTLING: Duration = Duration::from_secs(9);

/// What one node has heard of. A load's number is its `--parallel`, and later loads have greater ones.
#[derive(Clone, Default)]
struct Knowledge {
    loads: BTreeSet<u32>,
    deleted: BTreeSet<u32>,
}

impl Knowledge {
    fn latest(&self) -> Option<u32> {
        self.loads.difference(&self.deleted).last().copied()
    }
}

pub fn run(rng: &mut StdRng, bug: Option<Bug>, tally: &mut Tally) -> Result<()> {
    let nodes = rng.random_range(2..=3);
    let mut world = World::new(&vec![ROOMY; nodes], rng.random());
    world.plant(bug);
    let mut knowledge = vec![Knowledge::default(); nodes];
    let mut last_load = 0;
    for rounds_left in (0..rng.random_range(3..=5)).rev() {
        // One side is at work. Each other node is off, or runs with no link.
        let first = rng.random_range(0..nodes);
        let is_in = |&node: &usize| node == first || rounds_left == 0 || rng.random_bool(0.25);
        let side: Vec<_> = (0..nodes).filter(is_in).collect();
        for node in 0..nodes {
            world.set_reach(node, false);
            if rng.random() {
                world.kill(node);
            }
        }
        let mut shared = Knowledge::default();
        for &node in &side {
            world.start(node);
            for &peer in &side {
                world.set_link(node, peer, true);
            }
            shared.loads.extend(&knowledge[node].loads);
            shared.deleted.extend(&knowledge[node].deleted);
        }
        tally.faults += 1;
        world.run(SETTLING)?;
        let served = world.status(first)?.models.first().map(|model| model.parallel);
        let latest = shared.latest();
        ensure!(served == latest, "the latest load is {latest:?}, and {served:?} is served");

        for _ in 0..rng.random_range(0..=3) {
            let unloads = shared.latest().is_some() && rng.random_bool(0.4);
            shared.deleted.extend(&shared.loads);
            if unloads {
                world.call(first, Request::Unload(UnloadRequest { name: "m".into() }))?;
            } else {
                last_load += 1;
                world.load(
                    first,
                    "m",
                    LoadOptions { parallel: Some(last_load), ..Default::default() },
                )?;
                shared.loads.insert(last_load);
            }
        }
        for &node in &side {
            knowledge[node] = shared.clone();
        }
    }
    Ok(())
}
