//! An instance of a pipeline: one plan under one epoch.
//!
//! Its stages load, a probe step proves that a token comes through them, and then the model's engine is
//! given a scheduler for it. From there on the leader only watches the nodes, the links and the
//! scheduler's reports.
//!
//! An instance that takes over the KV of an earlier one takes over its scheduler too, whose requests wait
//! meanwhile. It sends no probe, which would write over a page.

use std::time::Duration;

use covey_proto::{
    Epoch, Failure, FailureKind, NodeId, PipelineId,
    admin::{self, LoadProgress, NodeProgress, Work},
    peer::{
        self, Assign, KvMigration, PipelineRole, PlannedStage, PrefixCache, SamplerInput, Sampling,
        Span, Step, StepResult, stage_report::State,
    },
};

use super::{
    cluster_state::ClusterState,
    context::Context,
    scheduling::{scheduler_config, step_limits},
};
use crate::{
    action::{Action, Outbox},
    engine::{Command, CommandKind, EventKind, SchedulerReport},
    planning::Planned,
    scheduler::Scheduler,
};

/// Steps may go unanswered for this long, plus [`STALL_FACTOR`] times a full step's predicted time.
/// Heartbeats find lost nodes and links far sooner; this catches a live node whose compute hangs.
const STALL_LIMIT: Duration = Duration::from_secs(120);
const STALL_FACTOR: f64 = 50.0;

/// How long two neighbouring stages may lack a connection before one of them is planned around.
const CONNECT_LIMIT: Duration = Duration::from_secs(5);

/// Why an instance can do no more.
#[derive(Clone, Debug)]
pub enum Breakdown {
    /// A node, a device, a link or a step was lost. Another plan may work at once.
    Interrupted(Failure),
    /// This node could not load its stage. A plan without it may work.
    Unloadable(NodeId, Failure),
    /// The rank on this node stopped answering its group. A plan without the node may work at once.
    Stalled(NodeId, Failure),
    /// The stages loaded, but no token came through them.
    Unusable(Failure),
}

/// A plan that is being carried out.
///
/// One that has a scheduler must end by [`stop`](Self::stop), [`hand_over`](Self::hand_over) or
/// [`migrate_to`](Self::migrate_to), which tell the engine.
pub struct Instance {
    pub pipeline: PipelineId,
    pub epoch: Epoch,
    pub planned: Planned,
    /// The nodes of the stages in order, and then those of the other expert workers.
    nodes: Vec<NodeId>,
    /// The connections between those nodes that steps, gathers and expert calls take.
    hops: Vec<Hop>,
    /// The serials of all connections that it uses, as they were when its stages had loaded. A change
    /// means that a message may have been lost.
    link_serials: Vec<Option<u64>>,
    has_prefix_cache: bool,
    phase: Phase,
    /// The latest report of its scheduler. It is `None` until the engine has one.
    report: Option<SchedulerReport>,
    /// The KV that the stages take over, until they have loaded.
    kv_migration: Option<KvMigration>,
    /// How many times the scheduler has been told to drain.
    drain_rounds: u64,
    /// The progress of loading, and when it last changed.
    last_progress: LoadProgress,
    last_progress_at: Duration,
}

#[derive(Clone, Copy)]
struct Hop {
    from: NodeId,
    to: NodeId,
}

enum Phase {
    Loading {
        /// When all of its hops last had connections.
        connected_at: Duration,
    },
    Probing {
        since: Duration,
    },
    Serving,
    /// The scheduler issues no step, so that another plan can take over once those in flight have ended.
    Draining,
    Drained,
    /// A step has failed. The next [`Instance::advance`] says so.
    Broken(Breakdown),
}

impl Instance {
    /// An instance whose stages have yet to be assigned.
    pub fn new(
        pipeline: PipelineId,
        planned: Planned,
        has_prefix_cache: bool,
        cx: &mut Context,
    ) -> Self {
        let plan = &planned.plan;
        Self {
            pipeline,
            epoch: cx.next_epoch(),
            nodes: plan.nodes(),
            hops: plan.hops().into_iter().map(|[from, to]| Hop { from, to }).collect(),
            planned,
            link_serials: Vec::new(),
            has_prefix_cache,
            phase: Phase::Loading { connected_at: cx.cluster.now },
            report: None,
            kv_migration: None,
            drain_rounds: 0,
            last_progress: LoadProgress::default(),
            last_progress_at: cx.cluster.now,
        }
    }

    /// The message that tells a node to hold its part.
    pub fn assign(&self) -> Assign {
        Assign {
            pipeline: Some(self.pipeline.clone()),
            epoch: Some(self.epoch),
            plan: Some(self.planned.plan.clone()),
            kv_migration: self.kv_migration,
            step_limits: Some(step_limits(&self.planned.plan)),
        }
    }

