//! Pages and slots on their way from a stage that is given up to the stages that take its layers.

use std::{sync::Arc, time::Duration};

use covey_model::{Pools, spec::State};
use covey_proto::{
    Failure, FailureKind, NodeId,
    peer::{Legacy, StateReply, StateRequest},
};
use futures::{StreamExt, stream};

use super::Shared;
use crate::kv::KvLease;

/// About what one reply holds, and how many are under way at once.
const REPLY_BYTES: usize = 2 << 20;
const WINDOW: usize = 4;

const ANSWER_LIMIT: Duration = Duration::from_secs(30);

/// Fills the `new` layers of a pool from the donors.
pub(super) async fn copy(
    shared: &Shared,
    legacy: &Legacy,
    kv: &mut KvLease,
    new: Vec<(usize, State)>,
) -> Result<(), Failure> {
    let [pages, window_pages, slots] =
        [legacy.pages, legacy.window_pages, legacy.slots].map(|count| count as usize);
    let pools = kv.store.pools();
    let runs = new.into_iter().flat_map(|(layer, kind)| {
        let written = match kind.is_in_window_pages(pools) {
            true => window_pages,
            false => kind.units(Pools { pages, window_pages: 0, slots }),
        };
        let (end, step) = (written.min(kind.units(pools)) as u32, units_per_reply(kind));
        (0..end).step_by(step as usize).map(move |first| (layer, first..end.min(first + step)))
    });
    let replies = stream::iter(runs).map(async |(layer, units)| {
        // The first that has the layer, or that follows it and so has a copy of what it lent.
        let donor = legacy.donors.iter().find(|donor| layer < donor.layers().end);
        let (epoch, first_unit, count) = (legacy.epoch, units.start, units.len() as u32);
        let request =
            |id| StateRequest { id, epoch, layer: layer as u32, first_unit, units: count };
        let donor = donor.and_then(|donor| donor.node).ok_or_else(lacking)?;
        let reply = shared.states.ask(donor, ANSWER_LIMIT, request).await?;
        reply.failure.map_or(Ok((layer, units, reply.data)), Err)
    });
    let mut replies = std::pin::pin!(replies.buffered(WINDOW));
    while let Some((layer, units, data)) = replies.next().await.transpose()? {
        kv.store.write(&shared.cpu, layer, units, &data).ok_or_else(lacking)?;
    }
    Ok(())
}

/// Answers a request from the stage that this node still holds under its epoch.
pub(super) async fn serve(shared: Arc<Shared>, from: NodeId, request: StateRequest) {
    let StateRequest { id, epoch, layer, first_unit, units } = request;
    let cpu = Arc::clone(&shared.cpu);
    let read = shared.compute.call(move |parts| {
        let store = &parts.get(&epoch?)?.stage.as_ref()?.kv().store;
        let (_, kind) = store.kinds().into_iter().find(|(own, _)| *own == layer as usize)?;
        let end = first_unit.checked_add(units).filter(|_| units <= units_per_reply(kind))?;
        store.read(&cpu, layer as usize, first_unit..end)
    });
    let reply = match read.await.and_then(|data| data.ok_or_else(lacking)) {
        Ok(data) => StateReply { id, data: data.into(), failure: None },
        Err(failure) => StateReply { id, failure: Some(failure), ..StateReply::default() },
    };
    shared.mesh.send(from, reply).ok();
}

fn units_per_reply(kind: State) -> u32 {
    (REPLY_BYTES / kind.unit_bytes().max(1)).max(1) as u32
}

fn lacking() -> Failure {
    Failure::new(FailureKind::Unavailable, "the KV of the last plan is no longer there")
}
