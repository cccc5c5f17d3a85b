//! All that one node decides about the cluster, with no I/O and no clock.
//!
//! A driver feeds a [`Member`] messages and the time through `handle_*`, and then carries out what
//! [`Member::poll_action`] gives. The coordinator actor is one such driver, and the simulator is another.
//!
//! - `leadership`: becomes the leader, steps down, and transfers leadership.
//! - `storage`: what the node writes to its disk, and when it tries again.

mod leadership;
mod storage;

use std::{collections::BTreeMap, mem::discriminant, time::Duration};

use covey_proto::{
    Body, NodeId,
    peer::{
        ClusterView, Connection, Gossip, Heartbeat, IncompatiblePeer, LinkReport, NodeInfo,
        PrefetchReport, Presence, StageReport, StoredState, admin_call::Request, gossip,
    },
};

use self::{leadership::Transfers, storage::Storage};
use crate::{
    action::{Action, Outbox},
    catalog::Catalog,
    catalog_acks::CatalogAcks,
    election::Election,
    engine::{Event, EventKind},
    leader::{ClusterState, Leader},
    membership::{HEARTBEAT_PERIOD, Members},
    partition::PartitionTracker,
    relay::{Contact, Relay},
};

/// How often a driver lets time pass. Inputs are acted on at once, so ticks only serve timeouts.
pub const TICK: Duration = Duration::from_millis(250);

/// How often a node repeats its catalog to peers that have another.
const CATALOG_PERIOD: Duration = Duration::from_millis(500);

/// A gap between ticks of this length means that this node was held up, by its disk or by sleep.
const HELD_UP_GAP: Duration = Duration::from_secs(1);

/// What a node starts from.
#[derive(Clone, Debug)]
pub struct MemberConfig {
    /// The node's id.
    pub id: NodeId,
    /// What the node tells the others about itself.
    pub info: NodeInfo,
    /// The term and catalog from the node's last run.
    pub stored: StoredState,
    /// How long the node listens for a leader before it may claim a term.
    pub listen_for: Duration,
}

/// A peer that speaks another version of the protocol.
#[derive(Clone, Debug)]
pub struct VersionConflict {
    /// The peer, as status shows it.
    pub peer: IncompatiblePeer,
    /// Whether the peer's side of the cluster is the one that goes on. This node then elects nobody.
    pub peer_prevails: bool,
}

/// One node's membership, election and catalog, and its work as the leader while it leads.
pub struct Member {
    members: Members,
    election: Election,
    partition: PartitionTracker,
    transfers: Transfers,
    catalog: Catalog,
    relay: Relay,
    catalog_acks: CatalogAcks,
    leader: Option<Leader>,
    /// The last view that a leader sent.
    view: ClusterView,
    /// The last heartbeat sent, with the reports that have come since.
    heartbeat: Heartbeat,
    heartbeat_due: Duration,
    catalog_due: Duration,
    last_tick: Duration,
    /// Why this node must not lead, if nodes of another version outnumber its side.
    outnumbered: Option<String>,
    storage: Storage,
    out: Outbox,
}

impl Member {
    /// A node at time zero.
    pub fn new(config: MemberConfig) -> Self {
        let MemberConfig { id, info, stored, listen_for } = config;
        let mut catalog = Catalog::default();
        catalog.merge(stored.catalog.clone().unwrap_or_default());
        let storage = Storage::new(&stored, &catalog);
        let presence = if stored.is_paused { Presence::Paused } else { Presence::Active };
        let heartbeat = Heartbeat {
            info: Some(info),
            presence: presence.into(),
            store: Some(storage.report()),
            ..Heartbeat::default()
        };
        Self {
            members: Members::new(id, &stored.nodes),
            election: Election::new(id, stored.term, listen_for),
            partition: PartitionTracker::default(),
            transfers: Transfers::default(),
            outnumbered: None,
            storage,
            catalog,
            relay: Relay::default(),
            catalog_acks: CatalogAcks::default(),
            leader: None,
            view: ClusterView::default(),
            heartbeat,
            heartbeat_due: Duration::ZERO,
            catalog_due: Duration::ZERO,
            last_tick: Duration::ZERO,
            out: Outbox::default(),
        }
    }

    /// The next thing to do.
    pub fn poll_action(&mut self) -> Option<Action> {
        self.out.pop()
    }

    /// The models that this node's gateway may offer. It is `None` while the node has no leader.
    pub fn view(&self) -> Option<&ClusterView> {
        (self.has_current_view() || self.is_between_leaders()).then_some(&self.view)
    }

