//! The thread that drives a device's loaded shards. Of the code that runs steps and expert calls, only
//! this touches the mesh or reads the clock.
//!
//! The mesh puts those messages straight on this thread's queue, and this thread writes its output
//! to the socket, so no mailbox lies on a token's way. While it expects a peer's message it polls the
//! links itself, so no other thread does either.

use std::{
    cell::Cell,
    collections::BTreeMap,
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, PoisonError, RwLock,
        atomic::{AtomicUsize, Ordering},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use actix::Addr;
use bytes::Bytes;
use covey_device::{Device, Waker};
use covey_proto::{Failure, FailureKind, NodeId, PipelineId};
use tokio::sync::oneshot;

use super::{
    assignments::{Assignment, ShardKey},
    message::{Transmit, Waiter},
    shard::LoadedShard,
};
use crate::{
    kv::{BlockFetch, FetchBlocks, KvOwner},
    mesh::{Envelope, Expected, Mesh},
};

/// Schedulers keep a few steps in flight for each model, and each rank of a group may be two parts
/// ahead in each. Beyond this many messages, one fails.
const MAX_QUEUED_MESSAGES: usize = 1024;

/// A thread expects messages from peers for this long after it last had one or sent one.
const EXCHANGE_MEMORY: Duration = Duration::from_secs(1);

/// The shards that are ready on one device.
pub(super) type LoadedShards = BTreeMap<ShardKey, LoadedShard>;

/// Says which of this node's devices runs each of its stages. The stage worker writes it when a plan
/// changes, and the threads that receive steps read it.
#[derive(Default)]
pub(super) struct StageDirectory(RwLock<BTreeMap<ShardKey, (PipelineId, u32)>>);

impl StageDirectory {
    /// Lists `shards` in place of the pipeline's earlier ones.
    pub fn replace(&self, pipeline: &PipelineId, shards: &[Assignment]) {
        let mut devices = self.0.write().unwrap_or_else(PoisonError::into_inner);
        devices.retain(|_, (owner, _)| owner != pipeline);
        for shard in shards {
            devices.insert(shard.key(), (pipeline.clone(), shard.device.number));
        }
    }

    fn device(&self, key: ShardKey) -> Option<usize> {
        let devices = self.0.read().unwrap_or_else(PoisonError::into_inner);
        devices.get(&key).map(|&(_, device)| device as usize)
    }
}

type Call = Box<dyn FnOnce(&mut LoadedShards) + Send>;

#[expect(clippy::large_enum_variant, reason = "nearly every job is a message")]
enum Job {
    /// A message, with the time of its arrival.
    Message(Envelope, Instant),
    /// A model runner can go on, because an expert has come from the disk.
    Wake,
    /// A shard's deadline has passed, and no message is left to deliver.
    Timeout,
    /// The KV-cache owner has ended a fetch that a shard's imports wait for.
    Fetched {
        shard: ShardKey,
        id: u64,
        outcome: Result<Vec<Bytes>, Failure>,
    },
    Call(Call),
    Stop,
}

/// Puts messages on one compute thread's queue.
#[derive(Clone)]
pub(super) struct JobSender {
    jobs: mpsc::Sender<Job>,
    queued_messages: Arc<AtomicUsize>,
}

/// Owns a device's compute thread, which ends when this is dropped.
pub(super) struct Compute(JobSender);

/// Has the mesh give every step, call and reply from now on to its device's compute thread.
/// `job_senders` has one entry for each device.
pub(super) fn connect(mesh: &Mesh, directory: Arc<StageDirectory>, job_senders: Vec<JobSender>) {
    mesh.register_step_handler(move |mesh, envelope| {
        let key = ShardKey::of(&envelope.body);
        // A call names no stage of this node. It is for the expert worker, which is on device 0.
        let device = if key.stage.is_some() { directory.device(key) } else { Some(0) };
        match device.and_then(|device| job_senders.get(device)) {
            Some(job_sender) => job_sender.send(mesh, envelope),
            None => send_refusal(mesh, Waiter::of(envelope.from, &envelope.body).outdated()),
        }
    });
}

impl JobSender {
    fn send(&self, mesh: &Mesh, envelope: Envelope) {
        if self.queued_messages.fetch_add(1, Ordering::Relaxed) < MAX_QUEUED_MESSAGES {
            // An error means that the node is stopping.
            self.jobs.send(Job::Message(envelope, Instant::now())).ok();
        } else {
            self.queued_messages.fetch_sub(1, Ordering::Relaxed);
            let failure = Failure::new(FailureKind::Overloaded, "a node has too much work");
            send_refusal(mesh, Waiter::of(envelope.from, &envelope.body).refusal(failure));
        }
    }
}

impl Compute {
    pub fn start(
        mesh: &Mesh,
        kv_owner: &Addr<KvOwner>,
        device: &Arc<dyn Device>,
        thread_name: &str,
    ) -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel();
        let queued_messages = Arc::new(AtomicUsize::new(0));
        let driver = Driver {
            mesh: mesh.clone(),
            kv_owner: kv_owner.clone(),
            device: Arc::clone(device),
            jobs: jobs.clone(),
            origin: Instant::now(),
            last_exchange: Cell::new(None),
        };
        let counter = Arc::clone(&queued_messages);
        let thread = thread::Builder::new().name(thread_name.into());
        thread.spawn(move || driver.serve(&queue, &counter))?;
        Ok(Self(JobSender { jobs, queued_messages }))
    }

    pub fn job_sender(&self) -> JobSender {
        self.0.clone()
    }

    /// Makes a waker that has the thread look for work that can go on.
    pub fn waker(&self) -> Waker {
        let jobs = self.0.jobs.clone();
        Arc::new(move || drop(jobs.send(Job::Wake)))
    }

    /// Runs `work` on the thread, between two messages.
    pub async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut LoadedShards) -> T + Send + 'static,
    ) -> Result<T, Failure> {
        let (reply, answer) = oneshot::channel();
        self.0.jobs.send(Job::Call(Box::new(move |shards| drop(reply.send(work(shards)))))).ok();
        answer.await.map_err(|_| crashed())
    }
}

