//! What a node does with each event: the part that the actors play in a real one.

use std::time::Duration;

use anyhow::Result;
use covey_actors::{BlockFetch, HeldAssignments, ShardKey, Transmit};
use covey_core::TICK;
use covey_proto::{
    Body, Destination, Epoch, PipelineId,
    peer::{ExpertReply, Gossip, LinkReport, PartitionStatus, gossip},
};
use rand::RngExt;

use super::{
    Arrival, Bug, Host, Stage, World,
    engines::Engines,
    host::Process,
    id, index,
    profile::profile,
    stage::{Outlet, unavailable},
    wire::{Event, Wire},
};

impl World {
    pub(super) fn handle(&mut self, node: usize, event: Event) -> Result<()> {
        let Some(process) = &self.hosts[node].process else { return Ok(()) };
        if process.frozen_until > self.now() {
            self.wire.after(process.frozen_until - self.now(), node, event);
            return Ok(());
        }
        match event {
            Event::Tick => {
                self.wire.after(TICK, node, Event::Tick);
                if self.wire.rng.random_bool(0.5) {
                    self.dial(node).into_iter().try_for_each(|end| self.report_links(end))?;
                }
                self.with_engines(node, |engines, wire, now| engines.tick(wire, now))?;
                self.with_stage(node, Stage::work);
                let reports = self.probe(node);
                self.drive(node, |process, now| {
                    process.member.handle_link_reports(reports);
                    process.member.handle_time(now);
                })
            }
            Event::EngineInput => {
                self.with_engines(node, |engines, wire, now| engines.take_input(wire, now))
            }
            Event::Silence { peer, serial }
                if self.wire.known[node].get(&peer) == Some(&serial) =>
            {
                self.wire.known[node].remove(&peer);
                self.report_links(node)
            }
            Event::Data { from, serial, body } if self.wire.serial(from, node) == Some(serial) => {
                self.deliver(from, node, *body)
            }
            Event::Silence { .. } | Event::Data { .. } => Ok(()),
            Event::Gossip { from, gossip } => self.hear(from, node, Gossip::clone(&gossip)),
            Event::DiskRead => {
                self.with_stage(node, |stage, now, send| stage.finish_disk_reads(now, send));
                Ok(())
            }
            Event::Fetched { shard, fetch } => {
                self.finish_fetch(node, shard, fetch);
                Ok(())
            }
            Event::Loaded { .. } if self.hosts[node].hangs => Ok(()),
            Event::Loaded { pipeline, epoch } => self.finish_loading(node, &pipeline, epoch),
        }
    }

    /// Lets a node's engines work, and wakes its coordinator if they have urgent news.
    fn with_engines(
        &mut self,
        node: usize,
        work: impl FnOnce(&mut Engines, &mut Wire, Duration),
    ) -> Result<()> {
        let Some(process) = &mut self.hosts[node].process else { return Ok(()) };
        let now = process.now(&self.wire);
        work(&mut process.engines, &mut self.wire, now);
        if process.engines.take_alarm() { self.drive(node, |_, _| {}) } else { Ok(()) }
    }

    /// Lets a node's stage worker compute, and carries its messages as a mesh would.
    fn with_stage(&mut self, node: usize, work: impl FnOnce(&mut Stage, Duration, &mut Outlet)) {
        let Host { process: Some(process), step_failure, .. } = &mut self.hosts[node] else {
            return;
        };
        let wire = &mut self.wire;
        let now = process.now(wire);
        work(&mut process.stage, now, &mut |Transmit { to, mut body }| {
            let to = index(to);
            if to != node && !wire.known[node].contains_key(&to) {
                return Err(unavailable("a node has no link to the next"));
            }
            if let Body::StepResult(result) = &mut body
                && step_failure.is_some()
            {
                result.failure.clone_from(step_failure);
            }
            wire.send(node, to, body);
            Ok(())
        });
        if process.stage.disk.take_wanted() {
            let time = wire.some_ms(1..20);
            wire.after(time, node, Event::DiskRead);
        }
        while let Some((shard, fetch)) = process.stage.poll_fetch() {
            let time = wire.some_ms(1..10);
            wire.after(time, node, Event::Fetched { shard, fetch });
        }
    }

    /// Gives a message for the coordinator to the engine that takes it, or else to the member.
    fn deliver_to_coordinator(&mut self, from: usize, to: usize, body: Body) -> Result<()> {
        let Some(process) = &mut self.hosts[to].process else { return Ok(()) };
        let Some(body) = process.engines.deliver(id(from), body, &mut self.wire) else {
            return Ok(());
        };
        self.drive(to, |process, now| process.member.handle_message(id(from), body, now))
    }

    /// Makes the connections that a node lacks and can have, and returns the nodes at their ends.
    pub(super) fn dial(&mut self, node: usize) -> Vec<usize> {
        let mut ends: Vec<_> = (0..self.hosts.len()).filter(|&peer| self.runs(peer)).collect();
        ends.retain(|&peer| self.wire.dial(node, peer));
        ends.extend((!ends.is_empty()).then_some(node));
        ends
    }

    fn probe(&self, node: usize) -> Vec<LinkReport> {
        let report = |&peer| LinkReport {
            peer: Some(id(peer)),
            round_trip_us: 300.0,
            polled_round_trip_us: 100.0,
            bytes_per_second: if self.hosts[node].unmeasured { 0.0 } else { 1e8 },
            ..LinkReport::default()
        };
        if self.probes { self.wire.known[node].keys().map(report).collect() } else { Vec::new() }
    }

    pub(super) fn report_links(&mut self, node: usize) -> Result<()> {
        let serials =
            self.wire.known[node].iter().map(|(&peer, &serial)| (id(peer), serial)).collect();
        self.drive(node, |process, now| process.member.handle_links(&serials, now))
    }

