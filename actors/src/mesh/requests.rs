//! Matches replies to the tasks that wait for them.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use covey_proto::{Body, Failure, FailureKind, NodeId};
use dashmap::DashMap;
use tokio::{sync::oneshot, time::timeout};

use super::Mesh;

/// The requests of one kind that have no reply yet.
pub(crate) struct PendingRequests<T> {
    mesh: Mesh,
    last_id: AtomicU64,
    waiting: DashMap<(NodeId, u64), oneshot::Sender<T>>,
}

/// Removes a request from the table, however its task ends.
struct Waiting<'a, T>(&'a PendingRequests<T>, (NodeId, u64));

impl<T> Drop for Waiting<'_, T> {
    fn drop(&mut self) {
        self.0.waiting.remove(&self.1);
    }
}

impl<T> PendingRequests<T> {
    pub fn new(mesh: Mesh) -> Self {
        // Ids start at random, so that a reply to this node's last run matches no request of this
        // one.
        Self { mesh, last_id: AtomicU64::new(rand::random()), waiting: DashMap::new() }
    }

    /// Sends the request that `make` builds for a fresh id, and waits for the reply. The call fails
    /// when the link does, or after `limit`.
    pub async fn request<R: Into<Body>>(
        &self,
        peer: NodeId,
        limit: Duration,
        make: impl FnOnce(u64) -> R,
    ) -> Result<T, Failure> {
        let failure = |what| Failure::new(FailureKind::Unavailable, format!("node {peer} {what}"));
        let mut links = self.mesh.links();
        let id = self.last_id.fetch_add(1, Ordering::Relaxed);
        let serial = links.borrow().get(&peer).copied();
        let (reply, answer) = oneshot::channel();
        self.waiting.insert((peer, id), reply);
        let _waiting = Waiting(self, (peer, id));
        self.mesh.send(peer, make(id)).map_err(|_| failure("cannot be reached"))?;
        tokio::select! {
            answer = timeout(limit, answer) => {
                answer.ok().and_then(Result::ok).ok_or_else(|| failure("did not answer"))
            }
            _ = links.wait_for(|links| links.get(&peer) != serial.as_ref()) => Err(failure("was lost")),
        }
    }

    /// Passes a reply to the task that waits for it, if there still is one.
    pub fn handle_reply(&self, from: NodeId, id: u64, reply: T) {
        if let Some((_, waiter)) = self.waiting.remove(&(from, id)) {
            waiter.send(reply).ok();
        }
    }
}
