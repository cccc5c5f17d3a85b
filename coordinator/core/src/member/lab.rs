//! Members on a virtual network, each with a stand-in for its stage worker and its gateway.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use covey_proto::{
    Body, Failure, NodeId,
    admin::{LoadRequest, Model, StatusRequest, StatusResponse},
    peer::{
        Assign, Gossip, LayerCosts, LinkReport, LoadOptions, ModelCosts, ModelSource, NodeCard,
        Sampling, SpanResult, StageReport, Step, StepResult, StoredState, Submit, Survey, Surveyed,
        Token, admin_call::Request, admin_reply::Reply, generated::Event, model_source::Place,
        stage_report, surveyed::Outcome,
    },
};

use super::{Member, MemberConfig};
use crate::action::Action;

const TICK: Duration = Duration::from_millis(50);

pub const MIB: u64 = 1 << 20;

/// The model has 8 layers of this size.
const LAYER_BYTES: u64 = 100 * MIB;
const DIGEST: &[u8] = b"digest";

pub struct Lab {
    now: Duration,
    pub nodes: Vec<Node>,
    /// Both directions of every link, with its serial.
    links: BTreeMap<(usize, usize), u64>,
    /// What is in flight, as (from, to, message). It takes one tick to arrive.
    wire: VecDeque<(usize, usize, Message)>,
    counter: u64,
    /// The model's KV for a token in a layer.
    pub kv_bytes_per_token: u64,
}

#[expect(clippy::large_enum_variant, reason = "few exist at once")]
enum Message {
    Data(Box<Body>),
    Gossip(Gossip),
}

#[derive(Default)]
pub struct Node {
    member: Option<Member>,
    started: Duration,
    memory_bytes: u64,
    stored: StoredState,
    answers: BTreeMap<u64, Reply>,
    pub stages: BTreeMap<String, StageReport>,
    /// What its gateway has heard.
    pub events: Vec<Event>,
    /// What its stage worker makes of any stage.
    pub load_failure: Option<Failure>,
    /// What its stage worker makes of any step.
    pub step_failure: Option<Failure>,
    /// Its prober has yet to measure any bandwidth.
    pub unmeasured: bool,
}

fn id(node: usize) -> NodeId {
    NodeId::from_key([node as u8; 32])
}

fn index(id: NodeId) -> usize {
    id.key()[0].into()
}

impl Lab {
    /// A settled cluster of nodes named "0", "1" and so on, with this much memory.
    pub fn new(memory_mib: &[u64]) -> Self {
        let node = |mib: &u64| Node { memory_bytes: mib * MIB, ..Default::default() };
        let nodes = memory_mib.iter().map(node).collect();
        let (links, wire) = Default::default();
        // Late enough that a node's start can be moved back.
        let now = Duration::from_secs(60);
        let mut lab = Self { now, nodes, links, wire, counter: 0, kv_bytes_per_token: 256 };
        (0..memory_mib.len()).for_each(|node| lab.start(node));
        lab.run(5);
        lab
    }

    pub fn start(&mut self, node: usize) {
        self.counter += 1;
        let Node { memory_bytes, ref stored, .. } = self.nodes[node];
        let (name, incarnation) = (node.to_string(), self.counter);
        let card = NodeCard { name, memory_bytes, incarnation, ..Default::default() };
        let listen_for = Duration::from_secs(1);
        let config = MemberConfig { id: id(node), card, stored: stored.clone(), listen_for };
        self.nodes[node].member = Some(Member::new(config));
        self.nodes[node].started = self.now;
        self.set_reach(node, true);
    }

    pub fn kill(&mut self, node: usize) {
        self.nodes[node].member = None;
        self.nodes[node].stages.clear();
        self.set_reach(node, false);
    }

    /// Makes or breaks all of a node's links.
    pub fn set_reach(&mut self, node: usize, up: bool) {
        (0..self.nodes.len()).for_each(|peer| self.set_link(node, peer, up));
    }

