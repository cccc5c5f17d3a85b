//! Counters, in the text format that every Prometheus reads.
//!
//! The library writes OpenMetrics, where `x` is described and `x_total` has the value. `promtool`
//! and older scrapers want one name in both places, so a [`Total`] is registered with the suffix
//! and adds none.

use std::{fmt, sync::atomic::AtomicU64};

use prometheus_client::{
    encoding::{EncodeMetric, MetricEncoder},
    metrics::{MetricType, TypedMetric, counter::Counter},
};

#[derive(Clone, Debug, Default)]
pub(crate) struct Total(Counter<f64, AtomicU64>);

impl Total {
    pub fn add(&self, count: u64) {
        self.add_amount(count as f64);
    }

    pub fn add_amount(&self, amount: f64) {
        self.0.inc_by(amount);
    }
}

impl TypedMetric for Total {
    const TYPE: MetricType = MetricType::Counter;
}

impl EncodeMetric for Total {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        encoder.encode_gauge(&self.0.get())
    }

    fn metric_type(&self) -> MetricType {
        Self::TYPE
    }
}
