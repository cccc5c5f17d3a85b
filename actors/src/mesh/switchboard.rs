//! The actor that dials, answers, and keeps one link to each peer.
//!
//! - `listener`: answers other nodes' dials.
//! - `paths`: moves a link to the fastest of its peer's addresses.
//! - `refusals`: the nodes that were met and cannot be linked.
//! - `rotation`: a change of the cluster's secret.
//! - `twins`: tells a node's restart from a copy of it.

mod listener;
mod paths;
mod refusals;
mod rotation;
mod twins;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::{SocketAddr, UdpSocket},
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use actix::{
    Actor, Addr, AsyncContext, Context, Handler, Message, ResponseFuture, SpawnHandle, spawn,
};
use covey_proto::{Destination, NodeId, peer::PeerList};
use quinn::{Connection, ConnectionError, Endpoint};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use self::refusals::Refusals;
use super::{
    Mesh, Path, Refusal,
    book::{Book, Outcome, Target},
    connection::{self, Told},
    contacts::{self, MAX_ADDRESSES},
    endpoint,
    handshake::{self, Age, Credentials, Session, Unlinked},
    lanes::Outbox,
    remembered::{Recorder, Remembered},
    routes::{Latest, follow},
    wire::{Broken, Goodbye},
};
use crate::{
    discovery::Sightings,
    trust::{Identity, Secret},
};

/// How long a stopping node waits for its goodbyes to leave.
const CLOSE_LIMIT: Duration = Duration::from_millis(500);

pub(crate) struct SwitchboardConfig {
    pub identity: Identity,
    pub name: String,
    /// It changes when the secret is rotated, and is then stored in `data_dir`.
    pub secret: watch::Sender<Secret>,
    /// Why the secret in use is not stored, while it is not.
    pub secret_failure: watch::Sender<Option<String>>,
    pub data_dir: PathBuf,
    pub socket: UdpSocket,
    pub given: Vec<String>,
    pub remembered: Remembered,
    pub sighted: watch::Receiver<Sightings>,
    pub refused: watch::Sender<BTreeMap<NodeId, Refusal>>,
    /// It is set when this process is found to be the later of two that have one key.
    pub is_copy: watch::Sender<bool>,
}

pub(crate) struct Switchboard {
    mesh: Mesh,
    endpoint: Endpoint,
    listen: SocketAddr,
    credentials: watch::Sender<Credentials>,
    secret: watch::Sender<Secret>,
    /// The secret that the data folder has, while the one in use cannot be stored there.
    outdated_secret: Option<Secret>,
    secret_failure: watch::Sender<Option<String>>,
    data_dir: PathBuf,
    book: Book,
    started: Instant,
    alarm: Option<SpawnHandle>,
    links: BTreeMap<NodeId, Link>,
    last_serial: u64,
    contacts: watch::Sender<PeerList>,
    refusals: Refusals,
    is_copy: watch::Sender<bool>,
    /// The `--peer` addresses whose failure has been logged.
    reported: BTreeSet<String>,
    /// `None` once the switchboard is closing.
    recorder: Option<Recorder>,
}

struct Link {
    path: Path,
    incarnation: u64,
    age: Age,
    /// The address in use, and then the others that the peer has named.
    addresses: Vec<SocketAddr>,
    /// Those that have been timed, or are being.
    tried: BTreeSet<SocketAddr>,
    trial: Option<AbortOnDropHandle<()>>,
    connection: Connection,
    _task: AbortOnDropHandle<()>,
}

/// Closes every link, and answers when the peers have been told.
#[derive(Message)]
#[rtype(result = "()")]
pub(crate) struct Close;

/// A handshake is over. One that the peer started has no target.
#[derive(Message)]
#[rtype(result = "()")]
struct Greeted(Option<Target>, Result<Session, Unlinked>);

#[derive(Message)]
#[rtype(result = "()")]
struct Ended {
    peer: NodeId,
    serial: u64,
    cause: Broken,
}

impl Switchboard {
    /// Starts the actor, and QUIC with it, on this thread.
    pub fn launch(config: SwitchboardConfig, mesh: Mesh) -> io::Result<Addr<Self>> {
        let listen = config.socket.local_addr()?;
        let endpoint = endpoint::open(config.socket, &config.identity)?;
        let credentials = Credentials::new(mesh.id(), config.secret.borrow().clone(), config.name);
        let incarnation = credentials.incarnation;
        let credentials = watch::Sender::new(credentials);
        let known = config.remembered.peers().to_vec();
        let mut switchboard = Self {
            book: Book::new(mesh.id()),
            mesh: mesh.clone(),
            endpoint: endpoint.clone(),
            listen,
            credentials: credentials.clone(),
            secret: config.secret,
            outdated_secret: None,
            secret_failure: config.secret_failure,
            data_dir: config.data_dir,
            started: Instant::now(),
            alarm: None,
            links: BTreeMap::new(),
            // A restarted node's serials differ from its last run's, in others' reports too.
            last_serial: incarnation >> 16,
            contacts: watch::Sender::default(),
            refusals: Refusals::new(config.refused),
            is_copy: config.is_copy,
            reported: BTreeSet::new(),
            recorder: Some(config.remembered.record()),
        };
        config.given.into_iter().for_each(|peer| switchboard.book.add(Target::Given(peer)));
        known.iter().for_each(|(node, addresses)| switchboard.learn(*node, addresses));

        let address = switchboard.start();
        follow(config.sighted, address.clone().recipient());
        mesh.register(Destination::Mesh, address.clone().recipient());
        spawn(listener::answer_all(endpoint, credentials.subscribe(), address.clone()));
        Ok(address)
    }

