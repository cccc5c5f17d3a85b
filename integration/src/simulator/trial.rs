//! A seeded run of faults, and what must hold throughout and after it.
//!
//! Throughout, no stale epoch is applied, every token is the right one at its place, and no stream is
//! shortened. After the faults the nodes are parted in two, and each side must settle on one
//! coordinator. Then all is healed: one coordinator leads, every stream ends, the catalogs agree and
//! every page is free.
//!
//! Each seed runs two more trials:
//! - `bystanders`: faults that strike only the nodes that hold nothing.
//! - `loads`: loads and unloads on nodes that do not all hear of each other's.

mod bystanders;
mod loads;

use std::{ops::Range, time::Duration};

use anyhow::{Context, Result, ensure};
use covey_proto::{
    admin::UnloadRequest,
    peer::{LoadOptions, ModelState, Presence, Split, admin_call::Request},
};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::{
    bug::Bug,
    wire::Weather,
    world::{World, load_request},
};

/// How long a connected group may take to agree on a leader.
const SETTLING: Duration = Duration::from_secs(12);
/// How long the streams may take to end once all is healed.
const RECOVERY: Duration = Duration::from_secs(150);

/// How long a stream may take to end once one of its ranks hangs.
const STALL_RECOVERY: Duration = Duration::from_secs(60);

/// A node with this many MiB holds both models.
const ROOMY: u64 = 2000;
/// A node with this many MiB holds half of one.
const TIGHT: u64 = 500;

/// With this much KV for a token in a layer, `ROOMY` has room for the default context of 2,048 tokens.
/// The small nodes' memory holds the weights and from 512 to 1,280 tokens.
const LARGE_KV_BYTES: u64 = 16 << 10;
const SMALL: Range<u64> = 870..970;

/// How a trial's memory is shared out.
#[derive(Clone, Copy, PartialEq)]
enum Memory {
    Roomy,
    Tight,
    /// One node is roomy and the others are small. The model has the default context.
    Unequal,
}

/// What some trials have been through.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// The faults that were made.
    pub faults: usize,
    /// The streams that finished.
    pub streams: usize,
    /// The tokens of those streams.
    pub tokens: usize,
    /// The accepted streams that ended in an error, where the survivors could not hold the model.
    pub failed_streams: usize,
    /// The expert calls that one node answered for another after a trial's first fault.
    pub expert_calls: usize,
    /// The parts of gathers that ranks sent each other after a trial's first fault.
    pub gathered_parts: usize,
    /// The ranks whose compute threads hung until they were planned around.
    pub stalled_ranks: usize,
}

/// Runs one seed's three trials, adding to `tally`.
pub fn trial(seed: u64, bug: Option<Bug>, tally: &mut Tally) -> Result<()> {
    let mut rng = StdRng::seed_from_u64(seed);
    let outcome = Trial::new(StdRng::seed_from_u64(rng.random()), bug)
        .run(tally)
        .and_then(|()| bystanders::run(&mut rng, bug, tally).context("among bystanders"))
        .and_then(|()| loads::run(&mut rng, bug, tally).context("among loads"));
    outcome.with_context(|| format!("seed {seed}"))
}

struct Trial {
    world: World,
    rng: StdRng,
    nodes: usize,
    memory: Memory,
}

impl Trial {
    fn new(mut rng: StdRng, bug: Option<Bug>) -> Self {
        let nodes = rng.random_range(2..=5);
        let memory =
            [Memory::Roomy, Memory::Roomy, Memory::Tight, Memory::Unequal][rng.random_range(0..4)];
        let large = rng.random_range(0..nodes);
        let size = |node| match memory {
            Memory::Tight => TIGHT,
            Memory::Unequal if node != large => rng.random_range(SMALL),
            Memory::Roomy | Memory::Unequal => ROOMY,
        };
        let sizes: Vec<_> = (0..nodes).map(size).collect();
        let mut world = World::new(&sizes, rng.random());
        world.plant(bug);
        world.lists_experts = memory == Memory::Roomy && rng.random_bool(0.4);
        world.allows_ranks = !world.lists_experts && rng.random_bool(0.3);
        if memory == Memory::Unequal {
            world.kv_bytes_per_token = LARGE_KV_BYTES;
            world.max_prompt_tokens = 1500;
        }
        Self { world, rng, nodes, memory }
    }

