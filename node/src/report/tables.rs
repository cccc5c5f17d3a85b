//! The tables that the commands print.

use covey_gateway::report::{expert_holders, hit_rates, word};
use covey_proto::admin::{Link, Model, Node, StatusResponse};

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

pub fn models(models: &[Model]) -> String {
    if models.is_empty() {
        return NO_MODELS.into();
    }
    let mut table = Table::new(&["NAME", "STATE", "CONTEXT", "NODES", "SOURCE"]).figures([2]);
    for model in models {
        let mut nodes = Vec::new();
        let stages = model.stages.iter().map(|stage| stage.node.as_str());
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
    format!("{}\n{}", line(&format!("{} is {state}{detail}", model.name)), plan(model))
}

/// Formats a plan: which node holds what, the predicted speed, and why a node is unused.
pub fn plan(model: &Model) -> String {
    let mut text = String::new();
    let mut remarks = Vec::new();
    if !model.stages.is_empty() {
        let titles = ["NODE", "DEVICE", "LAYERS", "WEIGHTS", "KV", "MS/TOKEN"];
        let mut table = Table::new(&titles).figures(2..titles.len());
        for stage in &model.stages {
            table.row(&[
                &stage.node,
                &stage.device,
                &format!("{}-{}", stage.first_layer, stage.end_layer.saturating_sub(1)),
                &bytes(stage.weight_bytes),
                &bytes(stage.kv_bytes),
                &figure(stage.decode_ms),
            ]);
        }
        text = table.to_string() + &experts(model) + &transfers(model) + "\n";
        remarks.push(format!(
            "Predicted: {} tokens a second, and {} for a prompt.",
            figure(model.predicted_tokens_per_second),
            figure(model.predicted_prefill_tokens_per_second)
        ));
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
        table.row(&[&link.from, &link.to, &link.address, &round_trip, &bandwidth]);
    }
    table.to_string()
}
