//! The coordinator actor: ferries messages and the time to a [`Member`], and carries out its actions.
//!
//! It has a thread to itself, so neither compute nor clients can hold up a heartbeat. That thread plans
//! and writes to the disk, so the models' schedulers run on others: see `engine_driver`.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashMap},
    io,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant, UNIX_EPOCH},
};

use actix::{
    Actor, ActorFutureExt, Addr, Arbiter, ArbiterHandle, AsyncContext, Context, Handler, WrapFuture,
};
use covey_actors::{Envelope, Network, ReceivedGossip, Refusal, WeightStore};
use covey_proto::{
    Destination, Failure, FailureKind, NodeId,
    peer::{
        Catalog, ClusterView, IncompatiblePeer, NodeInfo, Presence, StageReport, StoredState,
        admin_call::Request, admin_reply::Reply,
    },
};
use covey_registry::ConstraintCompiler;
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio::sync::watch;

use crate::{
    action::Action,
    engine_driver::EngineDrivers,
    member::{Member, MemberConfig, TICK, VersionConflict},
    store::{self, StoreError},
};

/// How long a starting node listens for a leader before it may claim a term.
const LISTEN_FOR: Duration = Duration::from_millis(1500);

/// How long a node that gives up its work waits for there to be a leader.
const ELECTION_LIMIT: Duration = Duration::from_secs(3);

/// At this many waiting messages, senders wait too.
const MAILBOX_CAPACITY: usize = 1024;

/// What a coordinator actor starts from.
#[derive(Clone, Debug)]
pub struct CoordinatorConfig {
    /// What this node tells the others about itself.
    pub info: NodeInfo,
    /// Where the term and catalog are kept. Without a folder they last as long as the process.
    pub data_dir: Option<PathBuf>,
}

/// Why the coordinator actor did not start.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum StartError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("cannot start the coordinator's thread: {0}")]
    Thread(io::Error),
}

/// The actor that takes a node's part in the election, and coordinates the cluster while the node leads.
pub struct Coordinator {
    member: Member,
    network: Network,
    data_dir: Option<PathBuf>,
    started: Instant,
    view: watch::Sender<ClusterView>,
    catalog: watch::Sender<Catalog>,
    /// Why the last write of the node's state failed, if it did.
    store_failure: watch::Sender<Option<String>>,
    /// The admin calls that have no final answer yet.
    calls: HashMap<u64, Answers>,
    last_call: u64,
    engines: EngineDrivers,
}

/// Holds a call's latest answer, so a slow caller skips progress but never the final one.
type Answers = watch::Sender<Option<Reply>>;

/// A handle on the coordinator actor, which stops when the last clone is dropped.
#[derive(Clone)]
pub struct CoordinatorHandle {
    actor: Addr<Coordinator>,
    me: NodeId,
    view: watch::Receiver<ClusterView>,
    presence: watch::Sender<Presence>,
    store_failure: watch::Receiver<Option<String>>,
    _thread: Arc<Thread>,
}

/// Stops the actor's thread when it is dropped.
struct Thread(ArbiterHandle);

/// An admin call that was made on this node.
#[derive(actix::Message)]
#[rtype(result = "()")]
struct Call {
    request: Request,
    answers: Answers,
}

