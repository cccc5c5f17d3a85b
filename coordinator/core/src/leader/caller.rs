//! Someone who waits for the answer to an admin call.

use covey_proto::{
    Failure, NodeId,
    admin::LoadProgress,
    peer::{AdminReply, admin_reply::Reply},
};

use crate::action::Outbox;

/// An admin call's return address. Answering consumes it, so no call gets two answers.
pub struct Caller {
    pub node: NodeId,
    id: u64,
    last_progress: LoadProgress,
}

impl Caller {
    pub fn new(node: NodeId, id: u64) -> Self {
        Self { node, id, last_progress: LoadProgress::default() }
    }

    /// Sends `progress`, unless it is what the caller was last sent.
    pub fn tell(&mut self, progress: &LoadProgress, out: &mut Outbox) {
        if self.last_progress != *progress {
            self.last_progress = progress.clone();
            let reply = Some(Reply::Progress(progress.clone()));
            out.send(self.node, AdminReply { id: self.id, reply });
        }
    }

    pub fn answer(self, reply: Reply, out: &mut Outbox) {
        out.send(self.node, AdminReply { id: self.id, reply: Some(reply) });
    }

    pub fn fail(self, failure: Failure, out: &mut Outbox) {
        self.answer(Reply::Failure(failure), out);
    }
}
