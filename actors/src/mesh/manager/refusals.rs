//! The nodes that answered a handshake and cannot be linked. Each is logged once.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use covey_proto::NodeId;
use tokio::sync::watch;

use crate::mesh::Refusal;

/// Refusals beyond this many are neither listed nor logged, since anyone can make up keys.
const MAX_REFUSED: usize = 256;

/// A member of another version is dialled every 2 s, and counts as gone when it has not answered
/// for this long.
pub(super) const LIFETIME: Duration = Duration::from_secs(8);

pub(super) struct Refusals {
    list: watch::Sender<BTreeMap<NodeId, Refusal>>,
    /// When each node whose refusal expires last answered.
    answered_at: BTreeMap<NodeId, Duration>,
}

impl Refusals {
    pub fn new(list: watch::Sender<BTreeMap<NodeId, Refusal>>) -> Self {
        Self { list, answered_at: BTreeMap::new() }
    }

    /// Records a refusal, and returns whether it expires.
    pub fn record(
        &mut self,
        peer: NodeId,
        address: SocketAddr,
        refusal: Refusal,
        now: Duration,
    ) -> bool {
        let expires = matches!(refusal, Refusal::Version { .. });
        self.list.send_if_modified(|list| {
            let is_news = list.get(&peer).map_or(list.len() < MAX_REFUSED, |old| *old != refusal);
            if is_news {
                tracing::warn!("cannot connect to node {peer} at {address}: {refusal}");
                list.insert(peer, refusal);
            }
            is_news
        });
        if expires {
            self.answered_at.insert(peer, now);
        }
        expires
    }

    pub fn forget(&mut self, peer: NodeId) {
        self.list.send_if_modified(|list| list.remove(&peer).is_some());
    }

    pub fn expire(&mut self, now: Duration) {
        let gone: Vec<_> = self.answered_at.extract_if(.., |_, at| now >= *at + LIFETIME).collect();
        for (peer, _) in gone {
            self.forget(peer);
        }
    }
}