    fn learn(&mut self, node: NodeId, addresses: &[SocketAddr]) {
        for &address in addresses {
            if endpoint::can_dial(self.listen, address) {
                self.book.add(Target::Member(node, address));
            }
        }
    }

    /// Starts the dials that are due, and sets the alarm for the next.
    fn dial(&mut self, ctx: &mut Context<Self>) {
        if let Some(alarm) = self.alarm.take() {
            ctx.cancel_future(alarm);
        }
        if self.recorder.is_none() {
            return;
        }
        let now = self.started.elapsed();
        while let Some(target) = self.book.poll_dial(now) {
            let endpoint = self.endpoint.clone();
            let listen = self.listen;
            let credentials = self.credentials.borrow().clone();
            let switchboard = ctx.address();
            spawn(async move {
                let result =
                    handshake::dial(&endpoint, listen, &target.address(), &credentials).await;
                switchboard.do_send(Greeted(Some(target), result));
            });
        }
        let ring = |switchboard: &mut Self, ctx: &mut Context<Self>| {
            switchboard.alarm = None;
            switchboard.dial(ctx);
        };
        self.alarm = self.book.next_due().map(|due| ctx.run_later(due.saturating_sub(now), ring));
    }

    /// Makes a session the peer's link, unless it is a second connection and ours to turn down. It
    /// is not that if it won a trial of the addresses `tried`.
    fn adopt(
        &mut self,
        mut session: Session,
        tried: BTreeSet<SocketAddr>,
        ctx: &mut Context<Self>,
    ) {
        let peer = session.peer;
        let incarnation = session.incarnation;
        let age = session.age;
        let connection = session.connection.clone();
        if let Some(old) = self.links.get(&peer) {
            let is_open = old.connection.close_reason().is_none();
            if old.incarnation != incarnation && age.now() > old.age.now() {
                twins::turn_away(peer, &old.connection);
            } else if old.incarnation != incarnation {
                Goodbye::Replaced
                    .say(&old.connection, "another process has connected with its key");
            } else if session.chosen.is_none() && is_open && tried.is_empty() {
                return Goodbye::Duplicate.say(&connection, "there is a connection already");
            } else {
                Goodbye::Duplicate.say(&old.connection, "there is a newer connection");
            }
        }

        self.last_serial += 1;
        let serial = self.last_serial;
        let address = endpoint::canonical(connection.remote_address());
        let path = Path { serial, address, dialled: connection.side().is_client() };
        let (outbox, drains) = Outbox::new(peer, connection.clone());
        let first_contacts = session.chosen.take();
        let mesh = self.mesh.clone();
        let ours = self.contacts.subscribe();
        let switchboard = ctx.address();
        let _task = AbortOnDropHandle::new(spawn(async move {
            let told = switchboard.clone().recipient();
            let cause = connection::serve(session, drains, mesh, ours, told).await;
            switchboard.do_send(Ended { peer, serial, cause });
        }));
        let addresses = vec![address];
        self.links.insert(
            peer,
            Link { path, incarnation, age, addresses, tried, trial: None, connection, _task },
        );
        self.mesh.add_link(peer, path, Arc::new(outbox));
        self.book.handle_link_up(peer, self.started.elapsed());
        self.refusals.forget(peer);
        tracing::info!("linked to node {peer} at {address}");
        self.hear(peer, first_contacts.unwrap_or_default(), ctx);
    }

    /// Takes a linked peer's list, and passes on what is new about the peer itself.
    fn hear(&mut self, peer: NodeId, list: PeerList, ctx: &mut Context<Self>) {
        let Some(link) = self.links.get_mut(&peer) else { return };
        let in_use = link.path.address;
        let told = contacts::decode(list, in_use);
        let named = told.iter().filter(|(node, _)| *node == peer).flat_map(|(_, at)| at.clone());
        let others = named.filter(|address| *address != in_use);
        link.addresses = [in_use].into_iter().chain(others).take(MAX_ADDRESSES).collect();
        if let Some(recorder) = &self.recorder {
            recorder.note((peer, link.addresses.clone()));
        }
        self.learn(peer, &[in_use]);
        told.iter().for_each(|(node, addresses)| self.learn(*node, addresses));
        self.announce();
        self.try_paths(peer, ctx);
    }

    fn announce(&self) {
        self.credentials.send_modify(|credentials| credentials.linked = self.links.len() as u32);
        let me = (self.mesh.id(), endpoint::addresses(self.listen));
        let peers = self.links.iter().map(|(&peer, link)| (peer, link.addresses.clone()));
        let list = contacts::encode([me].into_iter().chain(peers));
        self.contacts.send_if_modified(|old| std::mem::replace(old, list) != *old);
    }

