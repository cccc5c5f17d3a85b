//! The tables that the commands print.

use covey_gateway::report::{expert_holders, hit_rates, word};
use covey_proto::admin::{Link, Model, Node, Stage, StatusResponse};

use crate::terminal::{
    Table,
    text::{bytes, figure, line, percent},
};

const NO_MODELS: &str = "No model is loaded. `covey model load MODEL` loads one.\n";

pub fn status(status: &StatusResponse) -> String {
    let mut parts = vec![
        format!("{} coordinates, in term {}.\n", line(&status.coordinator), status.term),
        nodes(&status.nodes),
    ];
    parts.extend(gpus(&status.nodes));
    parts.extend((!status.links.is_empty()).then(|| links(&status.links)));
    parts.extend(status.models.is_empty().then(|| NO_MODELS.into()));
    parts.extend(status.models.iter().map(model));
    parts.join("\n")
}

pub fn models<'a>(models: &'a [Model]) -> String {
    if models.is_empty() {
        return NO_MODELS.into();
    }
    let mut table = Table::new(&["NAME", "STATE", "CONTEXT", "NODES", "SOURCE"]).figures([2]);
    for model in models {
        let mut nodes = Vec::new();
        let others = |stage: &'a Stage| stage.ranks.iter().skip(1).map(|rank| rank.node.as_str());
        let stages = model
            .stages
            .iter()
            .flat_map(|stage| [stage.node.as_str()].into_iter().chain(others(stage)));
        for node in stages.chain(model.expert_workers.iter().map(|worker| worker.node.as_str())) {
            if !nodes.contains(&node) {
                nodes.push(node);
            }
        }
        table.row(&[
            &model.name,
            &word(model.state().as_str_name()),
            &model.context,
            &nodes.join(","),
            &model.source.clone().unwrap_or_default(),
        ]);
    }
    table.to_string()
}

/// Formats a model of the catalog: its state, and its plan if it has one.
pub fn model(model: &Model) -> String {
    let state = word(model.state().as_str_name());
    let detail = if model.detail.is_empty() { ".".into() } else { format!(": {}", model.detail) };
    format!("{}\n{}", line(&format!("{} is {state}{detail}", model.name)), placement(model))
}

/// Formats a plan that a user has asked for, and what faster links would gain.
pub fn plan(model: &Model) -> String {
    let faster = model.faster_links.iter().map(|link| {
        line(&format!(
            "Over {}-gigabit Ethernet, a tensor split across {} nodes would make {} tokens a second \
             ({:.1} times as many), and {} for a prompt.",
            link.gigabits_per_second,
            link.nodes,
            figure(link.predicted_tokens_per_second),
            link.predicted_tokens_per_second / model.predicted_tokens_per_second,
            figure(link.predicted_prefill_tokens_per_second),
        )) + "\n"
    });
    placement(model) + &faster.collect::<String>()
}

/// Formats a plan: which node holds what, the predicted speed, and why a node is unused.
fn placement(model: &Model) -> String {
    let mut text = String::new();
    let mut remarks = Vec::new();
    if !model.stages.is_empty() {
        text = stages(&model.stages) + &experts(model) + &transfers(model) + "\n";
        remarks.push(format!(
            "Predicted: {} tokens a second, and {} for a prompt.",
            figure(model.predicted_tokens_per_second),
            figure(model.predicted_prefill_tokens_per_second)
        ));
        remarks.extend(model.at_depth.map(|deep| {
            format!(
                "After {} tokens: {} tokens a second, and {} for a prompt.",
                deep.tokens,
                figure(deep.predicted_tokens_per_second),
                figure(deep.predicted_prefill_tokens_per_second)
            )
        }));
        if !model.wide_nodes.is_empty() {
            remarks.push(format!(
                "Spare memory on {} holds a wider, faster layout, until another model needs it.",
                model.wide_nodes.join(", ")
            ));
        }
        remarks.extend(gathers(model));
        remarks.push(format!(
            "Context {}; {} sequences share {} tokens of {} KV.",
            model.context, model.parallel, model.kv_tokens, model.kv_type
        ));
    }
    remarks
        .extend(model.protected.then(|| "It is protected: any one node may be lost.".to_owned()));
    remarks.extend(model.progress.iter().map(|entry| {
        let work = entry.progress.clone().unwrap_or_default();
        match work.total_bytes {
            0 => format!("{} is {}.", entry.node, work.activity),
            total => format!(
                "{} is {}: {} of {}.",
                entry.node,
                work.activity,
                bytes(work.done_bytes),
                bytes(total)
            ),
        }
    }));
    remarks.extend(
        model.unused.iter().map(|node| format!("{} is unused: {}", node.node, node.reason)),
    );
    remarks.extend(model.notes.iter().map(|note| format!("Note: {note}")));
    text.extend(remarks.iter().map(|remark| line(remark) + "\n"));
    text
}

