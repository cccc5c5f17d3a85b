//! Why a node is unused, and what to change when nothing fits.

use bytesize::ByteSize;
use covey_placement::{Holding, Shortfall, Unused, pack, why_unused};
use covey_proto::{
    Failure, FailureKind, PAGE_TOKENS,
    admin::UnusedNode,
    peer::{LoadOptions, Split},
};

use super::{
    PlanInput,
    cluster::Cluster,
    fitting::{Fit, largest},
    packing,
    pool::Pool,
};

/// Differences below these are not worth naming as a cause.
const NOTABLE_RATIO: f64 = 1.05;
const NOTABLE_TRAVEL_US: f64 = 50.0;

/// Every node and GPU without a part, by name.
pub(super) fn unused(cluster: &Cluster, fit: &Fit, by_hand: bool) -> Vec<UnusedNode> {
    let holders = fit.experts.iter().flat_map(|it| &it.holdings).map(|it| it.node);
    let used: Vec<_> = fit.stages.iter().map(|it| it.node).chain(holders).collect();
    let is_used = |host: usize| used.iter().any(|&node| fit.problem.host(node) == host);
    let is_forced = used.iter().filter_map(|&node| cluster.gpu(node)).any(|it| it.costs.is_forced);
    let describe = |(node, why): (usize, Unused)| {
        let is_gpu = cluster.gpu(node).is_some();
        let can_work = !is_gpu && !matches!(why, Unused::TooSmall { .. });
        let is_faster = matches!(why, Unused::NoGain { time_ratio: ..1.0, .. });
        let as_worker = as_worker(cluster, fit, node).filter(|_| can_work);
        let reason = match (as_worker, reason(why, fit.problem.nodes[node].free_bytes)) {
            _ if by_hand && !(is_gpu && is_used(fit.problem.host(node))) => {
                "--layers does not name it".into()
            }
            _ if is_faster && is_forced => {
                "--device gpu gives a GPU every layer that it can run and hold".into()
            }
            // The times of a stage with an expert group say nothing of another node as a stage.
            (Some(as_worker), _) if fit.experts.is_some() => as_worker,
            (Some(as_worker), as_stage) => format!("{as_stage}; {as_worker}"),
            (None, as_stage) => as_stage,
        };
        UnusedNode { node: cluster.label(node).into(), reason }
    };
    let mut idle = why_unused(&fit.problem, &fit.stages);
    idle.retain(|&(node, _)| !is_used(node) && !used.contains(&node));
    let mut unused = cluster.left_out.clone();
    unused.extend(idle.into_iter().map(describe));
    unused.sort_by(|a, b| a.node.cmp(&b.node));
    unused
}

/// Why experts stay at home, where the planner was free to send them to `node`.
fn as_worker(cluster: &Cluster, fit: &Fit, node: usize) -> Option<String> {
    let is_free = cluster.input.options.split() == Split::Auto;
    let experts = &cluster.experts.as_ref().filter(|_| is_free)?.experts;
    let problem = cluster.problem(fit.pages);
    let layers = fit.stages.iter().flat_map(|it| it.layers.clone().map(|layer| (it.node, layer)));
    let mut count = 0.0;
    let mut trip_us = 0.0;
    let mut work_us = 0.0;
    for (home, layer) in layers.filter(|&(_, layer)| experts.layers[layer].chosen > 0) {
        count += 1.0;
        trip_us += problem.links[home][node].round_trip_us;
        work_us += problem.nodes[home].layers[layer].decode_us * experts.layers[layer].time_share;
    }
    Some(format!(
        "as an expert worker it would gain too little: each of {count} layers would wait for a \
         round trip of {:.2} ms, to share experts that take {:.2} ms",
        trip_us / count / 1e3,
        work_us / count / 1e3,
    ))
}

/// A note for each node that reads experts from its disk.
pub(super) fn disk_notes(cluster: &Cluster, fit: &Fit) -> Vec<String> {
    let holdings = fit.experts.iter().flat_map(|it| &it.holdings);
    let note = |holding: &Holding| {
        let member = cluster.host(holding.node);
        format!(
            "{} has memory for {} of its {} of experts, and reads the rest from its disk, at {}/s",
            member.name,
            ByteSize(holding.cache_bytes),
            ByteSize(holding.bytes),
            ByteSize(member.costs.disk_bytes_per_second as u64),
        )
    };
    holdings.filter(|holding| holding.cache_bytes < holding.bytes).map(note).collect()
}

