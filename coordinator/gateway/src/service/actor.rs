//! The gateway actor: it ferries between the mesh, the replies and [`Flights`].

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
    observer::{Arrival, Watch},
    tracker::{Action, Flights, SequenceId, Update, Upstream},
};
use crate::{
    error::{ApiError, ErrorKind},
    metrics::Metrics,
};

const MAILBOX_MESSAGES: usize = 1024;
const TICK: Duration = Duration::from_millis(250);

/// How long a node that stops gives its clients to read up to their last events.
const LAST_EVENT_TIMEOUT: Duration = Duration::from_secs(2);

/// The actor that holds a node's requests in flight.
pub(crate) struct SequenceActor {
    flights: Flights,
    owners: HashMap<SequenceId, Owner>,
    mesh: Mesh,
    metrics: Arc<Metrics>,
    models: Arc<Models>,
    view: watch::Receiver<ClusterView>,
    links: watch::Receiver<BTreeMap<NodeId, u64>>,
    started: Instant,
    /// How many requests still have their [`Sequences`].
    open_requests: watch::Sender<usize>,
    is_closing: bool,
}

/// An update, and the choice of its request that it is for.
pub(crate) struct ChoiceUpdate {
    pub choice: usize,
    pub update: Update,
}

struct Owner {
    choice: usize,
    updates: mpsc::Sender<ChoiceUpdate>,
    watch: Watch,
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
            flights: Flights::default(),
            owners: HashMap::new(),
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
        let (coordinator, term) = {
            let view = self.view.borrow();
            (view.coordinator, view.term)
        };
        let upstream = coordinator.and_then(|coordinator| {
            let link = self.links.borrow().get(&coordinator).copied();
            let is_reachable = link.is_some() || coordinator == self.mesh.id();
            is_reachable.then_some(Upstream { coordinator, term, link })
        });
        self.flights.handle_upstream(upstream, self.started.elapsed());
        self.flush();
    }

    fn follow_time(&mut self) {
        let view = self.view.borrow();
        let state = |name: &str| view.models.iter().find(|it| it.name == name).map(|it| it.state());
        self.flights.handle_isolation(&view.detail, self.started.elapsed());
        self.flights.handle_time(self.started.elapsed(), state);
        drop(view);
        self.flush();
    }

    fn flush(&mut self) {
        while let Some(action) = self.flights.poll() {
            match action {
                Action::Send(to, body) => self.send(to, body),
                Action::Tell(id, update) => self.tell(id, update),
            }
        }
    }

    fn send(&mut self, to: NodeId, body: Body) {
        let submitted = match &body {
            Body::Submit(submit) => Some(SequenceId::of(submit.request)),
            _ => None,
        };
        if let Some(owner) = submitted.and_then(|id| self.owners.get_mut(&id)) {
            owner.watch.note_submit();
        }
        // A lost cancel wastes work and harms nothing, so only a lost submit is an error.
        if let (Err(cause), Some(id)) = (self.mesh.send(to, body), submitted) {
            let message = format_args!("cannot reach the coordinator: {cause}; try again shortly");
            let cause = ApiError::new(ErrorKind::Unavailable, message);
            self.flights.interrupt(id, cause, self.started.elapsed());
        }
    }

    /// Never waits: a reply that has fallen too far behind loses its sequence.
    fn tell(&mut self, id: SequenceId, mut update: Update) {
        let Some(owner) = self.owners.get_mut(&id) else { return };
        // The channel's last slot is kept for saying so.
        if owner.updates.capacity() == 1 {
            let message = "the reply was cancelled because the client had stopped reading it";
            update = Update::Failed(ApiError::new(ErrorKind::SlowClient, message));
        }
        owner.watch.note(&update);
        let is_last = update.is_last();
        if owner.updates.try_send(ChoiceUpdate { choice: owner.choice, update }).is_err() || is_last
        {
            self.owners.remove(&id);
            self.flights.abandon(id);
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
            self.flights.handle_generated(envelope.from, generated, self.started.elapsed());
            self.flush();
        }
    }
}

#[derive(Message)]
#[rtype("()")]
pub(crate) enum Command {
    /// Starts a request's sequences, one for each choice.
    Submit {
        submits: Vec<Submit>,
        arrival: Arrival,
        updates: mpsc::Sender<ChoiceUpdate>,
    },
    Stop(SequenceId),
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
                // The request learns of it when its channel closes.
                if self.is_closing {
                    return;
                }
                // The request may have seen a view whose notice has not reached this actor yet.
                self.follow_coordinator();
                for (choice, mut submit) in submits.into_iter().enumerate() {
                    let watch = Watch::begin(&self.metrics, &arrival, &mut submit);
                    let owner = Owner { choice, updates: updates.clone(), watch };
                    self.owners.insert(SequenceId::of(submit.request), owner);
                    self.flights.submit(submit, now);
                }
            }
            Command::Stop(id) => self.flights.stop(id, now),
            Command::FailAll => self.flights.fail_all(&shutting_down()),
            Command::Abandon(ids) => {
                self.open_requests.send_modify(|count| *count -= 1);
                for id in ids {
                    self.owners.remove(&id);
                    self.flights.abandon(id);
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

/// Makes the actor refuse new requests, and lets the open ones finish until `grace` completes. Those
/// that remain then fail.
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
