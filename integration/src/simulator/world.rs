//! Hosts on a wire, and what can be done to them.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use covey_core::{TICK, VersionConflict};
use covey_gateway::tracker::SequenceId;
use covey_proto::{
    Body,
    admin::{LoadRequest, Model, StatusRequest, StatusResponse},
    peer::{
        Gossip, IncompatiblePeer, LoadOptions, ModelSource, Presence, Sampling, Submit,
        admin_call::Request, admin_reply::Reply, model_source::Place,
    },
};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::{
    Bug, Host, Stage, Weather,
    host::Process,
    id, index,
    model::{VOCABULARY, answer},
    profile::DIGEST,
    wire::{Event, Wire},
};

/// An admin call that takes longer has hung.
const CALL_LIMIT: Duration = Duration::from_secs(60);

type Tap = Box<dyn FnMut(Arrival)>;

/// A message that a node is about to handle.
pub enum Arrival<'a> {
    /// A message that came over the mesh.
    Frame(&'a mut Body),
    /// A message that was gossiped.
    Gossip(&'a mut Gossip),
}

/// A simulated cluster, whose nodes are named "0", "1" and so on. An error is a broken invariant.
pub struct World {
    /// The machines, in the order of their nodes' ids.
    pub hosts: Vec<Host>,
    /// The size of one token's KV in one layer of any model.
    pub kv_bytes_per_token: u64,
    /// Whether profiles list the model's experts, so that a plan may hold them apart from their layers.
    pub lists_experts: bool,
    /// How many expert calls one node has answered for another.
    pub expert_calls: usize,
    /// Whether profiles say that the model can be split by rows, so that a plan may have tensor groups.
    pub allows_ranks: bool,
    /// How many parts of gathers have gone from one node to another.
    pub gathered_parts: usize,
    /// The longest prompt that [`submit`](Self::submit) makes.
    pub max_prompt_tokens: u32,
    /// Whether the probers report. Without models, no decision rests on them.
    pub probes: bool,
    /// Sees, and may change, each message before a coordinator or a gateway does.
    pub tap: Option<Tap>,
    pub(super) bug: Option<Bug>,
    pub(super) wire: Wire,
}

impl World {
    /// A cluster of machines with this much memory each, all of them off.
    pub fn new(memory_mib: &[u64], seed: u64) -> Self {
        let host = |mib| Host { memory_bytes: mib << 20, ..Host::default() };
        let wire = Wire::new(memory_mib.len(), StdRng::seed_from_u64(seed));
        let hosts = memory_mib.iter().map(host).collect();
        Self {
            hosts,
            kv_bytes_per_token: 256,
            lists_experts: false,
            expert_calls: 0,
            allows_ranks: false,
            gathered_parts: 0,
            max_prompt_tokens: 300,
            probes: true,
            tap: None,
            bug: None,
            wire,
        }
    }

    pub(super) fn plant(&mut self, bug: Option<Bug>) {
        self.bug = bug;
        for host in &mut self.hosts {
            host.has_stopped_clock = bug == Some(Bug::StoppedClocks);
        }
    }

    /// The virtual time.
    pub fn now(&self) -> Duration {
        self.wire.now
    }

    /// Changes how packets are treated.
    pub fn set_weather(&mut self, weather: Weather) {
        self.wire.weather = weather;
    }

    /// Starts a node from what it has stored, unless it runs.
    pub fn start(&mut self, node: usize) {
        if self.hosts[node].process.is_none() {
            self.hosts[node].start(node, &mut self.wire);
            let phase = self.wire.some_ms(0..TICK.as_millis() as u64);
            self.wire.after(phase, node, Event::Tick);
        }
    }

    /// Starts every node, with all of its connections made.
    pub fn start_all(&mut self) -> Result<()> {
        for node in 0..self.hosts.len() {
            self.start(node);
        }
        for node in 0..self.hosts.len() {
            self.dial(node);
        }
        (0..self.hosts.len()).try_for_each(|node| self.report_links(node))
    }

    /// Ends a node's process, with no warning to its peers.
    pub fn kill(&mut self, node: usize) {
        self.hosts[node].process = None;
        self.hosts[node].streams.retain(|_, stream| stream.end.is_some());
        self.wire.sever_all(node);
        self.wire.erase(node);
    }

    /// Stops a node for long enough that its connections break.
    pub fn freeze(&mut self, node: usize, time: Duration) {
        self.wire.sever_all(node);
        let until = self.now() + time;
        if let Some(process) = &mut self.hosts[node].process {
            process.frozen_until = until;
        }
    }

    /// Stops only a node's compute thread. Its links and its heartbeats go on.
    pub fn hang_compute(&mut self, node: usize, time: Duration) {
        if let Some(process) = &mut self.hosts[node].process {
            process.stage.hung_until = process.now(&self.wire) + time;
        }
    }

    /// Moves a node's clock on, as if its whole process had been held up for that long.
    pub fn hold_up(&mut self, node: usize, time: Duration) {
        if let Some(process) = &mut self.hosts[node].process {
            process.skew += time;
        }
    }

    /// Lets packets pass between two nodes, or blocks them.
    pub fn set_link(&mut self, a: usize, b: usize, is_up: bool) {
        self.wire.set_blocked(a, b, !is_up);
    }

    /// Lets packets pass between one node and all others, or blocks them.
    pub fn set_reach(&mut self, node: usize, is_up: bool) {
        for peer in 0..self.hosts.len() {
            self.set_link(node, peer, is_up);
        }
    }

    /// Pauses a node, or resumes it.
    pub fn set_presence(&mut self, node: usize, presence: Presence) -> Result<()> {
        self.drive(node, |process, now| process.member.handle_presence(presence, now))
    }

    /// Has a node find that a peer runs another version, and whether that peer's side prevails.
    pub fn meet_incompatible_peer(
        &mut self,
        node: usize,
        peer: usize,
        prevails: bool,
    ) -> Result<()> {
        let peer =
            IncompatiblePeer { node: Some(id(peer)), name: peer.to_string(), version: "9".into() };
        let conflicts = vec![VersionConflict { peer, peer_prevails: prevails }];
        self.drive(node, |process, now| process.member.handle_version_conflicts(conflicts, now))
    }

    /// Has a node's stage worker forget all that it holds.
    pub fn drop_stages(&mut self, node: usize) -> Result<()> {
        self.drive(node, |process, _| process.stage = Stage::new(id(node)))?;
        self.report_stages(node)
    }

    /// Lets time pass.
    pub fn run(&mut self, time: Duration) -> Result<()> {
        let limit = self.now() + time;
        while let Some((node, event)) = self.wire.next(limit) {
            self.handle(node, event).with_context(|| format!("node {node} at {:?}", self.now()))?;
        }
        Ok(())
    }

    /// Runs until `is_done`, and says whether that came within `limit`.
    pub fn run_until(&mut self, limit: Duration, is_done: impl Fn(&Self) -> bool) -> Result<bool> {
        let deadline = self.now() + limit;
        while !is_done(self) && self.now() < deadline {
            self.run(Duration::from_millis(10))?;
        }
        Ok(is_done(self))
    }

    /// The leader that each running node follows.
    pub fn coordinators(&self) -> Vec<Option<usize>> {
        (0..self.hosts.len())
            .filter(|&node| self.runs(node))
            .map(|node| self.coordinator(node))
            .collect()
    }

    pub(super) fn coordinator(&self, node: usize) -> Option<usize> {
        self.hosts[node].process.as_ref()?.member.view()?.coordinator.map(index)
    }

    pub(super) fn runs(&self, node: usize) -> bool {
        self.hosts[node].process.as_ref().is_some_and(|process| process.frozen_until <= self.now())
    }

    /// Makes an admin call on a node.
    pub fn begin_call(&mut self, node: usize, request: Request) -> Result<u64> {
        let call = self.wire.fresh();
        self.drive(node, |process, now| process.member.handle_call(call, request, now))?;
        Ok(call)
    }

    /// Runs until a call's final answer.
    pub fn finish_call(&mut self, node: usize, call: u64) -> Result<Reply> {
        let is_final = |reply: &Reply| !matches!(reply, Reply::Progress(_));
        self.run_until(CALL_LIMIT, |world| {
            world.hosts[node].answers.get(&call).is_some_and(is_final)
        })?;
        match self.hosts[node].answers.remove(&call).filter(is_final) {
            Some(Reply::Failure(failure)) => Err(failure.into()),
            reply => reply.context("a call was never answered"),
        }
    }

    /// Makes an admin call on a node, and runs until its final answer.
    pub fn call(&mut self, node: usize, request: Request) -> Result<Reply> {
        let call = self.begin_call(node, request)?;
        self.finish_call(node, call)
    }

    /// Does what `covey model load` does.
    pub fn load(&mut self, node: usize, name: &str, options: LoadOptions) -> Result<Model> {
        let reply = self.call(node, load_request(name, options))?;
        let Reply::Model(model) = reply else { bail!("a load was answered with {reply:?}") };
        Ok(model)
    }

    /// Does what `covey status` does.
    pub fn status(&mut self, node: usize) -> Result<StatusResponse> {
        let reply = self.call(node, Request::Status(StatusRequest {}))?;
        let Reply::Status(status) = reply else { bail!("a status was answered with {reply:?}") };
        Ok(status)
    }

    /// Has a client of a running node ask model "m" for tokens. Prompts often share their start.
    pub fn submit(&mut self, node: usize, max_tokens: u32) -> Result<SequenceId> {
        let rng = &mut self.wire.rng;
        let shared = rng.random_range(0..self.max_prompt_tokens);
        let mut prompt: Vec<_> = (0..shared).map(|position| position % VOCABULARY).collect();
        prompt.push(rng.random_range(0..VOCABULARY));
        self.submit_prompt(node, prompt, max_tokens)
    }

    /// Asks for a few tokens after a prompt of `tokens` that `topic` picks, and says how many of the
    /// prompt's were cached.
    pub fn ask(&mut self, node: usize, topic: u32, tokens: u32) -> Result<u32> {
        let prompt = (0..tokens).map(|position| (topic + position) % VOCABULARY).collect();
        let stream = self.submit_prompt(node, prompt, 3)?;
        self.run_until(CALL_LIMIT, |world| world.hosts[node].streams[&stream].end.is_some())?;
        let stream = &self.hosts[node].streams[&stream];
        ensure!(stream.end == Some(Ok(())), "a request ended with {:?}", stream.end);
        Ok(stream.cached_tokens)
    }

    fn submit_prompt(
        &mut self,
        node: usize,
        prompt: Vec<u32>,
        max_tokens: u32,
    ) -> Result<SequenceId> {
        let request = self.wire.fresh() << 16;
        let stream = self.hosts[node].streams.entry(SequenceId::of(request)).or_default();
        stream.expected = answer(&prompt, max_tokens);
        let submit = Submit {
            request,
            model: "m".into(),
            header_digest: DIGEST.into(),
            prompt,
            sampling: Some(Sampling { top_p: 1.0, repeat_penalty: 1.0, ..Sampling::default() }),
            max_tokens,
            ..Submit::default()
        };
        self.drive(node, |process, now| process.tracker.submit(submit, now))?;
        Ok(SequenceId::of(request))
    }

    /// Has a client hang up.
    pub fn hang_up(&mut self, node: usize, stream: SequenceId) -> Result<()> {
        self.hosts[node].streams.remove(&stream);
        self.drive(node, |process, _| process.tracker.abandon(stream))
    }

    pub(super) fn drive(
        &mut self,
        node: usize,
        input: impl FnOnce(&mut Process, Duration),
    ) -> Result<()> {
        self.hosts[node].drive(node, &mut self.wire, input)
    }
}

/// A load of the one model that every node can read.
pub fn load_request(name: &str, options: LoadOptions) -> Request {
    let source = ModelSource { place: Some(Place::Path("/m.gguf".into())), ..Default::default() };
    Request::Load(LoadRequest { name: name.into(), source: Some(source), options: Some(options) })
}
