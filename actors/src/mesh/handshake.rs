//! From a UDP address to an authenticated peer: TLS, proof of the secret, and the version check.
//!
//! The dialler sends its `Hello` and the listener answers, with a proof only if the dialler's was
//! right. Two nodes often dial each other at once, so the one with the lower id breaks the tie: it
//! chooses a connection by sending its first `PeerList` on it, and closes any other.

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
    endpoint,
    peer_exchange::MAX_PEER_LIST_BYTES,
    wire::{self, CloseCode, LinkError},
};
use crate::trust::{Secret, tls};

/// The limit on a whole handshake, from the DNS look-up to the choice of connection.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// How long a refused dialler gets to read the answer that tells it why.
const REFUSAL_LINGER: Duration = Duration::from_secs(1);

const MAX_HELLO_BYTES: usize = 1 << 10;
const EXPORTER_LABEL: &[u8] = b"EXPORTER-covey-cluster-proof";

/// How many of a name's addresses are tried.
const MAX_RESOLVED: usize = 8;

/// The version of Covey that a node runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Version {
    /// Two nodes link only if their protocol numbers are equal.
    pub protocol: u32,
    /// The release's number.
    pub software: String,
}

impl Version {
    /// The version of this program.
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
        /// Whether the other node's group has more nodes than this one's, or as many and a longer
        /// uptime. That group goes on serving.
        prevails: bool,
    },
    #[error(
        "two running nodes have this node's key, so a data folder was copied or is shared; give \
         each node its own --data-dir, or delete the `identity` file in the copy"
    )]
    SameKey,
}

/// What this node presents in a handshake.
#[derive(Clone)]
pub(crate) struct Credentials {
    pub id: NodeId,
    pub secret: Secret,
    pub version: Version,
    pub incarnation: u64,
    pub name: String,
    pub linked: u32,
    pub started: Instant,
    /// Whether dials with these credentials only measure a path, and make no link.
    pub is_path_probe: bool,
}

impl Credentials {
    /// The credentials of a node that has just started.
    pub fn new(id: NodeId, secret: Secret, name: String) -> Self {
        let version = Version::current();
        let incarnation = rand::random();
        let started = Instant::now();
        Self { id, secret, version, incarnation, name, linked: 0, started, is_path_probe: false }
    }
}

/// How long a peer's process has been running.
#[derive(Clone, Copy)]
pub(crate) struct Uptime {
    uptime: Duration,
    reported_at: Instant,
}

impl Uptime {
    /// The process's uptime at this moment.
    pub fn now(self) -> Duration {
        self.uptime.saturating_add(self.reported_at.elapsed())
    }
}

/// A connection whose handshake has succeeded.
pub(crate) struct Session {
    pub peer: NodeId,
    pub name: String,
    pub version: Version,
    pub incarnation: u64,
    pub age: Uptime,
    pub connection: Connection,
    pub sender: SendStream,
    pub receiver: RecvStream,
    /// The peer's first `PeerList` if it chose this connection, or `None` if this node must choose.
    pub chosen: Option<PeerList>,
    /// The secret that the peer has proved.
    pub secret: Secret,
    pub is_path_probe: bool,
}

