//! A request's handle on its sequences, which the actor drives.

use actix::Addr;
use covey_proto::peer::Submit;
use tokio::sync::mpsc;

use super::{
    actor::{ChoiceUpdate, Command, SequenceActor, shutting_down},
    observer::Arrival,
    tracker::SequenceId,
};
use crate::{error::ApiError, limits::MAX_UNREAD_UPDATES};

/// One request's sequences, one for each choice. Dropping it cancels those that still run.
///
/// Its commands bypass the bound on the actor's mailbox, since `drop` cannot wait. The limit on
/// open requests bounds them instead.
pub(crate) struct Sequences {
    actor: Addr<SequenceActor>,
    ids: Vec<SequenceId>,
    updates: mpsc::Receiver<ChoiceUpdate>,
}

impl Sequences {
    /// Gives each `Submit` its id, and hands them all to the actor.
    pub fn submit(actor: Addr<SequenceActor>, mut submits: Vec<Submit>) -> Self {
        for (index, submit) in submits.iter_mut().enumerate() {
            submit.request = SequenceId::new_request();
            submit.is_extra = index > 0;
        }
        let ids = submits.iter().map(|submit| SequenceId::of(submit.request)).collect();
        let (sender, updates) = mpsc::channel(MAX_UNREAD_UPDATES);
        actor.do_send(Command::Submit { submits, arrival: Arrival::current(), updates: sender });
        Self { actor, ids, updates }
    }

    /// Waits for the next update of any choice.
    pub async fn next(&mut self) -> Result<ChoiceUpdate, ApiError> {
        self.updates.recv().await.ok_or_else(shutting_down)
    }

    /// Ends a choice whose text is complete. Its `Finished` still arrives, with its usage.
    pub fn stop(&self, choice: usize) {
        self.actor.do_send(Command::Stop(self.ids[choice]));
    }
}

impl Drop for Sequences {
    fn drop(&mut self) {
        self.actor.do_send(Command::Abandon(std::mem::take(&mut self.ids)));
    }
}
