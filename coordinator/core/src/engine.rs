//! One model's engine: the schedulers of its pipelines, and all that a token's way needs of the
//! coordinator. There is no I/O and no clock here.
//!
//! An engine shares no state with the leader, so it goes on serving while the leader plans another
//! model or waits for its disk. The leader sends it [`Command`]s, and it sends the leader [`Event`]s.
//! Requests and step results reach it straight from the mesh.
//!
//! A driver calls one `handle_*` method at a time, and then carries out all that
//! [`ModelEngine::poll_output`] gives, in order.
//!
//! - `messages`: the commands and events.
//! - `routes`: which engine a message from the mesh is for.

mod messages;
mod routes;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use bytes::Bytes;
use covey_proto::{
    Body, Epoch, Failure, FailureKind, NodeId, PipelineId,
    peer::{Generated, PipelineRole, StepResult, Submit, generated},
};
use covey_text::OutputConstraint;

pub use self::{
    messages::{Command, CommandKind, Event, EventKind, EventQueue, SchedulerReport},
    routes::EngineRoutes,
};
use crate::scheduler::{DraftCall, Scheduler};

/// What an engine asks its driver to do.
#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "nearly every output is the large one, a send")]
pub enum Output {
    /// Send a message over the mesh. A failure needs no report: the leader sees the link change.
    Send {
        /// The receiver, which may be this node.
        to: NodeId,
        /// The message.
        body: Body,
    },
    /// Put an event in the leader's [`EventQueue`].
    Event(Event),
}

/// The schedulers of one model, one for each of its pipelines that has loaded.
#[derive(Default)]
pub struct ModelEngine {
    pipelines: BTreeMap<PipelineId, ScheduledPipeline>,
    /// The serial of the link to each peer. A gateway's requests end with the link that they came on.
    links: BTreeMap<NodeId, u64>,
    outputs: VecDeque<Output>,
}

struct ScheduledPipeline {
    epoch: Epoch,
    scheduler: Box<Scheduler>,
    /// The nodes of stage 0's ranks, which get the steps.
    first_nodes: Vec<NodeId>,
    /// A request must have been tokenized with the header of this digest.
    header_digest: Bytes,
    flow: Flow,
    /// The load that the last report showed.
    reported_load: Load,
    /// Whether the leader has heard of an answer since the last report.
    has_reported_answer: bool,
}

/// Whether a scheduler may issue steps. It queues requests in every state.
#[derive(Clone, Copy, PartialEq)]
enum Flow {
    Running,
    /// It issues only the steps that export its KV, and tells the leader when they have ended.
    Draining {
        round: u64,
    },
    Paused,
    /// A step has failed, so the stages' KV is unknown. The leader's next command is to stop.
    Broken,
}

/// The part of a report that the leader must hear of at once, since its decisions rest on it.
#[derive(Clone, Copy, Default, PartialEq)]
struct Load {
    running: u32,
    queued: u32,
    is_quiet: bool,
    is_importing: bool,
}

impl ModelEngine {
    /// The next thing to do.
    pub fn poll_output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    /// Takes a command of the leader. One for a pipeline that the engine lacks is ignored.
    pub fn handle_command(&mut self, command: Command, now: Duration) {
        let Command { pipeline: id, epoch, kind } = command;
        match (kind, self.pipelines.get_mut(&id)) {
            (CommandKind::Start { scheduler, first_nodes, header_digest }, _) => {
                let pipeline = ScheduledPipeline {
                    epoch,
                    scheduler,
                    first_nodes,
                    header_digest,
                    flow: Flow::Paused,
                    reported_load: Load::default(),
                    has_reported_answer: false,
                };
                self.pipelines.insert(id, pipeline);
            }
            (CommandKind::Run, Some(pipeline)) => pipeline.set_flow(Flow::Running),
            (CommandKind::Drain { round }, Some(pipeline)) => {
                pipeline.set_flow(Flow::Draining { round });
            }
            (CommandKind::Migrate { config, first_nodes, donors }, Some(pipeline)) => {
                pipeline.epoch = epoch;
                pipeline.first_nodes = first_nodes;
                pipeline.scheduler.migrate_to(*config, donors);
            }
            (CommandKind::Stop(failure), _) => self.stop(&id, &failure, now),
            (CommandKind::HandOver(failure), Some(pipeline)) => {
                let is_quiet = pipeline.load().is_quiet && pipeline.flow != Flow::Broken;
                let cache = is_quiet.then(|| pipeline.scheduler.snapshot());
                self.stop(&id, &failure, now);
                self.outputs
                    .push_back(Output::Event(Event { epoch, kind: EventKind::HandedOver(cache) }));
            }
            (_, None) => {}
        }
        self.advance(now);
    }

