//! Times the way that steps and gathers take between two nodes' compute threads, beside bare TCP.
//!
//! Each node is a process, held to a core of its own where there is `taskset`. Its compute thread
//! makes the calls that a stage's driver makes: it copies the activations into a message, sends that,
//! waits on the queue that the mesh's step handler fills, and copies the activations out. Blocks of
//! such exchanges alternate with blocks over a TCP socket that waits in the same way.
//!
//! An argument such as `Gather/16` picks the rows whose names contain it.

use std::{
    env,
    error::Error,
    io::{self, BufRead, BufReader, ErrorKind, Read, Write},
    net::{TcpListener, TcpStream},
    path::Path,
    process::{Command, Stdio},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use covey_actors::{
    BufferPool, Envelope, Expected, Identity, Mesh, Network, NetworkConfig, Secret,
};
use covey_proto::{
    Body, Epoch, NodeId,
    peer::{Gather, Span, Step},
};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// One token's activations in a model of width 960.
const ROW_BYTES: usize = 960 * 4;

/// The numbers of tokens, each with the exchanges in one of its blocks.
const SIZES: [(usize, usize); 3] = [(1, 200), (16, 50), (256, 10)];
const BLOCKS: usize = 15;

/// A run fails if its peer is silent for this long.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Pattern {
    /// A step goes there and back between threads that poll. A hop is half of that.
    Hop,
    /// Both threads send a part at once, and poll for the other's.
    Gather,
    /// A step goes there and back between threads that sleep.
    Asleep,
}

/// One end of a way to carry activations.
trait Transport {
    /// Sends `outgoing` and fills `incoming`. Either may be empty.
    fn exchange(&mut self, pattern: Pattern, outgoing: &[u8], incoming: &mut [u8]) -> Result<()>;
}

struct Link {
    mesh: Mesh,
    peer: NodeId,
    queue: mpsc::Receiver<Envelope>,
    buffers: BufferPool,
}

impl Transport for Link {
    fn exchange(&mut self, pattern: Pattern, outgoing: &[u8], incoming: &mut [u8]) -> Result<()> {
        if !outgoing.is_empty() {
            let epoch = Some(Epoch { coordinator: Some(self.peer), ..Epoch::default() });
            let payload = self.buffers.copy(outgoing);
            let body: Body = if pattern == Pattern::Gather {
                Gather { epoch, payload, ..Gather::default() }.into()
            } else {
                let spans = vec![Span::default()];
                Step { epoch, spans, activations: payload, ..Step::default() }.into()
            };
            self.mesh.send(self.peer, body)?;
        }
        if !incoming.is_empty() {
            let expected =
                if pattern == Pattern::Asleep { Expected::Nothing } else { Expected::Reply };
            let deadline = Some(Instant::now() + PATIENCE);
            let mut body = self.mesh.receive(&self.queue, expected, deadline, || ())?.body;
            incoming.copy_from_slice(&body.take_payload().ok_or("a message is empty")?.bytes);
        }
        Ok(())
    }
}

impl Transport for TcpStream {
    fn exchange(&mut self, _: Pattern, mut outgoing: &[u8], mut incoming: &mut [u8]) -> Result<()> {
        let moved = |outcome: io::Result<usize>| match outcome {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
            Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
            outcome => outcome,
        };
        while !outgoing.is_empty() || !incoming.is_empty() {
            if !outgoing.is_empty() {
                outgoing = &outgoing[moved(self.write(outgoing))?..];
            }
            if !incoming.is_empty() {
                let bytes = moved(self.read(incoming))?;
                incoming = &mut incoming[bytes..];
            }
        }
        Ok(())
    }
}

/// One of the two nodes, with the same activations as the other.
struct End {
    is_near: bool,
    outgoing: Vec<u8>,
    incoming: Vec<u8>,
}

impl End {
    /// Times each of a block's exchanges but the first, in which the two ends fall into step.
    fn time_block(
        &mut self,
        transport: &mut impl Transport,
        pattern: Pattern,
        exchanges: usize,
    ) -> Result<Vec<Duration>> {
        let mut times = Vec::new();
        self.incoming.fill(0);
        for _ in 0..=exchanges {
            let start = Instant::now();
            if pattern == Pattern::Gather {
                transport.exchange(pattern, &self.outgoing, &mut self.incoming)?;
                times.push(start.elapsed());
                continue;
            }
            if self.is_near {
                transport.exchange(pattern, &self.outgoing, &mut [])?;
            }
            transport.exchange(pattern, &[], &mut self.incoming)?;
            if !self.is_near {
                transport.exchange(pattern, &self.incoming, &mut [])?;
            }
            times.push(start.elapsed() / 2);
        }
        if self.incoming != self.outgoing {
            return Err("the activations changed on their way".into());
        }
        Ok(times.split_off(1))
    }
}

/// The median, the mean and the 99th percentile, in microseconds.
fn summary(mut times: Vec<Duration>) -> [f64; 3] {
    times.sort();
    let mean = times.iter().sum::<Duration>() / times.len() as u32;
    [times[times.len() / 2], mean, times[times.len() * 99 / 100]]
        .map(|time| time.as_secs_f64() * 1e6)
}

