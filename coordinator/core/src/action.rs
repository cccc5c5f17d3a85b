//! What a [`Member`](crate::Member) asks its driver to do.

use std::collections::VecDeque;

use covey_proto::{
    Body, NodeId,
    peer::{AdminReply, Gossip, StoredState, admin_reply::Reply},
};

use crate::engine::Command;

/// One effect of a member's decisions. A driver carries the actions out in order.
#[expect(clippy::large_enum_variant, reason = "nearly every action is the large one, a send")]
pub enum Action {
    /// Send a message over the mesh. A failure needs no report: it shows as a change of the link's serial.
    Send {
        /// The receiver, which may be this node.
        to: NodeId,
        /// The message.
        body: Body,
    },
    /// Gossip a message to all nodes.
    Gossip(Gossip),
    /// Make this state durable, and tell [`Member::handle_stored`](crate::Member::handle_stored) the outcome.
    Store(StoredState),
    /// Answer an admin call that was made on this node.
    Answer {
        /// The id that the call was given.
        id: u64,
        /// Progress, or the final answer.
        reply: Reply,
    },
    /// Give a command to its model's engine, and start that engine if there is none.
    Engine(Command),
}

/// The actions that the driver has yet to take. It empties the queue after every input.
#[derive(Default)]
pub struct Outbox(VecDeque<Action>);

impl Outbox {
    pub fn push(&mut self, action: Action) {
        self.0.push_back(action);
    }

    pub fn send(&mut self, to: NodeId, body: impl Into<Body>) {
        self.push(Action::Send { to, body: body.into() });
    }

    /// Puts all of `later`'s actions after these.
    pub fn append(&mut self, mut later: Self) {
        self.0.append(&mut later.0);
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
