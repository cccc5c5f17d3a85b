//! Fetches, when nothing is more urgent, what this node would need after the loss of another.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use bytes::Bytes;
use covey_model::Spec;
use covey_proto::{
    Failure, FailureKind,
    peer::{
        Prefetch, PrefetchReport, Progress, WantedModel,
        prefetch_report::{Done, State},
    },
};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::{WeightStore, cache::Urgency, pieces::covering};

/// The pause before a failed order is tried again.
const RETRY: Duration = Duration::from_secs(10);

/// How often the copies are looked for, since a user may delete them.
const RECHECK: Duration = Duration::from_secs(60);

/// Orders beyond this many models are ignored.
const MAX_ORDERS: usize = 256;

/// The latest order for each model.
pub(super) struct Prefetches {
    orders: BTreeMap<String, Order>,
    reports: watch::Sender<Vec<PrefetchReport>>,
}

struct Order {
    id: u64,
    model_revision: Bytes,
    _task: AbortOnDropHandle<()>,
}

impl Prefetches {
    pub fn new(reports: watch::Sender<Vec<PrefetchReport>>) -> Self {
        Self { orders: BTreeMap::new(), reports }
    }

    pub fn handle(&mut self, prefetch: Prefetch, store: WeightStore) {
        let id = prefetch.id;
        let model = prefetch.model.clone();
        if self.orders.get(&model).is_some_and(|order| order.id == id) {
            return;
        }
        self.orders.remove(&model);
        self.drop_old_reports();
        if self.orders.len() < MAX_ORDERS {
            let state = Some(State::Fetching(Progress::default()));
            self.reports.send_modify(|reports| reports.push(PrefetchReport { id, state }));
            let model_revision =
                prefetch.model_revision.as_ref().map(|it| it.id.clone()).unwrap_or_default();
            let task = actix::spawn(keep(prefetch, store, self.reports.clone()));
            self.orders
                .insert(model, Order { id, model_revision, _task: AbortOnDropHandle::new(task) });
        }
    }

    /// Ends the orders of models that have left the catalog.
    pub fn retain(&mut self, wanted: &[WantedModel]) {
        self.orders.retain(|_, order| {
            wanted.iter().any(|model| model.model_revision == order.model_revision)
        });
        self.drop_old_reports();
    }

    fn drop_old_reports(&self) {
        let is_current =
            |report: &PrefetchReport| self.orders.values().any(|it| it.id == report.id);
        self.reports.send_modify(|reports| reports.retain(is_current));
    }
}

/// Fetches the order's pieces, and again whenever some have gone.
async fn keep(prefetch: Prefetch, store: WeightStore, reports: watch::Sender<Vec<PrefetchReport>>) {
    let report = |state| {
        reports.send_modify(|all| {
            if let Some(own) = all.iter_mut().find(|it| it.id == prefetch.id) {
                own.state = Some(state);
            }
        });
    };
    let mut evicted = store.depot.library.cache.evicted.subscribe();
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
    let Some(model_revision) =
        prefetch.model_revision.as_ref().filter(|_| !prefetch.stages.is_empty())
    else {
        return Ok(());
    };
    let header = store.header_of(model_revision).await?;
    let invalid = |cause: &dyn std::fmt::Display| Failure::new(FailureKind::Invalid, cause);
    let spec = Spec::from_header(&header).map_err(|error| invalid(&error))?;
    let mut pieces = BTreeSet::new();
    for layers in prefetch.stages.iter().map(|it| it.first as usize..it.end as usize) {
        spec.layers.get(layers.clone()).ok_or_else(|| invalid(&"the model lacks those layers"))?;
        pieces.append(&mut covering(&header, spec.shard_extents(&header, layers, None)));
    }
    let shelf = store.depot.shelf(model_revision, header).await?;
    store.depot.fetch(model_revision, &shelf, pieces, Urgency::Spare, report).await
}