impl Drop for Compute {
    fn drop(&mut self) {
        self.0.jobs.send(Job::Stop).ok();
    }
}

/// Connects shards to the mesh, the KV-cache owner and the clock.
struct Driver {
    mesh: Mesh,
    kv_owner: Addr<KvOwner>,
    device: Arc<dyn Device>,
    /// This thread's own queue, on which the outcomes of fetches come back.
    jobs: mpsc::Sender<Job>,
    /// The times that shards are given count from here.
    origin: Instant,
    /// When the thread last had a message from a peer, or sent it one.
    last_exchange: Cell<Option<Instant>>,
}

impl Driver {
    fn serve(&self, queue: &mpsc::Receiver<Job>, queued_messages: &AtomicUsize) {
        let mut shards = LoadedShards::new();
        let mut is_busy = false;
        loop {
            let job = self.next_job(queue, &mut shards, is_busy);
            is_busy = matches!(job, Job::Message(..));
            match job {
                Job::Message(envelope, arrived) => {
                    queued_messages.fetch_sub(1, Ordering::Relaxed);
                    self.deliver(&mut shards, envelope, arrived);
                }
                Job::Wake => shards.retain(|&key, shard| survives(|| self.drive(key, shard))),
                Job::Timeout => shards.retain(|&key, shard| {
                    survives(|| {
                        shard.handle_timeout(self.origin.elapsed());
                        self.drive(key, shard);
                    })
                }),
                Job::Fetched { shard: key, id, outcome } => {
                    let Some(shard) = shards.get_mut(&key) else { continue };
                    let handle = || {
                        shard.handle_fetched(id, outcome);
                        self.drive(key, shard);
                    };
                    if !survives(handle) {
                        shards.remove(&key);
                    }
                }
                // The caller learns of a panic from its dropped reply.
                Job::Call(work) => _ = survives(|| work(&mut shards)),
                Job::Stop => break,
            }
        }
    }

