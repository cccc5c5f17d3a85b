//! One plan under one epoch: its stages load, a token proves them, and then its scheduler serves.
//!
//! A plan that takes over the KV of the one before it takes that one's scheduler too, whose requests
//! wait meanwhile. It needs no proving token, which would write over a page.

use std::time::Duration;

use covey_proto::{
    DeviceId, Epoch, Failure, FailureKind, NodeId,
    admin::{self, LoadProgress, NodeProgress},
    peer::{self, KvMigration, PrefixCache, Sampling, Span, Step, StepResult, stage_report::State},
};

use super::{World, step_limits};
use crate::{
    action::{DRAFTS, Outbox},
    planning::Planned,
    scheduler::{Scheduler, SchedulerConfig},
};

/// Steps may go unanswered for this long, plus [`STALL_FACTOR`] times a full step's predicted time.
/// Heartbeats find lost nodes and links far sooner; this catches a live node whose compute hangs.
const STALL_LIMIT: Duration = Duration::from_secs(120);
const STALL_FACTOR: f64 = 50.0;

/// How long two neighbouring stages may lack a connection before one of them is planned around.
const CONNECT_LIMIT: Duration = Duration::from_secs(5);

/// Why a pipeline can do no more.
#[derive(Clone, Debug)]
pub enum Breakdown {
    /// A node, a GPU, a link or a step was lost. Another plan may work at once.
    Interrupted(Failure),
    /// This node could not load its stage. A plan without it may work.
    Unloadable(NodeId, Failure),
    /// The stages loaded, but no token came through them.
    Unusable(Failure),
}

/// A plan being carried out.
pub struct Pipeline {
    pub epoch: Epoch,
    pub planned: Planned,
    /// The stages' in order, and then the other expert workers.
    nodes: Vec<NodeId>,
    /// The pairs of them that exchange messages.
    hops: Vec<[NodeId; 2]>,
    /// The serials of the connections that its messages take, once its first step is sent.
    wiring: Vec<Option<u64>>,
    prefix_cache: bool,
    phase: Phase,
    scheduler: Option<Box<Scheduler>>,
    /// Until its stages have loaded.
    pub kv_migration: Option<KvMigration>,
    breakdown: Option<Breakdown>,
    /// How far its loading had come when that last changed.
    headway: (LoadProgress, Duration),
}

enum Phase {
    Loading {
        connected_at: Duration,
    },
    Probing {
        since: Duration,
    },
    Serving,
    /// It issues no step, so that another plan can take over.
    Draining,
}

impl Pipeline {
    pub fn new(epoch: Epoch, planned: Planned, prefix_cache: bool, now: Duration) -> Self {
        let plan = &planned.plan;
        let nodes = planned.plan.nodes();
        let onward = plan.stages.windows(2).map(|pair| [0, 1].map(|at| pair[at].device_id().node));
        let hops = onward.chain(plan.calls()).filter(|[from, to]| from != to).collect();
        let wiring = Vec::new();
        let phase = Phase::Loading { connected_at: now };
        Self {
            epoch,
            planned,
            nodes,
            hops,
            wiring,
            prefix_cache,
            phase,
            scheduler: None,
            kv_migration: None,
            breakdown: None,
            headway: (LoadProgress::default(), now),
        }
    }

    /// Whether its stages have yet to load, under a term that is over. One that served a rival
    /// coordinator meanwhile would ignore its epoch for ever.
    pub fn needs_newer_epoch(&self, term: u64) -> bool {
        matches!(self.phase, Phase::Loading { .. })
            && self.kv_migration.is_none()
            && self.epoch.term < term
    }

    /// Whether the node has a part in it.
    pub fn uses(&self, node: NodeId) -> bool {
        self.nodes.contains(&node)
    }

    /// Whether the node has a part in it, or KV that it is copying.
    pub fn needs(&self, node: NodeId) -> bool {
        self.uses(node)
            || self.kv_migration.iter().flat_map(|it| &it.donors).any(|it| it.node == Some(node))
    }

