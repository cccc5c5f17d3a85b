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
        Progress, Stock, StockReport, WantedModel,
        stock_report::{Done, State},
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
pub(super) struct Stocks {
    orders: BTreeMap<String, Order>,
    reports: watch::Sender<Vec<StockReport>>,
}

struct Order {
    id: u64,
    edition: Bytes,
    _task: AbortOnDropHandle<()>,
}

impl Stocks {
    pub fn new(reports: watch::Sender<Vec<StockReport>>) -> Self {
        Self { orders: BTreeMap::new(), reports }
    }

    pub fn handle(&mut self, stock: Stock, store: WeightStore) {
        let id = stock.id;
        let model = stock.model.clone();
        if self.orders.get(&model).is_some_and(|order| order.id == id) {
            return;
        }
        self.orders.remove(&model);
        self.drop_old_reports();
        if self.orders.len() < MAX_ORDERS {
            let state = Some(State::Fetching(Progress::default()));
            self.reports.send_modify(|reports| reports.push(StockReport { id, state }));
            let edition = stock.edition.as_ref().map(|it| it.id.clone()).unwrap_or_default();
            let task = actix::spawn(keep(stock, store, self.reports.clone()));
            self.orders.insert(model, Order { id, edition, _task: AbortOnDropHandle::new(task) });
        }
    }

    /// Ends the orders of models that have left the catalog.
    pub fn retain(&mut self, wanted: &[WantedModel]) {
        self.orders.retain(|_, order| wanted.iter().any(|model| model.edition == order.edition));
        self.drop_old_reports();
    }

    fn drop_old_reports(&self) {
        let is_current = |report: &StockReport| self.orders.values().any(|it| it.id == report.id);
        self.reports.send_modify(|reports| reports.retain(is_current));
    }
}

/// Fetches the order's pieces, and again whenever some have gone.
async fn keep(stock: Stock, store: WeightStore, reports: watch::Sender<Vec<StockReport>>) {
    let report = |state| {
        reports.send_modify(|all| {
            if let Some(own) = all.iter_mut().find(|it| it.id == stock.id) {
                own.state = Some(state);
            }
        });
    };
    let mut evicted = store.depot.library.cache.evicted.subscribe();
    loop {
        match fetch(&stock, &store, &|progress| report(State::Fetching(progress))).await {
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
    stock: &Stock,
    store: &WeightStore,
    report: &(dyn Fn(Progress) + Sync),
) -> Result<(), Failure> {
    let Some(edition) = stock.edition.as_ref().filter(|_| !stock.stages.is_empty()) else {
        return Ok(());
    };
    let header = store.header_of(edition).await?;
    let invalid = |cause: &dyn std::fmt::Display| Failure::new(FailureKind::Invalid, cause);
    let spec = Spec::from_header(&header).map_err(|error| invalid(&error))?;
    let mut pieces = BTreeSet::new();
    for layers in stock.stages.iter().map(|it| it.first as usize..it.end as usize) {
        spec.layers.get(layers.clone()).ok_or_else(|| invalid(&"the model lacks those layers"))?;
        pieces.append(&mut covering(&header, spec.part_extents(&header, layers, None)));
    }
    let shelf = store.depot.shelf(edition, header).await?;
    store.depot.fetch(edition, &shelf, pieces, Urgency::Spare, report).await
}
