//! The cluster's metrics. Every node reports the same ones, so one scrape sees the whole cluster.

use std::{collections::BTreeMap, sync::atomic::AtomicU64};

use covey_proto::{
    PAGE_TOKENS,
    admin::{Model, StatusResponse, Work},
};
use prometheus_client::{
    metrics::{family::Family, gauge::Gauge},
    registry::Registry,
};

use super::{Counters, Labels, register};
use crate::report::{expert_holders, word};

type Gauges = Family<Labels, Gauge<f64, AtomicU64>>;

/// Registers each metric when it gets its first value. A name that ends in `_total` is a counter,
/// and any other is a gauge.
struct RegistryBuilder {
    registry: Registry,
    gauges: BTreeMap<&'static str, Gauges>,
    counters: BTreeMap<&'static str, Counters>,
}

impl RegistryBuilder {
    fn put(&mut self, name: &'static str, help: &str, labels: &[(&'static str, &str)], value: f64) {
        let Self { registry, gauges, counters } = self;
        let labels = labels.iter().map(|&(name, value)| (name, value.to_owned())).collect();
        if name.ends_with("_total") {
            let new = || register(registry, name, help, Counters::default());
            counters.entry(name).or_insert_with(new).get_or_create(&labels).add_amount(value);
        } else {
            let new = || register(registry, name, help, Gauges::default());
            gauges.entry(name).or_insert_with(new).get_or_create(&labels).set(value);
        }
    }
}

pub(super) fn registry(status: Option<&StatusResponse>) -> Registry {
    let mut builder = RegistryBuilder {
        registry: Registry::with_prefix("covey_cluster"),
        gauges: BTreeMap::new(),
        counters: BTreeMap::new(),
    };
    builder.put("up", "1 if the coordinator answered this node", &[], status.is_some().into());
    if let Some(status) = status {
        nodes(&mut builder, status);
        for model in &status.models {
            plan(&mut builder, model);
            if let Some(done) = &model.work {
                work(&mut builder, model, done);
            }
            tiers(&mut builder, model);
        }
    }
    builder.registry
}

fn nodes(builder: &mut RegistryBuilder, status: &StatusResponse) {
    let coordinator = [("coordinator", status.coordinator.as_str())];
    builder.put("term", "Rises with each election", &coordinator, status.term as f64);
    for node in &status.nodes {
        let name = ("node", node.name.as_str());
        let state = word(node.state().as_str_name());
        builder.put(
            "node_state",
            "1 for the state that a node is in",
            &[name, ("state", &state)],
            1.0,
        );
        builder.put("node_memory_bytes", "What models may take", &[name], node.memory_bytes as f64);
        builder.put("node_planned_bytes", "What plans take", &[name], node.planned_bytes as f64);
    }
    for link in &status.links {
        let ends = [("from", link.from.as_str()), ("to", &link.to)];
        builder.put(
            "link_round_trip_seconds",
            "A link's round trip",
            &ends,
            link.round_trip_ms / 1e3,
        );
        if link.bytes_per_second > 0.0 {
            builder.put(
                "link_bytes_per_second",
                "A link's bandwidth",
                &ends,
                link.bytes_per_second,
            );
        }
    }
}

fn plan(builder: &mut RegistryBuilder, model: &Model) {
    let name = ("model", model.name.as_str());
    let state = word(model.state().as_str_name());
    builder.put(
        "model_state",
        "1 for the state that a model is in",
        &[name, ("state", &state)],
        1.0,
    );
    let mut put = |metric, help, value| builder.put(metric, help, &[name], value);
    put("model_protected", "1 if any one node may be lost", model.protected.into());
    put("failovers_total", "Plans that broke down since the last election", model.failovers as f64);
    let Some(activity) = model.activity else { return };
    let tokens = |pages: u32| f64::from(pages) * f64::from(PAGE_TOKENS);
    let used = activity.total_pages.saturating_sub(activity.free_pages);
    put("running_sequences", "Sequences that are being computed", activity.running.into());
    put("queued_sequences", "Sequences that wait for their turn", activity.queued.into());
    put("kv_used_tokens", "The part of the KV pool that sequences hold", tokens(used));
    put("kv_capacity_tokens", "The size of the KV pool", tokens(activity.total_pages));
}

fn work(builder: &mut RegistryBuilder, model: &Model, work: &Work) {
    let name = ("model", model.name.as_str());
    let mut put = |metric, help, count: u64| builder.put(metric, help, &[name], count as f64);
    put("prefill_tokens_total", "Prompt tokens that the plan computed", work.prefill_tokens);
    put("output_tokens_total", "Tokens that the plan generated", work.output_tokens);
    put("decode_steps_total", "The plan's steps that only decoded", work.decode_steps);
    let computing = model.stages.iter().zip(&work.compute_us);
    let computing = computing.map(|(stage, &time)| ("compute", stage.node.as_str(), time));
    let gathering =
        model.stages.iter().zip(&work.gather_us).filter(|(stage, _)| stage.ranks.len() > 1);
    let gathering = gathering.map(|(stage, &time)| ("gather", stage.node.as_str(), time));
    let parts = computing.chain(gathering).chain([
        ("transfer", "", work.transfer_us),
        ("expert_transfer", "", work.expert_transfer_us),
        ("queue", "", work.queued_us),
    ]);
    for (part, node, time_us) in parts {
        let labels = [name, ("part", part), ("node", node)];
        let seconds = time_us as f64 / 1e6;
        builder.put("decode_seconds_total", "Where those steps' time went", &labels, seconds);
    }
    for (index, stage) in model.stages.iter().enumerate() {
        let labels = [name, ("stage", &index.to_string())];
        let help = "The devices that share a stage's layers";
        builder.put("stage_ranks", help, &labels, stage.ranks.len() as f64);
    }
}

fn tiers(builder: &mut RegistryBuilder, model: &Model) {
    for holder in expert_holders(model) {
        let place = [("model", model.name.as_str()), ("node", &holder.node)];
        let hits = holder.hits.unwrap_or_default();
        for (tier, count) in [("pinned", hits.pinned), ("lru", hits.cached), ("disk", hits.missed)]
        {
            let labels = [place[0], place[1], ("tier", tier)];
            let help = "Where experts were found";
            builder.put("expert_selections_total", help, &labels, count as f64);
        }
        let help = "What was read for experts that were not in memory";
        builder.put("expert_disk_bytes_total", help, &place, hits.disk_bytes as f64);
    }
}