/// Why a handshake gave no session.
#[derive(Debug, thiserror::Error)]
pub(crate) enum HandshakeError {
    #[error("its name cannot be looked up: {0}")]
    Lookup(io::Error),
    #[error("it cannot be reached from --listen {0}; --listen [::]:PORT serves both IPv4 and IPv6")]
    Unreachable(SocketAddr),
    #[error("nothing answers there; check the address, and that its firewall lets UDP in")]
    NoAnswer,
    #[error("{refusal}")]
    Refused { peer: NodeId, address: SocketAddr, refusal: Refusal },
    /// The address is this node's own, or that of a peer that is linked already.
    #[error("node {0} needs no other connection")]
    Redundant(NodeId),
    #[error("a process that started earlier runs with this node's key")]
    DuplicateKey,
    #[error("the handshake failed: {0}")]
    Link(#[from] LinkError),
}

/// Dials `host:port`. Of a name's addresses, the first to answer is taken.
pub(crate) async fn dial(
    endpoint: &Endpoint,
    listen: SocketAddr,
    target: &str,
    credentials: &Credentials,
) -> Result<Session, HandshakeError> {
    let attempt = async {
        let resolved = tokio::net::lookup_host(target).await.map_err(HandshakeError::Lookup)?;
        let racing: Vec<_> = resolved
            .map(endpoint::canonical)
            .filter(|&address| endpoint::can_dial(listen, address))
            .filter_map(|address| endpoint.connect(address, "covey").ok())
            .take(MAX_RESOLVED)
            .collect();
        if racing.is_empty() {
            return Err(HandshakeError::Unreachable(listen));
        }
        let (connection, losers) = select_ok(racing).await.map_err(LinkError::from)?;
        drop(losers);
        authenticate(connection, credentials).await
    };
    timeout(HANDSHAKE_TIMEOUT, attempt).await.unwrap_or(Err(HandshakeError::NoAnswer))
}

/// Accepts another node's dial.
pub(super) async fn accept(
    incoming: Incoming,
    credentials: &Credentials,
) -> Result<Session, HandshakeError> {
    let attempt =
        async { authenticate(incoming.await.map_err(LinkError::from)?, credentials).await };
    timeout(HANDSHAKE_TIMEOUT, attempt).await.unwrap_or(Err(HandshakeError::NoAnswer))
}

async fn authenticate(
    connection: Connection,
    credentials: &Credentials,
) -> Result<Session, HandshakeError> {
    let peer = tls::peer_of(&connection).ok_or(LinkError::StreamEnded)?;
    match exchange_hellos(&connection, peer, credentials).await {
        Err(HandshakeError::Link(error)) if error.is(CloseCode::Duplicate) => {
            Err(HandshakeError::Redundant(peer))
        }
        Err(HandshakeError::Link(error)) if error.is(CloseCode::DuplicateKey) => {
            Err(HandshakeError::DuplicateKey)
        }
        Err(HandshakeError::Link(error)) => {
            CloseCode::Fault.close(&connection, &error.to_string());
            Err(error.into())
        }
        outcome => outcome,
    }
}

async fn exchange_hellos(
    connection: &Connection,
    peer: NodeId,
    credentials: &Credentials,
) -> Result<Session, HandshakeError> {
    let side = connection.side();
    let mut exporter = [0; 32];
    let exported = connection.export_keying_material(&mut exporter, EXPORTER_LABEL, &[]);
    exported.map_err(|_| LinkError::StreamEnded)?;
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
    let (mut sender, mut receiver) = streams.map_err(LinkError::from)?;
    if side.is_client() {
        wire::write(&mut sender, &ours, MAX_HELLO_BYTES).await?;
    }
    let theirs: Hello = wire::read(&mut receiver, MAX_HELLO_BYTES).await?;
    let is_member = credentials.secret.accepts(!side, &exporter, &theirs.proof);
    if side.is_server() {
        if !is_member {
            ours = Hello::default();
        }
        wire::write(&mut sender, &ours, MAX_HELLO_BYTES).await?;
    }

    let incarnation = theirs.incarnation;
    let is_path_probe = ours.is_path_probe || theirs.is_path_probe;
    let age =
        Uptime { uptime: Duration::from_millis(theirs.uptime_ms), reported_at: Instant::now() };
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
            timeout(REFUSAL_LINGER, connection.closed()).await.ok();
        }
        if refusal == Some(Refusal::SameKey) && !is_path_probe && ours.uptime_ms < theirs.uptime_ms
        {
            return Err(HandshakeError::DuplicateKey);
        }
        let address = endpoint::canonical(connection.remote_address());
        // `covey doctor` is no node, and must not be listed as one that was refused.
        return Err(match refusal {
            Some(refusal) if !theirs.is_path_probe => {
                HandshakeError::Refused { peer, address, refusal }
            }
            _ => HandshakeError::Redundant(peer),
        });
    }

    endpoint::lift_limits(connection);
    let chosen = if peer < credentials.id && !is_path_probe {
        Some(wire::read(&mut receiver, MAX_PEER_LIST_BYTES).await?)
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
