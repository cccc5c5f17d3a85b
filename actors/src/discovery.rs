//! The control plane: multicast discovery, and gossip among proven peers.
//!
//! Discovery grants nothing. A sighting only gives the mesh an address to dial, and a node is let
//! onto the swarm only while the mesh has a link to it.
//!
//! - `swarm`: libp2p's settings, and its names for nodes and addresses.

pub(crate) mod swarm;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::SocketAddr,
    pin::Pin,
    task::{self, Poll},
    time::{Duration, Instant},
};

use actix::{Actor, ActorFuture, Addr, AsyncContext, Context, Handler, Message};
use covey_proto::{NodeId, peer::Gossip};
use futures::StreamExt;
use libp2p::{
    PeerId, Swarm,
    gossipsub::{self, PublishError},
    mdns,
    swarm::{SwarmEvent, dial_opts::DialOpts},
};
use prost::Message as _;
use tokio::sync::{broadcast, watch};

use crate::{
    mesh::{
        Path, endpoint,
        routes::{Latest, follow},
    },
    trust::Identity,
};
use swarm::{Behaviour, BehaviourEvent};

/// Sightings beyond this many are ignored until some expire.
pub(crate) const MAX_SIGHTINGS: usize = 512;

/// The far end lets a node in a moment after their link is up, so a first dial can be too early.
const FIRST_REDIAL: Duration = Duration::from_millis(20);
const LAST_REDIAL: Duration = Duration::from_secs(1);

/// A linked peer that is off the swarm for this long is reported.
const PATIENCE: Duration = Duration::from_secs(5);

/// How many of the swarm's events are handled before the mailbox gets a turn.
const EVENTS_PER_TURN: usize = 64;

/// Gossip, and the node that signed it. It may have come by way of other members.
#[derive(Clone, Debug, Message)]
#[rtype(result = "()")]
pub struct Heard {
    /// The author, which is never this node.
    pub from: NodeId,
    /// What it said.
    pub gossip: Gossip,
}

/// The nodes that multicast shows, each with the address of its data port.
pub(crate) type Sightings = BTreeSet<(NodeId, SocketAddr)>;

#[derive(Message)]
#[rtype(result = "()")]
pub(crate) struct Publish(pub Gossip);

#[derive(Clone)]
pub(crate) struct DiscoveryConfig {
    pub identity: Identity,
    pub mdns: bool,
    pub paths: watch::Receiver<BTreeMap<NodeId, Path>>,
    pub sightings: watch::Sender<Sightings>,
    pub heard: broadcast::Sender<Heard>,
}

pub(crate) struct Discovery {
    swarm: Swarm<Behaviour>,
    peers: BTreeMap<PeerId, Peer>,
    is_check_set: bool,
    has_warned_of_size: bool,
    sightings: watch::Sender<Sightings>,
    heard: broadcast::Sender<Heard>,
}

/// A node that the mesh has a link to.
struct Peer {
    node: NodeId,
    path: Path,
    /// When it was last seen on the swarm, or else linked.
    present_at: Instant,
    has_been_reported: bool,
}

impl Discovery {
    /// Opens the control port and starts the actor on this thread.
    pub fn launch(config: DiscoveryConfig, listen: SocketAddr) -> io::Result<Addr<Self>> {
        let discovery = Self {
            swarm: swarm::open(&config.identity, listen, config.mdns)?,
            peers: BTreeMap::new(),
            is_check_set: false,
            has_warned_of_size: false,
            sightings: config.sightings,
            heard: config.heard,
        };
        let address = discovery.start();
        follow(config.paths, address.clone().recipient());
        Ok(address)
    }

    /// Dials the linked peers that are off the swarm, and looks again soon if there are any. Only
    /// the link's dialler does so: the network is known to let it through.
    fn check(&mut self, ctx: &mut Context<Self>) {
        let mut pause = None;
        for (&id, peer) in &mut self.peers {
            let Some(control) = endpoint::control_address(peer.path.address) else { continue };
            if self.swarm.is_connected(&id) {
                continue;
            }
            let absent = peer.present_at.elapsed();
            pause = Some(absent.clamp(FIRST_REDIAL, pause.unwrap_or(LAST_REDIAL)));
            if peer.path.dialled {
                let dial = DialOpts::peer_id(id).addresses(vec![swarm::multiaddr(control)]);
                // This fails while an earlier dial is under way.
                self.swarm.dial(dial.build()).ok();
            }
            if absent >= PATIENCE && !std::mem::replace(&mut peer.has_been_reported, true) {
                tracing::warn!(
                    "node {} is linked, but cannot join until its control plane at {control} \
                     connects; on both nodes, let UDP in on the port above --listen too",
                    peer.node
                );
            }
        }
        if let Some(pause) = pause {
            self.check_after(pause, ctx);
        }
    }

