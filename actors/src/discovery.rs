//! The control plane: mDNS discovery, and gossip among authenticated peers.
//!
//! Discovery grants no trust. An mDNS result only gives the mesh an address to dial, and a node is
//! allowed onto the libp2p swarm only while the mesh has a link to it.
//!
//! - `swarm`: libp2p's settings, and conversions of its peer ids and addresses.

pub(crate) mod swarm;

use std::{
    collections::BTreeMap,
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
        MdnsPeers, Path, endpoint,
        router::{Latest, forward_changes},
    },
    trust::Identity,
};
use swarm::{Behaviour, BehaviourEvent};

/// Further mDNS results are ignored until some of these expire.
pub(crate) const MAX_MDNS_PEERS: usize = 512;

/// The peer allows this node onto its swarm a moment after their link is up, so a first dial can be
/// too early. The delay before another grows from the first of these to the second.
const MIN_REDIAL_DELAY: Duration = Duration::from_millis(20);
const MAX_REDIAL_DELAY: Duration = Duration::from_secs(1);

/// A linked peer that is missing from the swarm for this long is reported in the log.
const REPORT_AFTER: Duration = Duration::from_secs(5);

/// How many of the swarm's events are handled before the mailbox gets a turn.
const EVENTS_PER_TURN: usize = 64;

/// A gossip message and the node that signed it. Other members may have forwarded it.
#[derive(Clone, Debug, Message)]
#[rtype(result = "()")]
pub struct ReceivedGossip {
    /// The author, which is never this node.
    pub from: NodeId,
    /// The message.
    pub gossip: Gossip,
}

#[derive(Message)]
#[rtype(result = "()")]
pub(crate) struct Publish(pub Gossip);

#[derive(Clone)]
pub(crate) struct DiscoveryConfig {
    pub identity: Identity,
    pub mdns: bool,
    pub paths: watch::Receiver<BTreeMap<NodeId, Path>>,
    pub mdns_peers: watch::Sender<MdnsPeers>,
    pub received: broadcast::Sender<ReceivedGossip>,
}

pub(crate) struct Discovery {
    swarm: Swarm<Behaviour>,
    peers: BTreeMap<PeerId, Peer>,
    is_redial_scheduled: bool,
    has_warned_of_size: bool,
    mdns_peers: watch::Sender<MdnsPeers>,
    received: broadcast::Sender<ReceivedGossip>,
}

/// A node that the mesh has a link to.
struct Peer {
    node: NodeId,
    path: Path,
    /// When the peer was last seen on the swarm, or else when its link came up.
    present_at: Instant,
    has_been_reported: bool,
}

impl Discovery {
    /// Opens the control port and starts the actor on this thread.
    pub fn launch(config: DiscoveryConfig, listen: SocketAddr) -> io::Result<Addr<Self>> {
        let discovery = Self {
            swarm: swarm::open(&config.identity, listen, config.mdns)?,
            peers: BTreeMap::new(),
            is_redial_scheduled: false,
            has_warned_of_size: false,
            mdns_peers: config.mdns_peers,
            received: config.received,
        };
        let address = discovery.start();
        forward_changes(config.paths, address.clone().recipient());
        Ok(address)
    }

    /// Dials the linked peers that are missing from the swarm, and checks again soon if there are
    /// any. Only the node that dialled the link does so, because firewalls are known to allow that
    /// direction.
    fn redial(&mut self, ctx: &mut Context<Self>) {
        let mut delay = None;
        for (&id, peer) in &mut self.peers {
            let Some(control) = endpoint::control_address(peer.path.address) else { continue };
            if self.swarm.is_connected(&id) {
                continue;
            }
            let absent = peer.present_at.elapsed();
            delay = Some(absent.clamp(MIN_REDIAL_DELAY, delay.unwrap_or(MAX_REDIAL_DELAY)));
            if peer.path.dialled {
                let dial = DialOpts::peer_id(id).addresses(vec![swarm::multiaddr(control)]);
                // This fails while an earlier dial is under way.
                self.swarm.dial(dial.build()).ok();
            }
            if absent >= REPORT_AFTER && !std::mem::replace(&mut peer.has_been_reported, true) {
                tracing::warn!(
                    "node {} is connected, but cannot join until its control plane at {control} \
                     connects; on both nodes, let UDP in on the port above --listen too",
                    peer.node
                );
            }
        }
        if let Some(delay) = delay {
            self.schedule_redial(delay, ctx);
        }
    }

    fn schedule_redial(&mut self, delay: Duration, ctx: &mut Context<Self>) {
        if !std::mem::replace(&mut self.is_redial_scheduled, true) {
            ctx.run_later(delay, |discovery, ctx| {
                discovery.is_redial_scheduled = false;
                discovery.redial(ctx);
            });
        }
    }

    fn handle_event(&mut self, event: SwarmEvent<BehaviourEvent>, ctx: &mut Context<Self>) {
        match event {
            SwarmEvent::Behaviour(BehaviourEvent::Gossip(gossipsub::Event::Message {
                message,
                ..
            })) => self.handle_gossip(message),
            SwarmEvent::Behaviour(BehaviourEvent::Mdns(event)) => self.handle_mdns(event),
            SwarmEvent::ConnectionClosed { peer_id, .. } => {
                if let Some(peer) = self.peers.get_mut(&peer_id) {
                    peer.present_at = Instant::now();
                    self.schedule_redial(MIN_REDIAL_DELAY, ctx);
                }
            }
            _ => {}
        }
    }

    fn handle_gossip(&self, message: gossipsub::Message) {
        let Some(from) = message.source.and_then(swarm::node_id) else { return };
        match Gossip::decode(bytes::Bytes::from(message.data)) {
            // An error means that nobody has subscribed.
            Ok(gossip) => drop(self.received.send(ReceivedGossip { from, gossip })),
            Err(error) => tracing::warn!("gossip from node {from} is malformed: {error}"),
        }
    }

    fn handle_mdns(&self, event: mdns::Event) {
        self.mdns_peers.send_modify(|mdns_peers| match event {
            mdns::Event::Discovered(found) => {
                let room = MAX_MDNS_PEERS.saturating_sub(mdns_peers.len());
                mdns_peers.extend(found.into_iter().filter_map(swarm::locate).take(room));
            }
            mdns::Event::Expired(gone) => {
                for peer in gone.into_iter().filter_map(swarm::locate) {
                    mdns_peers.remove(&peer);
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

/// Polls the swarm inside the actor, so that handlers can use the swarm too.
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
        self.redial(ctx);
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
