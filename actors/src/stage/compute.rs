//! The thread that runs a node's steps, one at a time and in the order that they came.
//!
//! The mesh puts a step straight on this thread's queue, and this thread puts its output straight
//! on the next link's, so no mailbox lies on a token's way.

use std::{
    collections::BTreeMap,
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
        mpsc,
    },
    thread,
};

use covey_proto::{
    Epoch, Failure, FailureKind,
    peer::{Step, StepResult},
};
use tokio::sync::oneshot;

use super::step::Stage;
use crate::mesh::Mesh;

/// Schedulers keep a few steps in flight for each model. Beyond this many, a step fails.
const MAX_WAITING_STEPS: usize = 256;

/// The stages that are ready. A step names its stage by its epoch alone.
pub(super) type Stages = BTreeMap<Epoch, Stage>;

enum Job {
    Step(Step),
    Call(Box<dyn FnOnce(&mut Stages) + Send>),
    Stop,
}

/// Owns the thread.
pub(super) struct Compute(mpsc::Sender<Job>);

impl Compute {
    /// Starts the thread, and has the mesh give it every step from now on.
    pub fn start(mesh: &Mesh) -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel();
        let waiting = Arc::new(AtomicUsize::new(0));
        let runner = Runner { mesh: mesh.clone(), stages: Stages::new(), input: Vec::new() };
        let counter = Arc::clone(&waiting);
        let thread = thread::Builder::new().name("covey-compute".into());
        thread.spawn(move || runner.serve(&queue, &counter))?;

        let steps = jobs.clone();
        mesh.register_steps(move |mesh, step| {
            if waiting.fetch_add(1, Ordering::Relaxed) < MAX_WAITING_STEPS {
                // An error means that the node is stopping.
                steps.send(Job::Step(step)).ok();
            } else {
                waiting.fetch_sub(1, Ordering::Relaxed);
                let failure = Failure::new(FailureKind::Overloaded, "a node has too many steps");
                refuse(mesh, step.epoch.unwrap_or_default(), step.id, failure);
            }
        });
        Ok(Self(jobs))
    }

    /// Runs `work` between two steps.
    pub async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Stages) -> T + Send + 'static,
    ) -> Result<T, Failure> {
        let (reply, answer) = oneshot::channel();
        self.0.send(Job::Call(Box::new(move |stages| drop(reply.send(work(stages)))))).ok();
        answer.await.map_err(|_| crashed())
    }
}

impl Drop for Compute {
    fn drop(&mut self) {
        self.0.send(Job::Stop).ok();
    }
}

struct Runner {
    mesh: Mesh,
    stages: Stages,
    input: Vec<f32>,
}

impl Runner {
    fn serve(mut self, queue: &mpsc::Receiver<Job>, waiting: &AtomicUsize) {
        for job in queue {
            match job {
                Job::Step(step) => {
                    waiting.fetch_sub(1, Ordering::Relaxed);
                    let (epoch, id) = (step.epoch.unwrap_or_default(), step.id);
                    if let Err(failure) = self.step(epoch, step) {
                        refuse(&self.mesh, epoch, id, failure);
                    }
                }
                // The caller learns of a panic from its dropped reply.
                Job::Call(work) => drop(catch_unwind(AssertUnwindSafe(|| work(&mut self.stages)))),
                Job::Stop => break,
            }
        }
    }

    fn step(&mut self, epoch: Epoch, step: Step) -> Result<(), Failure> {
        let Some(stage) = self.stages.get_mut(&epoch) else {
            let message = "the model's plan has changed; try again";
            return Err(Failure::new(FailureKind::Unavailable, message));
        };
        let to = stage.next.or(epoch.coordinator).unwrap_or_default();
        let Ok(output) = catch_unwind(AssertUnwindSafe(|| stage.run(step, &mut self.input))) else {
            self.stages.remove(&epoch);
            return Err(crashed());
        };
        self.mesh.send(to, output?).map_err(|error| Failure::new(FailureKind::Unavailable, error))
    }
}

/// Tells the coordinator that a step goes no further, so that it need not wait to find out.
fn refuse(mesh: &Mesh, epoch: Epoch, id: u64, failure: Failure) {
    tracing::debug!("step {id} of epoch {epoch} failed: {failure}");
    let result = StepResult { epoch: Some(epoch), id, spans: Vec::new(), failure: Some(failure) };
    // A coordinator that cannot be reached learns as much from its link.
    mesh.send(epoch.coordinator.unwrap_or_default(), result).ok();
}

pub(super) fn crashed() -> Failure {
    Failure::new(FailureKind::Internal, "a stage stopped unexpectedly; see its node's log")
}