    /// Waits for a job or for a shard's deadline. Shards that await replies use the time meanwhile.
    fn next_job(
        &self,
        queue: &mpsc::Receiver<Job>,
        shards: &mut LoadedShards,
        is_busy: bool,
    ) -> Job {
        let expected = self.expected(shards, is_busy);
        let deadline = shards.values().filter_map(LoadedShard::next_deadline).min();
        let deadline = deadline.map(|deadline| self.origin + deadline);
        let use_idle_time = || {
            if expected.is_from_peer() {
                self.device.keep_awake();
            }
            shards.retain(|_, shard| survives(|| _ = shard.use_idle_time()));
        };
        match self.mesh.receive(queue, expected, deadline, use_idle_time) {
            Ok(job) => job,
            Err(mpsc::RecvTimeoutError::Timeout) => Job::Timeout,
            Err(mpsc::RecvTimeoutError::Disconnected) => Job::Stop,
        }
    }

    /// What the thread waits for next. `is_busy` says whether its last job was a message.
    fn expected(&self, shards: &LoadedShards, is_busy: bool) -> Expected {
        if self.last_exchange.get().is_none_or(|time| time.elapsed() > EXCHANGE_MEMORY) {
            if is_busy { Expected::LocalWork } else { Expected::Nothing }
        } else if shards.values().any(LoadedShard::is_reply_due) {
            Expected::Reply
        } else {
            Expected::RemoteWork
        }
    }

    fn note_exchange(&self, node: NodeId) {
        if node != self.mesh.id() {
            self.last_exchange.set(Some(Instant::now()));
        }
    }

    /// Gives a message to its shard, and does all that follows. A shard that panics is dropped,
    /// unless this is the CPU's thread in a node, whose panic ends the process.
    fn deliver(&self, shards: &mut LoadedShards, envelope: Envelope, arrived: Instant) {
        let Envelope { from, body } = envelope;
        self.note_exchange(from);
        let waiter = Waiter::of(from, &body);
        let Some((&key, shard)) = shards.range_mut(ShardKey::of(&body).receivers()).next() else {
            return send_refusal(&self.mesh, waiter.outdated());
        };
        let handle = || {
            shard.handle_message(from, body, arrived.duration_since(self.origin));
            self.drive(key, shard);
        };
        if !survives(handle) {
            shards.remove(&key);
            send_refusal(&self.mesh, waiter.refusal(crashed()));
        }
    }

    /// Sends and computes in turn, until the shard must wait.
    fn drive(&self, key: ShardKey, shard: &mut LoadedShard) {
        let now = || self.origin.elapsed();
        loop {
            while let Some((Transmit { to, body }, waiter)) = shard.poll_transmit(now()) {
                self.note_exchange(to);
                if let Err(error) = self.mesh.send(to, body) {
                    let failure = Failure::new(FailureKind::Unavailable, error);
                    shard.handle_send_failure(to, waiter, failure, now());
                }
            }
            if !shard.compute(now()) {
                break;
            }
        }
        while let Some(fetch) = shard.poll_fetch() {
            self.fetch(key, fetch);
        }
    }

    fn fetch(&self, shard: ShardKey, fetch: BlockFetch) {
        let jobs = self.jobs.clone();
        let id = fetch.id;
        let on_outcome =
            Box::new(move |outcome| drop(jobs.send(Job::Fetched { shard, id, outcome })));
        self.kv_owner.do_send(FetchBlocks { fetch, on_outcome });
    }
}

/// Runs `work`, and says whether it returned without a panic.
fn survives(work: impl FnOnce()) -> bool {
    catch_unwind(AssertUnwindSafe(work)).is_ok()
}

fn send_refusal(mesh: &Mesh, refusal: Option<Transmit>) {
    if let Some(Transmit { to, body }) = refusal {
        // A node that cannot be reached learns as much from its link.
        mesh.send(to, body).ok();
    }
}

pub(super) fn crashed() -> Failure {
    Failure::new(FailureKind::Internal, "a stage stopped unexpectedly; see its node's log")
}
