//! Runs three busy nodes on a network with delay and loss, and checks that none is taken for lost.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use covey_integration::{Impairment, Launch, Namespaces, Node};

use crate::{Arguments, print_titles, stem};

const TIME: Duration = Duration::from_secs(600);

/// Each packet passes two such links.
const LINK: Impairment = Impairment {
    delay: Duration::from_millis(10),
    jitter: Duration::from_millis(10),
    loss_percent: 1.0,
};

pub async fn run(arguments: &Arguments) -> Result<()> {
    print_titles(&[
        "Model",
        "Seconds",
        "Replies",
        "Failed",
        "Links lost",
        "Plans stopped",
        "Elections",
    ]);
    for model in &arguments.models {
        let mut network = Namespaces::new(3)?;
        let mut nodes = Vec::new();
        for (host, name) in ["a", "b", "c"].into_iter().enumerate() {
            network.impair(host, LINK).await?;
            nodes.push(network.host(host, Launch::named(name)).start().await?);
        }
        for node in &nodes {
            node.await_nodes(3).await?;
        }
        nodes[0].load(model, &["--split", "pipeline", "--context", "2048"])?;
        let incidents =
            |text| nodes.iter().map(|node| node.log().matches(text).count()).sum::<usize>();
        let kinds = ["lost the connection", " stopped: ", "the coordinator is gone"];
        let before = kinds.map(incidents);
        let [replies, failed] = keep_busy(&nodes);
        let [links, plans, elections] = [0, 1, 2].map(|kind| incidents(kinds[kind]) - before[kind]);
        let name = stem(model);
        let seconds = TIME.as_secs();
        println!("| {name} | {seconds} | {replies} | {failed} | {links} | {plans} | {elections} |");
        let logs: Vec<_> = nodes.iter().map(Node::log).collect();
        ensure!(failed + links + plans + elections == 0, logs.join("\n"));
    }
    Ok(())
}

/// Sends requests to each node in turn while a thread spins on every core. Returns the numbers of
/// replies and of failures.
fn keep_busy(nodes: &[Node]) -> [usize; 2] {
    let start = Instant::now();
    let is_over = AtomicBool::new(false);
    let mut counts = [0; 2];
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    std::hint::spin_loop()
                }
            });
        }
        for node in nodes.iter().cycle().take_while(|_| start.elapsed() < TIME) {
            let reply = node.run(&["run", "m", "Tell me a long story.", "--max-tokens", "50"]);
            counts[usize::from(reply.is_err())] += 1;
        }
        is_over.store(true, Relaxed);
    });
    counts
}