    fn run(&mut self, tally: &mut Tally) -> Result<()> {
        self.world.start_all()?;
        let split = if self.world.lists_experts {
            Split::Experts
        } else if self.world.allows_ranks && self.rng.random_bool(0.8) {
            Split::Tensor
        } else if self.rng.random_bool(0.6) {
            Split::Pipeline
        } else {
            Split::Auto
        };
        let context = (self.memory != Memory::Unequal).then_some(1024);
        self.world.load(
            0,
            "m",
            LoadOptions { split: split.into(), context, ..Default::default() },
        )?;
        if self.world.lists_experts {
            self.world.ask(0, 0, 20)?;
            ensure!(self.world.expert_calls > 0, "no node computed experts for another");
        }
        if split == Split::Tensor && self.memory == Memory::Roomy && self.rng.random_bool(0.3) {
            self.stall_a_rank()?;
            tally.stalled_ranks += 1;
        }
        self.world.run(Duration::from_secs(1))?;
        let delay_ms = 1..self.rng.random_range(2..60);
        self.world.set_weather(Weather { delay_ms, loss: self.rng.random_range(0.0..0.05) });
        let mut calls_in_peace = None;
        let mut parts_in_peace = None;
        for _ in 0..self.rng.random_range(1..=8) {
            self.use_cluster()?;
            let pause = self.world.wire.some_ms(0..1500);
            self.world.run(pause)?;
            calls_in_peace.get_or_insert(self.world.expert_calls);
            parts_in_peace.get_or_insert(self.world.gathered_parts);
            self.make_fault()?;
            tally.faults += 1;
        }
        self.part()?;
        self.heal()?;
        tally.expert_calls += self.world.expert_calls - calls_in_peace.unwrap_or(0);
        tally.gathered_parts += self.world.gathered_parts - parts_in_peace.unwrap_or(0);
        for stream in self.world.hosts.iter().flat_map(|host| host.streams.values()) {
            match &stream.end {
                Some(Err(error)) if stream.is_accepted => {
                    ensure!(self.memory != Memory::Roomy, "a stream was lost: {error}");
                    tally.failed_streams += 1;
                }
                Some(Ok(())) => {
                    tally.streams += 1;
                    tally.tokens += stream.received;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Hangs one rank's compute thread in the middle of a stream, which must end on the other ranks.
    /// The node is then restarted.
    fn stall_a_rank(&mut self) -> Result<()> {
        let [gateway, victim] = [(); 2].map(|()| self.rng.random_range(0..self.nodes));
        let world = &mut self.world;
        let stream = world.submit(gateway, 100)?;
        let pause = world.wire.some_ms(0..200);
        world.run(pause)?;
        world.hang_compute(victim, 2 * STALL_RECOVERY);
        world.run_until(STALL_RECOVERY, |world| {
            world.hosts[gateway].streams[&stream].end.is_some()
        })?;
        let end = &world.hosts[gateway].streams[&stream].end;
        ensure!(*end == Some(Ok(())), "after a rank stalled, its stream ended with {end:?}");
        let status = world.status(gateway)?;
        let unused: Vec<_> = status.models[0].unused.iter().map(|own| own.node.clone()).collect();
        ensure!(unused == [victim.to_string()], "{victim} stalled, and {unused:?} were left out");
        world.kill(victim);
        world.start(victim);
        world.run(SETTLING)
    }

    /// Has a client of some node send a request, and perhaps hang up, load or unload.
    fn use_cluster(&mut self) -> Result<()> {
        let node = self.rng.random_range(0..self.nodes);
        if !self.world.runs(node) {
            return Ok(());
        }
        let options = LoadOptions { context: Some(128), ..LoadOptions::default() };
        let request = match self.rng.random_range(0..6) {
            0 if self.memory == Memory::Roomy => Some(load_request("other", options)),
            1 => Some(Request::Unload(UnloadRequest { name: "other".into() })),
            _ => None,
        };
        if let Some(request) = request {
            self.world.begin_call(node, request)?;
        }
        let oldest = self.world.hosts[node].streams.keys().next().copied();
        if let Some(stream) = oldest
            && self.rng.random_bool(0.2)
        {
            self.world.hang_up(node, stream)?;
        }
        let max_tokens = if self.memory == Memory::Unequal { 400 } else { 100 };
        self.world.submit(node, self.rng.random_range(1..max_tokens)).map(drop)
    }

    fn make_fault(&mut self) -> Result<()> {
        let [a, b] = [(); 2].map(|()| self.rng.random_range(0..self.nodes));
        let world = &mut self.world;
        match self.rng.random_range(0..8 + u32::from(world.allows_ranks)) {
            0 => world.kill(a),
            1 => {
                world.kill(a);
                world.start(a);
            }
            2 => world.freeze(a, Duration::from_millis(self.rng.random_range(1600..6000))),
            3 => world.set_link(a, b, false),
            4 => world.set_reach(a, false),
            5 => {
                world.set_reach(a, true);
                world.start(a);
            }
            // With every node paused, there is nobody to go on.
            6 if a > 0 && world.runs(a) => world.set_presence(a, Presence::Paused)?,
            8 => world.hang_compute(a, Duration::from_millis(self.rng.random_range(100..8000))),
            _ => world.wire.sever(a, b),
        }
        Ok(())
    }

    /// Makes two sides, of which one may be empty, each with all of its links.
    fn part(&mut self) -> Result<()> {
        self.world.run(Duration::from_secs(2))?;
        self.resume()?;
        let sides: Vec<bool> = (0..self.nodes).map(|_| self.rng.random()).collect();
        for (a, b) in (0..self.nodes).flat_map(|a| (0..a).map(move |b| (a, b))) {
            self.world.set_link(a, b, sides[a] == sides[b]);
        }
        self.world.run(SETTLING / 2)?;
        self.use_cluster()?;
        self.check_coordinators()
    }

    fn resume(&mut self) -> Result<()> {
        (0..self.nodes).try_for_each(|node| self.world.set_presence(node, Presence::Active))
    }

    fn check_coordinators(&mut self) -> Result<()> {
        let nodes = self.nodes;
        let is_settled = |world: &World| {
            (0..nodes).filter(|&node| world.runs(node)).all(|node| {
                let group = world.wire.group(node);
                let leader = world.coordinator(node);
                leader.is_some_and(|leader| group.contains(&leader))
                    && group.iter().all(|&peer| world.coordinator(peer) == leader)
            })
        };
        let has_settled = self.world.run_until(SETTLING, is_settled)?;
        ensure!(has_settled, "the nodes follow {:?}", self.world.coordinators());
        Ok(())
    }

    /// Ends all faults, and checks that the cluster recovers.
    fn heal(&mut self) -> Result<()> {
        self.world.set_weather(Weather::default());
        for node in 0..self.nodes {
            self.world.set_reach(node, true);
            self.world.start(node);
        }
        self.resume()?;
        self.world.run(SETTLING / 2)?;
        self.check_coordinators()?;
        let has_ended = |world: &World| {
            world
                .hosts
                .iter()
                .flat_map(|host| host.streams.values())
                .all(|stream| stream.end.is_some())
        };
        ensure!(self.world.run_until(RECOVERY, has_ended)?, "a stream never ended");
        let is_ready = |world: &World| {
            let views = world.hosts.iter().filter_map(|host| host.process.as_ref()?.member.view());
            let models = views.flat_map(|view| &view.models);
            models.filter(|model| model.name == "m" && model.state() == ModelState::Ready).count()
                == world.hosts.len()
        };
        ensure!(self.world.run_until(SETTLING, is_ready)?, "the model did not come back");
        let last = self.world.submit(0, 3)?;
        self.world.run_until(SETTLING, has_ended)?;
        let last = &self.world.hosts[0].streams[&last].end;
        ensure!(*last == Some(Ok(())), "the healed cluster answered {last:?}");

        self.world.run(Duration::from_secs(2))?;
        let catalogs: Vec<_> = self.world.hosts.iter().map(|host| &host.stored.catalog).collect();
        ensure!(catalogs.iter().all(|catalog| *catalog == catalogs[0]), "the catalogs differ");
        for activity in self.world.status(0)?.models.iter().filter_map(|model| model.activity) {
            let is_idle = activity.running + activity.queued == 0;
            ensure!(is_idle && activity.free_pages == activity.total_pages, "{activity:?} is left");
        }
        Ok(())
    }
}
