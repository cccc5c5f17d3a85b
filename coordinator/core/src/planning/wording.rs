//! Why a node is unused, and what to change when nothing fits.

use bytesize::ByteSize;
use covey_placement::{Shortfall, Stage, Unused, pack, why_unused};
use covey_proto::{
    Failure, FailureKind, PAGE_TOKENS,
    admin::UnusedNode,
    peer::{KvType, LoadOptions},
};

use super::{
    PlanInput,
    cluster::Cluster,
    fitting::{Fit, largest},
    pool::Pool,
};

/// Differences below these are not worth naming as a cause.
const NOTABLE_RATIO: f64 = 1.05;
const NOTABLE_TRAVEL_US: f64 = 50.0;

/// Every node without a stage, by name.
pub(super) fn unused(cluster: &Cluster, fit: &Fit, by_hand: bool) -> Vec<UnusedNode> {
    let describe = |(node, why): (usize, Unused)| {
        let member = cluster.members[node];
        let reason = match by_hand {
            true => "--layers does not name it".into(),
            false => reason(why, member.free_bytes),
        };
        UnusedNode { node: member.name.clone(), reason }
    };
    let mut unused = cluster.left_out.clone();
    unused.extend(why_unused(&fit.problem, &fit.stages).into_iter().map(describe));
    unused.sort_by(|a, b| a.node.cmp(&b.node));
    unused
}

fn reason(why: Unused, free_bytes: u64) -> String {
    let free = ByteSize(free_bytes);
    match why {
        Unused::TooSmall { needed_bytes } => format!(
            "it has {free} of memory free, and the smallest stage needs {}",
            ByteSize(needed_bytes)
        ),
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
    let problem = cluster.problem(pool.least);
    let all = 0..problem.model.layers.len();
    let needs = |stage: &Stage| {
        let member = cluster.members[stage.node];
        let (needed, free) = (ByteSize(problem.stage_bytes(stage)), ByteSize(member.free_bytes));
        format!("{} would need {needed} and has {free} free", member.name)
    };
    let short = shortfall.closest.iter().filter(|stage| problem.lacking_bytes(stage) > 0);
    let message = format!(
        "{} does not fit in memory: it is {} bytes ({}) short, with {} of weights and {} of KV for \
         {} tokens; {}{}. To make it fit, {}",
        input.name,
        shortfall.bytes,
        ByteSize(shortfall.bytes),
        ByteSize(problem.weight_bytes(all.clone())),
        ByteSize(problem.kv_bytes(all)),
        problem.kv_tokens,
        short.map(needs).collect::<Vec<_>>().join(", "),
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
    if by_hand && pack(&cluster.problem(pool.least)).is_ok() {
        remedies.push("change or drop --layers".to_owned());
    }
    let smaller = largest(cluster, 1, pool.least, |problem| match by_hand {
        true => problem.check_memory(shortfall.closest.clone()),
        false => pack(problem),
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
        if options.kv_type() == KvType::F32 {
            remedies.push("halve the KV with --kv-type f16".into());
        }
    }
    let general =
        "raise --memory, add a node, unload another model, or choose a smaller quantization";
    remedies.push(general.into());
    remedies
}