    pub fn set_link(&mut self, a: usize, b: usize, up: bool) {
        let up = up && a != b && [a, b].iter().all(|&node| self.nodes[node].member.is_some());
        self.counter += 1;
        for (near, far) in [(a, b), (b, a)] {
            self.wire.retain(|&(from, to, _)| from == to || (from, to) != (near, far));
            self.links.remove(&(near, far));
            self.links.extend(up.then_some(((near, far), self.counter)));
            let own = self.links.range((near, 0)..(near + 1, 0));
            let serials: BTreeMap<_, _> =
                own.map(|(&(_, peer), &serial)| (id(peer), serial)).collect();
            self.probe(near);
            self.drive(near, |member, now| member.handle_links(&serials, now));
        }
    }

    /// Has a node's prober report on its links.
    pub fn probe(&mut self, node: usize) {
        let report = |(&(_, peer), _)| LinkReport {
            peer: Some(id(peer)),
            round_trip_us: 300.0,
            bytes_per_second: if self.nodes[node].unmeasured { 0.0 } else { 1e8 },
            ..Default::default()
        };
        let reports = self.links.range((node, 0)..(node + 1, 0)).map(report).collect();
        self.drive(node, |member, _| member.handle_link_reports(reports));
    }

    /// Moves a node's clock on, as if its thread had been held up for that long.
    pub fn hold_up(&mut self, node: usize, seconds: u64) {
        self.nodes[node].started -= Duration::from_secs(seconds);
        self.drive(node, Member::handle_time);
    }

    /// Has a node's stage worker drop all that it holds.
    pub fn drop_stages(&mut self, node: usize) {
        self.nodes[node].stages.clear();
        self.drive(node, |member, now| member.handle_stage_reports(Vec::new(), now));
    }

    pub fn run(&mut self, seconds: u64) {
        let end = self.now + Duration::from_secs(seconds);
        while self.now < end {
            self.tick();
        }
    }

    /// Whom each running node follows.
    pub fn coordinators(&self) -> Vec<Option<usize>> {
        let members = self.nodes.iter().filter_map(|node| node.member.as_ref());
        members.map(|member| member.view()?.coordinator.map(index)).collect()
    }

    /// Makes an admin call on a node, and runs until its final answer.
    pub fn call(&mut self, node: usize, request: Request) -> Result<Reply, Failure> {
        let call = self.begin_call(node, request);
        self.finish_call(node, call)
    }

    pub fn begin_call(&mut self, node: usize, request: Request) -> u64 {
        self.counter += 1;
        let call = self.counter;
        self.drive(node, |member, now| member.handle_call(call, request, now));
        call
    }

    pub fn finish_call(&mut self, node: usize, call: u64) -> Result<Reply, Failure> {
        for _ in 0..1000 {
            match self.nodes[node].answers.remove(&call) {
                None | Some(Reply::Progress(_)) => self.tick(),
                Some(Reply::Failure(failure)) => return Err(failure),
                Some(reply) => return Ok(reply),
            }
        }
        panic!("the call was never answered");
    }

    pub fn load(
        &mut self,
        node: usize,
        name: &str,
        options: LoadOptions,
    ) -> Result<Model, Failure> {
        let Reply::Model(model) = self.call(node, load_request(name, options))? else { panic!() };
        Ok(model)
    }

    pub fn status(&mut self, node: usize) -> StatusResponse {
        let reply = self.call(node, Request::Status(StatusRequest {}));
        let Ok(Reply::Status(status)) = reply else { panic!("{reply:?}") };
        status
    }

    /// Has a node's gateway ask model "m" for tokens.
    pub fn submit(&mut self, node: usize, max_tokens: u32) {
        self.counter += 1;
        let submit = Submit {
            request: self.counter,
            model: "m".into(),
            header_digest: DIGEST.into(),
            prompt: vec![1, 2, 3],
            sampling: Some(Sampling { top_p: 1.0, repeat_penalty: 1.0, ..Default::default() }),
            max_tokens,
            ..Default::default()
        };
        let view = self.nodes[node].member.as_ref().unwrap().view().unwrap();
        self.send(node, view.coordinator.unwrap(), submit.into());
    }

    fn tick(&mut self) {
        self.now += TICK;
        for (from, to, message) in std::mem::take(&mut self.wire) {
            match message {
                Message::Data(body) => self.deliver(from, to, *body),
                Message::Gossip(it) => {
                    self.drive(to, |member, now| member.handle_gossip(id(from), it, now))
                }
            }
        }
        (0..self.nodes.len()).for_each(|node| self.drive(node, Member::handle_time));
    }

