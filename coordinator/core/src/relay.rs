//! Carries this node's admin calls to whoever leads.
//!
//! Every call may be repeated safely, so one whose leader goes away is sent to the next.

use std::{collections::BTreeMap, time::Duration};

use covey_proto::{
    Failure, FailureKind, NodeId,
    peer::{AdminCall, AdminReply, admin_call::Request, admin_reply::Reply},
};

use crate::action::{Action, Outbox};

/// How long a call waits for a coordinator before it fails.
pub const COORDINATOR_WAIT: Duration = Duration::from_secs(10);

/// The route to a leader. While it stays the same, that leader has every call that was sent along it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Contact {
    /// The leader.
    pub node: NodeId,
    /// The term in which that node was elected.
    pub term: u64,
    /// The serial of the connection to that node.
    pub serial: u64,
}

/// The calls that have no final answer yet.
#[derive(Debug, Default)]
pub struct Relay {
    calls: BTreeMap<u64, Call>,
}

#[derive(Debug)]
struct Call {
    request: Request,
    sent_to: Option<Contact>,
    /// When the call fails if there is still no leader.
    deadline: Duration,
}

impl Relay {
    /// Takes a call, which the next [`advance`](Self::advance) sends.
    pub fn handle_call(&mut self, id: u64, request: Request, now: Duration) {
        self.calls.insert(id, Call { request, sent_to: None, deadline: now + COORDINATOR_WAIT });
    }

    /// Passes on a reply from the node that the call went to.
    pub fn handle_reply(&mut self, from: NodeId, message: AdminReply, out: &mut Outbox) {
        let AdminReply { id, reply: Some(reply) } = message else { return };
        let sent_to = self.calls.get(&id).and_then(|call| call.sent_to);
        if sent_to.is_some_and(|contact| contact.node == from) {
            if !matches!(reply, Reply::Progress(_)) {
                self.calls.remove(&id);
            }
            out.push(Action::Answer { id, reply });
        }
    }

    /// Sends the calls that `contact` has not seen. If there is no contact, it fails the calls that have
    /// waited too long, and the error is the reason to give them, or empty if none is known.
    pub fn advance(&mut self, contact: Result<Contact, String>, now: Duration, out: &mut Outbox) {
        self.calls.retain(|&id, call| {
            let contact = match &contact {
                Ok(contact) => *contact,
                Err(_) if now < call.deadline => return true,
                Err(why) => {
                    out.push(Action::Answer { id, reply: Reply::Failure(no_coordinator(why)) });
                    return false;
                }
            };
            call.deadline = now + COORDINATOR_WAIT;
            if call.sent_to.replace(contact) != Some(contact) {
                out.send(contact.node, AdminCall { id, request: Some(call.request.clone()) });
            }
            true
        });
    }
}

fn no_coordinator(why: &str) -> Failure {
    let usual = "this node cannot reach the cluster's coordinator; check that its two UDP ports are \
                 open to every other node";
    Failure::new(FailureKind::Unavailable, if why.is_empty() { usual } else { why })
}
