//! Words the planner's refusals, each with what the user can do about it.

use bytesize::ByteSize;
use covey_placement::{
    CutError, Exclusion, Exclusions, MemoryShortfall, Overfilled, RankLimit, Refusal, WeightsError,
};
use covey_proto::{Failure, FailureKind, admin::UnusedNode};

use super::{
    gathered::{Gathered, invalid},
    request::{absentees, no_node, unsupported_trunk},
};

pub fn failure(gathered: &Gathered, refusal: &Refusal) -> Failure {
    let name = &gathered.input.name;
    let unavailable = |message: String| Failure::new(FailureKind::Unavailable, message);
    match refusal {
        Refusal::NoDevice { excluded } => no_node(gathered.input, &left_out(gathered, excluded)),
        Refusal::NoExperts => {
            invalid(format!("{name} has no experts to split; use --split auto, pipeline or tensor"))
        }
        Refusal::Cut(error) => invalid(bad_cut(gathered, *error)),
        Refusal::Memory(shortfall) => unavailable(does_not_fit(gathered, shortfall)),
        Refusal::Weights(error) => unavailable(no_weights(gathered, error)),
        Refusal::Premature { download_bytes } => unavailable(format!(
            "{name} waits for more of its nodes before it fetches {}",
            ByteSize(*download_bytes)
        )),
    }
}

/// Adds the remedy of loading a model without its draft model, where that could help.
pub fn blame_draft(failure: Failure) -> Failure {
    if failure.kind() != FailureKind::Unavailable {
        return failure;
    }
    Failure { message: format!("{failure}; or load it without --draft"), ..failure }
}

pub fn other_vocabulary(model: &Gathered, draft: &Gathered) -> Failure {
    let source = draft.input.model_revision.source.clone().unwrap_or_default();
    invalid(format!(
        "{source} has another vocabulary than {}, so it cannot draft for it; choose a small model \
         of the same family",
        model.input.name
    ))
}

/// Returns why the planner did not consider a device, as a sentence about that device.
pub fn exclusion(exclusion: Exclusion) -> String {
    match exclusion {
        Exclusion::Flaky => "it has dropped out several times, and is held back for now".into(),
        Exclusion::WouldDownload => {
            "it would fetch weights that a node which is away may have".into()
        }
        Exclusion::RunsTargetModel => {
            "it runs the first stage, beside which the drafts are made".into()
        }
        Exclusion::NoDiskRoom { needed_bytes, room_bytes } => {
            format!("its part takes {}", too_much_disk(needed_bytes, room_bytes))
        }
        Exclusion::NoHostMemory { needed_bytes, free_bytes } => format!(
            "a stage on it needs {} of its node's memory too, and {} is free",
            ByteSize(needed_bytes),
            ByteSize(free_bytes),
        ),
    }
}

/// Says how many ranks a model's shapes allow, and why.
pub fn rank_limit(RankLimit { ranks, reason }: RankLimit) -> String {
    match ranks {
        1 => format!("the model's layers cannot be split between nodes: {reason}"),
        _ => format!("the model's layers can be split between at most {ranks} nodes: {reason}"),
    }
}

/// Returns all that was left out: before the planner was asked, and by the planner.
fn left_out(gathered: &Gathered, excluded: &Exclusions) -> Vec<UnusedNode> {
    let mut left_out = gathered.left_out.clone();
    for (&device, &reason) in excluded {
        left_out.push(UnusedNode { node: gathered.label(device), reason: exclusion(reason) });
    }
    left_out
}

fn too_much_disk(needed_bytes: u64, room_bytes: u64) -> String {
    format!(
        "{} of disk, and it has room for {}; raise its --disk, free some space, or drop a model \
         with `covey model remove`",
        ByteSize(needed_bytes),
        ByteSize(room_bytes),
    )
}

