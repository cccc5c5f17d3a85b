//! From a UDP address to a proven peer: TLS, proof of the secret, and the version check.
//!
//! The dialler sends its `Hello` and the listener answers, with a proof only if the dialler's was
//! right. Two nodes often dial each other at once, so the one with the lower id chooses: it keeps a
//! connection by sending its first `PeerList` on it, and closes any other.

use std::{
    fmt, io,
    net::SocketAddr,
    time::{Duration, Instant},
};

use bytes::Bytes;
use covey_proto::{
    NodeId, PROTOCOL_VERSION,
    peer::{Hello, PeerList},
};
use futures::future::select_ok;
use quinn::{Connection, Endpoint, Incoming, RecvStream, SendStream, Side};
use tokio::time::timeout;

use super::{
    contacts::CONTACTS_LIMIT_BYTES,
    endpoint,
    wire::{self, Broken, Goodbye},
};
use crate::trust::{Secret, tls};

/// The whole of a dial or an answer, from the name's look-up to the choice.
const TIME_LIMIT: Duration = Duration::from_secs(5);

/// How long a refused dialler gets to read the answer that tells it why.
const PARTING_LIMIT: Duration = Duration::from_secs(1);

const HELLO_LIMIT_BYTES: usize = 1 << 10;
const EXPORTER_LABEL: &[u8] = b"EXPORTER-covey-cluster-proof";

/// How many of a name's addresses are tried.
const MAX_RESOLVED: usize = 8;

/// What a node runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Version {
    /// Nodes link only if these are equal.
    pub protocol: u32,
    /// The release.
    pub software: String,
}

impl Version {
    /// This program's.
    pub fn current() -> Self {
        Self { protocol: PROTOCOL_VERSION, software: env!("CARGO_PKG_VERSION").to_owned() }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Covey {} (protocol {})", self.software.escape_debug(), self.protocol)
    }
}

/// Why a node that answered cannot be linked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum Refusal {
    #[error(
        "it has a different cluster secret; to be one cluster, run `covey node invite` on one \
         side and `covey node join --replace INVITE` on the other"
    )]
    Secret,
    #[error("it runs {theirs} and this node runs {ours}; upgrade the older one")]
    Version {
        ours: Version,
        theirs: Version,
        name: String,
        /// Its side has more nodes than this node's, or as many and it has run for longer.
        prevails: bool,
    },
    #[error(
        "two running nodes have this node's key, so a data folder was copied or is shared; give \
         each node its own --data-dir, or delete the `identity` file in the copy"
    )]
    SameKey,
}

/// What this node shows to others.
#[derive(Clone)]
pub(crate) struct Credentials {
    pub id: NodeId,
    pub secret: Secret,
    pub version: Version,
    pub incarnation: u64,
    pub name: String,
    pub linked: u32,
    pub started: Instant,
    /// Whether its dials only try a path, and make no link.
    pub is_path_probe: bool,
}

impl Credentials {
    /// Those of a node that has just started.
    pub fn new(id: NodeId, secret: Secret, name: String) -> Self {
        let version = Version::current();
        let incarnation = rand::random();
        let started = Instant::now();
        Self { id, secret, version, incarnation, name, linked: 0, started, is_path_probe: false }
    }
}

/// How long a peer's process has been running.
#[derive(Clone, Copy)]
pub(crate) struct Age {
    uptime: Duration,
    told_at: Instant,
}

impl Age {
    /// Its age at this moment.
    pub fn now(self) -> Duration {
        self.uptime.saturating_add(self.told_at.elapsed())
    }
}

/// A connection to a proven peer.
pub(crate) struct Session {
    pub peer: NodeId,
    pub name: String,
    pub version: Version,
    pub incarnation: u64,
    pub age: Age,
    pub connection: Connection,
    pub sender: SendStream,
    pub receiver: RecvStream,
    /// The peer's first contacts if it chose this connection, or `None` if this node must choose.
    pub chosen: Option<PeerList>,
    /// The one that the peer has proved.
    pub secret: Secret,
    pub is_path_probe: bool,
}

/// Why no session came of a dial or an answer.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Unlinked {
    #[error("its name cannot be looked up: {0}")]
    Name(io::Error),
    #[error("it cannot be reached from --listen {0}; --listen [::]:PORT serves both IPv4 and IPv6")]
    Unreachable(SocketAddr),
    #[error("nothing answers there; check the address, and that its firewall lets UDP in")]
    NoAnswer,
    #[error("{refusal}")]
    Refused { peer: NodeId, address: SocketAddr, refusal: Refusal },
    /// The address is this node's own, or that of a peer that is linked already.
    #[error("node {0} needs no other connection")]
    Needless(NodeId),
    #[error("a process that started earlier runs with this node's key")]
    Copy,
    #[error("the handshake failed: {0}")]
    Broken(#[from] Broken),
}