    fn drive(&mut self, node: usize, input: impl FnOnce(&mut Member, Duration)) {
        let Node { member: Some(member), started, .. } = &mut self.nodes[node] else { return };
        input(member, self.now - *started);
        let actions: Vec<_> = std::iter::from_fn(|| member.poll_action()).collect();
        for action in actions {
            match action {
                Action::Send { to, body } => self.send(node, to, body),
                Action::Gossip(gossip) => {
                    for &(_, peer) in self.links.keys().filter(|(near, _)| *near == node) {
                        self.wire.push_back((node, peer, Message::Gossip(gossip.clone())));
                    }
                }
                Action::Store(state) => self.nodes[node].stored = state,
                Action::Answer { id, reply } => drop(self.nodes[node].answers.insert(id, reply)),
            }
        }
    }

    fn send(&mut self, from: usize, to: NodeId, body: Body) {
        if from == index(to) || self.links.contains_key(&(from, index(to))) {
            self.wire.push_back((from, index(to), Message::Data(Box::new(body))));
        }
    }

    fn deliver(&mut self, from: usize, to: usize, body: Body) {
        match body {
            _ if self.nodes[to].member.is_none() => {}
            Body::Survey(survey) => {
                self.send(to, id(from), surveyed(survey, self.kv_bytes_per_token).into());
            }
            Body::Assign(assign) => self.assign(to, assign),
            Body::Step(step) => self.step(to, step),
            Body::Generated(generated) => self.nodes[to].events.extend(generated.event),
            body => self.drive(to, |member, now| member.handle_message(id(from), body, now)),
        }
    }

    fn assign(&mut self, node: usize, Assign { model, epoch, plan }: Assign) {
        let Node { stages, load_failure, .. } = &mut self.nodes[node];
        if stages.get(&model).is_some_and(|held| held.epoch > epoch) {
            return;
        }
        stages.remove(&model);
        if plan.is_some() {
            let ready = stage_report::State::Ready(stage_report::Ready {});
            let state = Some(load_failure.clone().map_or(ready, stage_report::State::Failed));
            stages.insert(model.clone(), StageReport { model, epoch, plan, state });
        }
        let reports = stages.values().cloned().collect();
        self.drive(node, |member, now| member.handle_stage_reports(reports, now));
    }

    fn step(&mut self, node: usize, step: Step) {
        let held = self.nodes[node].stages.values().find(|held| held.epoch == step.epoch);
        let Some(plan) = held.and_then(|held| held.plan.as_ref()) else { return };
        let nodes = plan.stages.iter().filter_map(|stage| stage.node);
        if let Some(next) = nodes.skip_while(|&it| it != id(node)).nth(1) {
            return self.send(node, next, step.into());
        }
        let drawn =
            |draw: bool| SpanResult { scored: Vec::new(), drawn: draw.then(Token::default) };
        let spans = step.spans.iter().map(|span| drawn(span.draw)).collect();
        let failure = self.nodes[node].step_failure.clone();
        let result = StepResult { epoch: step.epoch, id: step.id, spans, failure, accounts: None };
        self.send(node, step.epoch.unwrap().coordinator.unwrap(), result.into());
    }
}

pub fn load_request(name: &str, options: LoadOptions) -> Request {
    let source = ModelSource { place: Some(Place::Path("/m.gguf".into())), ..Default::default() };
    Request::Load(LoadRequest { name: name.into(), source: Some(source), options: Some(options) })
}

fn surveyed(survey: Survey, kv_bytes_per_token: u64) -> Surveyed {
    let layer = LayerCosts {
        weight_bytes: LAYER_BYTES,
        kv_bytes_per_token,
        decode_us: 1000.0,
        prefill_us: 50.0,
        may_cut_before: true,
        ..Default::default()
    };
    let costs = ModelCosts {
        source: survey.source,
        header_digest: DIGEST.into(),
        trained_context: 2048,
        vocabulary_size: 100,
        layers: vec![layer; 8],
        head_us: 500.0,
        cut_bytes_per_token: 4096,
        ..Default::default()
    };
    Surveyed { id: survey.id, outcome: Some(Outcome::Costs(costs)) }
}
