//! One machine: what lasts on its disk, and the state machines of its process.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, ensure};
use covey_core::{Action, Member, MemberConfig};
use covey_gateway::tracker::{self, SequenceId, SequenceTracker, Update, Upstream};
use covey_proto::{
    Failure,
    peer::{NodeInfo, StoredState, admin_reply::Reply},
};

use super::{Stage, engines::Engines, id, index, wire::Wire};

const LISTEN_FOR: Duration = Duration::from_millis(1500);

/// The Unix time at which virtual time begins.
const START_OF_TIME: Duration = Duration::from_secs(1_800_000_000);

/// One machine.
#[derive(Default)]
pub struct Host {
    pub(super) memory_bytes: u64,
    pub(super) process: Option<Process>,
    pub(super) stored: StoredState,
    pub(super) answers: BTreeMap<u64, Reply>,
    /// The streams of its clients, which end with its process.
    pub streams: BTreeMap<SequenceId, Stream>,
    /// The messages that its coordinator has sent to other nodes, counting gossip once.
    pub sent: u64,
    /// If this is set, every load on the machine fails with it.
    pub load_failure: Option<Failure>,
    /// Whether its stage worker never finishes a load.
    pub hangs: bool,
    /// If this is set, every step on the machine fails with it.
    pub step_failure: Option<Failure>,
    /// Whether its prober has yet to measure any bandwidth.
    pub unmeasured: bool,
    /// Whether nothing can be written to its data folder.
    pub is_disk_full: bool,
    /// Whether its wall clock shows 1970 for ever.
    pub(super) has_stopped_clock: bool,
}

/// The state machines of one run of a node. They end when it is killed.
pub struct Process {
    pub member: Member,
    pub engines: Engines,
    pub tracker: SequenceTracker,
    pub stage: Stage,
    started: Duration,
    /// How far the process's clock has been moved on.
    pub skew: Duration,
    pub frozen_until: Duration,
}

/// What one client has been told.
#[derive(Debug, Default)]
pub struct Stream {
    pub(super) expected: Vec<u32>,
    /// Whether a scheduler has taken the request.
    pub is_accepted: bool,
    /// How many tokens have come, each of them the right one.
    pub received: usize,
    /// How many of its prompt's tokens the prefix cache had, once it has finished.
    pub cached_tokens: u32,
    /// How the stream ended, once it has.
    pub end: Option<Result<(), String>>,
}

impl Host {
    /// The machine's stage worker, while its process runs.
    pub fn stage(&self) -> Option<&Stage> {
        self.process.as_ref().map(|process| &process.stage)
    }

    pub(super) fn start(&mut self, node: usize, wire: &mut Wire) {
        let info = NodeInfo {
            name: node.to_string(),
            memory_bytes: self.memory_bytes,
            incarnation: wire.fresh(),
            ..NodeInfo::default()
        };
        let stored = self.stored.clone();
        self.process = Some(Process {
            member: Member::new(MemberConfig {
                id: id(node),
                info,
                stored,
                listen_for: LISTEN_FOR,
            }),
            engines: Engines::new(node),
            tracker: SequenceTracker::default(),
            stage: Stage::new(id(node)),
            started: wire.now,
            skew: Duration::ZERO,
            frozen_until: Duration::ZERO,
        });
    }

    /// Gives the process an input with the time on its own clock, and carries out what follows.
    pub(super) fn drive(
        &mut self,
        node: usize,
        wire: &mut Wire,
        input: impl FnOnce(&mut Process, Duration),
    ) -> Result<()> {
        let Some(process) = &mut self.process else { return Ok(()) };
        let now = process.now(wire);
        if !self.has_stopped_clock {
            process.member.handle_wall_clock(START_OF_TIME + wire.now);
        }
        while let Some(event) = process.engines.poll_event() {
            process.member.handle_engine_event(event, now);
        }
        input(process, now);
        process.follow_view(node, wire, now, !self.streams.is_empty());
        while let Some(action) = process.member.poll_action() {
            match action {
                Action::Send { to, body } => {
                    self.sent += u64::from(index(to) != node);
                    wire.send(node, index(to), body);
                }
                Action::Gossip(gossip) => {
                    self.sent += 1;
                    wire.publish(node, gossip);
                }
                Action::Store(_) if self.is_disk_full => {
                    process.member.handle_stored(Err("has a full disk".into()), now);
                }
                Action::Store(state) => {
                    ensure!(state.term >= self.stored.term, "node {node} went back a term");
                    self.stored = state;
                    process.member.handle_stored(Ok(()), now);
                }
                Action::Engine(command) => process.engines.command(command, wire),
                Action::Answer { id, reply } => drop(self.answers.insert(id, reply)),
            }
        }
        while let Some(action) = process.tracker.poll() {
            match action {
                tracker::Action::Send(to, body) => wire.send(node, index(to), body),
                tracker::Action::Notify(id, update) => {
                    self.streams.entry(id).or_default().hear(update)?
                }
            }
        }
        Ok(())
    }
}

impl Process {
    /// The time on this process's own clock.
    pub fn now(&self, wire: &Wire) -> Duration {
        wire.now - self.started + self.skew
    }

    fn follow_view(&mut self, node: usize, wire: &Wire, now: Duration, has_clients: bool) {
        let view = self.member.view();
        let upstream = view.and_then(|view| {
            let coordinator = view.coordinator?;
            let link = wire.known[node].get(&index(coordinator)).copied();
            let is_reachable = link.is_some() || coordinator == id(node);
            is_reachable.then_some(Upstream { coordinator, term: view.term, link })
        });
        self.tracker.handle_upstream(upstream, now);
        self.tracker.handle_isolation(
            &if view.is_none() && has_clients { self.member.isolation(now) } else { String::new() },
            now,
        );
        self.tracker.handle_time(now, |name| {
            view?.models.iter().find(|model| model.name == name).map(|model| model.state())
        });
    }
}

impl Stream {
    fn hear(&mut self, update: Update) -> Result<()> {
        ensure!(self.end.is_none(), "a stream went on after its end");
        match update {
            Update::Accepted => {
                ensure!(!std::mem::replace(&mut self.is_accepted, true), "it was accepted twice");
            }
            Update::Tokens(tokens) => {
                for token in tokens {
                    let at = self.received;
                    ensure!(self.expected.get(at) == Some(&token.id), "token {at} is wrong");
                    self.received += 1;
                }
            }
            Update::Finished(finished) => {
                let wanted = self.expected.len();
                ensure!(
                    self.received == wanted,
                    "a stream was shortened to {} of {wanted} tokens",
                    self.received
                );
                self.cached_tokens = finished.cached_tokens;
                self.end = Some(Ok(()));
            }
            Update::Failed(error) => {
                // Every request fits the context that the model was loaded with.
                ensure!(!error.is_context_exceeded(), "a stream was shortened: {error}");
                self.end = Some(Err(error.to_string()));
            }
        }
        Ok(())
    }
}
