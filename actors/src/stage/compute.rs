//! The thread that drives a device's loaded shards. Of the code that runs steps and expert calls, only
//! this touches the mesh or reads the clock.
//!
//! The mesh puts those messages straight on this thread's queue, and this thread puts its output
//! straight on the next link's, so no mailbox lies on a token's way.

use std::{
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
use covey_device::Waker;
use covey_proto::{Failure, FailureKind, PipelineId};
use tokio::sync::oneshot;

use super::{
    assignments::{Assignment, ShardKey},
    message::{Transmit, Waiter},
    shard::LoadedShard,
};
use crate::{
    kv::{BlockFetch, FetchBlocks, KvOwner},
    mesh::{Envelope, Mesh},
};

/// Schedulers keep a few steps in flight for each model. Beyond this many messages, one fails.
const MAX_QUEUED_MESSAGES: usize = 256;

/// After a message, the thread looks for more work for this long before it sleeps.
const LINGER: Duration = Duration::from_millis(1);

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
    pub fn start(mesh: &Mesh, kv_owner: &Addr<KvOwner>, thread_name: &str) -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel();
        let queued_messages = Arc::new(AtomicUsize::new(0));
        let driver = Driver {
            mesh: mesh.clone(),
            kv_owner: kv_owner.clone(),
            jobs: jobs.clone(),
            origin: Instant::now(),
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
    /// This thread's own queue, on which the outcomes of fetches come back.
    jobs: mpsc::Sender<Job>,
    /// The times that shards are given count from here.
    origin: Instant,
}

impl Driver {
    fn serve(&self, queue: &mpsc::Receiver<Job>, queued_messages: &AtomicUsize) {
        let mut shards = LoadedShards::new();
        let mut is_busy = false;
        while let Some(job) = next_job(queue, is_busy) {
            is_busy = matches!(job, Job::Message(..));
            match job {
                Job::Message(envelope, arrived) => {
                    queued_messages.fetch_sub(1, Ordering::Relaxed);
                    self.deliver(&mut shards, envelope, arrived);
                }
                Job::Wake => shards.retain(|&key, shard| survives(|| self.drive(key, shard))),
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

    /// Gives a message to its shard, and does all that follows. A shard that panics is dropped,
    /// unless this is the CPU's thread in a node, whose panic ends the process.
    fn deliver(&self, shards: &mut LoadedShards, envelope: Envelope, arrived: Instant) {
        let Envelope { from, body } = envelope;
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

/// Waits for the next job. A busy thread does not sleep at once, since its core would be slow to wake.
fn next_job(queue: &mpsc::Receiver<Job>, is_busy: bool) -> Option<Job> {
    let start = Instant::now();
    while is_busy && start.elapsed() < LINGER {
        match queue.try_recv() {
            Ok(job) => return Some(job),
            Err(_) => thread::yield_now(),
        }
    }
    queue.recv().ok()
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