fn reason(why: Unused, free_bytes: u64) -> String {
    let free = ByteSize(free_bytes);
    match why {
        Unused::TooSmall { needed_bytes } => format!(
            "it has {free} of memory free, and the smallest stage needs {}",
            ByteSize(needed_bytes)
        ),
        Unused::NoKernels => "it has the kernels for no stage of this plan".into(),
        Unused::NoCutLeft => "the model cannot be cut into more stages".into(),
        Unused::NoFit => format!("its {free} of free memory holds no stage that the plan can use"),
        Unused::NoGain { time_ratio, added_travel_us, compute_ratio } => {
            let percent = (time_ratio - 1.0) * 100.0;
            let mut text = match percent.round() {
                1.0.. => format!("a plan with it would be {percent:.0}% slower"),
                ..=-1.0 => format!("a plan with it would be only {:.0}% faster", -percent),
                _ => "a plan with it would be no faster".to_owned(),
            };
            if compute_ratio >= NOTABLE_RATIO {
                text += &format!("; it takes {compute_ratio:.2} times as long for a layer");
            }
            if added_travel_us >= NOTABLE_TRAVEL_US {
                text += &format!("; its links add {:.2} ms to each token", added_travel_us / 1e3);
            }
            text
        }
    }
}

/// The shortfall in bytes, where it is, and the changes that would help.
pub(super) fn does_not_fit(
    input: &PlanInput,
    cluster: &Cluster,
    pool: &Pool,
    shortfall: &Shortfall,
) -> Failure {
    let problem = cluster.least_problem(pool.least);
    let all = 0..problem.model.layers.len();
    let needs = |node: usize| {
        let own =
            shortfall.closest.iter().find(|it| it.node == node && cluster.gpu(node).is_some());
        let drawn = || problem.drawn_bytes(node, &shortfall.closest);
        let needed = ByteSize(own.map_or_else(drawn, |stage| problem.stage_bytes(stage)));
        let free = ByteSize(problem.nodes[node].free_bytes);
        (needed > free)
            .then(|| format!("{} would need {needed} and has {free} free", cluster.label(node)))
    };
    let message = format!(
        "{} does not fit in memory: it is {} bytes ({}) short, with {} of weights{} and {} of KV for \
         {} tokens; {}{}. To make it fit, {}",
        input.name,
        shortfall.bytes,
        ByteSize(shortfall.bytes),
        ByteSize(problem.weight_bytes(all.clone())),
        if cluster.experts.is_some() { " that are not routed experts" } else { "" },
        ByteSize(problem.kv_bytes(all)),
        problem.kv_tokens,
        cluster.nodes().filter_map(needs).collect::<Vec<_>>().join(", "),
        cluster.absentees(),
        remedies(&input.options, cluster, pool, shortfall).join(", "),
    );
    Failure::new(FailureKind::Unavailable, message)
}

fn remedies(
    options: &LoadOptions,
    cluster: &Cluster,
    pool: &Pool,
    shortfall: &Shortfall,
) -> Vec<String> {
    let by_hand = !options.layers.is_empty();
    let mut remedies = Vec::new();
    if by_hand && pack(&cluster.least_problem(pool.least)).is_ok() {
        remedies.push("change or drop --layers".to_owned());
    }
    let smaller = largest(cluster, 1, pool.least, |problem| {
        let trunk = cluster.experts.as_ref().map(|it| it.experts.trunk(problem));
        let problem = trunk.as_ref().unwrap_or(problem);
        if by_hand { problem.check_memory(shortfall.closest.clone()) } else { pack(problem) }
    });
    if let Ok(fit) = smaller {
        let tokens = fit.pages * PAGE_TOKENS;
        remedies.push(match (options.context, options.kv_tokens) {
            (_, None) => format!("use --context {tokens}"),
            (Some(context), _) if context > tokens => {
                format!("use --context {tokens} --kv-tokens {tokens}")
            }
            _ => format!("use --kv-tokens {tokens}"),
        });
        if options.kv_type == "f32" {
            remedies.push("halve the KV with --kv-type f16".into());
        }
    }
    let suggested = packing::suggestion(cluster.input, cluster.parallel, pool.least);
    remedies.extend(suggested.map(|flag| format!("use {flag}")));
    remedies.extend((!cluster.gpus.is_empty()).then(|| "raise --gpu-memory".into()));
    let general =
        "raise --memory, add a node, unload another model, or choose a smaller quantization";
    remedies.push(general.into());
    remedies
}