    pub(super) fn report_stages(&mut self, node: usize) -> Result<()> {
        self.drive(node, |process, now| {
            process.member.handle_stage_reports(process.stage.reports(), now)
        })
    }

    fn hear(&mut self, from: usize, to: usize, mut gossip: Gossip) -> Result<()> {
        if let Some(tap) = &mut self.tap {
            tap(Arrival::Gossip(&mut gossip));
        }
        match (self.bug, &mut gossip.body) {
            (Some(Bug::LostTombstones), Some(gossip::Body::Catalog(catalog))) => {
                catalog.entries.retain(|entry| entry.model.is_some());
            }
            (Some(Bug::OverratedRivals), Some(gossip::Body::Heartbeat(heartbeat))) => {
                if let Some(state) = &mut heartbeat.election {
                    let partition =
                        PartitionStatus { holds_stages: true, is_intact: true, is_in_use: true };
                    state.partition = Some(partition);
                }
            }
            (Some(Bug::DeafCoordinators), _)
                if [from, to].iter().all(|&node| self.coordinator(node) == Some(node)) =>
            {
                return Ok(());
            }
            _ => {}
        }
        self.drive(to, |process, now| process.member.handle_gossip(id(from), gossip, now))
    }

    fn deliver(&mut self, from: usize, to: usize, mut body: Body) -> Result<()> {
        if let Some(tap) = &mut self.tap
            && body.destination() != Destination::Stage
        {
            tap(Arrival::Frame(&mut body));
        }
        let Some(Process { stage, .. }) = &mut self.hosts[to].process else {
            return Ok(());
        };
        match body {
            Body::ProfileRequest(request) => {
                let reply = profile(
                    request,
                    self.kv_bytes_per_token,
                    self.lists_experts,
                    self.allows_ranks,
                );
                self.wire.send(to, from, reply.into());
            }
            Body::Assign(assign) => {
                if self.bug == Some(Bug::ForgottenEpochs) && assign.plan.is_some() {
                    stage.orders = HeldAssignments::new(id(to));
                }
                let pipeline = assign.pipeline.clone().unwrap_or_default();
                let epoch = assign.epoch.unwrap_or_default();
                if stage.assign(assign)? {
                    let time = self.wire.some_ms(1..400);
                    self.wire.after(time, to, Event::Loaded { pipeline, epoch });
                }
                self.report_stages(to)?;
            }
            Body::Step(_) | Body::ExpertCall(_) | Body::ExpertReply(_) => {
                if let Body::ExpertReply(ExpertReply { failure: None, results, .. }) = &mut body {
                    self.expert_calls += usize::from(from != to);
                    if self.bug == Some(Bug::ShuffledExpertResults) {
                        *results = results.rchunks(size_of::<f32>()).flatten().copied().collect();
                    }
                }
                self.with_stage(to, |stage, now, send| stage.deliver(id(from), body, now, send));
            }
            Body::Gather(mut gather) => {
                self.gathered_parts += usize::from(gather.signal.is_none());
                if self.bug == Some(Bug::ShuffledParts) {
                    let rows = gather.payload.rchunks(size_of::<u32>());
                    gather.payload = rows.flatten().copied().collect();
                }
                let body = gather.into();
                self.with_stage(to, |stage, now, send| stage.deliver(id(from), body, now, send));
            }
            Body::LeadershipTransfer(mut transfer) if self.bug == Some(Bug::MisfiledCache) => {
                for cache in transfer.pipelines.iter_mut().filter_map(|own| own.cache.as_mut()) {
                    let ids: Vec<_> = cache.pages.iter().map(|page| page.id).collect();
                    let mirrored = |id| {
                        ids.iter()
                            .rev()
                            .zip(&ids)
                            .find(|(_, own)| **own == id)
                            .map_or(id, |(other, _)| *other)
                    };
                    for page in &mut cache.pages {
                        page.id = mirrored(page.id);
                        page.parent = page.parent.map(mirrored);
                    }
                }
                self.drive(to, |process, now| {
                    process.member.handle_message(id(from), transfer.into(), now)
                })?;
            }
            Body::Generated(generated) => self.drive(to, |process, now| {
                process.tracker.handle_generated(id(from), generated, now)
            })?,
            body => self.deliver_to_coordinator(from, to, body)?,
        }
        Ok(())
    }

    fn finish_loading(&mut self, node: usize, pipeline: &PipelineId, epoch: Epoch) -> Result<()> {
        let load = self.stage_mut(node).and_then(|stage| stage.take_load(pipeline, epoch));
        let Some(load) = load else { return Ok(()) };
        let failure = self.hosts[node].load_failure.clone();
        if let Some(stage) = self.stage_mut(node) {
            stage.finish_load(pipeline, load, failure)?;
        }
        self.report_stages(node)
    }

    /// Gives a shard the blocks that it imports, if a source that has them can still be reached.
    fn finish_fetch(&mut self, node: usize, shard: ShardKey, fetch: BlockFetch) {
        let read = |&source| {
            self.wire.serial(node, index(source))?;
            self.hosts[index(source)].stage()?.read_exported(&fetch.query)
        };
        let mut blocks = fetch.sources.iter().find_map(read);
        if self.bug == Some(Bug::SkippedCopy) {
            for block in blocks.iter_mut().flatten() {
                *block = vec![0; block.len()].into();
            }
        }
        let outcome = blocks.ok_or_else(|| unavailable("no source has the blocks"));
        self.with_stage(node, |stage, now, send| {
            stage.finish_fetch(shard, fetch.id, outcome, now, send)
        });
    }

    fn stage_mut(&mut self, node: usize) -> Option<&mut Stage> {
        self.hosts[node].process.as_mut().map(|process| &mut process.stage)
    }
}
