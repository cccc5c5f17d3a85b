//! The cluster's nodes, links and models as JSON.

use covey_proto::{
    admin::{ExpertHolder, Gpu, Link, Model, Node, NodeProgress, Stage, StatusResponse},
    peer::Progress,
};
use serde_json::{Value, json};

use super::{hit_rates, word};

/// Writes the cluster's whole status.
pub fn status(status: &StatusResponse) -> Value {
    json!({
        "coordinator": status.coordinator,
        "term": status.term,
        "nodes": list(&status.nodes, node),
        "links": list(&status.links, link),
        "models": models(&status.models),
    })
}

/// Writes a list of models.
pub fn models(models: &[Model]) -> Value {
    list(models, model)
}

/// Writes a model's state and plan.
pub fn model(model: &Model) -> Value {
    json!({
        "name": model.name,
        "state": word(model.state().as_str_name()),
        "detail": model.detail,
        "source": model.source.as_ref().map(ToString::to_string),
        "protected": model.protected,
        "predicted_tokens_per_second": model.predicted_tokens_per_second,
        "predicted_prefill_tokens_per_second": model.predicted_prefill_tokens_per_second,
        "at_depth": model.at_depth.map(|deep| json!({
            "tokens": deep.tokens,
            "predicted_tokens_per_second": deep.predicted_tokens_per_second,
            "predicted_prefill_tokens_per_second": deep.predicted_prefill_tokens_per_second,
        })),
        "wide_nodes": model.wide_nodes,
        "faster_links": list(&model.faster_links, |link| json!({
            "gigabits_per_second": link.gigabits_per_second,
            "round_trip_ms": link.round_trip_ms,
            "nodes": link.nodes,
            "predicted_tokens_per_second": link.predicted_tokens_per_second,
            "predicted_prefill_tokens_per_second": link.predicted_prefill_tokens_per_second,
        })),
        "stages": list(&model.stages, stage),
        "expert_workers": list(&model.expert_workers, holder),
        "transfers": list(&model.transfers, |transfer| json!({
            "node": transfer.node,
            "download_bytes": transfer.download_bytes,
            "disk_bytes": transfer.disk_bytes,
            "spare_bytes": transfer.spare_bytes,
        })),
        "progress": progress(&model.progress),
        "unused": list(&model.unused, |node| json!({"node": node.node, "reason": node.reason})),
        "context": model.context,
        "parallel": model.parallel,
        "kv_tokens": model.kv_tokens,
        "kv_type": model.kv_type,
        "notes": model.notes,
        "activity": model.activity.map(|activity| json!({
            "running": activity.running,
            "queued": activity.queued,
            "free_pages": activity.free_pages,
            "total_pages": activity.total_pages,
        })),
        "work": model.work.as_ref().map(|work| json!({
            "prefill_tokens": work.prefill_tokens,
            "output_tokens": work.output_tokens,
            "decode_steps": work.decode_steps,
            "compute_us": work.compute_us,
            "transfer_us": work.transfer_us,
            "expert_transfer_us": work.expert_transfer_us,
            "queued_us": work.queued_us,
            "gather_us": work.gather_us,
        })),
        "failovers": model.failovers,
    })
}

/// Writes the progress of each node's download or load.
pub fn progress(nodes: &[NodeProgress]) -> Value {
    list(nodes, |node| {
        let Progress { activity, done_bytes, total_bytes } =
            node.progress.clone().unwrap_or_default();
        json!({
            "node": node.node,
            "activity": activity,
            "done_bytes": done_bytes,
            "total_bytes": total_bytes,
        })
    })
}

fn node(node: &Node) -> Value {
    json!({
        "name": node.name,
        "state": word(node.state().as_str_name()),
        "id": node.id,
        "version": node.version,
        "memory_bytes": node.memory_bytes,
        "planned_bytes": node.planned_bytes,
        "threads": node.threads,
        "cpu": node.cpu,
        "gpus": list(&node.gpus, gpu),
        "detail": node.detail,
    })
}

fn gpu(gpu: &Gpu) -> Value {
    let card = gpu.card.clone().unwrap_or_default();
    json!({
        "name": card.name,
        "kind": card.kind,
        "driver": card.driver,
        "memory_bytes": card.memory_bytes,
        "planned_bytes": gpu.planned_bytes,
        "detail": card.refusal,
    })
}

fn link(link: &Link) -> Value {
    json!({
        "from": link.from,
        "to": link.to,
        "address": link.address,
        "round_trip_ms": link.round_trip_ms,
        "bytes_per_second": (link.bytes_per_second > 0.0).then_some(link.bytes_per_second),
        "wireless": link.is_wireless,
    })
}

fn stage(stage: &Stage) -> Value {
    json!({
        "node": stage.node,
        "device": stage.device,
        "layers": [stage.first_layer, stage.end_layer],
        "weight_bytes": stage.weight_bytes,
        "kv_bytes": stage.kv_bytes,
        "decode_ms": stage.decode_ms,
        "gather_ms": stage.gather_ms,
        "ranks": list(&stage.ranks, |rank| json!({
            "node": rank.node,
            "device": rank.device,
            "share": rank.share,
            "weight_bytes": rank.weight_bytes,
            "kv_bytes": rank.kv_bytes,
        })),
        "experts": stage.experts.as_ref().map(holder),
    })
}

fn holder(holder: &ExpertHolder) -> Value {
    let hits = holder.hits.unwrap_or_default();
    json!({
        "node": holder.node,
        "device": holder.device,
        "experts": holder.experts,
        "bytes": holder.bytes,
        "cache_bytes": holder.cache_bytes,
        "selections": hits.selections(),
        "hit_rates": hit_rates(hits)
            .map(|[pinned, cached, disk]| json!({"pinned": pinned, "lru": cached, "disk": disk})),
        "disk_bytes": hits.disk_bytes,
    })
}

fn list<T>(items: &[T], each: impl Fn(&T) -> Value) -> Value {
    items.iter().map(each).collect()
}
