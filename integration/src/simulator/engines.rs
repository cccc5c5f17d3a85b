//! Drives the engines of one node's models, as their threads do in a real node.
//!
//! An input waits a moment before its engine takes it. The leader therefore decides on reports that may be
//! out of date, as it does when the two run at once.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use covey_core::engine::{Command, EngineRoutes, Event, EventQueue, ModelEngine, Output};
use covey_proto::{Body, NodeId};

use super::{
    id, index,
    wire::{self, Wire},
};

/// How long an input waits for its engine.
const QUEUE_TIME: Duration = Duration::from_millis(1);

/// The engines of one process.
pub struct Engines {
    node: usize,
    routes: EngineRoutes,
    /// By model. An engine whose schedulers have all stopped is kept, and does nothing.
    engines: BTreeMap<String, ModelEngine>,
    /// The inputs that wait, each with its model.
    inputs: VecDeque<(String, Input)>,
    events: EventQueue,
    has_urgent_event: bool,
}

#[expect(clippy::large_enum_variant, reason = "nearly every input is a message")]
enum Input {
    Message(NodeId, Body),
    Command(Command),
}

impl Engines {
    pub fn new(node: usize) -> Self {
        Self {
            node,
            routes: EngineRoutes::default(),
            engines: BTreeMap::new(),
            inputs: VecDeque::new(),
            events: EventQueue::default(),
            has_urgent_event: false,
        }
    }

    /// Queues a command of the leader.
    pub fn command(&mut self, command: Command, wire: &mut Wire) {
        self.routes.apply(&command);
        let model = command.pipeline.model.clone();
        self.engines.entry(model.clone()).or_default();
        self.queue(model, Input::Command(command), wire);
    }

    /// Queues a message for its engine, or gives it back for the member.
    pub fn deliver(&mut self, from: NodeId, body: Body, wire: &mut Wire) -> Option<Body> {
        if matches!(body, Body::Cancel(_)) {
            for model in self.engines.keys().cloned().collect::<Vec<_>>() {
                self.queue(model, Input::Message(from, body.clone()), wire);
            }
            return None;
        }
        let Some(model) = self.routes.model_for(&body) else { return Some(body) };
        self.queue(model.to_owned(), Input::Message(from, body), wire);
        None
    }

    /// Has the oldest input's engine take it.
    pub fn take_input(&mut self, wire: &mut Wire, now: Duration) {
        let Some((model, input)) = self.inputs.pop_front() else { return };
        self.drive(&model, wire, now, |engine| match input {
            Input::Message(from, body) => engine.handle_message(from, body, now),
            Input::Command(command) => engine.handle_command(command, now),
        });
    }

    /// Lets time pass for every engine.
    pub fn tick(&mut self, wire: &mut Wire, now: Duration) {
        for model in self.engines.keys().cloned().collect::<Vec<_>>() {
            self.drive(&model, wire, now, |engine| engine.handle_time(now));
        }
    }

    /// Takes the oldest event that the leader has not had.
    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop()
    }

    /// Whether an event has come since the last call that the leader must act on at once.
    pub fn take_alarm(&mut self) -> bool {
        std::mem::take(&mut self.has_urgent_event)
    }

    fn queue(&mut self, model: String, input: Input, wire: &mut Wire) {
        self.inputs.push_back((model, input));
        wire.after(QUEUE_TIME, self.node, wire::Event::EngineInput);
    }

    fn drive(
        &mut self,
        model: &str,
        wire: &mut Wire,
        now: Duration,
        input: impl FnOnce(&mut ModelEngine),
    ) {
        let Some(engine) = self.engines.get_mut(model) else { return };
        let links = wire.known[self.node].iter().map(|(&peer, &serial)| (id(peer), serial));
        engine.handle_links(&links.collect(), now);
        input(engine);
        while let Some(output) = engine.poll_output() {
            match output {
                Output::Send { to, body } => wire.send(self.node, index(to), body),
                Output::Event(event) => {
                    self.has_urgent_event |= event.is_urgent();
                    self.events.push(event);
                }
            }
        }
    }
}
