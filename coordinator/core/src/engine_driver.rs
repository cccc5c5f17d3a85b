//! Runs each model's [`ModelEngine`] on a thread of its own.
//!
//! The thread that receives a request or a step result puts it straight on the engine's queue, and the
//! engine's thread puts the next step on the socket. The coordinator's thread, which plans,
//! elects and writes to the disk, is no part of a token's way.
//!
//! - `result_wait`: whether the engine's thread polls the links for a step's result.

mod result_wait;

use std::{
    collections::{BTreeMap, HashMap},
    io,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError, RwLock,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use actix::{Arbiter, ArbiterHandle};
use covey_actors::{Envelope, Expected, Mesh};
use covey_proto::{
    Body, Failure, FailureKind, NodeId,
    peer::{ClusterView, Submit},
};
use covey_registry::ConstraintCompiler;
use covey_text::OutputConstraint;
use tokio::{
    sync::{mpsc, watch},
    task::{AbortHandle, JoinSet},
    time::MissedTickBehavior,
};

use self::result_wait::ResultWait;
use crate::{
    engine::{
        Command, CommandKind, EngineRoutes, Event, EventKind, EventQueue, ModelEngine, Output,
        refusal,
    },
    member::TICK,
    traces::RequestTraces,
};

/// A request is refused while this many messages wait for its engine.
const MAX_WAITING_FOR_SUBMIT: usize = 2048;

/// A cancel or a result is dropped while this many wait. Each follows from a request or a step that was
/// taken, so only a faulty peer sends so many. The scheduler notices a result that is missing.
const MAX_WAITING: usize = 16 * 1024;

/// An engine is stuck once it has missed this many of the coordinator's ticks, which is half a minute.
/// Ticks are counted in place of time, since a machine that sleeps stops both threads.
const MAX_MISSED_TICKS: usize = 120;

/// The coordinator's handle on the engines' threads. Each ends with its model's last scheduler, and
/// all end when this is dropped.
pub struct EngineDrivers {
    directory: Arc<RwLock<Directory>>,
    resources: DriverResources,
}

/// What every engine's thread is given.
#[derive(Clone)]
struct DriverResources {
    mesh: Mesh,
    compiler: ConstraintCompiler,
    /// Has what the compiler needs to know of each model.
    view: watch::Receiver<ClusterView>,
    /// The start of the coordinator's clock, on which the leader reads a report's times.
    started: Instant,
    events: Arc<Mutex<EventQueue>>,
    /// Changes with each urgent event.
    urgent_events: watch::Sender<()>,
}

/// Read by every thread that receives messages, and written by the coordinator's for each command.
#[derive(Default)]
struct Directory {
    routes: EngineRoutes,
    /// The queue of each model's engine.
    queues: BTreeMap<String, InputQueue>,
}

struct InputQueue {
    sender: mpsc::UnboundedSender<Input>,
    /// Counts the messages from the mesh. Commands need no bound, and must never be dropped.
    waiting: Arc<AtomicUsize>,
    /// Counts the coordinator's ticks since the engine last had one of its own.
    missed_ticks: Arc<AtomicUsize>,
}

#[expect(clippy::large_enum_variant, reason = "nearly every input is a message")]
enum Input {
    Message(Envelope),
    Command(Command),
}

impl EngineDrivers {
    /// Has the mesh give requests and step results to the engines from now on.
    pub fn new(
        mesh: Mesh,
        compiler: ConstraintCompiler,
        view: watch::Receiver<ClusterView>,
        started: Instant,
    ) -> Self {
        let directory = Arc::<RwLock<Directory>>::default();
        let shared = Arc::clone(&directory);
        mesh.register_engine_router(move |mesh, envelope| {
            shared.read().unwrap_or_else(PoisonError::into_inner).deliver(mesh, envelope)
        });
        let events = Arc::default();
        let urgent_events = watch::Sender::new(());
        Self {
            directory,
            resources: DriverResources { mesh, compiler, view, started, events, urgent_events },
        }
    }

    /// Changes whenever there is an event that the leader must act on at once.
    pub fn urgent_events(&self) -> watch::Receiver<()> {
        self.resources.urgent_events.subscribe()
    }

    /// Takes the oldest event that the leader has not had.
    pub fn poll_event(&self) -> Option<Event> {
        self.resources.events().pop()
    }

    /// Counts one of the coordinator's ticks against each engine, and returns a model whose engine is stuck.
    pub fn find_stuck_engine(&self) -> Option<String> {
        let directory = self.directory.read().unwrap_or_else(PoisonError::into_inner);
        let (model, _) = directory.queues.iter().find(|(_, queue)| {
            queue.missed_ticks.fetch_add(1, Ordering::Relaxed) >= MAX_MISSED_TICKS
        })?;
        Some(model.clone())
    }

    /// Gives a command to its model's engine, which is started if need be. Call it on the coordinator's
    /// thread.
    pub fn send(&self, command: Command) {
        let model = command.pipeline.model.clone();
        let is_running = self
            .directory
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .queues
            .contains_key(&model);
        // The thread starts before the lock is taken, which would hold up other models' tokens.
        let mut new_queue = None;
        if !is_running && matches!(command.kind, CommandKind::Start { .. }) {
            match Driver::spawn(self.resources.clone()) {
                Ok(queue) => new_queue = Some(queue),
                Err(error) => {
                    let message = format!("the coordinator cannot start a thread: {error}");
                    let failure = Failure::new(FailureKind::Unavailable, message);
                    let kind = EventKind::Failed { failure, stalled_node: None };
                    return self.resources.tell_leader(Event { epoch: command.epoch, kind });
                }
            }
        }

        let mut directory = self.directory.write().unwrap_or_else(PoisonError::into_inner);
        if let Some(queue) = new_queue {
            directory.queues.insert(model.clone(), queue);
        }
        directory.routes.apply(&command);
        if let Some(queue) = directory.queues.get(&model) {
            // An error means that the node is stopping.
            queue.sender.send(Input::Command(command)).ok();
        }
        if !directory.routes.has_model(&model) {
            directory.queues.remove(&model);
        }
    }
}

impl Drop for EngineDrivers {
    fn drop(&mut self) {
        *self.directory.write().unwrap_or_else(PoisonError::into_inner) = Directory::default();
    }
}

impl DriverResources {
    fn events(&self) -> MutexGuard<'_, EventQueue> {
        self.events.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn tell_leader(&self, event: Event) {
        let is_urgent = event.is_urgent();
        self.events().push(event);
        if is_urgent {
            self.urgent_events.send_replace(());
        }
    }
}

impl Directory {
    /// Queues a message for its engine, or gives it back for the coordinator.
    fn deliver(&self, mesh: &Mesh, envelope: Envelope) -> Option<Envelope> {
        if matches!(envelope.body, Body::Cancel(_)) {
            for queue in self.queues.values() {
                queue.push(mesh, envelope.clone());
            }
            return None;
        }
        let model = self.routes.model_for(&envelope.body);
        let Some(queue) = model.and_then(|model| self.queues.get(model)) else {
            return Some(envelope);
        };
        queue.push(mesh, envelope);
        None
    }
}

impl InputQueue {
    fn push(&self, mesh: &Mesh, envelope: Envelope) {
        let waiting = self.waiting.load(Ordering::Relaxed);
        if let Body::Submit(submit) = &envelope.body
            && waiting >= MAX_WAITING_FOR_SUBMIT
        {
            let message = "the coordinator has too many new requests; try again later";
            let failure = Failure::new(FailureKind::Overloaded, message);
            // A gateway that cannot be reached has given the request up already.
            mesh.send(envelope.from, refusal(submit, failure)).ok();
        } else if waiting < MAX_WAITING {
            self.waiting.fetch_add(1, Ordering::Relaxed);
            self.sender.send(Input::Message(envelope)).ok();
        }
    }
}

/// Ferries messages and the time to one engine, and carries out its outputs.
struct Driver {
    engine: ModelEngine,
    resources: DriverResources,
    links: watch::Receiver<BTreeMap<NodeId, u64>>,
    missed_ticks: Arc<AtomicUsize>,
    traces: RequestTraces,
    result_wait: ResultWait,
    compilations: JoinSet<Compiled>,
    /// Stops the compilation for a gateway's request, if that is cancelled.
    abort_handles: HashMap<(NodeId, u64), AbortHandle>,
}

struct Compiled {
    gateway: NodeId,
    request: u64,
    constraint: Result<OutputConstraint, Failure>,
}

/// Ends an engine's thread with its task.
struct ThreadGuard {
    own: ArbiterHandle,
    coordinator: ArbiterHandle,
    has_finished: bool,
}

impl Drop for ThreadGuard {
    fn drop(&mut self) {
        // Nobody could end the requests of an engine that has panicked. Without its coordinator, the
        // node is seen as lost, and the gateways submit them to the next.
        if !self.has_finished {
            self.coordinator.stop();
        }
        self.own.stop();
    }
}

impl Driver {
    fn spawn(resources: DriverResources) -> io::Result<InputQueue> {
        let thread =
            Arbiter::builder().name(|_, _| "covey-engine".to_owned()).try_build()?.handle();
        let mut links = resources.mesh.links();
        links.mark_changed();
        let missed_ticks = Arc::<AtomicUsize>::default();
        let driver = Self {
            engine: ModelEngine::default(),
            resources,
            links,
            missed_ticks: Arc::clone(&missed_ticks),
            traces: RequestTraces::default(),
            result_wait: ResultWait::default(),
            compilations: JoinSet::new(),
            abort_handles: HashMap::new(),
        };
        let (sender, inputs) = mpsc::unbounded_channel();
        let waiting = Arc::new(AtomicUsize::new(0));
        let queue = InputQueue { sender, waiting: Arc::clone(&waiting), missed_ticks };
        let guard = ThreadGuard {
            own: thread.clone(),
            coordinator: Arbiter::current(),
            has_finished: false,
        };
        thread.spawn(async move {
            let mut guard = guard;
            driver.run(inputs, &waiting).await;
            guard.has_finished = true;
            drop(guard);
        });
        Ok(queue)
    }

    /// Returns once the queue has been closed and emptied.
    async fn run(mut self, mut inputs: mpsc::UnboundedReceiver<Input>, waiting: &AtomicUsize) {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                input = inputs.recv() => match input {
                    Some(Input::Message(envelope)) => {
                        waiting.fetch_sub(1, Ordering::Relaxed);
                        self.handle_message(envelope);
                    }
                    Some(Input::Command(command)) => self.engine.handle_command(command, self.now()),
                    None => return,
                },
                Some(joined) = self.compilations.join_next() => {
                    // The task of a cancelled request gives an error.
                    if let Ok(Compiled { gateway, request, constraint }) = joined {
                        self.abort_handles.remove(&(gateway, request));
                        self.engine.handle_constraint(gateway, request, constraint, self.now());
                    }
                }
                _ = ticks.tick() => {
                    self.missed_ticks.store(0, Ordering::Relaxed);
                    self.follow_links();
                    self.engine.handle_time(self.now());
                }
            }
            while let Some(output) = self.engine.poll_output() {
                self.carry_out(output);
            }
            if self.result_wait.is_result_near(self.now(), Expected::RemoteWork.limit()) {
                let has_input = || (!inputs.is_empty()).then_some(());
                self.resources.mesh.poll_until(Expected::RemoteWork, has_input, || ());
            }
        }
    }

    fn handle_message(&mut self, Envelope { from, mut body }: Envelope) {
        self.follow_links();
        match &mut body {
            Body::Submit(submit) => {
                if !submit.traceparent.is_empty() {
                    let link = self.links.borrow().get(&from).copied();
                    self.traces.begin(from, link, submit);
                }
                if submit.constraint.is_some() {
                    self.compile(from, submit);
                }
            }
            Body::Cancel(cancel) => {
                if let Some(compilation) = self.abort_handles.remove(&(from, cancel.request)) {
                    compilation.abort();
                }
            }
            Body::StepResult(_) => {
                self.result_wait.handle_result(from != self.resources.mesh.id(), self.now());
            }
            _ => {}
        }
        self.engine.handle_message(from, body, self.now());
    }

    fn compile(&mut self, gateway: NodeId, submit: &Submit) {
        let view = self.resources.view.borrow();
        let model = view.models.iter().find(|model| model.name == submit.model);
        let compiling = self.resources.compiler.compile(model, submit);
        let request = submit.request;
        let task = async move { Compiled { gateway, request, constraint: compiling.await } };
        self.abort_handles.insert((gateway, request), self.compilations.spawn(task));
    }

    fn follow_links(&mut self) {
        if self.links.has_changed().unwrap_or(false) {
            let links = self.links.borrow_and_update().clone();
            self.traces.follow_links(&links);
            self.engine.handle_links(&links, self.now());
        }
    }

    fn carry_out(&mut self, output: Output) {
        match output {
            Output::Send { to, body } => {
                match &body {
                    Body::Generated(generated) => self.traces.record(to, generated),
                    Body::Step(_) => {
                        self.result_wait.handle_step(to != self.resources.mesh.id(), self.now());
                    }
                    _ => {}
                }
                if let Err(error) = self.resources.mesh.send(to, body) {
                    tracing::debug!("a message was not sent: {error}");
                }
            }
            Output::Event(event) => self.resources.tell_leader(event),
        }
    }

    fn now(&self) -> Duration {
        self.resources.started.elapsed()
    }
}
