//! The gateway's actor. It carries messages between the requests, the [`SequenceTracker`] and the
//! mesh.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use actix::{Actor, Addr, AsyncContext, Context, Handler, Message, MessageResult};
use covey_actors::{Envelope, Mesh};
use covey_proto::{
    Body, Destination, NodeId,
    peer::{ClusterView, Submit},
};
use futures::{StreamExt, stream};
use tokio::{
    sync::{mpsc, watch},
    time::timeout,
};

use super::{
    models::Models,
    observer::{Arrival, SequenceObserver},
    tracker::{Action, SequenceId, SequenceTracker, Update, Upstream},
};
use crate::{
    error::{ApiError, ErrorKind},
    metrics::Metrics,
};

const MAILBOX_MESSAGES: usize = 1024;
const TICK: Duration = Duration::from_millis(250);

/// How long a node that stops gives its clients to read up to their last events.
const LAST_EVENT_TIMEOUT: Duration = Duration::from_secs(2);

/// The actor that drives all of a node's sequences.
pub(crate) struct SequenceActor {
    tracker: SequenceTracker,
    subscribers: HashMap<SequenceId, Subscriber>,
    mesh: Mesh,
    metrics: Arc<Metrics>,
    models: Arc<Models>,
    view: watch::Receiver<ClusterView>,
    /// The serial number of the connection to each peer. It changes when the peer reconnects.
    links: watch::Receiver<BTreeMap<NodeId, u64>>,
    started: Instant,
    /// How many requests have submitted sequences and not yet dropped their handle.
    open_requests: watch::Sender<usize>,
    is_closing: bool,
}

/// An update, and the choice of its request that it is for.
pub(crate) struct ChoiceUpdate {
    pub choice: usize,
    pub update: Update,
}

/// Where a sequence's updates go.
struct Subscriber {
    choice: usize,
    updates: mpsc::Sender<ChoiceUpdate>,
    observer: SequenceObserver,
}

impl SequenceActor {
    /// Starts the actor on the current arbiter, and registers it with the mesh.
    pub fn launch(
        mesh: Mesh,
        models: Arc<Models>,
        metrics: Arc<Metrics>,
        view: watch::Receiver<ClusterView>,
    ) -> Addr<Self> {
        let actor = Self {
            tracker: SequenceTracker::default(),
            subscribers: HashMap::new(),
            links: mesh.links(),
            mesh: mesh.clone(),
            metrics,
            models,
            view,
            started: Instant::now(),
            open_requests: watch::Sender::default(),
            is_closing: false,
        };
        let address = Actor::start(actor);
        mesh.register(Destination::Gateway, address.clone().recipient());
        address
    }

    fn follow_coordinator(&mut self) {
        let ClusterView { coordinator, term, .. } = *self.view.borrow();
        let upstream = coordinator.and_then(|coordinator| {
            let link = self.links.borrow().get(&coordinator).copied();
            let is_reachable = link.is_some() || coordinator == self.mesh.id();
            is_reachable.then_some(Upstream { coordinator, term, link })
        });
        self.tracker.handle_upstream(upstream, self.started.elapsed());
        self.flush();
    }

    fn follow_time(&mut self) {
        let view = self.view.borrow();
        let state = |name: &str| {
            view.models.iter().find(|model| model.name == name).map(|model| model.state())
        };
        self.tracker.handle_isolation(&view.detail, self.started.elapsed());
        self.tracker.handle_time(self.started.elapsed(), state);
        drop(view);
        self.flush();
    }

    fn flush(&mut self) {
        while let Some(action) = self.tracker.poll() {
            match action {
                Action::Send(to, body) => self.send(to, body),
                Action::Notify(id, update) => self.notify(id, update),
            }
        }
    }

    fn send(&mut self, to: NodeId, body: Body) {
        let submitted = match &body {
            Body::Submit(submit) => Some(SequenceId::of(submit.request)),
            _ => None,
        };
        if let Some(subscriber) = submitted.and_then(|id| self.subscribers.get_mut(&id)) {
            subscriber.observer.record_submit();
        }
        // A lost cancel only wastes work, so only a lost submit is an error.
        if let (Err(cause), Some(id)) = (self.mesh.send(to, body), submitted) {
            let message = format_args!("cannot reach the coordinator: {cause}; try again shortly");
            let cause = ApiError::new(ErrorKind::Unavailable, message);
            self.tracker.interrupt(id, cause, self.started.elapsed());
        }
    }