    /// Why this node has no leader. The text is empty if the node cannot tell.
    pub fn isolation(&self, now: Duration) -> String {
        let me = self.members.me();
        let vouched = self.members.election_states(now).find_map(|(peer, state)| {
            Some((peer, state.coordinator.filter(|&node| !self.members.is_ready(node, now))?))
        });
        let cut_off = vouched.map(|(peer, coordinator)| {
            let names = self.members.names(now);
            let name = |node| names.get(&node).cloned().unwrap_or_else(|| node.to_string());
            let me = name(me);
            let peer = name(peer);
            let coordinator = name(coordinator);
            format!(
                "the link from {me} to the coordinator {coordinator} is down, though {peer} reaches \
                 both; let UDP through on both ports between {me} and {coordinator}"
            )
        });
        self.outnumbered.clone().or(cut_off).unwrap_or_default()
    }

    /// Takes the time since 1970, by which the loads of nodes that were apart are put in order.
    pub fn handle_wall_clock(&mut self, unix_time: Duration) {
        self.catalog.set_clock(unix_time);
    }

    /// Takes the user's word on whether this node takes work.
    pub fn handle_presence(&mut self, presence: Presence, now: Duration) {
        self.heartbeat.set_presence(presence);
        self.storage.handle_presence(presence);
        self.announce(now);
    }

    /// Takes the peers that cannot be linked because they speak another version of the protocol.
    pub fn handle_version_conflicts(&mut self, conflicts: Vec<VersionConflict>, now: Duration) {
        let prevailing = conflicts.iter().find(|conflict| conflict.peer_prevails);
        self.outnumbered = prevailing.map(|VersionConflict { peer, .. }| {
            format!(
                "this node is incompatible with {}, which runs {}; run the same release on every node",
                peer.name, peer.version
            )
        });
        self.heartbeat.incompatible_peers =
            conflicts.into_iter().map(|conflict| conflict.peer).collect();
        self.announce(now);
    }

    /// Takes how far this node's spare copies have come. Progress waits for the next heartbeat.
    pub fn handle_prefetch_reports(&mut self, reports: Vec<PrefetchReport>, now: Duration) {
        let essence =
            |report: &PrefetchReport| (report.id, report.state.as_ref().map(discriminant));
        let is_news =
            !reports.iter().map(essence).eq(self.heartbeat.prefetches.iter().map(essence));
        self.heartbeat.prefetches = reports;
        if is_news {
            self.announce(now);
        }
    }

    /// Takes the outcome of an [`Action::Store`]. A failure's text continues a sentence that begins with the
    /// node's name, and the write is tried again.
    pub fn handle_stored(&mut self, outcome: Result<(), String>, now: Duration) {
        self.storage.handle_outcome(outcome, now);
        let report = Some(self.storage.report());
        if self.heartbeat.store != report {
            self.heartbeat.store = report;
            self.announce(now);
        }
    }

    /// Sends a heartbeat now, since it has news.
    fn announce(&mut self, now: Duration) {
        self.heartbeat_due = now;
        self.handle_time(now);
    }

    /// Takes another node's gossip.
    pub fn handle_gossip(&mut self, from: NodeId, gossip: Gossip, now: Duration) {
        let is_news = match gossip.body {
            Some(gossip::Body::Heartbeat(beat)) => self.members.handle_heartbeat(from, beat, now),
            Some(gossip::Body::Catalog(catalog)) => {
                self.catalog.merge(catalog);
                true
            }
            None => false,
        };
        // Most heartbeats can wait for the next tick, whose work grows with the cluster.
        if is_news {
            self.handle_time(now);
        }
    }

    /// Takes the mesh's data connections, each with its serial.
    pub fn handle_links(&mut self, serials: &BTreeMap<NodeId, u64>, now: Duration) {
        self.members.handle_links(serials, now);
        let connection = |(peer, serial)| Connection { peer: Some(peer), serial };
        self.heartbeat.connections = self.members.links().map(connection).collect();
        self.announce(now);
    }

    /// Takes the prober's measurements, for the next heartbeat.
    pub fn handle_link_reports(&mut self, reports: Vec<LinkReport>) {
        self.heartbeat.links = reports;
    }

    /// Takes what this node's stage worker holds. Progress waits for the next heartbeat, and any
    /// other news goes out at once.
    pub fn handle_stage_reports(&mut self, reports: Vec<StageReport>, now: Duration) {
        let essence =
            |report: &StageReport| (report.epoch, report.state.as_ref().map(discriminant));
        if !reports.iter().map(essence).eq(self.heartbeat.stages.iter().map(essence)) {
            self.heartbeat_due = now;
        }
        self.heartbeat.stages = reports;
        self.handle_time(now);
    }