    /// Takes a `Submit`, a `Cancel` or a `StepResult`. Any other message is ignored.
    pub fn handle_message(&mut self, from: NodeId, body: Body, now: Duration) {
        match body {
            Body::StepResult(result) => self.handle_result(result, now),
            Body::Submit(submit) => self.handle_submit(from, submit, now),
            Body::Cancel(cancel) => {
                if let Some(pipeline) = self.in_role(PipelineRole::Serve) {
                    pipeline.scheduler.cancel(from, cancel.request, now);
                }
            }
            _ => {}
        }
        self.advance(now);
    }

    /// Takes the compiled constraint that a gateway's request waits for.
    pub fn handle_constraint(
        &mut self,
        gateway: NodeId,
        request: u64,
        constraint: Result<OutputConstraint, Failure>,
        now: Duration,
    ) {
        if let Some(pipeline) = self.in_role(PipelineRole::Serve) {
            pipeline.scheduler.set_constraint(gateway, request, constraint, now);
        }
        self.advance(now);
    }

    /// Takes the mesh's links, and drops the requests of each gateway whose link has broken.
    ///
    /// The driver must report a new link before any request that came on it. Otherwise that request
    /// would be dropped with those of the old link, and its gateway would never hear of it.
    pub fn handle_links(&mut self, links: &BTreeMap<NodeId, u64>, now: Duration) {
        if self.links == *links {
            return;
        }
        let old_links = std::mem::replace(&mut self.links, links.clone());
        for (gateway, serial) in old_links {
            if links.get(&gateway) != Some(&serial)
                && let Some(pipeline) = self.in_role(PipelineRole::Serve)
            {
                pipeline.scheduler.forget_gateway(gateway);
            }
        }
        self.advance(now);
    }

    /// Lets time pass, and brings the leader's figures up to date. Call it every [`TICK`](crate::TICK).
    pub fn handle_time(&mut self, now: Duration) {
        self.advance(now);
        self.report();
    }

    fn handle_submit(&mut self, gateway: NodeId, submit: Submit, now: Duration) {
        let name = &submit.model;
        let failure = match self.in_role(PipelineRole::Serve) {
            Some(pipeline) if submit.header_digest == pipeline.header_digest => {
                return pipeline.scheduler.submit(gateway, submit, now);
            }
            Some(_) => Failure::new(
                FailureKind::Replaced,
                format!("model {name:?} has just been replaced; send the request again"),
            ),
            None => Failure::new(FailureKind::Moving, format!("model {name:?} is not ready")),
        };
        self.outputs
            .push_back(Output::Send { to: gateway, body: refusal(&submit, failure).into() });
    }

    fn handle_result(&mut self, result: StepResult, now: Duration) {
        let mut pipelines = self.pipelines.values_mut();
        let Some(pipeline) = pipelines.find(|pipeline| result.epoch == Some(pipeline.epoch)) else {
            return;
        };
        let stalled_node = result.stalled_node;
        if let Err(failure) = pipeline.scheduler.handle_result(result, now)
            && pipeline.flow != Flow::Broken
        {
            pipeline.flow = Flow::Broken;
            self.outputs.push_back(pipeline.event(EventKind::Failed { failure, stalled_node }));
        }
    }

    /// Ends a pipeline's requests with `failure`, and drops its scheduler.
    fn stop(&mut self, id: &PipelineId, failure: &Failure, now: Duration) {
        let Some(pipeline) = self.pipelines.get_mut(id) else { return };
        pipeline.scheduler.fail_all(failure);
        self.exchange_drafts(now);
        if let Some(mut pipeline) = self.pipelines.remove(id) {
            pipeline.send_replies(&mut self.outputs);
        }
    }

    /// Queues all that follows from the last input.
    ///
    /// Steps go first, so that the stages work while the rest travels. Reports go before the replies to
    /// gateways, so that a client that has its answer finds it counted in `covey status`.
    fn advance(&mut self, now: Duration) {
        self.exchange_drafts(now);
        loop {
            for pipeline in self.pipelines.values_mut() {
                pipeline.send_steps(now, &mut self.outputs);
            }
            if !self.exchange_drafts(now) {
                break;
            }
        }
        // A draft pipeline's load changes with every call, which is too often to report.
        let serving = self.in_role(PipelineRole::Serve);
        if serving.is_some_and(|pipeline| pipeline.load() != pipeline.reported_load) {
            self.report();
        }
        for pipeline in self.pipelines.values_mut() {
            pipeline.finish_draining(&mut self.outputs);
            pipeline.send_replies(&mut self.outputs);
        }
    }