    fn refuse(
        &mut self,
        peer: NodeId,
        address: SocketAddr,
        refusal: Refusal,
        ctx: &mut Context<Self>,
    ) {
        if self.refusals.note(peer, address, refusal, self.started.elapsed()) {
            ctx.run_later(refusals::LIFETIME, |it, _| it.refusals.expire(it.started.elapsed()));
        }
    }

    fn report(&mut self, target: Option<&Target>, failure: &Unlinked) {
        match target {
            // An invite names every address of a node, and some may be out of reach for good.
            Some(Target::Given(peer))
                if self.links.is_empty() && self.reported.insert(peer.clone()) =>
            {
                tracing::warn!("cannot reach peer {peer} yet, and will keep trying: {failure}");
            }
            _ => tracing::debug!("no link came of a handshake ({target:?}): {failure}"),
        }
    }

    fn drop_links(&mut self) {
        std::mem::take(&mut self.links).into_keys().for_each(|peer| self.mesh.remove_link(peer));
    }
}

impl Actor for Switchboard {
    type Context = Context<Self>;
}

impl Drop for Switchboard {
    fn drop(&mut self) {
        self.drop_links();
    }
}

impl Handler<Greeted> for Switchboard {
    type Result = ();

    fn handle(&mut self, Greeted(target, result): Greeted, ctx: &mut Context<Self>) {
        if self.recorder.is_none() || *self.is_copy.borrow() {
            return;
        }
        let outcome = match result {
            // The secret has changed since it was proved.
            Ok(session) if session.secret != *self.secret.borrow() => Outcome::Failed,
            Ok(session) => {
                let peer = session.peer;
                self.admit(session, ctx);
                Outcome::Met(peer)
            }
            Err(Unlinked::Copy) => {
                self.is_copy.send_replace(true);
                Outcome::Refused
            }
            Err(Unlinked::Needless(peer)) => Outcome::Met(peer),
            Err(Unlinked::Refused { peer, address, refusal }) => {
                let is_member = matches!(refusal, Refusal::Version { .. });
                self.refuse(peer, address, refusal, ctx);
                if is_member { Outcome::Incompatible } else { Outcome::Refused }
            }
            Err(failure) => {
                self.report(target.as_ref(), &failure);
                Outcome::Failed
            }
        };
        if let Some(target) = target {
            self.book.handle_outcome(&target, outcome, self.started.elapsed());
        }
        self.dial(ctx);
    }
}

impl Handler<Told> for Switchboard {
    type Result = ();

    fn handle(&mut self, Told { peer, contacts }: Told, ctx: &mut Context<Self>) {
        self.hear(peer, contacts, ctx);
        self.dial(ctx);
    }
}

impl Handler<Ended> for Switchboard {
    type Result = ();

    fn handle(&mut self, Ended { peer, serial, cause }: Ended, ctx: &mut Context<Self>) {
        let Some(link) = self.links.get(&peer).filter(|link| link.path.serial == serial) else {
            return;
        };
        match &cause {
            // The peer takes this node to have restarted, and it has not.
            _ if cause.is(Goodbye::Replaced) => {
                self.refuse(peer, link.path.address, Refusal::SameKey, ctx);
            }
            _ if cause.is(Goodbye::Copy) => {
                self.is_copy.send_replace(true);
            }
            _ if cause.is(Goodbye::Stopping) => tracing::info!("node {peer} has stopped"),
            // Whoever closed it here has said why.
            Broken::Closed(ConnectionError::LocallyClosed) => {}
            _ => tracing::warn!("lost the link to node {peer}: {cause}"),
        }
        self.links.remove(&peer);
        self.mesh.remove_link(peer);
        self.book.handle_link_down(peer, self.started.elapsed());
        self.announce();
        self.dial(ctx);
    }
}

impl Handler<Latest<Sightings>> for Switchboard {
    type Result = ();

    fn handle(&mut self, Latest(sighted): Latest<Sightings>, ctx: &mut Context<Self>) {
        let usable = sighted.into_iter().filter(|&(_, at)| endpoint::can_dial(self.listen, at));
        self.book.handle_sightings(usable.map(|(node, at)| Target::Sighted(node, at)).collect());
        self.dial(ctx);
    }
}

impl Handler<Close> for Switchboard {
    type Result = ResponseFuture<()>;

    fn handle(&mut self, _: Close, _: &mut Context<Self>) -> Self::Result {
        // A connection that is dropped before the endpoint's word reaches it would give no reason.
        self.links.values().for_each(|it| Goodbye::Stopping.say(&it.connection, "it is stopping"));
        self.endpoint.close(Goodbye::Stopping.code(), b"it is stopping");
        self.drop_links();
        let endpoint = self.endpoint.clone();
        let recorder = self.recorder.take();
        Box::pin(async move {
            tokio::time::timeout(CLOSE_LIMIT, endpoint.wait_idle()).await.ok();
            if let Some(recorder) = recorder {
                recorder.finish().await;
            }
        })
    }
}