impl Coordinator {
    /// Starts the actor. Call it inside a running actix system.
    pub fn start(
        config: CoordinatorConfig,
        network: Network,
        weights: &WeightStore,
        compiler: ConstraintCompiler,
        stage_reports: watch::Receiver<Vec<StageReport>>,
    ) -> Result<CoordinatorHandle, StartError> {
        let CoordinatorConfig { info, data_dir } = config;
        let stored = data_dir.as_deref().map(store::load).transpose()?.unwrap_or_default();
        let listen_for = if network.addresses().is_empty() { Duration::ZERO } else { LISTEN_FOR };
        // An answer that is on its way to this node's previous run must match no call of this one.
        let last_call = info.incarnation;
        let me = network.mesh().id();
        let catalog = watch::Sender::new(stored.catalog.clone().unwrap_or_default());
        weights.follow_catalog(catalog.subscribe());
        let presence = if stored.is_paused {
            tracing::warn!("this node is paused, and takes no work until `covey node resume`");
            Presence::Paused
        } else {
            Presence::Active
        };
        let mut member = Member::new(MemberConfig { id: me, info, stored, listen_for });
        member.handle_wall_clock(unix_time());
        let (view, seen) = watch::channel(ClusterView::default());
        let started = Instant::now();
        let engines = EngineDrivers::new(network.mesh().clone(), compiler, seen.clone(), started);
        let actor = Self {
            member,
            network,
            data_dir,
            started,
            view,
            catalog,
            store_failure: watch::Sender::default(),
            calls: HashMap::new(),
            last_call,
            engines,
        };

        let thread = Arbiter::builder().name(|_, _| "covey-coordinator".to_owned()).try_build();
        let thread = Thread(thread.map_err(StartError::Thread)?.handle());
        let (presence, presence_changes) = watch::channel(presence);
        let prefetch_reports = weights.prefetch_reports();
        let store_failure = actor.store_failure.subscribe();
        let actor = Self::start_in_arbiter(&thread.0, |ctx| {
            let mut actor = actor.connect(stage_reports, ctx);
            actor.follow(prefetch_reports, ctx, Member::handle_prefetch_reports);
            actor.follow(presence_changes, ctx, Member::handle_presence);
            actor
        });
        Ok(CoordinatorHandle {
            actor,
            me,
            view: seen,
            presence,
            store_failure,
            _thread: Arc::new(thread),
        })
    }

    /// Subscribes the actor to its inputs.
    fn connect(
        mut self,
        stage_reports: watch::Receiver<Vec<StageReport>>,
        ctx: &mut Context<Self>,
    ) -> Self {
        ctx.set_mailbox_capacity(MAILBOX_CAPACITY);
        self.network.mesh().register(Destination::Coordinator, ctx.address().recipient());
        self.network.subscribe(ctx.address().recipient());
        self.follow(self.network.mesh().links(), ctx, |member, links, now| {
            member.handle_links(&links, now);
        });
        self.follow(self.network.link_reports(), ctx, |member, reports, _| {
            member.handle_link_reports(reports);
        });
        self.follow(self.network.refused(), ctx, |member, refused, now| {
            member.handle_version_conflicts(version_conflicts(refused), now);
        });
        self.follow(stage_reports, ctx, Member::handle_stage_reports);
        // Any input takes the engines' events first, so an urgent one needs nothing more.
        self.follow(self.engines.urgent_events(), ctx, |_, (), _| {});
        ctx.run_interval(TICK, |actor, _| {
            // Without its coordinator the node is seen as lost, and another takes over its requests.
            if let Some(model) = actor.engines.find_stuck_engine() {
                tracing::error!("the scheduler of {model} has stopped answering");
                Arbiter::current().stop();
            }
            actor.member.handle_wall_clock(unix_time());
            actor.drive(Member::handle_time);
        });
        self
    }

    /// Gives the member a watched value now, and again at each change.
    fn follow<T: Clone + 'static>(
        &mut self,
        mut source: watch::Receiver<T>,
        ctx: &mut Context<Self>,
        handle: fn(&mut Member, T, Duration),
    ) {
        let value = source.borrow_and_update().clone();
        self.drive(|member, now| handle(member, value, now));
        let changed = async move { source.changed().await.map(|()| source) };
        ctx.spawn(changed.into_actor(self).map(move |source, actor, ctx| {
            if let Ok(source) = source {
                actor.follow(source, ctx, handle);
            }
        }));
    }

    /// Gives the member the engines' events and then one input, and carries out what follows.
    fn drive(&mut self, input: impl FnOnce(&mut Member, Duration)) {
        while let Some(event) = self.engines.poll_event() {
            self.member.handle_engine_event(event, self.started.elapsed());
        }
        input(&mut self.member, self.started.elapsed());
        self.publish_view();
        while let Some(action) = self.member.poll_action() {
            self.carry_out(action);
        }
    }

    /// Publishes the view to the gateway. That comes before any answer, so that a caller who hears
    /// "ready" finds the gateway ready too.
    fn publish_view(&self) {
        let detail = || self.member.isolation(self.started.elapsed());
        let view = self.member.view().map_or_else(
            || Cow::Owned(ClusterView { detail: detail(), ..ClusterView::default() }),
            Cow::Borrowed,
        );
        if *self.view.borrow() != *view {
            self.view.send_replace(view.into_owned());
        }
    }

    fn carry_out(&mut self, action: Action) {
        match action {
            Action::Send { to, body } => {
                if let Err(error) = self.network.mesh().send(to, body) {
                    tracing::debug!("a message was not sent: {error}");
                }
            }
            Action::Gossip(gossip) => self.network.publish(gossip),
            Action::Store(state) => self.store(state),
            Action::Engine(command) => self.engines.send(command),
            Action::Answer { id, reply } => {
                let is_final = !matches!(reply, Reply::Progress(_));
                if let Some(answers) = self.calls.get(&id) {
                    answers.send_replace(Some(reply));
                }
                if is_final {
                    self.calls.remove(&id);
                }
            }
        }
    }

    fn store(&mut self, state: StoredState) {
        let catalog = state.catalog.clone().unwrap_or_default();
        self.catalog.send_if_modified(|old| std::mem::replace(old, catalog) != *old);
        let outcome = self.data_dir.as_deref().map_or(Ok(()), |folder| {
            store::save(folder, state).map_err(|error| store::explain(folder, &error))
        });
        self.store_failure.send_replace(outcome.clone().err());
        self.member.handle_stored(outcome, self.started.elapsed());
        self.publish_view();
    }
}

