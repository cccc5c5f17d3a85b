//! This build against another build of Covey, such as the last release or the commit before a change.

use anyhow::{Context, Result};
use covey_formats::GgufFile;
use covey_integration::{Api, Cluster, Launch, answer_line, every_family_and_weight_type};
use covey_model::Spec;

use crate::{
    Arguments,
    ours::{Work, load, pinned_launches},
    print_titles,
    race::{MEASURES, race},
    stem,
};

/// Times both builds in turn, on one node with two cores and on two nodes with one core each.
pub async fn run(arguments: &Arguments) -> Result<()> {
    let program = arguments.baseline.as_ref().context("name the other build with --baseline")?;
    // A node runs in its own folder, where a relative path would mean nothing.
    let program = std::path::absolute(program)?;
    let [prefill, decode] = MEASURES;
    let works = [
        ("decode", Work::streams(1), decode),
        ("prefill", Work::SINGLE, prefill),
        ("16 streams", Work::streams(16), decode),
    ];
    print_titles(&["Model", "Nodes", "Work", "This build", "Baseline", "Ratio", "Rounds"]);
    for model in &arguments.models {
        for (nodes, threads) in [(1, 2), (2, 1)] {
            let launches = pinned_launches(nodes, threads, arguments.isa);
            let baseline_launches = launches
                .iter()
                .map(|launch| Launch { program: Some(program.clone()), ..launch.clone() });
            let baseline = Cluster::start(baseline_launches).await?;
            let ours = Cluster::start(launches).await?;
            let baseline_api = load_evenly(&baseline, model).await?;
            let api = load_evenly(&ours, model).await?;
            for (name, work, measure) in works {
                let rivals = vec![work.rival("baseline", baseline_api.clone())];
                let results = race(arguments, async || work.time(&api).await, rivals).await?;
                let cells = results.cells(measure);
                let rounds = results.ours.len();
                println!("| {} | {nodes} | {name} | {cells} | {rounds} |", stem(model));
            }
        }
    }
    Ok(())
}

/// Divides the layers evenly, with the first stage on the coordinator, and returns that node's API.
/// The planner's own cut follows noisy times, so it would differ between the two builds.
async fn load_evenly(cluster: &Cluster, model: &str) -> Result<Api> {
    let layers = Spec::from_header(&GgufFile::open(model)?.shared_header())?.layers.len();
    let status = cluster.nodes[0].status()?;
    let mut nodes: Vec<_> = cluster.nodes.iter().collect();
    nodes.sort_by_key(|node| status["coordinator"] != node.name());
    let edge = |index: usize| layers * index / nodes.len();
    let shares = nodes.iter().enumerate();
    let shares =
        shares.map(|(index, node)| format!("{}={}", node.name(), edge(index + 1) - edge(index)));
    load(cluster, model, &["--layers", &shares.collect::<Vec<_>>().join(",")]).await?;
    Ok(nodes[0].api())
}

/// Prints the lines of `tests/cluster/recorded.txt`, as the baseline or else this build gives them.
pub async fn record(arguments: &Arguments) -> Result<()> {
    let launch = Launch { program: arguments.baseline.clone(), ..Launch::named("recorder") };
    let node = launch.start().await?;
    for recipe in every_family_and_weight_type() {
        println!("{}", answer_line(&node, &recipe).await?);
    }
    Ok(())
}