    /// Whether the node has a stage or experts of the plan.
    pub fn uses(&self, node: NodeId) -> bool {
        self.nodes.contains(&node)
    }

    /// Whether the node is used, or holds KV that the stages are still importing.
    pub fn needs(&self, node: NodeId) -> bool {
        self.uses(node) || self.report().is_some_and(|report| report.donors.contains(&node))
    }

    /// Whether it uses a node that is paused, stopping or gone.
    pub fn uses_unavailable_node(&self, cluster: &ClusterState) -> bool {
        self.nodes.iter().any(|&node| !cluster.takes_work(node))
    }

    /// The latest report of its scheduler, once it takes requests.
    pub fn report(&self) -> Option<&SchedulerReport> {
        self.report.as_ref()
    }

    /// Whether its stages have loaded, and have passed the probe if they needed one.
    pub fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Serving | Phase::Draining | Phase::Drained)
    }

    /// Whether it serves, and at the last report had no request and no KV on its way.
    pub fn is_idle(&self) -> bool {
        self.is_running()
            && self.report().is_some_and(|report| !report.has_requests() && !report.is_importing)
    }

    /// Has the scheduler stop issuing tokens and export its KV, and says whether it has done so.
    pub fn drain(&mut self, out: &mut Outbox) -> bool {
        if matches!(self.phase, Phase::Serving) {
            self.phase = Phase::Draining;
            self.drain_rounds += 1;
            self.command(CommandKind::Drain { round: self.drain_rounds }, out);
        }
        matches!(self.phase, Phase::Drained)
    }

    /// Calls off a drain, if there is one.
    pub fn resume(&mut self, out: &mut Outbox) {
        if matches!(self.phase, Phase::Draining | Phase::Drained) {
            self.serve(out);
        }
    }

    /// Replaces this drained instance with one of a plan that takes over its KV and its requests.
    pub fn migrate_to(&mut self, planned: Planned, cx: &mut Context) {
        let target = Self::new(self.pipeline.clone(), planned, self.has_prefix_cache, cx);
        let source = std::mem::replace(self, target);
        let Some(report) = source.report else { return };
        let mut donors: Vec<_> =
            source.planned.plan.stages.iter().flat_map(PlannedStage::nodes).collect();
        // The nodes that leave have the most to give, so they are asked first.
        donors.sort_by_key(|&node| (self.uses(node), node));
        donors.dedup();
        self.kv_migration = Some(KvMigration { epoch: Some(source.epoch), has_imports: true });
        self.report = Some(SchedulerReport {
            work: Work::default(),
            is_importing: true,
            donors: donors.clone(),
            ..report
        });
        let config = Box::new(scheduler_config(self.epoch, &self.planned, self.has_prefix_cache));
        self.command(
            CommandKind::Migrate { config, first_nodes: self.first_nodes(), donors },
            cx.out,
        );
    }

    /// Has a new instance go on with the KV that the last leader left under the same plan.
    pub fn inherit(&mut self, cache: PrefixCache, out: &mut Outbox) {
        let config = scheduler_config(self.epoch, &self.planned, self.has_prefix_cache);
        if let Some(scheduler) = Scheduler::restore(config, &cache) {
            self.kv_migration = Some(KvMigration { epoch: cache.epoch, has_imports: false });
            self.start_scheduler(scheduler, out);
        }
    }

    /// Ends every request with `failure`, and gives back the plan.
    pub fn stop(self, failure: &Failure, out: &mut Outbox) -> Planned {
        self.command(CommandKind::Stop(failure.clone()), out);
        self.planned
    }

    /// Ends every request with `failure`, and has the engine send the prefix cache for the next leader.
    pub fn hand_over(self, failure: &Failure, out: &mut Outbox) {
        self.command(CommandKind::HandOver(failure.clone()), out);
    }

    /// Takes an event of its scheduler.
    pub fn handle_event(&mut self, event: EventKind) {
        match event {
            EventKind::Report(report) => self.report = Some(*report),
            EventKind::Failed { failure, stalled_node } => {
                self.phase = Phase::Broken(self.interruption(failure, stalled_node));
            }
            EventKind::Drained { round } => {
                if matches!(self.phase, Phase::Draining) && round == self.drain_rounds {
                    self.phase = Phase::Drained;
                }
            }
            EventKind::Answered | EventKind::HandedOver(_) => {}
        }
    }

    /// Takes the result of its probe step. All other results go to the engine.
    pub fn handle_probe_result(&mut self, result: StepResult, out: &mut Outbox) {
        if !matches!(self.phase, Phase::Probing { .. }) {
            return;
        }
        match result.failure.or_else(|| result.spans.into_iter().find_map(|span| span.failure)) {
            Some(failure) if failure.kind() == FailureKind::Unavailable => {
                self.phase = Phase::Broken(self.interruption(failure, result.stalled_node));
            }
            Some(failure) => self.phase = Phase::Broken(Breakdown::Unusable(failure)),
            None => {
                if self.pipeline.role() != PipelineRole::Trial {
                    let config = scheduler_config(self.epoch, &self.planned, self.has_prefix_cache);
                    self.start_scheduler(Scheduler::new(config), out);
                }
                self.serve(out);
            }
        }
    }

    /// Watches the stages, and sends the probe step once all have loaded.
    pub fn advance(&mut self, cx: &mut Context) -> Result<(), Breakdown> {
        let cluster = cx.cluster;
        let is_loading = matches!(self.phase, Phase::Loading { .. });
        if is_loading && self.kv_migration.is_none() && self.epoch.term < cluster.term {
            // A stage that has served a rival leader meanwhile would ignore the old epoch for ever.
            self.epoch = cx.next_epoch();
        }
        self.check(cluster)?;
        if !is_loading {
            return Ok(());
        }
        self.check_loading_progress(cluster)?;
        if self.broken_hop(cluster).is_some() {
            return Ok(());
        }
        self.phase = Phase::Loading { connected_at: cluster.now };
        if self.unready_node(cluster).is_none() {
            self.link_serials = self.current_link_serials(cluster);
            if self.kv_migration.take().is_some() || self.planned.plan.is_fetch_only {
                self.serve(cx.out);
            } else {
                self.phase = Phase::Probing { since: cluster.now };
                let probe = probe(self.epoch, &self.planned.plan);
                probe.for_ranks(&self.first_nodes(), |to, step| cx.out.send(to, step));
            }
        }
        Ok(())
    }

    /// Its plan as users see it, with what its scheduler has done so far.
    pub fn summary(&self) -> admin::Model {
        let Some(report) = self.report() else { return self.planned.summary.clone() };
        admin::Model {
            activity: Some(report.activity),
            work: Some(report.work.clone()),
            ..self.planned.summary_with_hits(&report.hits)
        }
    }

    /// How far each node that is still loading has come.
    pub fn progress(&self, cluster: &ClusterState) -> LoadProgress {
        let loading = |&node: &NodeId| match self.node_state(node, cluster)? {
            State::Loading(progress) => {
                Some(NodeProgress { node: cluster.name(node), progress: Some(progress.clone()) })
            }
            _ => None,
        };
        LoadProgress { nodes: self.nodes.iter().filter_map(loading).collect() }
    }

    /// What a failed step means. Only a node of the plan can be blamed for it.
    fn interruption(&self, failure: Failure, stalled_node: Option<NodeId>) -> Breakdown {
        match stalled_node.filter(|&node| self.uses(node)) {
            Some(node) => Breakdown::Stalled(node, failure),
            None => Breakdown::Interrupted(failure),
        }
    }

    fn start_scheduler(&mut self, scheduler: Scheduler, out: &mut Outbox) {
        self.report = Some(SchedulerReport::of(&scheduler));
        let start = CommandKind::Start {
            scheduler: Box::new(scheduler),
            first_nodes: self.first_nodes(),
            header_digest: self.planned.plan.model_revision().header_digest.clone(),
        };
        self.command(start, out);
    }

    fn serve(&mut self, out: &mut Outbox) {
        self.phase = Phase::Serving;
        self.command(CommandKind::Run, out);
    }

    /// Sends a command to its scheduler, if it has one.
    fn command(&self, kind: CommandKind, out: &mut Outbox) {
        if self.report.is_some() {
            let pipeline = self.pipeline.clone();
            out.push(Action::Engine(Command { pipeline, epoch: self.epoch, kind }));
        }
    }

    fn first_nodes(&self) -> Vec<NodeId> {
        self.planned.plan.stages[0].nodes().collect()
    }

    fn check(&self, cluster: &ClusterState) -> Result<(), Breakdown> {
        self.check_nodes(cluster)?;
        if self.kv_migration.is_some() && self.epoch.term < cluster.term {
            return interrupted("the term changed while the model's KV was moving".into());
        }
        let waiting_since = match &self.phase {
            Phase::Broken(breakdown) => return Err(breakdown.clone()),
            Phase::Loading { connected_at } => return self.check_hops(*connected_at, cluster),
            Phase::Probing { since } => Some(*since),
            Phase::Serving | Phase::Draining | Phase::Drained => {
                self.report().and_then(|report| report.waiting_since)
            }
        };
        if self.link_serials != self.current_link_serials(cluster) {
            return interrupted("a connection between the model's nodes broke".into());
        }
        if let Some(node) = self.unready_node(cluster) {
            return interrupted(format!("node {} no longer holds its part", cluster.name(node)));
        }
        let limit = self.stall_limit();
        if waiting_since.is_some_and(|since| cluster.now.saturating_sub(since) > limit) {
            return interrupted(format!("the model's nodes finished no step in {limit:.0?}"));
        }
        Ok(())
    }

    fn check_nodes(&self, cluster: &ClusterState) -> Result<(), Breakdown> {
        for &node in &self.nodes {
            if !cluster.roster.contains_key(&node) {
                return interrupted(format!("node {} was lost", cluster.name(node)));
            }
            match self.node_state(node, cluster) {
                Some(State::DeviceFailed(failure)) => {
                    return interrupted(format!("on node {}, {failure}", cluster.name(node)));
                }
                // The fault may be the migration's, so the node is not blamed.
                Some(State::Failed(failure)) if self.kv_migration.is_some() => {
                    return Err(Breakdown::Interrupted(failure.clone()));
                }
                Some(State::Failed(failure)) => {
                    return Err(Breakdown::Unloadable(node, failure.clone()));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Finds a node whose disk hangs. Such a node still sends heartbeats.
    fn check_loading_progress(&mut self, cluster: &ClusterState) -> Result<(), Breakdown> {
        let progress = self.progress(cluster);
        if progress != self.last_progress {
            self.last_progress = progress;
            self.last_progress_at = cluster.now;
        }
        if cluster.now > self.last_progress_at + STALL_LIMIT
            && let Some(node) = self.unready_node(cluster)
        {
            let message =
                format!("it made no progress in {STALL_LIMIT:?}; check its disk and its link");
            return Err(Breakdown::Unloadable(
                node,
                Failure::new(FailureKind::Unavailable, message),
            ));
        }
        Ok(())
    }

    fn check_hops(&self, connected_at: Duration, cluster: &ClusterState) -> Result<(), Breakdown> {
        if cluster.now > connected_at + CONNECT_LIMIT
            && let Some(Hop { from, to }) = self.broken_hop(cluster)
        {
            let message = format!(
                "it has no connection to node {}; check that the two reach each other's UDP ports",
                cluster.name(from)
            );
            return Err(Breakdown::Unloadable(to, Failure::new(FailureKind::Unavailable, message)));
        }
        Ok(())
    }

    fn broken_hop(&self, cluster: &ClusterState) -> Option<Hop> {
        self.hops.iter().copied().find(|hop| cluster.members.serial(hop.from, hop.to).is_none())
    }

    fn unready_node(&self, cluster: &ClusterState) -> Option<NodeId> {
        let mut nodes = self.nodes.iter().copied();
        nodes.find(|&node| !matches!(self.node_state(node, cluster), Some(State::Ready(_))))
    }

    /// What a node last reported of its part under this epoch.
    fn node_state<'a>(&self, node: NodeId, cluster: &ClusterState<'a>) -> Option<&'a State> {
        let report = cluster.report(node, &self.pipeline)?;
        if report.epoch == Some(self.epoch) { report.state.as_ref() } else { None }
    }

    fn current_link_serials(&self, cluster: &ClusterState) -> Vec<Option<u64>> {
        let from_leader = self.nodes.iter().map(|&to| Hop { from: cluster.me, to });
        let hops = from_leader.chain(self.hops.iter().copied());
        hops.map(|hop| cluster.members.serial(hop.from, hop.to)).collect()
    }

    fn stall_limit(&self) -> Duration {
        let Planned { plan, forecast, .. } = &self.planned;
        let step_s = f64::from(step_limits(plan).max_rows) / forecast.prefill_tokens_per_second;
        let allowance = Duration::try_from_secs_f64(STALL_FACTOR * step_s).unwrap_or_default();
        STALL_LIMIT.saturating_add(allowance)
    }
}

/// Words a node's failure to load for a user, who needs to know which node it was.
pub fn blame(node: NodeId, failure: Failure, cluster: &ClusterState) -> Failure {
    let message = format!("node {} could not load it: {failure}", cluster.name(node));
    Failure { message, ..failure }
}

fn interrupted(message: String) -> Result<(), Breakdown> {
    Err(Breakdown::Interrupted(Failure::new(FailureKind::Unavailable, message)))
}

/// A step of one token. The scheduler starts afterwards, so it may reuse the page that this writes.
fn probe(epoch: Epoch, plan: &peer::Plan) -> Step {
    let sampling = Sampling { top_p: 1.0, repeat_penalty: 1.0, ..Default::default() };
    let input = SamplerInput { sampling: Some(sampling), ..Default::default() };
    let readout = peer::TokenReadout::new(&input, Vec::new(), Some(peer::Sample::default()));
    let span = Span {
        tokens: vec![0],
        tables: covey_actors::kv_wire::simple_tables(&plan.cache_groups, &[0]),
        readout: Some(peer::span::Readout::TokenReadout(readout)),
        ..Default::default()
    };
    Step { epoch: Some(epoch), spans: vec![span], ..Default::default() }
}
