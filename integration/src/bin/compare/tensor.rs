//! Measures what a second one-core node gives one stream. The planner chooses the split, except where
//! a suite checks the planner's model of a link.

use std::{
    process::{Child, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use covey_integration::{Cluster, Impairment, Namespaces, Node};
use serde_json::Value;

use crate::{
    Arguments, distributed_llama,
    ours::{Reply, Work, pinned, pinned_launches, prompt, serve_with},
    peers::wrapped,
    print_titles,
    race::median,
    stem,
    tasks::Task,
};

const PREFILL_TOKENS: u32 = 512;
const LINK_MEGABITS_PER_SECOND: [u32; 3] = [250, 1000, 2500];
const MIB: f64 = (1 << 20) as f64;

/// One contender's speed in each round.
#[derive(Default)]
struct Rounds(Vec<f64>);

impl Rounds {
    fn median(&self) -> f64 {
        median(self.0.iter().copied())
    }

    /// The median over the rounds of this contender's speed divided by the other's.
    fn over(&self, other: &Self) -> f64 {
        median(self.0.iter().zip(&other.0).map(|(ours, theirs)| ours / theirs))
    }
}

/// Compares decode with one node of two threads, which is the machine's limit, and of one thread.
pub async fn decode(arguments: &Arguments) -> Result<()> {
    print_titles(&[
        "Model",
        "Plan",
        "Tokens a second",
        "Of two threads",
        "Times one node",
        "Times distributed-llama",
        "Predicted over measured",
        "Each rank's peak over its weights, MiB",
    ]);
    for model in &arguments.models {
        let clusters = [
            serve_with(model, 2, 1, arguments.isa, &[]).await?,
            serve_with(model, 1, 2, arguments.isa, &[]).await?,
            serve_with(model, 1, 1, arguments.isa, &[]).await?,
        ];
        let mut speeds: [Rounds; 3] = Default::default();
        // The rounds leave pages in the prefix cache, so the peak is read before them.
        let plan = clusters[0].nodes[0].status()?["models"][0].take();
        let peaks = memory(&clusters[0], &plan)?;
        let mut peer = Rounds::default();
        for round in 0..arguments.close_rounds {
            for (cluster, speeds) in clusters.iter().zip(&mut speeds) {
                speeds.0.push(Work::streams(1).time(&cluster.nodes[0].api()).await?.decode);
            }
            if let Some(folder) = &arguments.distributed_llama {
                peer.0.push(distributed_llama::decode_speed(folder)?);
            }
            let latest = speeds.each_ref().map(|speeds| speeds.0[round as usize]);
            eprintln!("round {round}: {latest:.1?}, {:.1?}", peer.0.last());
        }
        let [two_nodes, two_threads, one_thread] = &speeds;
        let times_peer =
            if peer.0.is_empty() { String::new() } else { format!("{:.2}", two_nodes.over(&peer)) };
        println!(
            "| {} | {} | {:.1} | {:.2} | {:.2} | {times_peer} | {:.2} | {peaks} |",
            stem(model),
            describe(&plan),
            two_nodes.median(),
            two_nodes.over(two_threads),
            two_nodes.over(one_thread),
            figure(&plan["predicted_tokens_per_second"])? / two_nodes.median(),
        );
    }
    Ok(())
}

/// Compares a prefill with that of one node of two threads.
pub async fn prefill(arguments: &Arguments) -> Result<()> {
    print_titles(&[
        "Model",
        "Plan",
        "Tokens a second",
        "Of two threads",
        "Predicted over measured",
    ]);
    for model in &arguments.models {
        let clusters = [
            serve_with(model, 2, 1, arguments.isa, &[]).await?,
            serve_with(model, 1, 2, arguments.isa, &[]).await?,
        ];
        let mut speeds: [Rounds; 2] = Default::default();
        for _ in 0..arguments.close_rounds {
            for (cluster, speeds) in clusters.iter().zip(&mut speeds) {
                let reply = Reply::time(&cluster.nodes[0].api(), prompt(PREFILL_TOKENS), 1).await?;
                speeds.0.push(f64::from(PREFILL_TOKENS) / reply.first_token_seconds());
            }
        }
        let [two_nodes, two_threads] = &speeds;
        let plan = clusters[0].nodes[0].status()?["models"][0].take();
        println!(
            "| {} | {} | {:.1} | {:.2} | {:.2} |",
            stem(model),
            describe(&plan),
            two_nodes.median(),
            two_nodes.over(two_threads),
            figure(&plan["predicted_prefill_tokens_per_second"])? / two_nodes.median(),
        );
    }
    Ok(())
}

/// Compares two drafted nodes with one.
pub async fn drafts(arguments: &Arguments) -> Result<()> {
    let [model, draft] = &arguments.models[..] else {
        anyhow::bail!("name a model, and then its draft model")
    };
    print_titles(&["Model", "Plan", "Work", "Tokens a second", "Times one drafted node"]);
    let two = serve_with(model, 2, 1, arguments.isa, &["--draft", draft]).await?;
    let one = serve_with(model, 1, 1, arguments.isa, &["--draft", draft]).await?;
    for cluster in [&two, &one] {
        let is_drafting = |status: &Value| status["models"][1]["state"] == "ready";
        cluster.nodes[0].await_status(is_drafting).await?;
    }
    let plan = two.nodes[0].status()?["models"][0].take();
    for task in Task::chat_and_code(arguments.answer_tokens) {
        let [two, one] = take_turns(arguments, &task, [&two.nodes[0], &one.nodes[0]])?;
        let cells = format!("{} | {:.1} | {:.2}", task.name, two.median(), two.over(&one));
        println!("| {} | {} | {cells} |", stem(model), describe(&plan));
    }
    Ok(())
}

/// Compares two nodes, of which the second is busy or far, with the first alone.
pub async fn uneven(arguments: &Arguments) -> Result<()> {
    print_titles(&["Model", "Second node", "Plan", "Tokens a second", "Times the first alone"]);
    for model in &arguments.models {
        let alone = serve_with(model, 1, 1, arguments.isa, &[]).await?;
        let row = |name: &str, first: &Node| {
            let [two, one] = take_turns(arguments, &story(arguments), [first, &alone.nodes[0]])?;
            let plan = describe(&first.status()?["models"][0]);
            let cells = format!("{:.1} | {:.2}", two.median(), two.over(&one));
            println!("| {} | {name} | {plan} | {cells} |", stem(model));
            anyhow::Ok(())
        };
        {
            let _busy = BusyProgram::start(1)?;
            let two = serve_with(model, 2, 1, arguments.isa, &[]).await?;
            row("Shares its core with a busy program", &two.nodes[0])?;
        }
        let mut network = Namespaces::new(2)?;
        let delay = Duration::from_millis(5);
        network.impair(1, Impairment { delay, ..Impairment::default() }).await?;
        let two = serve_on(&network, arguments, model, &[]).await?;
        row("5 ms away", &two.nodes[0])?;
    }
    Ok(())
}

/// Compares the planner's forecast for two ranks with their speed, on links of several rates.
pub async fn links(arguments: &Arguments) -> Result<()> {
    print_titles(&["Model", "Link, Mbit/s", "Tokens a second", "Predicted over measured"]);
    for model in &arguments.models {
        for rate in LINK_MEGABITS_PER_SECOND {
            let network = Namespaces::new(2)?;
            network.limit_rate(rate)?;
            let two = serve_on(&network, arguments, model, &["--split", "tensor"]).await?;
            let [speeds] = take_turns(arguments, &story(arguments), [&two.nodes[0]])?;
            let status = two.nodes[0].status()?;
            let predicted = figure(&status["models"][0]["predicted_tokens_per_second"])?;
            let measured = speeds.median();
            println!("| {} | {rate} | {measured:.1} | {:.2} |", stem(model), predicted / measured);
        }
    }
    Ok(())
}

fn story(arguments: &Arguments) -> Task {
    Task::fresh("story", &["Tell me a long story."], arguments.answer_tokens, 0.0)
}

/// Has the nodes do a task in turn, and checks that they give one answer.
fn take_turns<const N: usize>(
    arguments: &Arguments,
    task: &Task,
    nodes: [&Node; N],
) -> Result<[Rounds; N]> {
    let mut speeds = std::array::from_fn(|_| Rounds::default());
    let mut first_text = None;
    for _ in 0..arguments.close_rounds {
        for (node, speeds) in nodes.iter().zip(&mut speeds) {
            let (speed, text) = task.run(node)?;
            ensure!(*first_text.get_or_insert(text.clone()) == text, "the answer changed");
            speeds.0.push(speed);
        }
    }
    Ok(speeds)
}

/// Starts a one-core node on each of two hosts, and loads a model with no drafts.
async fn serve_on(
    network: &Namespaces,
    arguments: &Arguments,
    model: &str,
    flags: &[&str],
) -> Result<Cluster> {
    let mut nodes = Vec::new();
    for (host, launch) in pinned_launches(2, 1, arguments.isa).into_iter().enumerate() {
        nodes.push(network.host(host, launch).start().await?);
    }
    nodes[0].await_nodes(2).await?;
    nodes[0].load(model, &[&["--context", "2048", "--draft", "off"], flags].concat())?;
    Ok(Cluster { nodes })
}

/// Words a plan, as in "node0 52% + node1 48%".
fn describe(model: &Value) -> String {
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let rank = |rank: &Value| {
        let percent = 100.0 * rank["share"].as_f64().unwrap_or(1.0);
        format!("{} {percent:.0}%", rank["node"].as_str().unwrap_or_default())
    };
    let stage =
        |stage: &Value| items(&stage["ranks"]).iter().map(rank).collect::<Vec<_>>().join(" + ");
    let stages: Vec<_> = items(&model["stages"]).iter().map(stage).collect();
    match items(&model["expert_workers"]).len() {
        0 => stages.join(", then "),
        workers => format!("{}, and {workers} expert workers", stages.join(", then ")),
    }
}

/// Words the peak resident memory of each rank of the first stage, beside its share of the weights.
fn memory(cluster: &Cluster, model: &Value) -> Result<String> {
    let stage = &model["stages"][0];
    let mut cells = Vec::new();
    for rank in stage["ranks"].as_array().context("the stage has no ranks")? {
        let node = cluster.nodes.iter().find(|node| rank["node"] == node.name());
        let peak_bytes = node.context("a rank is on no node")?.peak_resident_bytes()? as f64;
        let weight_bytes = figure(&stage["weight_bytes"])? * figure(&rank["share"])?;
        cells.push(format!("{:.0} over {:.0}", peak_bytes / MIB, weight_bytes / MIB));
    }
    Ok(cells.join(", "))
}

fn figure(value: &Value) -> Result<f64> {
    value.as_f64().context("the status lacks a figure")
}

/// A program that keeps one core busy until this is dropped, or for half an hour.
struct BusyProgram(Child);

impl BusyProgram {
    fn start(core: usize) -> Result<Self> {
        let mut shell = wrapped(&pinned(core..core + 1), "bash".as_ref());
        shell.args(["-c", "while ((SECONDS < 1800)); do :; done"]).stdout(Stdio::null());
        Ok(Self(shell.spawn()?))
    }
}

impl Drop for BusyProgram {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}
