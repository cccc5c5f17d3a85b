//! The peers that this node has been linked to, stored so that it finds them after a restart.
//!
//! After the header comes the cluster's id, and then a line for each peer, the latest first: its
//! key in hex and its addresses.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
};

use covey_proto::NodeId;
use data_encoding::HEXLOWER_PERMISSIVE;
use tokio::{sync::watch, task::JoinHandle};

use super::peer_exchange::{MAX_NODES, NodeAddr};
use crate::trust::{FileError, Secret, stored::DataFile};

const FILE: DataFile = DataFile {
    name: "peers",
    version: 1,
    remedy: "it only lists where other nodes were, and is written anew at the next link",
};

/// The contents of the file when the node started.
pub(crate) struct PeerStore {
    data_dir: PathBuf,
    cluster_id: String,
    peers: Vec<NodeAddr>,
}

/// Keeps the file up to date, without making the mesh's thread wait for the disk.
pub(super) struct PeerStoreWriter {
    peers: watch::Sender<Vec<NodeAddr>>,
    writer: JoinHandle<()>,
}

impl PeerStore {
    /// Reads the file. A file that is damaged or belongs to another cluster counts as empty.
    pub fn load(data_dir: &Path, secret: &Secret) -> Result<Self, FileError> {
        let cluster_id = secret.first_cluster_id(data_dir)?;
        let parse = |body: &str| {
            let mut lines = body.lines().map(str::trim).filter(|line| !line.is_empty());
            if lines.next()? != cluster_id {
                return Some(Vec::new());
            }
            lines.take(MAX_NODES).map(parse_peer).collect()
        };
        let peers = match FILE.read(data_dir, parse) {
            Err(damaged @ FileError::Damaged { .. }) => {
                tracing::warn!("{damaged}");
                Vec::new()
            }
            read => read?.unwrap_or_default(),
        };
        Ok(Self { data_dir: data_dir.to_owned(), cluster_id, peers })
    }

    pub fn peers(&self) -> &[NodeAddr] {
        &self.peers
    }

    /// Starts the task that writes each change to the file.
    pub(super) fn start_writer(self) -> PeerStoreWriter {
        let (peers, mut changes) = watch::channel(self.peers);
        let writer = actix::spawn(async move {
            let mut has_warned = false;
            while changes.changed().await.is_ok() {
                let lines: String = changes.borrow_and_update().iter().map(peer_line).collect();
                let body = format!("{}{lines}", self.cluster_id);
                let data_dir = self.data_dir.clone();
                let written = tokio::task::spawn_blocking(move || FILE.replace(&data_dir, &body));
                if let Ok(Err(error)) = written.await
                    && !std::mem::replace(&mut has_warned, true)
                {
                    tracing::warn!("peers will not be remembered after a restart: {error}");
                }
            }
        });
        PeerStoreWriter { peers, writer }
    }
}

impl PeerStoreWriter {
    /// Stores a linked peer's addresses, and drops any other node that had the same first address.
    pub fn record(&self, peer: NodeAddr) {
        self.peers.send_if_modified(|peers| {
            let is_news = !peers.contains(&peer);
            if is_news {
                peers.retain(|old| {
                    old.node != peer.node && old.addresses.first() != peer.addresses.first()
                });
                peers.insert(0, peer);
                peers.truncate(MAX_NODES);
            }
            is_news
        });
    }

    /// Waits for the last write.
    pub async fn finish(self) {
        drop(self.peers);
        self.writer.await.ok();
    }
}

fn peer_line(NodeAddr { node, addresses }: &NodeAddr) -> String {
    let addresses: Vec<_> = addresses.iter().map(SocketAddr::to_string).collect();
    format!("\n{node:#} {}", addresses.join(" "))
}

fn parse_peer(line: &str) -> Option<NodeAddr> {
    let mut words = line.split_whitespace();
    let key = HEXLOWER_PERMISSIVE.decode(words.next()?.as_bytes()).ok()?;
    let addresses = words.map(|word| word.parse().ok()).collect::<Option<_>>()?;
    Some(NodeAddr { node: NodeId::from_key(key.try_into().ok()?), addresses })
}
