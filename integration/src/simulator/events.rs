//! What a node does with each event: the part that the actors play in a real one.

use std::time::Duration;

use anyhow::Result;
use covey_actors::Assignments;
use covey_core::TICK;
use covey_proto::{
    Body, Destination, Epoch, Failure, FailureKind, PipelineId,
    peer::{Gossip, LinkReport, PartitionStatus, gossip},
};
use rand::RngExt;

use super::{
    Arrival, Bug, Host, World,
    engines::Engines,
    host::Process,
    id, index,
    stage::profiled,
    wire::{Event, Wire},
};

impl World {
    pub(super) fn handle(&mut self, node: usize, event: Event) -> Result<()> {
        let Some(process) = &self.hosts[node].process else { return Ok(()) };
        if let Some(wait) = process.frozen_until.checked_sub(self.now()).filter(|it| !it.is_zero())
        {
            self.wire.after(wait, node, event);
            return Ok(());
        }
        match event {
            Event::Tick => {
                self.wire.after(TICK, node, Event::Tick);
                if self.wire.rng.random_bool(0.5) {
                    self.dial(node).into_iter().try_for_each(|end| self.report_links(end))?;
                }
                self.with_engines(node, |engines, wire, now| engines.tick(wire, now))?;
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

    /// Gives a message for the coordinator to the engine that takes it, or else to the member.
    fn deliver_to_coordinator(&mut self, from: usize, to: usize, body: Body) -> Result<()> {
        let Some(process) = &mut self.hosts[to].process else { return Ok(()) };
        let Some(body) = process.engines.deliver(id(from), body, &mut self.wire) else {
            return Ok(());
        };
        self.drive(to, |process, now| process.member.handle_message(id(from), body, now))
    }

    /// The ends of the connections that a node could make.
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
            bytes_per_second: if self.hosts[node].unmeasured { 0.0 } else { 1e8 },
            ..LinkReport::default()
        };
        self.wire.known[node].keys().filter(|_| self.probes).map(report).collect()
    }

    pub(super) fn report_links(&mut self, node: usize) -> Result<()> {
        let serials = self.wire.known[node].iter().map(|(&peer, &it)| (id(peer), it)).collect();
        self.drive(node, |process, now| process.member.handle_links(&serials, now))
    }

    pub(super) fn report_stages(&mut self, node: usize) -> Result<()> {
        self.drive(node, |it, now| it.member.handle_stage_reports(it.stage.reports(), now))
    }

    fn hear(&mut self, from: usize, to: usize, mut gossip: Gossip) -> Result<()> {
        self.tap.iter_mut().for_each(|tap| tap(Arrival::Gossip(&mut gossip)));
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
                if [from, to].iter().all(|&it| self.coordinator(it) == Some(it)) =>
            {
                return Ok(());
            }
            _ => {}
        }
        self.drive(to, |process, now| process.member.handle_gossip(id(from), gossip, now))
    }

    fn deliver(&mut self, from: usize, to: usize, mut body: Body) -> Result<()> {
        if let Some(tap) = self.tap.as_mut().filter(|_| body.destination() != Destination::Stage) {
            tap(Arrival::Frame(&mut body));
        }
        let Host { process: Some(Process { stage, .. }), step_failure, .. } = &mut self.hosts[to]
        else {
            return Ok(());
        };
        match body {
            Body::ProfileRequest(profiling) => {
                self.wire.send(to, from, profiled(profiling, self.kv_bytes_per_token).into());
            }
            Body::Assign(assign) => {
                if self.bug == Some(Bug::ForgottenEpochs) && assign.plan.is_some() {
                    stage.orders = Assignments::new(id(to));
                }
                let pipeline = assign.pipeline.clone().unwrap_or_default();
                let epoch = assign.epoch.unwrap_or_default();
                if stage.assign(assign)? {
                    let time = self.wire.some_ms(1..400);
                    self.wire.after(time, to, Event::Loaded { pipeline, epoch });
                }
                self.report_stages(to)?;
            }
            Body::Step(step) => {
                if let Some((next, body)) = stage.step(step, step_failure.clone()) {
                    self.wire.send(to, index(next), body);
                }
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
                self.drive(to, |own, now| {
                    own.member.handle_message(id(from), transfer.into(), now)
                })?;
            }
            Body::Generated(it) => {
                self.drive(to, |own, now| own.tracker.handle_generated(id(from), it, now))?
            }
            body => self.deliver_to_coordinator(from, to, body)?,
        }
        Ok(())
    }

    /// Copies the KV that an order takes over, from the donors that can still be reached.
    fn finish_loading(&mut self, node: usize, model: &PipelineId, epoch: Epoch) -> Result<()> {
        let part = self.hosts[node].stage().and_then(|stage| stage.parts.get(model));
        let Some(part) = part.filter(|part| part.order.epoch == epoch) else { return Ok(()) };
        let copy = |layer| {
            let kv_migration = part.order.kv_migration.as_ref()?;
            let donor =
                index(kv_migration.donors.iter().find(|it| it.layers().contains(&layer))?.node?);
            self.wire.serial(node, donor)?;
            Some((layer, self.hosts[donor].stage()?.pages(kv_migration.epoch, layer)?))
        };
        let inherits = part.order.kv_migration.is_some() && self.bug != Some(Bug::SkippedCopy);
        let new = part.order.layers.clone().filter(|it| inherits && !part.kv.contains_key(it));
        let copies: Option<Vec<_>> = new.map(copy).collect();
        let lost =
            copies.is_none().then(|| Failure::new(FailureKind::Unavailable, "its KV is lost"));
        let failure = self.hosts[node].load_failure.clone().or(lost);
        self.drive(node, |Process { stage, .. }, _| {
            stage
                .parts
                .entry(model.clone())
                .and_modify(|it| it.kv.extend(copies.unwrap_or_default()));
            stage.finish(model, epoch, failure);
        })?;
        self.report_stages(node)
    }
}