    /// Its scheduler, once it takes requests.
    pub fn scheduler(&self) -> Option<&Scheduler> {
        self.scheduler.as_deref()
    }

    /// Whether its stages are loaded and proved.
    pub fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Serving | Phase::Draining)
    }

    /// Stops issuing steps, or starts again. Says whether it is stopped with no step in flight.
    pub fn drain(&mut self, drains: bool) -> bool {
        if self.is_running() {
            self.phase = if drains { Phase::Draining } else { Phase::Serving };
        }
        self.is_drained()
    }

    fn is_drained(&self) -> bool {
        matches!(self.phase, Phase::Draining)
            && self.scheduler().is_some_and(|it| it.waiting_since().is_none())
    }

    /// The pipeline of a plan that takes over this drained one's KV and requests.
    pub fn succeed(self, epoch: Epoch, planned: Planned, now: Duration) -> Self {
        let mut next = Self::new(epoch, planned, self.prefix_cache, now);
        let mut donors = self.planned.plan.stages;
        donors.retain(|stage| stage.node.is_some_and(|node| !next.uses(node)));
        if let Some(mut scheduler) = self.scheduler {
            next.kv_migration = Some(KvMigration { donors, ..scheduler.kv_migration() });
            scheduler.succeed(next.scheduler_config());
            next.scheduler = Some(scheduler);
        }
        next
    }

    /// Has a new pipeline go on with the KV that another coordinator left under the same plan.
    pub fn inherit(&mut self, cache: PrefixCache) {
        if let Some(scheduler) = Scheduler::restore(self.scheduler_config(), &cache) {
            self.kv_migration =
                Some(KvMigration { epoch: cache.epoch, ..scheduler.kv_migration() });
            self.scheduler = Some(Box::new(scheduler));
        }
    }

    /// Gives the scheduler an input, if there is one, and sends the steps and events that follow.
    pub fn drive(&mut self, now: Duration, out: &mut Outbox, input: impl FnOnce(&mut Scheduler)) {
        let Some(scheduler) = &mut self.scheduler else { return };
        input(scheduler);
        // Steps go first, so that the stages work while the events travel.
        while matches!(self.phase, Phase::Serving)
            && self.breakdown.is_none()
            && let Some(step) = scheduler.poll_step(now)
        {
            send_step(&self.planned, step, out);
        }
        send_events(scheduler, out);
    }

    /// Drops the requests of a gateway whose connection broke.
    pub fn forget_gateway(&mut self, gateway: NodeId) {
        self.scheduler.iter_mut().for_each(|scheduler| scheduler.forget_gateway(gateway));
    }

    /// Takes the result of one of its steps, and says whether more than the next step follows.
    pub fn handle_result(&mut self, result: StepResult, now: Duration, out: &mut Outbox) -> bool {
        let is_probe = matches!(self.phase, Phase::Probing { .. });
        let span_failure = || result.spans.iter().find_map(|span| span.failure.clone());
        let failure = result.failure.clone().or_else(span_failure);
        match (&mut self.scheduler, failure) {
            (Some(scheduler), _) => {
                if let Err(failure) = scheduler.on_result(result, now) {
                    self.breakdown = Some(Breakdown::Interrupted(failure));
                }
                self.drive(now, out, |_| {});
            }
            _ if !is_probe => {}
            (None, Some(failure)) => {
                self.breakdown = Some(match failure.kind() {
                    FailureKind::Unavailable => Breakdown::Interrupted(failure),
                    _ => Breakdown::Unusable(failure),
                });
            }
            (None, None) => {
                self.scheduler = Some(Box::new(Scheduler::new(self.scheduler_config())));
                self.phase = Phase::Serving;
            }
        }
        is_probe || self.breakdown.is_some() || self.is_drained()
    }

    /// Watches the stages, and sends the proving step once all have loaded.
    pub fn advance(
        &mut self,
        model: &str,
        world: &World,
        out: &mut Outbox,
    ) -> Result<(), Breakdown> {
        self.check(model, world)?;
        if matches!(self.phase, Phase::Loading { .. }) {
            self.check_headway(model, world)?;
        }
        if matches!(self.phase, Phase::Loading { .. }) && self.broken_hop(world).is_none() {
            self.phase = Phase::Loading { connected_at: world.now };
            if self.unready_node(model, world).is_none() {
                self.wiring = self.wiring(world);
                if self.kv_migration.take().is_some() || self.planned.plan.is_fetch_only {
                    self.phase = Phase::Serving;
                } else {
                    self.phase = Phase::Probing { since: world.now };
                    send_step(&self.planned, probe(self.epoch, &self.planned.plan), out);
                }
            }
        }
        self.drive(world.now, out, |_| {});
        Ok(())
    }

    /// Ends every request with `failure`, and gives back the plan.
    pub fn stop(mut self, failure: &Failure, out: &mut Outbox) -> Planned {
        if let Some(scheduler) = &mut self.scheduler {
            scheduler.fail_all(failure);
            send_events(scheduler, out);
        }
        self.planned
    }

    /// Its plan as users see it, with what has come of it so far.
    pub fn summary(&self, world: &World) -> admin::Model {
        let mut summary = self.planned.summary.clone();
        let Some(scheduler) = self.scheduler() else { return summary };
        summary.activity = Some(scheduler.activity());
        summary.work = Some(scheduler.work().clone());
        let stages = summary.stages.iter_mut().zip(&self.planned.plan.stages);
        let own = stages.filter_map(|(shown, stage)| Some((shown.experts.as_mut()?, stage.device)));
        for (holder, device) in own.chain(summary.expert_workers.iter_mut().map(|it| (it, 0))) {
            let is_its = |it: DeviceId| it.number == device && world.name(it.node) == holder.node;
            holder.hits = scheduler.hits().iter().find(|it| is_its(it.device_id())).copied();
        }
        summary
    }

    /// How far each stage has come with its weights.
    pub fn progress(&self, model: &str, world: &World) -> LoadProgress {
        let loading = |&node: &NodeId| match self.state(node, model, world)? {
            State::Loading(progress) => {
                Some(NodeProgress { node: world.name(node), progress: Some(progress.clone()) })
            }
            _ => None,
        };
        LoadProgress { nodes: self.nodes.iter().filter_map(loading).collect() }
    }

    fn check(&self, model: &str, world: &World) -> Result<(), Breakdown> {
        let interrupted = |message: String| {
            Err(Breakdown::Interrupted(Failure::new(FailureKind::Unavailable, message)))
        };
        for &node in &self.nodes {
            if !world.roster.contains_key(&node) {
                return interrupted(format!("node {} was lost", world.name(node)));
            }
            if let Some(State::DeviceFailed(failure)) = self.state(node, model, world) {
                return interrupted(format!("on node {}, {failure}", world.name(node)));
            }
            if let Some(State::Failed(failure)) = self.state(node, model, world) {
                // The fault may be the handover's, and not the node's.
                return Err(match self.kv_migration {
                    Some(_) => Breakdown::Interrupted(failure.clone()),
                    None => Breakdown::Unloadable(node, failure.clone()),
                });
            }
        }
        if self.kv_migration.is_some() && self.epoch.term < world.term {
            return interrupted("the term changed during a handover".into());
        }
        if let Some(breakdown) = &self.breakdown {
            return Err(breakdown.clone());
        }
        let waiting_since = match &self.phase {
            Phase::Loading { connected_at } => return self.check_hops(*connected_at, world),
            Phase::Probing { since } => Some(*since),
            Phase::Serving | Phase::Draining => self.scheduler().and_then(Scheduler::waiting_since),
        };
        if self.wiring != self.wiring(world) {
            return interrupted("a connection between the model's nodes broke".into());
        }
        if let Some(node) = self.unready_node(model, world) {
            return interrupted(format!("node {} no longer holds its part", world.name(node)));
        }
        let limit = self.stall_limit();
        if waiting_since.is_some_and(|since| world.now.saturating_sub(since) > limit) {
            return interrupted(format!("the model's nodes finished no step in {limit:.0?}"));
        }
        Ok(())
    }

    /// A node whose disk hangs still sends heartbeats.
    fn check_headway(&mut self, model: &str, world: &World) -> Result<(), Breakdown> {
        let progress = self.progress(model, world);
        if progress != self.headway.0 {
            self.headway = (progress, world.now);
        }
        let stuck =
            self.unready_node(model, world).filter(|_| world.now > self.headway.1 + STALL_LIMIT);
        let message =
            || format!("it made no progress in {STALL_LIMIT:?}; check its disk and its link");
        stuck.map_or(Ok(()), |node| {
            Err(Breakdown::Unloadable(node, Failure::new(FailureKind::Unavailable, message())))
        })
    }

    fn check_hops(&self, connected_at: Duration, world: &World) -> Result<(), Breakdown> {
        let overdue = self.broken_hop(world).filter(|_| world.now > connected_at + CONNECT_LIMIT);
        let Some([from, to]) = overdue else { return Ok(()) };
        let message = format!(
            "it has no connection to node {}; check that the two reach each other's UDP ports",
            world.name(from)
        );
        Err(Breakdown::Unloadable(to, Failure::new(FailureKind::Unavailable, message)))
    }

    fn broken_hop(&self, world: &World) -> Option<[NodeId; 2]> {
        self.hops.iter().copied().find(|&[from, to]| world.members.serial(from, to).is_none())
    }

    fn unready_node(&self, model: &str, world: &World) -> Option<NodeId> {
        let mut nodes = self.nodes.iter().copied();
        nodes.find(|&node| !matches!(self.state(node, model, world), Some(State::Ready(_))))
    }

    fn state<'a>(&self, node: NodeId, model: &str, world: &World<'a>) -> Option<&'a State> {
        world.report(node, model).filter(|report| report.epoch == Some(self.epoch))?.state.as_ref()
    }

    fn wiring(&self, world: &World) -> Vec<Option<u64>> {
        let spokes = self.nodes.iter().map(|&node| (world.me, node));
        let hops = self.hops.iter().map(|&[from, to]| (from, to));
        spokes.chain(hops).map(|(from, to)| world.members.serial(from, to)).collect()
    }

    fn stall_limit(&self) -> Duration {
        let Planned { plan, summary, .. } = &self.planned;
        let step_s =
            f64::from(step_limits(plan).max_rows) / summary.predicted_prefill_tokens_per_second;
        let allowance = Duration::try_from_secs_f64(STALL_FACTOR * step_s).unwrap_or_default();
        STALL_LIMIT.saturating_add(allowance)
    }

    fn scheduler_config(&self) -> SchedulerConfig {
        SchedulerConfig::of(self.epoch, &self.planned, self.prefix_cache)
    }
}

fn send_step(planned: &Planned, step: Step, out: &mut Outbox) {
    out.send(planned.plan.stages[0].device_id().node, step);
}

fn send_events(scheduler: &mut Scheduler, out: &mut Outbox) {
    while let Some(call) = scheduler.poll_draft_call() {
        out.send(DRAFTS, call);
    }
    while let Some((gateway, event)) = scheduler.poll_event() {
        out.send(gateway, event);
    }
}

/// One token through every stage. What it writes is still free for the scheduler.
fn probe(epoch: Epoch, plan: &peer::Plan) -> Step {
    let sampling = Sampling { top_p: 1.0, repeat_penalty: 1.0, ..Default::default() };
    let sample = Some(peer::Sample::default());
    let readout = peer::TokenReadout { sampling: Some(sampling), scored: Vec::new(), sample };
    let span = Span {
        tokens: vec![0],
        tables: covey_actors::kv_wire::simple_tables(&plan.cache_groups, &[0]),
        readout: Some(peer::span::Readout::TokenReadout(readout)),
        ..Default::default()
    };
    Step { epoch: Some(epoch), spans: vec![span], ..Default::default() }
}
