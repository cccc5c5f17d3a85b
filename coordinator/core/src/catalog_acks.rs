//! Holds the answer to a `load`, an `unload` or a `remove` until the nodes have stored the change.
//!
//! The change takes effect whether or not they can. If the caller's own node cannot, the call fails and
//! says so; if another cannot, the answer has a note.

use std::{collections::BTreeSet, time::Duration};

use covey_proto::{
    Failure, FailureKind, NodeId,
    admin::{Done, Model},
    peer::{AdminCall, AdminReply, admin_call::Request, admin_reply::Reply},
};

use crate::{action::Outbox, catalog::Catalog, leader::ClusterState};

/// An answer waits no longer than this for a node whose disk is slow.
const MAX_WAIT: Duration = Duration::from_secs(3);

/// The admin calls that change the catalog, from their arrival until every node has acknowledged
/// the change.
#[derive(Debug, Default)]
pub struct CatalogAcks {
    /// The caller and id of each call that has no answer yet.
    open: BTreeSet<(NodeId, u64)>,
    held: Vec<HeldAnswer>,
}

#[derive(Debug)]
struct HeldAnswer {
    caller: NodeId,
    answer: AdminReply,
    deadline: Duration,
}

impl CatalogAcks {
    /// Records a call that `from` relays, if it changes the catalog.
    pub fn handle_call(&mut self, from: NodeId, call: &AdminCall) {
        if matches!(call.request, Some(Request::Load(_) | Request::Unload(_) | Request::Remove(_)))
        {
            self.open.insert((from, call.id));
        }
    }

    /// Whether no such call is under way.
    pub fn is_empty(&self) -> bool {
        self.open.is_empty() && self.held.is_empty()
    }

    /// Takes these calls' answers out of `out`, and puts back those that every node has
    /// acknowledged or that have timed out.
    pub fn advance(&mut self, cluster: &ClusterState, catalog: &Catalog, out: &mut Outbox) {
        if self.is_empty() {
            return;
        }
        let answers = out.take_answers(|caller, id| self.open.remove(&(caller, id)));
        let deadline = cluster.now + MAX_WAIT;
        self.held.extend(answers.into_iter().map(|(caller, answer)| HeldAnswer {
            caller,
            answer,
            deadline,
        }));

        let digest = catalog.digest();
        let report = |node| {
            let report = cluster.members.heartbeat(node)?.store.as_ref();
            report.filter(|report| report.catalog_digest == digest)
        };
        let have_all_tried = cluster.roster.keys().all(|&node| report(node).is_some());
        let is_due = |held: &mut HeldAnswer| have_all_tried || cluster.now >= held.deadline;
        for HeldAnswer { caller, mut answer, .. } in self.held.extract_if(.., is_due) {
            for &node in cluster.roster.keys() {
                let Some(report) = report(node).filter(|report| !report.failure.is_empty()) else {
                    continue;
                };
                if let Some(Reply::Done(Done { notes }) | Reply::Model(Model { notes, .. })) =
                    &mut answer.reply
                {
                    let message = not_stored_message(&cluster.name(node), &report.failure);
                    if node == caller {
                        let failure = Failure::new(FailureKind::Unavailable, message);
                        answer.reply = Some(Reply::Failure(failure));
                    } else {
                        notes.push(message);
                    }
                }
            }
            out.send(caller, answer);
        }
    }

    /// Sends the answers as they are, for a coordinator that steps down.
    pub fn release(&mut self, out: &mut Outbox) {
        self.open.clear();
        for HeldAnswer { caller, answer, .. } in self.held.drain(..) {
            out.send(caller, answer);
        }
    }
}

/// The message about a change that a node could not store.
pub fn not_stored_message(node: &str, failure: &str) -> String {
    format!(
        "the change is in effect, but {node} {failure}; it keeps trying, and until it succeeds a \
         restart there may undo the change"
    )
}
