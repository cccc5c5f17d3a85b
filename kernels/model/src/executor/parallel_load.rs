//! Loads the parts of a stage side by side. Each thread reads, repacks and first touches the memory of
//! whole layers, so it reads the file in long runs, and a layer's weights lie together.

use std::ops::ControlFlow;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

use covey_backend::Backend;

use super::error::LoadError;
use super::load::Loader;

/// Loads one part, such as a layer, and stores it.
pub(crate) type Job<'a, B> =
    Box<dyn FnOnce(&mut Loader<'_, B>) -> Result<(), LoadError> + Send + 'a>;

/// What the threads of one load share.
struct Shared<'a, 'b, B> {
    jobs: std::vec::IntoIter<Job<'a, B>>,
    on_read: &'b mut (dyn FnMut(u64) -> ControlFlow<()> + Send),
    /// The first failure, which stops every thread at its next read.
    failure: Option<LoadError>,
}

impl<B: Backend> Loader<'_, B> {
    /// Starts the jobs in order, on as many threads as the backend asks for, of which the caller's is
    /// one. `on_read` is not called again once it has abandoned the load.
    pub fn run_all(&mut self, jobs: Vec<Job<'_, B>>) -> Result<(), LoadError> {
        let Self { backend, source, context, experts, .. } = *self;
        let threads = backend.load_threads().min(jobs.len());
        let shared = Shared { jobs: jobs.into_iter(), on_read: &mut *self.on_read, failure: None };
        let shared = Mutex::new(shared);
        let work = || {
            let on_read = &mut |bytes| lock(&shared).report(bytes);
            let next_job = || lock(&shared).next_job();
            while let Some(job) = next_job() {
                if let Err(error) = job(&mut Loader { backend, source, context, experts, on_read })
                {
                    lock(&shared).failure.get_or_insert(error);
                }
            }
        };
        thread::scope(|scope| {
            for index in 1..threads {
                // The work of a thread that the system refuses is left to the others.
                thread::Builder::new().name(format!("load-{index}")).spawn_scoped(scope, work).ok();
            }
            work();
        });
        lock(&shared).failure.take().map_or(Ok(()), Err)
    }
}

impl<'a, B> Shared<'a, '_, B> {
    fn next_job(&mut self) -> Option<Job<'a, B>> {
        self.jobs.next().filter(|_| self.failure.is_none())
    }

    fn report(&mut self, bytes: u64) -> ControlFlow<()> {
        if self.failure.is_none() && (self.on_read)(bytes).is_break() {
            self.failure = Some(LoadError::Abandoned);
        }
        if self.failure.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
