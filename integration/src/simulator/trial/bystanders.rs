//! A seeded run whose faults strike only the nodes that hold nothing.
//!
//! Leadership must come to a node that holds stages, with the prefix cache. From then on
//! the nodes that hold the model keep their coordinator, their plan, its epoch and every cached page.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use covey_proto::peer::{LoadOptions, Presence, StageReport};
use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};

use super::{LARGE_KV_BYTES, ROOMY, SMALL, Tally};
use crate::simulator::{bug::Bug, world::World};

const TRANSFER_LIMIT: Duration = Duration::from_secs(10);
const PROMPT_TOKENS: u32 = 400;

/// A node with this many MiB holds more than half of the model.
const HALF: u64 = 700;
/// A node with this many MiB holds none of it.
const TINY: u64 = 50;

pub fn run(rng: &mut StdRng, bug: Option<Bug>, tally: &mut Tally) -> Result<()> {
    let mut sizes = if rng.random() { vec![ROOMY] } else { vec![HALF; 2] };
    for _ in 0..rng.random_range(1..=3) {
        let size = [TINY, rng.random_range(SMALL), ROOMY][rng.random_range(0..3)];
        sizes.insert(rng.random_range(0..=sizes.len()), size);
    }
    let mut world = World::new(&sizes, rng.random());
    world.plant(bug);
    world.kv_bytes_per_token = LARGE_KV_BYTES * rng.random_range(1..=4);
    world.start_all()?;
    world.load(rng.random_range(0..sizes.len()), "m", LoadOptions::default())?;

    let (holders, bystanders): (Vec<_>, Vec<_>) =
        (0..sizes.len()).partition(|&node| !stages(&world, node).is_empty());
    let client = *holders.choose(rng).context("no node holds the model")?;
    world.ask(client, 0, PROMPT_TOKENS)?;
    let has_moved = |world: &World| {
        let coordinator = world.coordinator(client).filter(|node| holders.contains(node));
        coordinator.is_some() && world.coordinators().iter().all(|other| *other == coordinator)
    };
    ensure!(world.run_until(TRANSFER_LIMIT, has_moved)?, "the coordinator holds nothing");
    check_cache(&mut world, client)?;

    let state = |world: &World| -> Vec<_> {
        holders.iter().map(|&node| (world.coordinator(node), stages(world, node))).collect()
    };
    let before = state(&world);
    for _ in 0..rng.random_range(3..=5) {
        let mut victims = bystanders.clone();
        victims.retain(|_| rng.random_bool(0.7));
        let stream = rng.random_bool(0.3).then(|| world.submit(client, 100)).transpose()?;
        strike(&mut world, &victims, rng)?;
        tally.faults += 1;
        ensure!(state(&world) == before, "a bystander cost the others their plan or coordinator");
        let end = stream.map(|stream| &world.hosts[client].streams[&stream].end);
        ensure!(end.is_none_or(|end| *end == Some(Ok(()))), "a bystander cost a stream: {end:?}");
        for &node in &bystanders {
            ensure!(stages(&world, node).is_empty(), "node {node} keeps a stage that no plan has");
        }
        // In a small pool, a stream may have taken the pages.
        if stream.is_some() {
            world.ask(client, 0, PROMPT_TOKENS)?;
        }
        check_cache(&mut world, client)?;
    }
    Ok(())
}

/// Takes the victims away for a while, each by a fault of its own, and lets them come back.
fn strike(world: &mut World, victims: &[usize], rng: &mut StdRng) -> Result<()> {
    let absence = Duration::from_millis(rng.random_range(500..8000));
    for &victim in victims {
        match rng.random_range(0..6) {
            0 => world.kill(victim),
            1 => world.freeze(victim, absence),
            2 => world.set_presence(victim, Presence::Paused)?,
            3 => {
                world.kill(victim);
                world.set_reach(victim, false);
                world.start(victim);
            }
            _ => world.set_reach(victim, false),
        }
    }
    // Some that are cut off still reach each other.
    if let [first, second, ..] = *victims {
        world.set_link(first, second, rng.random());
    }
    world.run(absence)?;
    for &victim in victims {
        world.set_reach(victim, true);
        world.start(victim);
        world.set_presence(victim, Presence::Active)?;
    }
    world.run(Duration::from_secs(5))
}

fn check_cache(world: &mut World, client: usize) -> Result<()> {
    let cached = world.ask(client, 0, PROMPT_TOKENS)?;
    ensure!(
        cached == PROMPT_TOKENS - 1,
        "a bystander cost the others all but {cached} cached tokens"
    );
    Ok(())
}

fn stages(world: &World, node: usize) -> Vec<StageReport> {
    world.hosts[node].stage().map(|stage| stage.reports()).unwrap_or_default()
}