    /// Passes an update to the sequence's request. It never waits: a request that has fallen too
    /// far behind loses its sequence.
    fn notify(&mut self, id: SequenceId, mut update: Update) {
        let Some(subscriber) = self.subscribers.get_mut(&id) else { return };
        // The channel's last slot is kept for the error that says so.
        if subscriber.updates.capacity() == 1 {
            let message = "the reply was cancelled because the client had stopped reading it";
            update = Update::Failed(ApiError::new(ErrorKind::SlowClient, message));
        }
        subscriber.observer.record(&update);
        let is_last = update.is_last();
        if subscriber.updates.try_send(ChoiceUpdate { choice: subscriber.choice, update }).is_err()
            || is_last
        {
            self.subscribers.remove(&id);
            self.tracker.abandon(id);
        }
    }
}

impl Actor for SequenceActor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.set_mailbox_capacity(MAILBOX_MESSAGES);
        self.models.remember();
        self.models.follow_view();
        context.add_message_stream(changes(self.view.clone()).map(|()| Changed::View));
        context.add_message_stream(changes(self.links.clone()).map(|()| Changed::Links));
        context.run_interval(TICK, |actor, _| {
            actor.follow_time();
            actor.models.remember();
        });
    }
}

fn changes<T>(receiver: watch::Receiver<T>) -> impl futures::Stream<Item = ()> {
    stream::unfold(receiver, |mut receiver| async {
        receiver.changed().await.ok().map(|()| ((), receiver))
    })
}

#[derive(Message)]
#[rtype("()")]
enum Changed {
    View,
    Links,
}

impl Handler<Changed> for SequenceActor {
    type Result = ();

    fn handle(&mut self, changed: Changed, _: &mut Context<Self>) {
        self.follow_coordinator();
        self.follow_time();
        if let Changed::View = changed {
            self.models.remember();
            self.models.follow_view();
        }
    }
}

impl Handler<Envelope> for SequenceActor {
    type Result = ();

    fn handle(&mut self, envelope: Envelope, _: &mut Context<Self>) {
        if let Body::Generated(generated) = envelope.body {
            self.tracker.handle_generated(envelope.from, generated, self.started.elapsed());
            self.flush();
        }
    }
}

#[derive(Message)]
#[rtype("()")]
pub(crate) enum Command {
    /// Starts a request's sequences, one for each choice.
    Submit { submits: Vec<Submit>, arrival: Arrival, updates: mpsc::Sender<ChoiceUpdate> },
    /// Ends a sequence whose text is complete.
    Stop(SequenceId),
    /// Cancels the sequences of a request that has gone.
    Abandon(Vec<SequenceId>),
    /// Ends every sequence with an error, since the node is stopping.
    FailAll,
}

impl Handler<Command> for SequenceActor {
    type Result = ();

    fn handle(&mut self, command: Command, _: &mut Context<Self>) {
        let now = self.started.elapsed();
        match command {
            Command::Submit { submits, arrival, updates } => {
                self.open_requests.send_modify(|count| *count += 1);
                // Dropping `updates` closes the request's channel, which it reports as a shutdown.
                if self.is_closing {
                    return;
                }
                // The request may have seen a newer view than this actor has been told of.
                self.follow_coordinator();
                for (choice, mut submit) in submits.into_iter().enumerate() {
                    let observer = SequenceObserver::begin(&self.metrics, &arrival, &mut submit);
                    let subscriber = Subscriber { choice, updates: updates.clone(), observer };
                    self.subscribers.insert(SequenceId::of(submit.request), subscriber);
                    self.tracker.submit(submit, now);
                }
            }
            Command::Stop(id) => self.tracker.stop(id, now),
            Command::FailAll => self.tracker.fail_all(&shutting_down()),
            Command::Abandon(ids) => {
                self.open_requests.send_modify(|count| *count -= 1);
                for id in ids {
                    self.subscribers.remove(&id);
                    self.tracker.abandon(id);
                }
            }
        }
        self.flush();
    }
}

/// Refuses new requests from now on, and gives the count of those that are open.
#[derive(Message)]
#[rtype("watch::Receiver<usize>")]
struct Close;

impl Handler<Close> for SequenceActor {
    type Result = MessageResult<Close>;

    fn handle(&mut self, _: Close, _: &mut Context<Self>) -> Self::Result {
        self.is_closing = true;
        MessageResult(self.open_requests.subscribe())
    }
}

/// Makes the actor refuse new requests, and lets the open ones finish until `grace` completes.
/// Those that remain then fail.
pub(crate) async fn drain(actor: &Addr<SequenceActor>, grace: impl Future<Output = ()>) {
    let Ok(mut open_requests) = actor.send(Close).await else { return };
    tokio::select! {
        _ = open_requests.wait_for(|&count| count == 0) => {}
        () = grace => actor.do_send(Command::FailAll),
    }
    timeout(LAST_EVENT_TIMEOUT, open_requests.wait_for(|&count| count == 0)).await.ok();
}

pub(super) fn shutting_down() -> ApiError {
    let message =
        "this node is shutting down; send the request to another, or again once it is back";
    ApiError::new(ErrorKind::Unavailable, message)
}
