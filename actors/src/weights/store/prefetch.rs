//! Fetches spare copies at low priority: the weights that this node would need after the loss of
//! another.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use covey_model::{Rank, Shares, Spec};
use covey_proto::{
    Failure, FailureKind,
    peer::{
        LayerRange, Prefetch, PrefetchReport, Progress, WantedModel,
        prefetch_report::{Done, State},
    },
};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::WeightStore;
use crate::weights::cache::Priority;

/// The pause before a failed prefetch is tried again.
const RETRY: Duration = Duration::from_secs(10);

/// How often the copies are checked, since a user may delete them.
const RECHECK: Duration = Duration::from_secs(60);

/// Prefetches for more models than this are ignored.
const MAX_PREFETCHES: usize = 256;

/// The latest prefetch of each model.
pub(super) struct Prefetches {
    running: BTreeMap<String, RunningPrefetch>,
    reports: watch::Sender<Vec<PrefetchReport>>,
}

struct RunningPrefetch {
    id: u64,
    model_revision: Bytes,
    _task: AbortOnDropHandle<()>,
}

impl Prefetches {
    pub fn new(reports: watch::Sender<Vec<PrefetchReport>>) -> Self {
        Self { running: BTreeMap::new(), reports }
    }

    pub fn handle(&mut self, prefetch: Prefetch, store: WeightStore) {
        let id = prefetch.id;
        let model = prefetch.model.clone();
        if self.running.get(&model).is_some_and(|current| current.id == id) {
            return;
        }
        self.running.remove(&model);
        self.drop_old_reports();
        if self.running.len() < MAX_PREFETCHES {
            let state = Some(State::Fetching(Progress::default()));
            self.reports.send_modify(|reports| reports.push(PrefetchReport { id, state }));
            let model_revision = prefetch
                .model_revision
                .as_ref()
                .map(|revision| revision.id.clone())
                .unwrap_or_default();
            let task = actix::spawn(keep_fetched(prefetch, store, self.reports.clone()));
            self.running.insert(
                model,
                RunningPrefetch { id, model_revision, _task: AbortOnDropHandle::new(task) },
            );
        }
    }

    /// Stops the prefetches of models that have left the catalog.
    pub fn retain(&mut self, wanted: &[WantedModel]) {
        self.running.retain(|_, current| {
            wanted.iter().any(|model| model.model_revision == current.model_revision)
        });
        self.drop_old_reports();
    }

    fn drop_old_reports(&self) {
        let is_current =
            |report: &PrefetchReport| self.running.values().any(|current| current.id == report.id);
        self.reports.send_modify(|reports| reports.retain(is_current));
    }
}

/// Fetches a prefetch's pieces, and does so again whenever some have gone.
async fn keep_fetched(
    prefetch: Prefetch,
    store: WeightStore,
    reports: watch::Sender<Vec<PrefetchReport>>,
) {
    let report = |state| {
        reports.send_modify(|all| {
            if let Some(own) = all.iter_mut().find(|report| report.id == prefetch.id) {
                own.state = Some(state);
            }
        });
    };
    let mut evicted = store.exchange.resolver.cache.evicted.subscribe();
    loop {
        match fetch(&prefetch, &store, &|progress| report(State::Fetching(progress))).await {
            Ok(()) => {
                report(State::Done(Done {}));
                if tokio::time::timeout(RECHECK, evicted.changed()).await.is_ok() {
                    report(State::Fetching(Progress::default()));
                }
            }
            Err(failure) => {
                report(State::Failed(failure));
                tokio::time::sleep(RETRY).await;
            }
        }
    }
}

async fn fetch(
    prefetch: &Prefetch,
    store: &WeightStore,
    report: &(dyn Fn(Progress) + Sync),
) -> Result<(), Failure> {
    let Some(model_revision) = &prefetch.model_revision else { return Ok(()) };
    if prefetch.stages.is_empty() {
        return Ok(());
    }
    let header = store.header_of(model_revision).await?;
    let invalid = |cause: &dyn std::fmt::Display| Failure::new(FailureKind::Invalid, cause);
    let spec = Spec::from_header(&header).map_err(|error| invalid(&error))?;
    let piece_size = store.exchange.resolver.cache.piece_size;
    let mut extents = Vec::new();
    for range in &prefetch.stages {
        let layers = range.first as usize..range.end as usize;
        let rank = rank(range).filter(|rank| rank.count() <= spec.max_ranks().ranks);
        let rank = rank.ok_or_else(|| invalid(&"the model has no such rank"))?;
        spec.layers.get(layers.clone()).ok_or_else(|| invalid(&"the model lacks those layers"))?;
        extents.extend(spec.rank_extents(&header, layers, &rank));
    }
    let pieces = piece_size.covering(&header, extents);
    let piece_cache = store.exchange.piece_cache(model_revision, header).await?;
    store.exchange.fetch(model_revision, &piece_cache, pieces, Priority::Prefetch, report).await
}

/// The rank whose share of its layers a range names.
fn rank(range: &LayerRange) -> Option<Rank> {
    if range.shares.is_empty() {
        return Some(Rank::default());
    }
    Shares::new(range.shares.clone()).ok()?.rank(range.rank as usize)
}
