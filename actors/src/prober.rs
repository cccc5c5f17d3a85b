//! Measures each link's round trip and bandwidth through the lanes that real messages take.
//!
//! - `gauge`: what to send on one link and when, and what the answers show.

mod gauge;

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
    routes::{Latest, follow},
};
use gauge::Gauge;

/// How often due probes are looked for. A new link and an answer are acted on at once.
const TICK: Duration = Duration::from_secs(1);

pub(crate) struct Prober {
    mesh: Mesh,
    reports: watch::Sender<Vec<LinkReport>>,
    links: BTreeMap<NodeId, (Path, Gauge)>,
    started: Instant,
    last_id: u64,
}

impl Prober {
    pub fn new(mesh: Mesh, reports: watch::Sender<Vec<LinkReport>>) -> Self {
        Self { mesh, reports, links: BTreeMap::new(), started: Instant::now(), last_id: 0 }
    }

    /// Sends what is due. Links share this node's interface, so one is loaded at a time.
    fn probe(&mut self) {
        let mut may_load = !self.links.values().any(|(_, gauge)| gauge.is_loading());
        for (&peer, (_, gauge)) in &mut self.links {
            let id = self.last_id + 1;
            if let Some(bytes) = gauge.poll_probe(id, may_load, self.started.elapsed()) {
                self.last_id = id;
                may_load &= bytes == 0;
                // A failure means that the link is going, and its gauge with it.
                self.mesh.send(peer, Ping { id, padding: vec![0; bytes].into() }).ok();
            }
        }
    }

    fn publish(&self) {
        let report = |(&peer, (path, gauge)): (&NodeId, &(Path, Gauge))| {
            Some(LinkReport {
                peer: Some(peer),
                round_trip_us: gauge.round_trip()?.as_secs_f64() * 1e6,
                bytes_per_second: gauge.bytes_per_second(),
                address: path.address.to_string(),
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
        follow(self.mesh.paths(), ctx.address().recipient());
        ctx.run_interval(TICK, |prober, _| prober.probe());
    }
}

impl Handler<Latest<BTreeMap<NodeId, Path>>> for Prober {
    type Result = ();

    fn handle(&mut self, Latest(paths): Latest<BTreeMap<NodeId, Path>>, _: &mut Context<Self>) {
        self.links.retain(|peer, (path, _)| paths.get(peer) == Some(path));
        for (peer, path) in paths {
            self.links.entry(peer).or_insert_with(|| (path, Gauge::default()));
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
            (Body::Pong(Pong { id }), Some((_, gauge))) => {
                gauge.handle_answer(id, self.started.elapsed());
                self.publish();
                self.probe();
            }
            _ => {}
        }
    }
}