    fn check_after(&mut self, pause: Duration, ctx: &mut Context<Self>) {
        if !std::mem::replace(&mut self.is_check_set, true) {
            ctx.run_later(pause, |discovery, ctx| {
                discovery.is_check_set = false;
                discovery.check(ctx);
            });
        }
    }

    fn handle_event(&mut self, event: SwarmEvent<BehaviourEvent>, ctx: &mut Context<Self>) {
        match event {
            SwarmEvent::Behaviour(BehaviourEvent::Gossip(gossipsub::Event::Message {
                message,
                ..
            })) => self.hear(message),
            SwarmEvent::Behaviour(BehaviourEvent::Mdns(event)) => self.sight(event),
            SwarmEvent::ConnectionClosed { peer_id, .. } => {
                if let Some(peer) = self.peers.get_mut(&peer_id) {
                    peer.present_at = Instant::now();
                    self.check_after(FIRST_REDIAL, ctx);
                }
            }
            _ => {}
        }
    }

    fn hear(&self, message: gossipsub::Message) {
        let Some(from) = message.source.and_then(swarm::node_id) else { return };
        match Gossip::decode(bytes::Bytes::from(message.data)) {
            // An error means that nobody has subscribed.
            Ok(gossip) => drop(self.heard.send(Heard { from, gossip })),
            Err(error) => tracing::warn!("gossip from node {from} is malformed: {error}"),
        }
    }

    fn sight(&self, event: mdns::Event) {
        self.sightings.send_modify(|sightings| match event {
            mdns::Event::Discovered(found) => {
                let room = MAX_SIGHTINGS.saturating_sub(sightings.len());
                sightings.extend(found.into_iter().filter_map(swarm::locate).take(room));
            }
            mdns::Event::Expired(gone) => {
                for sighting in gone.into_iter().filter_map(swarm::locate) {
                    sightings.remove(&sighting);
                }
            }
        });
    }
}

impl Actor for Discovery {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.spawn(DriveSwarm);
    }
}

/// Polls the swarm where it lies, so that handlers can use it too.
struct DriveSwarm;

impl ActorFuture<Discovery> for DriveSwarm {
    type Output = ();

    fn poll(
        self: Pin<&mut Self>,
        discovery: &mut Discovery,
        ctx: &mut Context<Discovery>,
        task: &mut task::Context<'_>,
    ) -> Poll<()> {
        for _ in 0..EVENTS_PER_TURN {
            match task::ready!(discovery.swarm.poll_next_unpin(task)) {
                Some(event) => discovery.handle_event(event, ctx),
                None => return Poll::Ready(()),
            }
        }
        task.waker().wake_by_ref();
        Poll::Pending
    }
}

impl Handler<Latest<BTreeMap<NodeId, Path>>> for Discovery {
    type Result = ();

    fn handle(&mut self, Latest(paths): Latest<BTreeMap<NodeId, Path>>, ctx: &mut Context<Self>) {
        // A new serial may mean a new process, which knows nothing of the old connection.
        self.peers.retain(|&id, peer| {
            let path = paths.get(&peer.node);
            if path.is_none() {
                self.swarm.behaviour_mut().allowed.disallow_peer(id);
            } else if path != Some(&peer.path) {
                self.swarm.disconnect_peer_id(id).ok();
            }
            path == Some(&peer.path)
        });
        for (node, path) in paths {
            let Some(id) = swarm::peer_id(node) else { continue };
            self.swarm.behaviour_mut().allowed.allow_peer(id);
            let peer = Peer { node, path, present_at: Instant::now(), has_been_reported: false };
            self.peers.entry(id).or_insert(peer);
        }
        self.check(ctx);
    }
}

impl Handler<Publish> for Discovery {
    type Result = ();

    fn handle(&mut self, Publish(gossip): Publish, _: &mut Context<Self>) {
        match self.swarm.behaviour_mut().gossip.publish(swarm::topic(), gossip.encode_to_vec()) {
            Ok(_) | Err(PublishError::NoPeersSubscribedToTopic) => {}
            Err(PublishError::MessageTooLarge) if !self.has_warned_of_size => {
                self.has_warned_of_size = true;
                tracing::warn!(
                    "gossip of {} bytes is over the limit of {}, and was dropped",
                    gossip.encoded_len(),
                    swarm::GOSSIP_LIMIT_BYTES
                );
            }
            Err(error) => tracing::debug!("gossip was dropped: {error}"),
        }
    }
}
