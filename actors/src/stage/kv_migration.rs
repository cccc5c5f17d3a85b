//! Pages and slots on their way from a stage that is given up to the stages that take its layers.

use std::{sync::Arc, time::Duration};

use covey_cache::{BlockRef, CacheLayout};
use covey_device::ModelRunner;
use covey_proto::{
    Failure, FailureKind, NodeId,
    peer::{KvMigration, StateReply, StateRequest},
};
use futures::{StreamExt, stream};

use super::{orders::ShardKey, resources::Resources};

/// About what one reply holds, and how many are under way at once.
const REPLY_BYTES: usize = 2 << 20;
const WINDOW: usize = 4;

const ANSWER_LIMIT: Duration = Duration::from_secs(30);

/// Fills the `new` layers of a pool from the donors.
pub(super) async fn copy(
    shared: &Resources,
    kv_migration: &KvMigration,
    runner: &mut dyn ModelRunner,
    layout: &CacheLayout,
    new: Vec<usize>,
) -> Result<(), Failure> {
    let mut runs = Vec::new();
    for layer in new {
        for ((group, own), &written) in (0..).zip(layout.groups()).zip(&kv_migration.blocks) {
            let Some(step) = REPLY_BYTES.checked_div(runner.block_bytes(layer, group)) else {
                continue;
            };
            let step = step.max(1);
            let end = written.min(own.blocks);
            let ids = (0..end).step_by(step).map(|first| first..end.min(first + step as u32));
            runs.extend(ids.map(|ids| (layer, group, ids)));
        }
    }
    let replies = stream::iter(runs).map(async |(layer, group, ids)| {
        // The first that has the layer, or that follows it and so has a copy of what it lent. An MTP
        // head is with the last.
        let donor = kv_migration.donors.iter().find(|donor| layer < donor.layers().end);
        let donor = donor
            .or(kv_migration.donors.last())
            .and_then(|donor| donor.node)
            .ok_or_else(lacking)?;
        let epoch = kv_migration.epoch;
        let first_unit = ids.start;
        let units = ids.len() as u32;
        let request =
            |id| StateRequest { id, epoch, layer: layer as u32, first_unit, units, group };
        let reply = shared.states.request(donor, ANSWER_LIMIT, request).await?;
        reply.failure.map_or(Ok((layer, group, ids, reply.data)), Err)
    });
    let mut replies = std::pin::pin!(replies.buffered(WINDOW));
    while let Some((layer, group, ids, data)) = replies.next().await.transpose()? {
        let each = runner.block_bytes(layer, group);
        if data.len() != each * ids.len() {
            return Err(lacking());
        }
        for (block, bytes) in ids.zip(data.chunks(each)) {
            runner.write_block(layer, BlockRef { group, block }, bytes).map_err(|_| lacking())?;
        }
    }
    Ok(())
}

/// Answers a request from the stage that this node's CPU still holds under its epoch.
pub(super) async fn serve(shared: Arc<Resources>, from: NodeId, request: StateRequest) {
    let StateRequest { id, epoch, layer, first_unit, units, group } = request;
    let read = shared.cpu().compute.call(move |parts| {
        let layer = layer as usize;
        let store = (parts.range_mut(ShardKey::all_of(epoch?)))
            .map(|(_, shard)| shard.runner())
            .find(|store| store.block_bytes(layer, group) > 0)?;
        if units > 1 && store.block_bytes(layer, group) * units as usize > REPLY_BYTES {
            return None;
        }
        let mut bytes = Vec::new();
        for block in first_unit..first_unit.checked_add(units)? {
            store.read_block(layer, BlockRef { group, block }, &mut bytes).ok()?;
        }
        Some(bytes)
    });
    let reply = match read.await.and_then(|data| data.ok_or_else(lacking)) {
        Ok(data) => StateReply { id, data: data.into(), failure: None },
        Err(failure) => StateReply { id, failure: Some(failure), ..StateReply::default() },
    };
    shared.mesh.send(from, reply).ok();
}

fn lacking() -> Failure {
    Failure::new(FailureKind::Unavailable, "the KV of the last plan is no longer there")
}
