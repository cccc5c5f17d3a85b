//! What the state machines ask their driver to do.

use std::collections::VecDeque;

use covey_proto::{
    Body, NodeId,
    peer::{AdminReply, Gossip, StoredState, admin_reply::Reply},
};

/// What schedulers address each other as, about drafts. It is no node's id.
pub const DRAFTS: NodeId = NodeId { word0: u64::MAX, word1: 0, word2: 0, word3: 0 };

/// One effect. A driver carries them out in order.
#[derive(Clone, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "nearly every action is the large one, a send")]
pub enum Action {
    /// Send on the data plane. A failure needs no report: it shows as a change of the link's serial.
    Send {
        /// The receiver, which may be this node.
        to: NodeId,
        /// The message.
        body: Body,
    },
    /// Publish on the control plane.
    Gossip(Gossip),
    /// Make this durable, and tell [`Member::handle_stored`](crate::Member::handle_stored) the outcome.
    Store(StoredState),
    /// Answer an admin call that was made on this node.
    Answer {
        /// The id that the call was given.
        id: u64,
        /// Progress, or the final answer.
        reply: Reply,
    },
}

/// Actions that the driver has yet to take. It empties the queue after every input.
#[derive(Debug, Default)]
pub struct Outbox(VecDeque<Action>);

impl Outbox {
    pub fn push(&mut self, action: Action) {
        self.0.push_back(action);
    }

    pub fn send(&mut self, to: NodeId, body: impl Into<Body>) {
        self.push(Action::Send { to, body: body.into() });
    }

    /// Takes out the final answers to the admin calls that `is_wanted` picks by caller and id.
    pub fn take_answers(
        &mut self,
        mut is_wanted: impl FnMut(NodeId, u64) -> bool,
    ) -> Vec<(NodeId, AdminReply)> {
        let mut answers = Vec::new();
        for action in std::mem::take(&mut self.0) {
            match action {
                Action::Send { to, body: Body::AdminReply(answer) }
                    if !matches!(answer.reply, Some(Reply::Progress(_)))
                        && is_wanted(to, answer.id) =>
                {
                    answers.push((to, answer));
                }
                action => self.push(action),
            }
        }
        answers
    }

    pub fn pop(&mut self) -> Option<Action> {
        self.0.pop_front()
    }
}
