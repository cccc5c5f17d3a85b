//! Fixtures that several modules' tests share. Everything binds to loopback.

use std::{net::SocketAddr, path::Path, time::Duration};

use actix::{Actor, Context, Handler, Message, Recipient};
use covey_proto::{Destination, NodeId};
use tempfile::TempDir;
use tokio::sync::mpsc;

use crate::{
    Envelope, HubConfig, HubReadSizes, Identity, Mesh, Network, NetworkConfig, PieceSize, Secret,
    WeightsConfig,
};

/// Only a test that would otherwise hang waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// Awaits a future, and fails the test if it hangs.
pub async fn patiently<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.expect("the test hangs")
}

pub fn network_config(secret: &Secret, peers: &[SocketAddr], data_dir: &Path) -> NetworkConfig {
    NetworkConfig {
        identity: Identity::load_or_create(data_dir).unwrap(),
        secret: secret.clone(),
        listen: ([127, 0, 0, 1], 0).into(),
        peers: peers.iter().map(ToString::to_string).collect(),
        mdns: false,
        name: "test".into(),
        data_dir: data_dir.to_owned(),
    }
}

/// These are small, so that a tiny model takes several requests.
pub const HUB_READ_SIZES: HubReadSizes =
    HubReadSizes { first_header_bytes: 1 << 10, max_request_bytes: 32 << 10 };

/// This is small, so that a tiny model's tensors have several pieces.
pub fn piece_size() -> PieceSize {
    PieceSize::new(4 << 10)
}

/// A weight store's settings. With no `endpoint`, the hub's address is invalid, so no request can
/// be sent.
pub fn weights_config(folder: &Path, endpoint: Option<&str>) -> WeightsConfig {
    let endpoint = endpoint.unwrap_or("no hub").to_owned();
    let token = Some("token".into());
    let hub = HubConfig {
        endpoint,
        token,
        token_file: None,
        cache_dir: folder.join("hub"),
        read_sizes: HUB_READ_SIZES,
    };
    WeightsConfig {
        cache_dir: folder.join("cache"),
        disk_bytes: None,
        hub,
        piece_size: piece_size(),
    }
}

pub struct Node {
    pub network: Network,
    pub folder: TempDir,
}

impl Node {
    pub async fn start(secret: &Secret, peers: &[SocketAddr]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let network = Network::start(network_config(secret, peers, folder.path())).await.unwrap();
        Self { network, folder }
    }

    /// Starts two nodes and waits until they are linked.
    pub async fn pair() -> [Self; 2] {
        let secret = Secret::generate();
        let first = Self::start(&secret, &[]).await;
        let second = Self::start(&secret, &[first.address()]).await;
        first.linked(second.id()).await;
        second.linked(first.id()).await;
        [first, second]
    }

    pub fn mesh(&self) -> &Mesh {
        self.network.mesh()
    }

    pub fn id(&self) -> NodeId {
        self.mesh().id()
    }

    pub fn address(&self) -> SocketAddr {
        self.network.addresses()[0]
    }

    /// Waits for a link, and returns its serial.
    pub async fn linked(&self, peer: NodeId) -> u64 {
        let mut links = self.mesh().links();
        patiently(links.wait_for(|links| links.contains_key(&peer))).await.unwrap()[&peer]
    }

    pub async fn unlinked(&self, peer: NodeId) {
        patiently(self.mesh().links().wait_for(|links| !links.contains_key(&peer))).await.unwrap();
    }

    pub fn inbox(&self, destination: Destination) -> Inbox<Envelope> {
        let (recipient, inbox) = Inbox::open();
        self.mesh().register(destination, recipient);
        inbox
    }
}

/// Stands in for an actor, and collects its messages.
pub struct Inbox<M>(mpsc::UnboundedReceiver<M>);

struct Forwarder<M>(mpsc::UnboundedSender<M>);

impl<M: Message<Result = ()> + Send + 'static> Inbox<M> {
    pub fn open() -> (Recipient<M>, Self) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Forwarder(sender).start().recipient(), Self(receiver))
    }

    pub async fn next(&mut self) -> M {
        patiently(self.0.recv()).await.unwrap()
    }
}

impl<M: 'static> Actor for Forwarder<M> {
    type Context = Context<Self>;
}

impl<M: Message<Result = ()> + 'static> Handler<M> for Forwarder<M> {
    type Result = ();

    fn handle(&mut self, message: M, _: &mut Context<Self>) {
        self.0.send(message).ok();
    }
}
