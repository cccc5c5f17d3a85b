//! Times a hop on loopback: from one node's `send` of a step until the next node has it. A bare TCP
//! socket carries the same bytes in the same run, for comparison.

use std::{
    error::Error,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use actix::{Actor, Arbiter, Context, Handler};
use bytes::Bytes;
use covey_actors::{Envelope, Identity, Mesh, Network, NetworkConfig, Secret};
use covey_proto::{Destination, peer::Step};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// One token's activations in a model of width 960.
const ROW_BYTES: usize = 960 * 4;

/// Stands in for a compute thread: it is woken once for a step, and sends it on.
struct Relay(Box<dyn Fn(Envelope) + Send>);

impl Actor for Relay {
    type Context = Context<Self>;
}

impl Handler<Envelope> for Relay {
    type Result = ();

    fn handle(&mut self, envelope: Envelope, _: &mut Context<Self>) {
        self.0(envelope);
    }
}

fn relay(mesh: &Mesh, action: impl Fn(Envelope) + Send + 'static) {
    let actor = Relay::start_in_arbiter(&Arbiter::new().handle(), |_| Relay(Box::new(action)));
    mesh.register(Destination::Stage, actor.recipient());
}

fn echo(listener: &TcpListener, bytes: usize) -> Result<TcpStream> {
    let near = TcpStream::connect(listener.local_addr()?)?;
    let (mut far, _) = listener.accept()?;
    near.set_nodelay(true)?;
    far.set_nodelay(true)?;
    let mut buffer = vec![0; bytes];
    thread::spawn(
        move || {
            while far.read_exact(&mut buffer).is_ok() && far.write_all(&buffer).is_ok() {}
        },
    );
    Ok(near)
}

/// The median and the 99th percentile of the one-way time, which is half of a round trip.
fn one_way_us(mut trips: Vec<Duration>) -> [f64; 2] {
    trips.sort();
    [50, 99].map(|percent| trips[trips.len() * percent / 100].as_secs_f64() * 1e6 / 2.0)
}

#[actix::main]
async fn main() -> Result<()> {
    let secret = Secret::generate();
    let folder = tempfile::tempdir()?;
    let config = |name: &str, peers| NetworkConfig {
        name: name.into(),
        identity: Identity::generate(),
        secret: secret.clone(),
        listen: ([127, 0, 0, 1], 0).into(),
        peers,
        mdns: false,
        data_dir: folder.path().join(name),
    };
    let near = Network::start(config("near", Vec::new())).await?;
    let far = Network::start(config("far", vec![near.addresses()[0].to_string()])).await?;
    for network in [&near, &far] {
        let mut reports = network.link_reports();
        reports.wait_for(|all| all.iter().any(|link| link.bytes_per_second > 0.0)).await?;
    }
    let mesh = far.mesh().clone();
    let (arrived, arrivals) = mpsc::channel();
    relay(far.mesh(), move |Envelope { from, body }| drop(mesh.send(from, body)));
    relay(near.mesh(), move |_| _ = arrived.send(Instant::now()));
    let listener = TcpListener::bind("127.0.0.1:0")?;

    println!("tokens    bytes  hop us (median, p99)  TCP us (median, p99)  ratio");
    for (rows, rounds) in [(1, 2000), (16, 500), (256, 100)] {
        let mut buffer = vec![1; rows * ROW_BYTES];
        let step = Step { activations: Bytes::from(buffer.clone()), ..Step::default() };
        let mut socket = echo(&listener, buffer.len())?;
        let mut ours = Vec::new();
        let mut bare = Vec::new();
        for _ in 0..rounds {
            let start = Instant::now();
            near.mesh().send(far.mesh().id(), step.clone())?;
            ours.push(arrivals.recv_timeout(Duration::from_secs(10))? - start);
            let start = Instant::now();
            socket.write_all(&buffer)?;
            socket.read_exact(&mut buffer)?;
            bare.push(start.elapsed());
        }
        let [hop, hop_tail] = one_way_us(ours);
        let [tcp, tcp_tail] = one_way_us(bare);
        let bytes = buffer.len();
        let ratio = hop / tcp;
        println!(
            "{rows:6} {bytes:8} {hop:11.0} {hop_tail:9.0} {tcp:11.0} {tcp_tail:9.0} {ratio:6.1}"
        );
    }
    Ok(())
}
