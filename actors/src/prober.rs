//! Measures each link's round trip and bandwidth, over the streams that real messages take.
//!
//! - `estimator`: which pings to send on one link and when, and what the answers show.
//! - `bursts`: the round trip and the jitter that polling threads see.
//! - `interface`: whether a link leaves this node by Wi-Fi.

mod bursts;
mod estimator;
mod interface;

use std::{
    cell::Cell,
    collections::BTreeMap,
    rc::Rc,
    time::{Duration, Instant},
};

use actix::{Actor, AsyncContext, Context, Handler};
use covey_proto::{
    Body, Destination, NodeId,
    peer::{LinkReport, Ping, Pong},
};
use tokio::sync::watch;

use crate::mesh::{
    Envelope, Mesh, Path,
    router::{Latest, forward_changes},
};
use estimator::{LinkEstimator, PingKind};

/// How often the prober checks for due pings. It acts on a new link or an answer at once.
const TICK: Duration = Duration::from_secs(1);

/// Each end polls for this long after a ping of a burst. On a slower link, waking up does not count.
const POLL_LIMIT: Duration = Duration::from_millis(1);

pub(crate) struct Prober {
    mesh: Mesh,
    reports: watch::Sender<Vec<LinkReport>>,
    links: BTreeMap<NodeId, Link>,
    started: Instant,
    last_id: u64,
    /// When a burst's ping was last sent or answered, while a task polls for the next message.
    polls_since: Rc<Cell<Option<Instant>>>,
}

struct Link {
    path: Path,
    is_wireless: bool,
    estimator: LinkEstimator,
}

impl Prober {
    pub fn new(mesh: Mesh, reports: watch::Sender<Vec<LinkReport>>) -> Self {
        Self {
            mesh,
            reports,
            links: BTreeMap::new(),
            started: Instant::now(),
            last_id: 0,
            polls_since: Rc::default(),
        }
    }

    /// Sends the pings that are due. Links share this node's interface, so only one is tested at a
    /// time.
    fn probe(&mut self) {
        let mut may_test = !self.links.values().any(|link| link.estimator.is_testing());
        let mut must_poll = false;
        for (&peer, Link { estimator, .. }) in &mut self.links {
            let id = self.last_id + 1;
            if let Some(kind) = estimator.poll_probe(id, may_test, self.started.elapsed()) {
                self.last_id = id;
                may_test &= kind == PingKind::Plain;
                let is_polled = kind == PingKind::Polled;
                must_poll |= is_polled;
                let bytes = if let PingKind::Padded(bytes) = kind { bytes } else { 0 };
                // A failure means that the link is closing, and its estimator will be dropped.
                self.mesh.send(peer, Ping { id, padding: vec![0; bytes].into(), is_polled }).ok();
            }
        }
        if must_poll {
            self.keep_polling();
        }
    }

    /// Has this thread poll the links for a while, as a compute thread does for a reply.
    fn keep_polling(&self) {
        if self.polls_since.replace(Some(Instant::now())).is_some() {
            return;
        }
        let mesh = self.mesh.clone();
        let since = Rc::clone(&self.polls_since);
        actix::spawn(async move {
            let waited = || since.get().map_or(POLL_LIMIT, |time| time.elapsed());
            mesh.poll_in_task(POLL_LIMIT, waited).await;
            since.set(None);
        });
    }

    fn publish(&self) {
        let microseconds = |time: Duration| time.as_secs_f64() * 1e6;
        let report = |(&peer, Link { path, is_wireless, estimator }): (&NodeId, &Link)| {
            Some(LinkReport {
                peer: Some(peer),
                round_trip_us: microseconds(estimator.round_trip()?),
                bytes_per_second: estimator.bytes_per_second(),
                address: path.address.to_string(),
                polled_round_trip_us: microseconds(estimator.bursts().round_trip()),
                jitter_us: microseconds(estimator.bursts().jitter()),
                is_wireless: *is_wireless,
            })
        };
        let reports = self.links.iter().filter_map(report).collect();
        self.reports.send_if_modified(|old| std::mem::replace(old, reports) != *old);
    }
}

impl Actor for Prober {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.mesh.register(Destination::Prober, ctx.address().recipient());
        forward_changes(self.mesh.paths(), ctx.address().recipient());
        ctx.run_interval(TICK, |prober, _| prober.probe());
    }
}

impl Handler<Latest<BTreeMap<NodeId, Path>>> for Prober {
    type Result = ();

    fn handle(&mut self, Latest(paths): Latest<BTreeMap<NodeId, Path>>, _: &mut Context<Self>) {
        self.links.retain(|peer, link| paths.get(peer) == Some(&link.path));
        for (peer, path) in paths {
            self.links.entry(peer).or_insert_with(|| Link {
                path,
                is_wireless: interface::is_wireless(path.address),
                estimator: LinkEstimator::default(),
            });
        }
        self.publish();
        self.probe();
    }
}

impl Handler<Envelope> for Prober {
    type Result = ();

    fn handle(&mut self, Envelope { from, body }: Envelope, _: &mut Context<Self>) {
        match (body, self.links.get_mut(&from)) {
            (Body::Ping(Ping { id, is_polled, .. }), _) => {
                self.mesh.send(from, Pong { id }).ok();
                if is_polled {
                    self.keep_polling();
                }
            }
            (Body::Pong(Pong { id }), Some(Link { estimator, .. })) => {
                estimator.handle_answer(id, self.started.elapsed());
                self.publish();
                self.probe();
            }
            _ => {}
        }
    }
}