    /// Carries calls to the draft pipeline and its replies back, until there are no more. Says whether there
    /// were any.
    fn exchange_drafts(&mut self, now: Duration) -> bool {
        let mut target = None;
        let mut drafter = None;
        for (id, pipeline) in &mut self.pipelines {
            match id.role() {
                PipelineRole::Serve => target = Some(&mut *pipeline.scheduler),
                PipelineRole::Draft => drafter = Some(&mut *pipeline.scheduler),
                PipelineRole::Trial => {}
            }
        }
        let Some(target) = target else {
            // The calls of a scheduler that has stopped end unheard.
            while drafter.as_mut().and_then(|drafter| drafter.poll_draft_reply()).is_some() {}
            return false;
        };
        let mut has_exchanged = false;
        loop {
            if let Some(call) = target.poll_draft_call() {
                match (&mut drafter, call) {
                    (Some(drafter), call) => drafter.handle_draft_call(call, now),
                    (None, DraftCall::Start(request)) => {
                        target.handle_draft_reply(request.refuse(), now)
                    }
                    (None, DraftCall::Cancel(_)) => {}
                }
            } else if let Some(reply) =
                drafter.as_mut().and_then(|drafter| drafter.poll_draft_reply())
            {
                target.handle_draft_reply(reply, now);
            } else {
                return has_exchanged;
            }
            has_exchanged = true;
        }
    }

    fn report(&mut self) {
        for pipeline in self.pipelines.values_mut() {
            pipeline.report(&mut self.outputs);
        }
    }

    fn in_role(&mut self, role: PipelineRole) -> Option<&mut ScheduledPipeline> {
        self.pipelines.iter_mut().find(|(id, _)| id.role() == role).map(|(_, pipeline)| pipeline)
    }
}

impl ScheduledPipeline {
    fn set_flow(&mut self, flow: Flow) {
        if self.flow != Flow::Broken {
            self.flow = flow;
            self.scheduler.set_draining(matches!(flow, Flow::Draining { .. }));
        }
    }

    fn load(&self) -> Load {
        let activity = self.scheduler.activity();
        let has_requests = activity.running + activity.queued > 0;
        let is_quiet = !has_requests && self.scheduler.waiting_since().is_none();
        Load {
            running: activity.running,
            queued: activity.queued,
            is_quiet,
            is_importing: self.scheduler.is_importing(),
        }
    }

    fn send_steps(&mut self, now: Duration, outputs: &mut VecDeque<Output>) {
        while matches!(self.flow, Flow::Running | Flow::Draining { .. })
            && let Some(step) = self.scheduler.poll_step(now)
        {
            step.for_ranks(&self.first_nodes, |to, step| {
                outputs.push_back(Output::Send { to, body: step.into() });
            });
        }
    }

    fn send_replies(&mut self, outputs: &mut VecDeque<Output>) {
        while let Some((gateway, reply)) = self.scheduler.poll_event() {
            let is_answer = matches!(
                reply.event,
                Some(generated::Event::Tokens(_) | generated::Event::Finished(_))
            );
            outputs.push_back(Output::Send { to: gateway, body: reply.into() });
            if is_answer && !self.has_reported_answer {
                self.has_reported_answer = true;
                outputs.push_back(self.event(EventKind::Answered));
            }
        }
    }

    fn finish_draining(&mut self, outputs: &mut VecDeque<Output>) {
        if let Flow::Draining { round } = self.flow
            && self.scheduler.is_drained()
        {
            self.flow = Flow::Paused;
            self.report(outputs);
            outputs.push_back(self.event(EventKind::Drained { round }));
        }
    }

    fn report(&mut self, outputs: &mut VecDeque<Output>) {
        self.reported_load = self.load();
        self.has_reported_answer = false;
        let report = Box::new(SchedulerReport::of(&self.scheduler));
        outputs.push_back(self.event(EventKind::Report(report)));
    }

    fn event(&self, kind: EventKind) -> Output {
        Output::Event(Event { epoch: self.epoch, kind })
    }
}

/// The reply that tells a gateway that its request will not be served.
pub(crate) fn refusal(submit: &Submit, failure: Failure) -> Generated {
    Generated { request: submit.request, event: Some(generated::Event::Failed(failure)) }
}
