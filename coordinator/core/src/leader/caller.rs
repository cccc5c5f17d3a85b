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
    told: LoadProgress,
}

impl Caller {
    pub fn new(node: NodeId, id: u64) -> Self {
        Self { node, id, told: LoadProgress::default() }
    }

    /// Sends `progress` if it is news.
    pub fn tell(&mut self, progress: &LoadProgress, out: &mut Outbox) {
        if self.told != *progress {
            self.told = progress.clone();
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