fn unix_time() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn version_conflicts(refused: BTreeMap<NodeId, Refusal>) -> Vec<VersionConflict> {
    let conflict = |(node, refusal)| match refusal {
        Refusal::Version { theirs, name, prevails, .. } => Some(VersionConflict {
            peer: IncompatiblePeer { node: Some(node), name, version: theirs.to_string() },
            peer_prevails: prevails,
        }),
        _ => None,
    };
    refused.into_iter().filter_map(conflict).collect()
}

impl Actor for Coordinator {
    type Context = Context<Self>;
}

impl Handler<Envelope> for Coordinator {
    type Result = ();

    fn handle(&mut self, Envelope { from, body }: Envelope, _: &mut Context<Self>) {
        self.drive(|member, now| member.handle_message(from, body, now));
    }
}

impl Handler<ReceivedGossip> for Coordinator {
    type Result = ();

    fn handle(&mut self, ReceivedGossip { from, gossip }: ReceivedGossip, _: &mut Context<Self>) {
        self.drive(|member, now| member.handle_gossip(from, gossip, now));
    }
}

impl Handler<Call> for Coordinator {
    type Result = ();

    fn handle(&mut self, Call { request, answers }: Call, _: &mut Context<Self>) {
        let id = self.last_call.wrapping_add(1);
        self.last_call = id;
        self.calls.insert(id, answers);
        self.drive(|member, now| member.handle_call(id, request, now));
    }
}

impl CoordinatorHandle {
    /// The models that this node's gateway may offer.
    pub fn view(&self) -> watch::Receiver<ClusterView> {
        self.view.clone()
    }

    /// Why this node cannot store its state at present, if it cannot.
    pub fn store_failure(&self) -> Option<String> {
        self.store_failure.borrow().clone()
    }

    /// Says whether this node takes work. If it does not, this waits until no model needs the node,
    /// and says whether that came about within `limit`.
    pub async fn set_presence(&self, presence: Presence, limit: Duration) -> bool {
        self.presence.send_replace(presence);
        let mut view = self.view();
        let deadline = tokio::time::Instant::now() + limit;
        let is_in_effect =
            |view: &ClusterView| view.drained.contains(&self.me) != (presence == Presence::Active);
        while !is_in_effect(&view.borrow_and_update()) {
            let wait = if view.borrow().coordinator.is_some() { limit } else { ELECTION_LIMIT };
            let until = deadline.min(tokio::time::Instant::now() + wait);
            if !matches!(tokio::time::timeout_at(until, view.changed()).await, Ok(Ok(()))) {
                // With no coordinator, nothing is asked of this node.
                return view.borrow().coordinator.is_none();
            }
        }
        true
    }

    /// Makes an admin call, and gives its progress and then its final answer.
    pub async fn call(&self, request: Request) -> BoxStream<'static, Reply> {
        let (answers, answered) = watch::channel(None);
        self.actor.send(Call { request, answers }).await.ok();
        let replies = stream::unfold(Some(answered), |answers| async {
            let mut answers = answers?;
            let reply =
                answers.changed().await.ok().and_then(|()| answers.borrow_and_update().clone());
            let stopping = || Failure::new(FailureKind::Unavailable, "the node is stopping");
            let reply = reply.unwrap_or_else(|| Reply::Failure(stopping()));
            let rest = matches!(reply, Reply::Progress(_)).then_some(answers);
            Some((reply, rest))
        });
        replies.boxed()
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.0.stop();
    }
}
