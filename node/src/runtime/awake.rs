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

/// Watches until the stage worker is gone. Work is a step, a token, or a load that makes progress.
pub fn start(mesh: Mesh, mut loads: watch::Receiver<Vec<StageReport>>) -> io::Result<()> {
    // Windows ties the request to the thread that made it.
    let watch = move || {
        let mut vigil = Vigil::default();
        while let Ok(has_loaded) = loads.has_changed() {
            loads.mark_unchanged();
            vigil.update(mesh.take_activity() || has_loaded, Instant::now(), forbid_sleep);
            thread::sleep(POLL);
        }
    };
    thread::Builder::new().name("keep-awake".into()).spawn(watch).map(drop)
}

/// Servers and containers have nobody to ask, and do not sleep either.
fn forbid_sleep() -> Option<keepawake::KeepAwake> {
    let mut request = keepawake::Builder::default();
    request.idle(true).app_name("Covey").reason("It is serving a model");
    request.create().inspect_err(|error| tracing::debug!("cannot prevent idle sleep: {error}")).ok()
}

/// The system's promise, and when it is given back.
struct Vigil<Promise>(Option<(Promise, Instant)>);

impl<Promise> Default for Vigil<Promise> {
    fn default() -> Self {
        Self(None)
    }
}

impl<Promise> Vigil<Promise> {
    fn update(&mut self, has_worked: bool, now: Instant, ask: impl FnOnce() -> Promise) {
        if has_worked {
            self.0.get_or_insert_with(|| (ask(), now)).1 = now + LINGER;
        }
        self.0.take_if(|(_, until)| now >= *until);
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;

    #[test]
    fn one_promise_lasts_from_the_first_work_until_a_while_after_the_last() {
        let mut vigil = Vigil::default();
        let promise = Rc::new(());
        let start = Instant::now();
        let mut held = |has_worked, after: Duration| {
            vigil.update(has_worked, start + after, || Rc::clone(&promise));
            Rc::strong_count(&promise) - 1
        };
        assert_eq!(held(false, Duration::ZERO), 0);
        assert_eq!([held(true, POLL), held(true, LINGER)], [1, 1]);
        assert_eq!([held(false, LINGER + POLL), held(false, 2 * LINGER)], [1, 0]);
    }
}
