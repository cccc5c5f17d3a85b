//! Keeps a machine that has work from idle sleep. A closed lid or a command still puts it to sleep.

use std::{
    io, thread,
    time::{Duration, Instant},
};

use covey_actors::Mesh;
use covey_proto::peer::StageReport;
use tokio::sync::watch;

const POLL: Duration = Duration::from_secs(5);

/// How long the machine stays awake after its last work, since a chat's next turn is often near.
const LINGER: Duration = Duration::from_secs(300);

/// Starts a thread that watches for work until the stage worker is gone. Work is a step, a token,
/// or a load that makes progress.
pub fn start(mesh: Mesh, mut loads: watch::Receiver<Vec<StageReport>>) -> io::Result<()> {
    // Windows ties the request to the thread that made it.
    let watch = move || {
        let mut timer = WakeLockTimer::default();
        while let Ok(has_loaded) = loads.has_changed() {
            loads.mark_unchanged();
            timer.update(mesh.take_activity() || has_loaded, Instant::now(), forbid_sleep);
            thread::sleep(POLL);
        }
    };
    thread::Builder::new().name("keep-awake".into()).spawn(watch).map(drop)
}

/// Asks the system to stay awake. This fails on servers and in containers, which do not sleep
/// either.
fn forbid_sleep() -> Option<keepawake::KeepAwake> {
    let mut request = keepawake::Builder::default();
    request.idle(true).app_name("Covey").reason("It is serving a model");
    request.create().inspect_err(|error| tracing::debug!("cannot prevent idle sleep: {error}")).ok()
}

/// Holds a wake lock from the first work until [`LINGER`] after the last.
struct WakeLockTimer<Lock> {
    held: Option<HeldLock<Lock>>,
}

struct HeldLock<Lock> {
    _lock: Lock,
    until: Instant,
}

impl<Lock> Default for WakeLockTimer<Lock> {
    fn default() -> Self {
        Self { held: None }
    }
}

impl<Lock> WakeLockTimer<Lock> {
    fn update(&mut self, has_worked: bool, now: Instant, acquire: impl FnOnce() -> Lock) {
        if has_worked {
            let held = self.held.get_or_insert_with(|| HeldLock { _lock: acquire(), until: now });
            held.until = now + LINGER;
        }
        self.held.take_if(|held| now >= held.until);
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;

    #[test]
    fn one_lock_lasts_from_the_first_work_until_a_while_after_the_last() {
        let mut timer = WakeLockTimer::default();
        let lock = Rc::new(());
        let start = Instant::now();
        let mut held = |has_worked, after: Duration| {
            timer.update(has_worked, start + after, || Rc::clone(&lock));
            Rc::strong_count(&lock) - 1
        };
        assert_eq!(held(false, Duration::ZERO), 0);
        assert_eq!([held(true, POLL), held(true, LINGER)], [1, 1]);
        assert_eq!([held(false, LINGER + POLL), held(false, 2 * LINGER)], [1, 0]);
    }
}
