//! Pages and slots on their way from a stage that is given up to the stages that take its layers.

use std::{sync::Arc, time::Duration};

use covey_backend::Backend;
use covey_model::{Pools, Units, spec::State};
use covey_proto::{
    Failure, FailureKind, NodeId,
    peer::{KvMigration, StateReply, StateRequest},
};
use futures::{StreamExt, stream};

use super::{Shared, orders::ShardKey};
use crate::kv::KvLease;

/// About what one reply holds, and how many are under way at once.
const REPLY_BYTES: usize = 2 << 20;
const WINDOW: usize = 4;

const ANSWER_LIMIT: Duration = Duration::from_secs(30);

/// Fills the `new` layers of a pool from the donors.
pub(super) async fn copy<B: Backend>(
    shared: &Shared,
    kv_migration: &KvMigration,
    (backend, kv): (&B, &mut KvLease<B>),
    new: Vec<(usize, State)>,
) -> Result<(), Failure> {
    let [pages, window_pages, tail_pages, slots] = [
        kv_migration.pages,
        kv_migration.window_pages,
        kv_migration.tail_pages,
        kv_migration.slots,
    ]
    .map(|count| count as usize);
    let pools = kv.store.pools();
    let sections = new.into_iter().flat_map(|(layer, kind)| {
        let written = match kind.is_in_window_pages(pools) {
            true => window_pages,
            false => kind.units(Pools { pages, slots, ..Pools::default() }),
        };
        let main = (layer, false, written.min(kind.units(pools)), kind.unit_bytes());
        [main, (layer, true, tail_pages.min(pools.tail_pages), kind.tail_bytes())]
    });
    let runs =
        sections.filter(|&(.., bytes)| bytes > 0).flat_map(|(layer, is_tail, count, bytes)| {
            let end = count as u32;
            let step = (REPLY_BYTES / bytes).max(1);
            let ids = (0..end).step_by(step).map(move |first| first..end.min(first + step as u32));
            ids.map(move |ids| Units { layer, is_tail, ids })
        });
    let replies = stream::iter(runs).map(async |wanted| {
        // The first that has the layer, or that follows it and so has a copy of what it lent. An MTP
        // head is with the last.
        let donor = kv_migration.donors.iter().find(|donor| wanted.layer < donor.layers().end);
        let donor = donor
            .or(kv_migration.donors.last())
            .and_then(|donor| donor.node)
            .ok_or_else(lacking)?;
        let epoch = kv_migration.epoch;
        let first_unit = wanted.ids.start;
        let units = wanted.ids.len() as u32;
        let layer = wanted.layer as u32;
        let is_tail = wanted.is_tail;
        let request = |id| StateRequest { id, epoch, layer, first_unit, units, is_tail };
        let reply = shared.states.request(donor, ANSWER_LIMIT, request).await?;
        reply.failure.map_or(Ok((wanted, reply.data)), Err)
    });
    let mut replies = std::pin::pin!(replies.buffered(WINDOW));
    while let Some((units, data)) = replies.next().await.transpose()? {
        kv.store.write(backend, &units, &data).ok_or_else(lacking)?;
    }
    Ok(())
}

/// Answers a request from the stage that this node's CPU still holds under its epoch.
pub(super) async fn serve(shared: Arc<Shared>, from: NodeId, request: StateRequest) {
    let StateRequest { id, epoch, layer, first_unit, units, is_tail } = request;
    let cpu = Arc::clone(&shared.cpu.backend);
    let read = shared.cpu.compute.call(move |parts| {
        let wanted = Units {
            layer: layer as usize,
            is_tail,
            ids: first_unit..first_unit.checked_add(units)?,
        };
        let stages =
            parts.range(ShardKey::all_of(epoch?)).filter_map(|(_, shard)| shard.stage.as_ref());
        let store = stages
            .map(|stage| &stage.kv().store)
            .find(|store| store.bytes_of(&wanted).is_some())?;
        store.bytes_of(&wanted).filter(|&bytes| units == 1 || bytes <= REPLY_BYTES)?;
        store.read(&cpu, &wanted)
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