/// The table of stages. If there is a tensor group, it has a row for each rank.
fn stages(stages: &[Stage]) -> String {
    let layers =
        |stage: &Stage| format!("{}-{}", stage.first_layer, stage.end_layer.saturating_sub(1));
    if stages.iter().all(|stage| stage.ranks.len() <= 1) {
        let titles = ["NODE", "DEVICE", "LAYERS", "WEIGHTS", "KV", "MS/TOKEN"];
        let mut table = Table::new(&titles).figures(2..titles.len());
        for stage in stages {
            table.row(&[
                &stage.node,
                &stage.device,
                &layers(stage),
                &bytes(stage.weight_bytes),
                &bytes(stage.kv_bytes),
                &figure(stage.decode_ms),
            ]);
        }
        return table.to_string();
    }
    let titles = ["NODE", "DEVICE", "LAYERS", "SHARE", "WEIGHTS", "KV", "MS/TOKEN"];
    let mut table = Table::new(&titles).figures(2..titles.len());
    for stage in stages {
        for rank in &stage.ranks {
            table.row(&[
                &rank.node,
                &rank.device,
                &layers(stage),
                &percent(rank.share),
                &bytes(rank.weight_bytes),
                &bytes(rank.kv_bytes),
                &figure(stage.decode_ms),
            ]);
        }
    }
    table.to_string()
}

/// Says how long gathers should take and have taken, if the plan has a tensor group.
fn gathers(model: &Model) -> Option<String> {
    if model.stages.iter().all(|stage| stage.ranks.len() <= 1) {
        return None;
    }
    let predicted_ms = figure(model.stages.iter().map(|stage| stage.gather_ms).sum());
    Some(match model.work.as_ref().filter(|work| work.decode_steps > 0) {
        Some(work) => {
            let waited_us: f64 = work.gather_us.iter().map(|&us| us as f64).sum();
            format!(
                "Gathers: {predicted_ms} ms a token predicted, and {} ms a step measured, with the \
                 waits for slower ranks.",
                figure(waited_us / 1e3 / work.decode_steps as f64)
            )
        }
        None => format!("Gathers: {predicted_ms} ms a token predicted."),
    })
}

/// The table of experts, which is empty unless some are on workers or on disk.
fn experts(model: &Model) -> String {
    let holders: Vec<_> = expert_holders(model).collect();
    if model.expert_workers.is_empty()
        && holders.iter().all(|holder| holder.cache_bytes >= holder.bytes)
    {
        return String::new();
    }
    let titles = [
        "NODE",
        "DEVICE",
        "EXPERTS",
        "SIZE",
        "MEMORY",
        "SELECTIONS",
        "PINNED",
        "LRU",
        "DISK",
        "READ",
    ];
    let mut table = Table::new(&titles).figures(2..titles.len());
    for holder in holders {
        let hits = holder.hits.unwrap_or_default();
        let [pinned, cached, disk] =
            hit_rates(hits).map_or(["-"; 3].map(String::from), |rates| rates.map(percent));
        table.row(&[
            &holder.node,
            &holder.device,
            &holder.experts,
            &bytes(holder.bytes),
            &bytes(holder.cache_bytes),
            &hits.selections(),
            &pinned,
            &cached,
            &disk,
            &bytes(hits.disk_bytes),
        ]);
    }
    format!("\n{table}")
}

/// The table of downloads, which is empty if every node reads the user's own file.
fn transfers(model: &Model) -> String {
    let mut table = Table::new(&["NODE", "DOWNLOAD", "DISK", "SPARE COPIES"]).figures(1..4);
    for transfer in &model.transfers {
        table.row(&[
            &transfer.node,
            &bytes(transfer.download_bytes),
            &bytes(transfer.disk_bytes),
            &bytes(transfer.spare_bytes),
        ]);
    }
    if model.transfers.is_empty() { String::new() } else { format!("\n{table}") }
}

fn nodes(nodes: &[Node]) -> String {
    let titles = ["NODE", "STATE", "CPU", "THREADS", "MEMORY", "PLANNED", "VERSION"];
    let mut table = Table::new(&titles).figures(3..6);
    for node in nodes {
        table.row(&[
            &node.name,
            &word(node.state().as_str_name()),
            &node.cpu,
            &node.threads,
            &bytes(node.memory_bytes),
            &bytes(node.planned_bytes),
            &node.version,
        ]);
    }
    let details = nodes.iter().filter(|node| !node.detail.is_empty());
    details.fold(table.to_string(), |text, node| {
        text + &line(&format!("{}: {}.", node.name, node.detail)) + "\n"
    })
}

/// The table of GPUs, if any node has one.
fn gpus(nodes: &[Node]) -> Option<String> {
    let mut table = Table::new(&["NODE", "GPU", "KIND", "MEMORY", "PLANNED"]).figures(3..5);
    let mut details = String::new();
    for (node, gpu) in nodes.iter().flat_map(|node| node.gpus.iter().map(move |gpu| (node, gpu))) {
        let card = gpu.card.clone().unwrap_or_default();
        let memory = bytes(card.memory_bytes);
        let planned = bytes(gpu.planned_bytes);
        table.row(&[&node.name, &card.name, &card.kind, &memory, &planned]);
        if !card.refusal.is_empty() {
            details +=
                &line(&format!("{}: {} is left out: {}.", node.name, card.name, card.refusal));
            details += "\n";
        }
    }
    nodes.iter().any(|node| !node.gpus.is_empty()).then(|| table.to_string() + &details)
}

fn links(links: &[Link]) -> String {
    let mut table = Table::new(&["FROM", "TO", "ADDRESS", "ROUND TRIP", "BANDWIDTH"]).figures(3..5);
    for link in links {
        let bandwidth = match link.bytes_per_second as u64 {
            0 => "measuring".into(),
            rate => format!("{}/s", bytes(rate)),
        };
        let round_trip = format!("{} ms", figure(link.round_trip_ms));
        let address = format!("{}{}", link.address, if link.is_wireless { " (Wi-Fi)" } else { "" });
        table.row(&[&link.from, &link.to, &address, &round_trip, &bandwidth]);
    }
    table.to_string()
}