/// Dials `host:port`. Of a name's addresses, the first to answer is taken.
pub(crate) async fn dial(
    endpoint: &Endpoint,
    listen: SocketAddr,
    target: &str,
    credentials: &Credentials,
) -> Result<Session, Unlinked> {
    let attempt = async {
        let resolved = tokio::net::lookup_host(target).await.map_err(Unlinked::Name)?;
        let racing: Vec<_> = resolved
            .map(endpoint::canonical)
            .filter(|&address| endpoint::can_dial(listen, address))
            .filter_map(|address| endpoint.connect(address, "covey").ok())
            .take(MAX_RESOLVED)
            .collect();
        if racing.is_empty() {
            return Err(Unlinked::Unreachable(listen));
        }
        let (connection, losers) = select_ok(racing).await.map_err(Broken::from)?;
        drop(losers);
        prove(connection, credentials).await
    };
    timeout(TIME_LIMIT, attempt).await.unwrap_or(Err(Unlinked::NoAnswer))
}

/// Answers another node's dial.
pub(super) async fn answer(
    incoming: Incoming,
    credentials: &Credentials,
) -> Result<Session, Unlinked> {
    let attempt = async { prove(incoming.await.map_err(Broken::from)?, credentials).await };
    timeout(TIME_LIMIT, attempt).await.unwrap_or(Err(Unlinked::NoAnswer))
}

async fn prove(connection: Connection, credentials: &Credentials) -> Result<Session, Unlinked> {
    let peer = tls::peer_of(&connection).ok_or(Broken::Cut)?;
    match converse(&connection, peer, credentials).await {
        Err(Unlinked::Broken(broken)) if broken.is(Goodbye::Duplicate) => {
            Err(Unlinked::Needless(peer))
        }
        Err(Unlinked::Broken(broken)) if broken.is(Goodbye::Copy) => Err(Unlinked::Copy),
        Err(Unlinked::Broken(broken)) => {
            Goodbye::Fault.say(&connection, &broken.to_string());
            Err(broken.into())
        }
        outcome => outcome,
    }
}

async fn converse(
    connection: &Connection,
    peer: NodeId,
    credentials: &Credentials,
) -> Result<Session, Unlinked> {
    let side = connection.side();
    let mut exporter = [0; 32];
    let exported = connection.export_keying_material(&mut exporter, EXPORTER_LABEL, &[]);
    exported.map_err(|_| Broken::Cut)?;
    let mut ours = Hello {
        protocol_version: credentials.version.protocol,
        software_version: credentials.version.software.clone(),
        proof: Bytes::copy_from_slice(credentials.secret.proof(side, &exporter).as_ref()),
        incarnation: credentials.incarnation,
        name: credentials.name.clone(),
        linked: credentials.linked,
        uptime_ms: credentials.started.elapsed().as_millis() as u64,
        is_path_probe: credentials.is_path_probe,
    };

    let streams = match side {
        Side::Client => connection.open_bi().await,
        Side::Server => connection.accept_bi().await,
    };
    let (mut sender, mut receiver) = streams.map_err(Broken::from)?;
    if side.is_client() {
        wire::write(&mut sender, &ours, HELLO_LIMIT_BYTES).await?;
    }
    let theirs: Hello = wire::read(&mut receiver, HELLO_LIMIT_BYTES).await?;
    let is_member = credentials.secret.accepts(!side, &exporter, &theirs.proof);
    if side.is_server() {
        if !is_member {
            ours = Hello::default();
        }
        wire::write(&mut sender, &ours, HELLO_LIMIT_BYTES).await?;
    }

    let incarnation = theirs.incarnation;
    let is_path_probe = ours.is_path_probe || theirs.is_path_probe;
    let age = Age { uptime: Duration::from_millis(theirs.uptime_ms), told_at: Instant::now() };
    let version = Version { protocol: theirs.protocol_version, software: theirs.software_version };
    let refusal = if !is_member {
        Some(Refusal::Secret)
    } else if version.protocol != credentials.version.protocol {
        let prevails = (theirs.linked, theirs.uptime_ms) > (ours.linked, ours.uptime_ms);
        let ours = credentials.version.clone();
        let name = theirs.name.clone();
        Some(Refusal::Version { ours, theirs: version.clone(), name, prevails })
    } else if peer == credentials.id && incarnation != credentials.incarnation {
        Some(Refusal::SameKey)
    } else {
        None
    };
    if refusal.is_some() || peer == credentials.id {
        if side.is_server() {
            timeout(PARTING_LIMIT, connection.closed()).await.ok();
        }
        if refusal == Some(Refusal::SameKey) && !is_path_probe && ours.uptime_ms < theirs.uptime_ms
        {
            return Err(Unlinked::Copy);
        }
        let address = endpoint::canonical(connection.remote_address());
        let refused = |refusal| Unlinked::Refused { peer, address, refusal };
        // `covey doctor` is no node, and must not be remembered as one that was turned away.
        let refusal = refusal.filter(|_| !theirs.is_path_probe);
        return Err(refusal.map_or(Unlinked::Needless(peer), refused));
    }

    endpoint::widen(connection);
    let chosen = if peer < credentials.id && !is_path_probe {
        Some(wire::read(&mut receiver, CONTACTS_LIMIT_BYTES).await?)
    } else {
        None
    };
    let connection = connection.clone();
    let secret = credentials.secret.clone();
    let name = theirs.name;
    Ok(Session {
        peer,
        name,
        version,
        incarnation,
        age,
        connection,
        sender,
        receiver,
        chosen,
        secret,
        is_path_probe,
    })
}
