//! Delivers each message to its destination actor, without overfilling a mailbox.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use actix::{Message, Recipient, prelude::SendError};
use covey_proto::Destination;
use tokio::sync::{Notify, watch};

use super::Envelope;

/// How many messages are held for an actor that has yet to register. Beyond this, peers' streams
/// wait.
const EARLY_MESSAGES: usize = 256;

/// The actor of each destination.
#[derive(Default)]
pub(super) struct Router {
    mailboxes: Mutex<HashMap<Destination, Mailbox>>,
    registered: Notify,
}

#[derive(Default)]
struct Mailbox {
    /// The recipient is shared and not cloned, because actix lets each clone overfill the mailbox
    /// once.
    actor: Option<Arc<Recipient<Envelope>>>,
    early: Vec<Envelope>,
}

impl Router {
    pub fn register(&self, destination: Destination, actor: Recipient<Envelope>) {
        let mut mailboxes = self.mailboxes();
        let mailbox = mailboxes.entry(destination).or_default();
        for envelope in mailbox.early.drain(..) {
            actor.do_send(envelope);
        }
        mailbox.actor = Some(Arc::new(actor));
        self.registered.notify_waiters();
    }

    /// Delivers this node's own message. Its sender cannot wait, and bounds its own work.
    pub fn deliver_local(&self, envelope: Envelope) {
        let mut mailboxes = self.mailboxes();
        let mailbox = mailboxes.entry(envelope.body.destination()).or_default();
        match &mailbox.actor {
            Some(actor) => actor.do_send(envelope),
            None => mailbox.early.push(envelope),
        }
    }

    /// Delivers a peer's message. While this waits, QUIC's flow control holds that stream back.
    pub async fn deliver(&self, envelope: Envelope) {
        loop {
            let registered = self.registered.notified();
            let actor = {
                let mut mailboxes = self.mailboxes();
                let mailbox = mailboxes.entry(envelope.body.destination()).or_default();
                if mailbox.actor.is_none() && mailbox.early.len() < EARLY_MESSAGES {
                    return mailbox.early.push(envelope);
                }
                mailbox.actor.clone()
            };
            match actor {
                Some(actor) => return send_with_backpressure(&actor, envelope).await,
                None => registered.await,
            }
        }
    }

    fn mailboxes(&self) -> MutexGuard<'_, HashMap<Destination, Mailbox>> {
        self.mailboxes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Gives an actor a message, and waits for it to catch up if its mailbox is full.
pub(crate) async fn send_with_backpressure<M: Message<Result = ()> + Send>(
    actor: &Recipient<M>,
    message: M,
) {
    if let Err(SendError::Full(message)) = actor.try_send(message) {
        // An error means that the actor has stopped, and with it whoever wanted the message.
        actor.send(message).await.ok();
    }
}

/// The newest value of a watch channel, as an actor's message.
pub(crate) struct Latest<T>(pub T);

impl<T> Message for Latest<T> {
    type Result = ();
}

/// Sends an actor the channel's value now and after each change, from a task on this thread.
pub(crate) fn forward_changes<T>(mut source: watch::Receiver<T>, actor: Recipient<Latest<T>>)
where
    T: Clone + Send + Sync + 'static,
{
    source.mark_changed();
    actix::spawn(async move {
        while source.changed().await.is_ok() {
            let value = source.borrow_and_update().clone();
            if actor.send(Latest(value)).await.is_err() {
                break;
            }
        }
    });
}
