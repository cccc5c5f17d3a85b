//! The network, and the queue of all that is yet to happen.
//!
//! A data connection keeps order within a lane, and pays for a lost packet with a delay. When it
//! breaks, what is on it is lost, and each end finds out by itself after a silence. Gossip reaches
//! every node that any chain of connections leads to, unless it is lost, in any order.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::Range,
    rc::Rc,
    time::Duration,
};

use covey_actors::{BlockFetch, ShardKey};
use covey_proto::{Body, Epoch, PipelineId, StreamKind, peer::Gossip};
use rand::{RngExt, rngs::StdRng};

/// The time after which an end gives up a silent connection.
const SILENCE_MS: Range<u64> = 1000..1600;
const RETRANSMISSION: Duration = Duration::from_millis(100);
const STEP_TIME: Duration = Duration::from_millis(10);

/// How the network treats packets.
#[derive(Clone, Debug)]
pub struct Weather {
    /// The range of a packet's one-way delay.
    pub delay_ms: Range<u64>,
    /// The share of packets that are lost.
    pub loss: f64,
}

impl Default for Weather {
    fn default() -> Self {
        Self { delay_ms: 1..3, loss: 0.0 }
    }
}

/// What can happen to a node.
pub enum Event {
    Tick,
    /// The oldest input that waits for one of its engines is taken.
    EngineInput,
    Data {
        from: usize,
        serial: u64,
        body: Box<Body>,
    },
    Gossip {
        from: usize,
        gossip: Rc<Gossip>,
    },
    /// The node gives up this connection.
    Silence {
        peer: usize,
        serial: u64,
    },
    /// Its disk has read the experts that were asked for.
    DiskRead,
    /// Its KV-cache owner has had the time to fetch blocks for one of its shards.
    Fetched {
        shard: ShardKey,
        fetch: BlockFetch,
    },
    /// Its stage worker has loaded what it was told to.
    Loaded {
        pipeline: PipelineId,
        epoch: Epoch,
    },
}

pub struct Wire {
    pub now: Duration,
    pub rng: StdRng,
    pub weather: Weather,
    /// The events to come, each with its node: by time, and then in the order in which they were made.
    queue: BTreeMap<(Duration, u64), (usize, Event)>,
    counter: u64,
    /// For each node, the serials of its connections that work, by peer.
    live: Vec<BTreeMap<usize, u64>>,
    /// For each node, the connections that it believes to work.
    pub known: Vec<BTreeMap<usize, u64>>,
    /// The ordered pairs of nodes between which no packet passes.
    blocked: BTreeSet<(usize, usize)>,
    /// When the last message on each stream arrives. No later one may overtake it.
    last_arrival: HashMap<(usize, usize, StreamKind), Duration>,
}

impl Wire {
    pub fn new(nodes: usize, rng: StdRng) -> Self {
        Self {
            now: Duration::ZERO,
            rng,
            weather: Weather::default(),
            queue: BTreeMap::new(),
            counter: 0,
            live: vec![BTreeMap::new(); nodes],
            known: vec![BTreeMap::new(); nodes],
            blocked: BTreeSet::new(),
            last_arrival: HashMap::new(),
        }
    }

    /// A number that has not been given before.
    pub fn fresh(&mut self) -> u64 {
        self.counter += 1;
        self.counter
    }

    pub fn some_ms(&mut self, range: Range<u64>) -> Duration {
        Duration::from_millis(self.rng.random_range(range))
    }

    pub fn after(&mut self, delay: Duration, node: usize, event: Event) {
        let order = self.fresh();
        self.queue.insert((self.now + delay, order), (node, event));
    }

    /// Moves the clock to the next event, or to `limit` if that comes first.
    pub fn next(&mut self, limit: Duration) -> Option<(usize, Event)> {
        let next = self.queue.first_entry().filter(|entry| entry.key().0 <= limit);
        self.now = next.as_ref().map_or(limit, |entry| entry.key().0);
        next.map(|entry| entry.remove())
    }

    /// Drops all that was to happen to a node, and all that it knew.
    pub fn erase(&mut self, node: usize) {
        self.queue.retain(|_, (to, _)| *to != node);
        self.known[node].clear();
    }

    pub fn send(&mut self, from: usize, to: usize, body: Body) {
        let Some(serial) = self.serial(from, to) else { return };
        // A step is sent on when it has been computed.
        let is_computed = matches!(body, Body::Step(_) | Body::StepResult(_));
        let mut delay = if is_computed { STEP_TIME } else { Duration::ZERO };
        if from != to {
            delay += self.some_ms(self.weather.delay_ms.clone());
            while self.rng.random_bool(self.weather.loss) {
                delay += RETRANSMISSION;
            }
        }
        let last = self.last_arrival.entry((from, to, body.stream_kind())).or_default();
        *last = (self.now + delay).max(*last);
        let delay = *last - self.now;
        self.after(delay, to, Event::Data { from, serial, body: Box::new(body) });
    }

    pub fn publish(&mut self, from: usize, gossip: Gossip) {
        let gossip = Rc::new(gossip);
        for to in self.group(from).into_iter().filter(|&to| to != from) {
            let delay = self.some_ms(self.weather.delay_ms.clone());
            if !self.rng.random_bool(self.weather.loss) {
                self.after(delay, to, Event::Gossip { from, gossip: Rc::clone(&gossip) });
            }
        }
    }

    /// The serial of a connection that works. A node's way to itself always does.
    pub fn serial(&self, from: usize, to: usize) -> Option<u64> {
        if from == to { Some(0) } else { self.live[from].get(&to).copied() }
    }

    /// The nodes that a chain of connections leads to from this one, itself included.
    pub fn group(&self, node: usize) -> BTreeSet<usize> {
        let mut group = BTreeSet::from([node]);
        let mut edge = vec![node];
        while group.len() < self.live.len()
            && let Some(near) = edge.pop()
        {
            edge.extend(self.live[near].keys().filter(|&&far| group.insert(far)));
        }
        group
    }

    pub fn set_blocked(&mut self, a: usize, b: usize, is_blocked: bool) {
        if is_blocked {
            self.blocked.extend([(a, b), (b, a)]);
            self.sever(a, b);
        } else {
            self.blocked.retain(|&pair| pair != (a, b) && pair != (b, a));
        }
    }

    /// Breaks a connection. Each end finds out by itself, after a silence.
    pub fn sever(&mut self, a: usize, b: usize) {
        for (near, peer) in [(a, b), (b, a)] {
            if let Some(serial) = self.live[near].remove(&peer) {
                let silence = self.some_ms(SILENCE_MS);
                self.after(silence, near, Event::Silence { peer, serial });
            }
        }
    }

    /// Breaks all of a node's connections.
    pub fn sever_all(&mut self, node: usize) {
        for peer in 0..self.live.len() {
            self.sever(node, peer);
        }
    }

    /// Makes a connection if `near` lacks one and packets pass, and says whether it did.
    pub fn dial(&mut self, near: usize, far: usize) -> bool {
        let is_able = near != far
            && !self.known[near].contains_key(&far)
            && !self.blocked.contains(&(near, far));
        if is_able {
            let serial = self.fresh();
            for ends in [&mut self.live, &mut self.known] {
                ends[near].insert(far, serial);
                ends[far].insert(near, serial);
            }
        }
        is_able
    }
}
