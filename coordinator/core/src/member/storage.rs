//! What a node writes to its disk, and when it tries again.

use std::time::Duration;

use bytes::Bytes;
use covey_proto::{
    NodeId,
    peer::{Presence, StoreReport, StoredState},
};

use crate::catalog::Catalog;

/// A write that failed is tried again after this long, for as long as the node runs.
const RETRY_PERIOD: Duration = Duration::from_millis(500);

/// The state that a node last tried to store, and how that attempt ended.
pub struct Storage {
    attempted: Summary,
    /// Why the last attempt failed. It is empty after one that succeeded.
    failure: String,
    retry_at: Option<Duration>,
    /// Whether the node's next run should start paused.
    is_paused: bool,
}

/// What tells one stored state from another.
#[derive(PartialEq)]
struct Summary {
    term: u64,
    catalog_digest: Bytes,
    nodes: Vec<NodeId>,
    is_paused: bool,
}

impl Storage {
    /// The storage of a node that has read `stored`, and made `catalog` of it.
    pub fn new(stored: &StoredState, catalog: &Catalog) -> Self {
        let attempted = Summary {
            term: stored.term,
            catalog_digest: catalog.digest(),
            nodes: stored.nodes.clone(),
            is_paused: stored.is_paused,
        };
        Self { attempted, failure: String::new(), retry_at: None, is_paused: stored.is_paused }
    }

    /// Takes the user's word on whether the node takes work. A pause outlasts a stop, but not the node's
    /// leaving the cluster.
    pub fn handle_presence(&mut self, presence: Presence) {
        match presence {
            Presence::Paused => self.is_paused = true,
            Presence::Active | Presence::Leaving => self.is_paused = false,
            Presence::Stopping => {}
        }
    }

    /// The state to write now, if it has changed or another attempt is due.
    pub fn poll(
        &mut self,
        term: u64,
        catalog: &Catalog,
        nodes: Vec<NodeId>,
        now: Duration,
    ) -> Option<StoredState> {
        let is_paused = self.is_paused;
        let summary = Summary { term, catalog_digest: catalog.digest(), nodes, is_paused };
        if summary == self.attempted && self.retry_at.is_none_or(|retry_at| now < retry_at) {
            return None;
        }
        let nodes = summary.nodes.clone();
        self.attempted = summary;
        self.retry_at = None;
        let catalog = Some(catalog.to_message());
        Some(StoredState { term, catalog, nodes, is_paused, ..StoredState::default() })
    }

    /// Takes the outcome of the write that [`poll`](Self::poll) last gave.
    pub fn handle_outcome(&mut self, outcome: Result<(), String>, now: Duration) {
        self.retry_at = outcome.is_err().then_some(now + RETRY_PERIOD);
        let failure = outcome.err().unwrap_or_default();
        if failure.is_empty() && !self.failure.is_empty() {
            tracing::info!("this node has stored its state after all");
        } else if self.failure.is_empty() && !failure.is_empty() {
            tracing::error!("this node {failure}; it goes on serving, and keeps trying");
        }
        self.failure = failure;
    }

    /// The digest of the catalog at the last [`poll`](Self::poll).
    pub fn catalog_digest(&self) -> &Bytes {
        &self.attempted.catalog_digest
    }

    /// What the node tells the others of its last write.
    pub fn report(&self) -> StoreReport {
        StoreReport { catalog_digest: self.catalog_digest().clone(), failure: self.failure.clone() }
    }
}
