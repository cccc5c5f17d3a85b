//! Compares speculative decoding with none, and with fixed settings.
//!
//! Each setting is a new load, so the controller starts with no statistics.

use std::time::Duration;

use anyhow::{Result, ensure};
use covey_integration::{Cluster, Impairment, Launch, Namespaces, Node};
use serde_json::Value;

use crate::{Arguments, ours::pinned, print_titles, race::median, stem, tasks::Task};

/// One way to load the model.
struct Setting {
    name: String,
    flags: Vec<String>,
}

/// The settings to compare: off, the controller, the controller with one window, and then each
/// fixed depth and number of windows.
fn settings(draft: &str, depths: &[u32], windows: &[u32]) -> Vec<Setting> {
    let free = ["--draft off".into(), String::new(), "--draft-windows 1".into()];
    let fixed = depths.iter().flat_map(|depth| {
        windows.iter().map(move |count| format!("--draft-depth {depth} --draft-windows {count}"))
    });
    let flags = |name: String| {
        let source: &[&str] = if name == "--draft off" { &[] } else { &["--draft", draft] };
        let flags =
            source.iter().copied().chain(name.split_whitespace()).map(String::from).collect();
        Setting { name, flags }
    };
    free.into_iter().chain(fixed).map(flags).collect()
}

/// With one model, this measures the suffix drafter. With two, the second drafts for the first.
pub async fn run(arguments: &Arguments) -> Result<()> {
    print_titles(&[
        "Model",
        "Nodes",
        "Work",
        "Off",
        "Drafted",
        "Times off",
        "Times one window",
        "Times the best fixed",
        "Which is",
    ]);
    let launch = |index: usize| Launch {
        wrapper: pinned(index..index + 1),
        ..Launch::named(&format!("node{index}"))
    };
    let model = &arguments.models[0];
    let one = Cluster::start([launch(0)]).await?;
    if let Some(draft) = arguments.models.get(1) {
        let tasks = Task::chat_and_code(arguments.answer_tokens);
        compare(arguments, model, "1", &one.nodes[0], &tasks, &settings(draft, &[1, 2, 4], &[1]))
            .await?;
        drop(one);
        let two = Cluster::start([launch(0), launch(1)]).await?;
        return compare(
            arguments,
            model,
            "2",
            &two.nodes[0],
            &tasks,
            &settings(draft, &[1, 2, 4], &[1, 2]),
        )
        .await;
    }
    let tasks = [
        Task::of_file("copying", "Repeat the code above exactly, with no changes."),
        Task::of_file("editing", "Rewrite the code above with `entries` renamed to `rows`."),
        Task::fresh(
            "prose",
            &["Write a poem about the sea.", "Describe an imaginary city."],
            arguments.answer_tokens,
            1.0,
        ),
    ];
    compare(arguments, model, "1", &one.nodes[0], &tasks, &settings("auto", &[3, 7, 15, 31], &[1]))
        .await?;
    drop(one);
    let mut network = Namespaces::new(2)?;
    let mut nodes = Vec::new();
    network
        .impair(1, Impairment { delay: Duration::from_millis(10), ..Impairment::default() })
        .await?;
    for index in 0..2 {
        nodes.push(network.host(index, launch(index)).start().await?);
    }
    nodes[0].await_nodes(2).await?;
    compare(
        arguments,
        model,
        "2, 20 ms apart",
        &nodes[0],
        &tasks,
        &settings("auto", &[7, 15, 31], &[1, 2, 4]),
    )
    .await
}

async fn compare(
    arguments: &Arguments,
    model: &str,
    nodes: &str,
    node: &Node,
    tasks: &[Task],
    settings: &[Setting],
) -> Result<()> {
    let mut speeds = vec![vec![Vec::new(); settings.len()]; tasks.len()];
    let mut texts = vec![None; tasks.len()];
    for round in 0.. {
        // Later rounds are only of `--draft off` and the controller, on the tasks where they are close.
        let is_extra = round >= arguments.rounds;
        let is_due = |speeds: &Vec<Vec<f64>>| {
            !is_extra || round < arguments.close_rounds && (ratio(speeds, 0) - 1.0).abs() < 0.1
        };
        let due: Vec<_> = speeds.iter().map(is_due).collect();
        if !due.contains(&true) {
            break;
        }
        for (index, Setting { name, flags }) in
            settings.iter().enumerate().filter(|(index, _)| !is_extra || *index < 2)
        {
            let common = ["--split", "pipeline", "--context", "2048"].into_iter();
            node.load(model, &common.chain(flags.iter().map(String::as_str)).collect::<Vec<_>>())?;
            let is_ready = |model: &Value| model["state"] == "ready";
            node.await_status(|status| {
                status["models"].as_array().is_some_and(|all| all.iter().all(is_ready))
            })
            .await?;
            let all = tasks.iter().zip(&mut speeds).zip(&mut texts).zip(&due);
            for (((task, speeds), first), _) in all.filter(|(_, is_due)| **is_due) {
                let (speed, text) = task.run(node)?;
                eprintln!("{nodes}; {}; {name}: {speed:.1}", task.name);
                ensure!(*first.get_or_insert(text.clone()) == text, "{name} changed the answer");
                speeds[index].push(speed);
            }
        }
    }
    for (task, speeds) in tasks.iter().zip(speeds) {
        let ratio = |other| ratio(&speeds, other);
        let best = (3..settings.len()).min_by(|&a, &b| ratio(a).total_cmp(&ratio(b))).unwrap_or(0);
        let [off, drafted] = [0, 1].map(|index| median(speeds[index].iter().copied()));
        let ratios = [0, 2, best].map(|other| format!("{:.2}", ratio(other))).join(" | ");
        println!(
            "| {} | {nodes} | {} | {off:.1} | {drafted:.1} | {ratios} | {} |",
            stem(model),
            task.name,
            settings[best].name
        );
    }
    Ok(())
}

/// The controller's speed over another setting's, given each setting's speed in each round.
fn ratio(speeds: &[Vec<f64>], other: usize) -> f64 {
    median(speeds[1].iter().zip(&speeds[other]).map(|(a, b)| a / b))
}
