//! Measures each link's round trip and bandwidth, over the streams that real messages take.
//!
//! - `estimator`: which pings to send on one link and when, and what the answers show.

mod estimator;

use std::{
    collections::BTreeMap,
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
use estimator::LinkEstimator;

/// How often the prober checks for due pings. It acts on a new link or an answer at once.
const TICK: Duration = Duration::from_secs(1);

pub(crate) struct Prober {
    mesh: Mesh,
    reports: watch::Sender<Vec<LinkReport>>,
    links: BTreeMap<NodeId, (Path, LinkEstimator)>,
    started: Instant,
    last_id: u64,
}

impl Prober {
    pub fn new(mesh: Mesh, reports: watch::Sender<Vec<LinkReport>>) -> Self {
        Self { mesh, reports, links: BTreeMap::new(), started: Instant::now(), last_id: 0 }
    }

    /// Sends the pings that are due. Links share this node's interface, so only one has its
    /// bandwidth tested at a time.
    fn probe(&mut self) {
        let mut may_test =
            !self.links.values().any(|(_, estimator)| estimator.is_testing_bandwidth());
        for (&peer, (_, estimator)) in &mut self.links {
            let id = self.last_id + 1;
            if let Some(bytes) = estimator.poll_probe(id, may_test, self.started.elapsed()) {
                self.last_id = id;
                may_test &= bytes == 0;
                // A failure means that the link is closing, and its estimator will be dropped.
                self.mesh.send(peer, Ping { id, padding: vec![0; bytes].into() }).ok();
            }
        }
    }

    fn publish(&self) {
        let report = |(&peer, (path, estimator)): (&NodeId, &(Path, LinkEstimator))| {
            Some(LinkReport {
                peer: Some(peer),
                round_trip_us: estimator.round_trip()?.as_secs_f64() * 1e6,
                bytes_per_second: estimator.bytes_per_second(),
                address: path.address.to_string(),
                ..LinkReport::default()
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
        self.links.retain(|peer, (path, _)| paths.get(peer) == Some(path));
        for (peer, path) in paths {
            self.links.entry(peer).or_insert_with(|| (path, LinkEstimator::default()));
        }
        self.publish();
        self.probe();
    }
}

impl Handler<Envelope> for Prober {
    type Result = ();

    fn handle(&mut self, Envelope { from, body }: Envelope, _: &mut Context<Self>) {
        match (body, self.links.get_mut(&from)) {
            (Body::Ping(Ping { id, .. }), _) => drop(self.mesh.send(from, Pong { id })),
            (Body::Pong(Pong { id }), Some((_, estimator))) => {
                estimator.handle_answer(id, self.started.elapsed());
                self.publish();
                self.probe();
            }
            _ => {}
        }
    }
}