    /// Takes an admin call made on this node. Its answers come as [`Action::Answer`] with `id`.
    pub fn handle_call(&mut self, id: u64, request: Request, now: Duration) {
        self.relay.handle_call(id, request, now);
        self.handle_time(now);
    }

    /// Takes an event of one of this node's engines. Give it all that wait before any other input, so that
    /// the leader decides on the latest figures.
    pub fn handle_engine_event(&mut self, event: Event, now: Duration) {
        let is_urgent = event.is_urgent();
        match (event, &mut self.leader) {
            (Event { kind: EventKind::Answered, .. }, _) => self.partition.record_answer(),
            (Event { epoch, kind: EventKind::HandedOver(cache) }, _) => {
                self.transfers.handle_cache(epoch, cache);
            }
            (event, Some(leader)) => leader.handle_event(event),
            (_, None) => {}
        }
        if is_urgent {
            self.handle_time(now);
        }
    }

    /// Takes a message for the coordinator that no engine has taken.
    pub fn handle_message(&mut self, from: NodeId, body: Body, now: Duration) {
        let out = &mut self.out;
        match (body, &mut self.leader) {
            // A refusal changes nothing, so a flood of them skips the work below.
            (Body::Submit(submit), Some(leader)) => return leader.refuse(from, &submit, out),
            (Body::StepResult(result), Some(leader)) => leader.handle_probe_result(result, out),
            (Body::ProfileReply(reply), Some(leader)) => leader.handle_profile_reply(from, &reply),
            (Body::AdminCall(call), Some(leader)) => {
                let cluster = ClusterState::new(&self.members, self.election.state().term, now);
                self.catalog_acks.handle_call(from, &call);
                leader.handle_call(from, call, &cluster, &mut self.catalog, out);
            }
            (Body::AdminReply(reply), _) => self.relay.handle_reply(from, reply, out),
            (Body::ClusterView(view), _) if self.election.state().coordinator == Some(from) => {
                self.view = view;
            }
            (Body::LeadershipTransfer(transfer), _) => {
                self.transfers.handle_offer(from, transfer, now);
            }
            // This was meant for a leader that has stepped down. Its sender will hear of that, and
            // send it to the next.
            _ => {}
        }
        self.handle_time(now);
    }

    /// Lets time pass. Call it every [`TICK`].
    pub fn handle_time(&mut self, now: Duration) {
        let gap = now.saturating_sub(std::mem::replace(&mut self.last_tick, now));
        if gap >= HELD_UP_GAP {
            self.members.handle_pause(gap, now);
        }
        self.members.forget(&self.view.forgotten, now);
        self.elect(now);
        self.store(now);
        self.gossip(now);
        if self.leader.is_some() {
            self.lead(now);
            self.store(now);
            self.gossip(now);
        }
        self.finish_transfer(now);
        let contact = self.contact().ok_or_else(|| self.isolation(now));
        self.relay.advance(contact, now, &mut self.out);
    }

    fn store(&mut self, now: Duration) {
        let term = self.election.state().term;
        let digest = self.storage.catalog_digest().clone();
        if let Some(state) = self.storage.poll(term, &self.catalog, self.members.known(now), now) {
            self.out.push(Action::Store(state));
        }
        if *self.storage.catalog_digest() != digest {
            self.catalog_due = Duration::ZERO;
            self.heartbeat_due = Duration::ZERO;
        }
    }

    fn gossip(&mut self, now: Duration) {
        let me = self.members.me();
        let state = self.election.state();
        let digest = self.storage.catalog_digest();
        let mut publish = |body| self.out.push(Action::Gossip(Gossip { body: Some(body) }));
        if now >= self.heartbeat_due || self.heartbeat.election != Some(state) {
            self.heartbeat_due = now + HEARTBEAT_PERIOD;
            self.heartbeat.sequence += 1;
            self.heartbeat.election = Some(state);
            self.heartbeat.catalog_digest = digest.clone();
            self.members.handle_heartbeat(me, self.heartbeat.clone(), now);
            publish(gossip::Body::Heartbeat(self.heartbeat.clone()));
        }
        let differs = |(node, beat): (NodeId, &Heartbeat)| {
            node != me && beat.catalog_digest != digest && self.members.is_heard(node, now)
        };
        if now >= self.catalog_due && self.members.all().any(differs) {
            self.catalog_due = now + CATALOG_PERIOD;
            publish(gossip::Body::Catalog(self.catalog.to_message()));
        }
    }

    /// The route to the leader, if there is one.
    fn contact(&self) -> Option<Contact> {
        let view = self.view()?;
        let node = view.coordinator?;
        let serial = self.members.serial(self.members.me(), node)?;
        Some(Contact { node, term: view.term, serial })
    }
}