/// Runs every measurement. The near end prints the figures.
fn measure(mut link: Link, mut socket: TcpStream, is_near: bool, filter: &str) -> Result<()> {
    socket.set_nodelay(true)?;
    if is_near {
        println!(
            "kind/tokens    bytes   us: median     mean      p99  TCP: median     mean      p99  ratio"
        );
    }
    for pattern in [Pattern::Hop, Pattern::Gather, Pattern::Asleep] {
        socket.set_nonblocking(pattern != Pattern::Asleep)?;
        for (tokens, exchanges) in SIZES {
            let name = format!("{pattern:?}/{tokens:<3}");
            if !name.contains(filter) {
                continue;
            }
            let bytes = tokens * ROW_BYTES;
            let outgoing = (0..bytes).map(|index| (index % 251) as u8).collect();
            let mut end = End { is_near, outgoing, incoming: vec![0; bytes] };
            let mut ours = Vec::new();
            let mut bare = Vec::new();
            for _ in 0..BLOCKS {
                ours.extend(end.time_block(&mut link, pattern, exchanges)?);
                bare.extend(end.time_block(&mut socket, pattern, exchanges)?);
            }
            let [ours, bare] = [ours, bare].map(summary);
            let ratio = ours[0] / bare[0];
            let [ours, bare] = [ours, bare].map(|row| row.map(|us| format!("{us:9.1}")).concat());
            if is_near {
                println!("{name:12} {bytes:7}    {ours}    {bare} {ratio:6.2}");
            }
        }
    }
    Ok(())
}

/// Runs a node. The far one prints its two addresses, which the near one is given.
async fn run_node(
    folder: &Path,
    filter: String,
    far_addresses: Option<(&str, &str)>,
) -> Result<()> {
    covey_cpu::heap::limit_free_memory();
    let is_near = far_addresses.is_some();
    let name = if is_near { "near" } else { "far" };
    let network = Network::start(NetworkConfig {
        name: name.into(),
        identity: Identity::generate(),
        secret: Secret::load(folder)?.ok_or("there is no secret")?,
        listen: ([127, 0, 0, 1], 0).into(),
        peers: far_addresses.iter().map(|&(quic, _)| quic.to_owned()).collect(),
        mdns: false,
        data_dir: folder.join(name),
    })
    .await?;
    let mesh = network.mesh().clone();
    let (sender, queue) = mpsc::channel();
    mesh.register_step_handler(move |_, envelope| drop(sender.send(envelope)));
    let socket = if let Some((_, tcp)) = far_addresses {
        TcpStream::connect(tcp)?
    } else {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        println!("{} {}", network.addresses()[0], listener.local_addr()?);
        listener.accept()?.0
    };

    let mut reports = network.link_reports();
    let measured = reports.wait_for(|all| all.iter().any(|link| link.bytes_per_second > 0.0));
    let peer = tokio::time::timeout(PATIENCE, measured).await??[0].peer.ok_or("no peer")?;
    let link = Link { mesh, peer, queue, buffers: BufferPool::default() };
    let compute = thread::spawn(move || measure(link, socket, is_near, &filter));
    compute.join().map_err(|_| "the compute thread panicked")??;
    if let Some(report) = reports.borrow().first().filter(|_| is_near) {
        println!(
            "The prober reports a round trip of {:.0} us, or {:.0} us polled, and {:.0} MB/s.",
            report.round_trip_us,
            report.polled_round_trip_us,
            report.bytes_per_second / 1e6
        );
    }
    network.shutdown().await;
    Ok(())
}

/// The command that starts a node on this core, or on any if it cannot be held to that one.
fn node_command(core: &str, folder: &Path, filter: &str) -> Result<Command> {
    let program = env::current_exe()?;
    let trial = Command::new("taskset").args(["-c", core, "true"]).output();
    let mut command = if trial.is_ok_and(|output| output.status.success()) {
        let mut command = Command::new("taskset");
        command.args(["-c", core]).arg(program);
        command
    } else {
        println!("A node cannot be held to core {core}, so it runs on any.");
        Command::new(program)
    };
    command.arg("node").arg(folder).arg(filter);
    Ok(command)
}

fn run_both(filter: &str) -> Result<()> {
    let folder = tempfile::tempdir()?;
    Secret::generate().store(folder.path())?;
    let mut far = node_command("1", folder.path(), filter)?.stdout(Stdio::piped()).spawn()?;
    let mut addresses = String::new();
    BufReader::new(far.stdout.as_mut().ok_or("no pipe")?).read_line(&mut addresses)?;
    let near =
        node_command("0", folder.path(), filter)?.args(addresses.split_whitespace()).status();
    far.kill()?;
    far.wait()?;
    if near?.success() { Ok(()) } else { Err("the near node failed".into()) }
}

#[actix::main]
async fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["node", folder, filter] => run_node(folder.as_ref(), filter.into(), None).await,
        ["node", folder, filter, quic, tcp] => {
            run_node(folder.as_ref(), filter.into(), Some((quic, tcp))).await
        }
        [filter, ..] if !filter.starts_with("--") => run_both(filter),
        _ => run_both(""),
    }
}