fn bad_cut(gathered: &Gathered, error: CutError) -> String {
    let name = |entry: usize| &gathered.input.options.layers[entry].node;
    match error {
        CutError::WrongTotal { layers } => format!(
            "--layers gives {layers} layers, but the model has {}; make the counts add up",
            gathered.profile.layers.len()
        ),
        CutError::Unavailable { entry, exclusion: Some(reason) } => {
            format!("--layers names {}, which is left out: {}", name(entry), exclusion(reason))
        }
        CutError::Unavailable { entry, exclusion: None } => {
            format!("--layers names {}, which is not a ready node", name(entry))
        }
        CutError::Repeated { entry } if name(entry).contains('+') => format!(
            "--layers names a node of {} twice; a node that is in a group has no other work",
            name(entry)
        ),
        CutError::NoRank { device } => format!(
            "--layers puts {} in a group, and it cannot be a rank of one; name only CPUs there",
            gathered.label(device)
        ),
        CutError::TooManyRanks { entry, limit } => {
            format!("--layers has the group {}, but {}", name(entry), rank_limit(limit))
        }
        CutError::GroupWithExperts => "--layers has a group, whose ranks hold all of its experts; \
            drop --split experts, or the group"
            .into(),
        CutError::Repeated { entry } => {
            format!("--layers names {} twice; a device runs one stage", name(entry))
        }
        CutError::Empty { entry } => {
            format!("--layers gives {} no layer; leave it out instead", name(entry))
        }
        CutError::Unsupported { entry, device, layer } => {
            let what = gathered.device(device).and_then(|device| unsupported_trunk(device, layer));
            format!(
                "--layers gives {} layer {layer}, and it has no kernels for {}; give that layer to \
                 a CPU",
                name(entry),
                what.cloned().unwrap_or_default(),
            )
        }
    }
}

fn does_not_fit(gathered: &Gathered, shortfall: &MemoryShortfall) -> String {
    let overfilled = |&Overfilled { device, needed_bytes, free_bytes }: &Overfilled| {
        let needed = ByteSize(needed_bytes);
        let free = ByteSize(free_bytes);
        format!("{} would need {needed} and has {free} free", gathered.label(device))
    };
    format!(
        "{} does not fit in memory: it is {} bytes ({}) short, with {} of weights{} and {} of KV for \
         {} tokens; {}{}. To make it fit, {}",
        gathered.input.name,
        shortfall.bytes,
        ByteSize(shortfall.bytes),
        ByteSize(shortfall.weight_bytes),
        if shortfall.leaves_experts_out { " that are not routed experts" } else { "" },
        ByteSize(shortfall.kv_bytes),
        shortfall.kv_tokens,
        shortfall.overfilled.iter().map(overfilled).collect::<Vec<_>>().join(", "),
        absentees(&left_out(gathered, &shortfall.excluded)),
        remedies(gathered, shortfall).join(", "),
    )
}

fn remedies(gathered: &Gathered, shortfall: &MemoryShortfall) -> Vec<String> {
    let options = &gathered.input.options;
    let mut remedies = Vec::new();
    if shortfall.fits_without_cut {
        remedies.push("change or drop --layers".to_owned());
    }
    if shortfall.fits_without_split {
        remedies.push("drop --split tensor".to_owned());
    }
    if let Some(tokens) = shortfall.fitting_kv_tokens {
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
    if let Some(index) = shortfall.fitting_kv_type {
        remedies.push(format!("use --kv-type {}", gathered.packed_kv_types[index]));
    }
    let devices = shortfall.devices.iter().filter_map(|&device| gathered.device(device));
    for device in devices.filter(|device| device.limit_bytes.is_some()) {
        let remedy = format!("raise {}", device.limit_flag);
        if !remedies.contains(&remedy) {
            remedies.push(remedy);
        }
    }
    let general =
        "raise --memory, add a node, unload another model, or choose a smaller quantization";
    remedies.push(general.into());
    remedies
}

fn no_weights(gathered: &Gathered, error: &WeightsError) -> String {
    let name = &gathered.input.name;
    match error {
        &WeightsError::NoRoomToPrepare { node, needed_bytes, room_bytes } => format!(
            "{} cannot read {name}: its download and conversion take {}",
            gathered.node_name(node),
            too_much_disk(needed_bytes, room_bytes),
        ),
        WeightsError::Missing { layers, embedding, head, witness } => {
            let runs = layers.chunk_by(|a, b| a + 1 == *b);
            let mut parts: Vec<_> =
                runs.map(|run| format!("layers {}-{}", run[0], run[run.len() - 1])).collect();
            parts.extend(embedding.then(|| "the embedding".to_owned()));
            parts.extend(head.then(|| "the head".to_owned()));
            let mut message = format!("no running node has {} of {name}", parts.join(" or "));
            let witness = witness.and_then(|node| gathered.node(node));
            let inventory = witness.and_then(|node| node.profile.inventory.as_ref());
            if !inventory.is_some_and(|inventory| inventory.has_other_copy) {
                message += "; start the node that has its file";
            }
            if let Some((node, inventory)) = witness.zip(inventory) {
                message += &format!("; on {}, {}", node.name, inventory.source_error);
            }
            message
        }
    }
}
