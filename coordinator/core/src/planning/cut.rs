//! Reads `--layers`: finds the node, the device or the tensor group that each of its parts names.
//!
//! A group is written `a+b`, or with shares `a:3+b:2`. Nodes may have those characters in their names,
//! so the text is kept as the user wrote it, and is a group only if no node has that name.

use covey_placement::{CutEntry, CutTarget, DeviceId};
use covey_proto::{Failure, peer::LayerCount};

use super::gathered::{Gathered, invalid};

/// A larger share than this says nothing more, since cuts are rounded to whole heads and blocks.
const MAX_SHARE: u32 = 1_000_000;

/// Returns the planner's form of one part of `--layers`.
pub fn entry(gathered: &Gathered, part: &LayerCount) -> Result<CutEntry, Failure> {
    let text = &part.node;
    let is_left_out = gathered.left_out.iter().any(|absent| absent.node == *text);
    let target = match find(gathered, text) {
        Ok(Named::Node(host)) => CutTarget::Node(host.node),
        Ok(Named::Device(device)) => CutTarget::Device(device),
        Err(_) if text.contains('+') && !is_left_out => group(gathered, text)?,
        Err(failure) => return Err(failure),
    };
    Ok(CutEntry { target, layers: part.count })
}

enum Named {
    /// The name is that of this host device's node.
    Node(DeviceId),
    Device(DeviceId),
}

fn group(gathered: &Gathered, text: &str) -> Result<CutTarget, Failure> {
    let mut devices = Vec::new();
    let mut shares = Vec::new();
    for rank in text.split('+').map(str::trim) {
        let mut found = find(gathered, rank);
        if found.is_err()
            && let Some((name, share)) = rank.rsplit_once(':')
        {
            let share = share.trim().parse().ok().filter(|share| (1..=MAX_SHARE).contains(share));
            shares.push(share.ok_or_else(|| {
                invalid(format!(
                    "--layers has {rank}; a share is a whole number from 1 to {MAX_SHARE}, as in \
                     desk:3+laptop:2"
                ))
            })?);
            found = find(gathered, name.trim());
        }
        let (Named::Node(device) | Named::Device(device)) = found?;
        devices.push(device);
    }
    if !shares.is_empty() && shares.len() != devices.len() {
        return Err(invalid(format!(
            "--layers has {text}; give each of its nodes a share, or none"
        )));
    }
    Ok(CutTarget::Group { devices, shares: (!shares.is_empty()).then_some(shares) })
}

fn find(gathered: &Gathered, name: &str) -> Result<Named, Failure> {
    let named = |id: DeviceId| {
        let node = gathered.node_name(id.node);
        if name == node {
            return Some(Named::Node(id));
        }
        (name == format!("{node}/{}", gathered.device(id)?.label)).then_some(Named::Device(id))
    };
    if let Some(named) = gathered.devices().find_map(named) {
        return Ok(named);
    }
    if let Some(absent) = gathered.left_out.iter().find(|absent| absent.node == name) {
        let reason = &absent.reason;
        return Err(invalid(format!("--layers names {name}, which is left out: {reason}")));
    }
    let labels: Vec<_> = gathered.devices().map(|device| gathered.label(device)).collect();
    if name.is_empty() {
        return Err(invalid("--layers lacks a node's name; write a group as a+b=COUNT".to_owned()));
    }
    Err(invalid(format!(
        "--layers names {name}, which is not a ready node or device; choose from {}",
        labels.join(", ")
    )))
}
