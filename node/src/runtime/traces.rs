//! Sends spans to an OpenTelemetry receiver. The exporter and the sampler read their own `OTEL_*`
//! variables.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use opentelemetry::{Key, KeyValue, trace::TracerProvider};
use opentelemetry_sdk::{
    Resource,
    error::OTelSdkResult,
    resource::{EnvResourceDetector, ResourceDetector},
    trace::{SdkTracer, SdkTracerProvider, SpanData, SpanExporter},
};

use crate::settings::Environment;

/// How long a node that stops waits for its last spans to leave.
const FLUSH_LIMIT: Duration = Duration::from_secs(2);

pub struct Traces(SdkTracerProvider);

impl Traces {
    /// Starts the exporter, if the environment asks for one.
    pub fn start(environment: &Environment, node: &str) -> Result<Option<Self>> {
        if !is_wanted(environment)? {
            return Ok(None);
        }
        let otlp = opentelemetry_otlp::SpanExporter::builder().build();
        let otlp =
            otlp.context("cannot export traces; check the OTEL_EXPORTER_OTLP_* variables")?;
        let provider = SdkTracerProvider::builder()
            .with_resource(resource(environment, node)?)
            .with_batch_exporter(Exporter { otlp, is_failing: AtomicBool::new(false) });
        Ok(Some(Self(provider.build())))
    }

    pub fn tracer(&self) -> SdkTracer {
        self.0.tracer("covey")
    }

    /// Sends the remaining spans. The wait is on another thread, because a gRPC export needs this
    /// one.
    pub async fn flush(self) {
        tokio::task::spawn_blocking(move || self.0.shutdown_with_timeout(FLUSH_LIMIT)).await.ok();
    }
}

fn is_wanted(environment: &Environment) -> Result<bool> {
    let otlp = |name| -> Result<_> {
        let own = environment.text(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))?;
        Ok(own.or(environment.text(&format!("OTEL_EXPORTER_OTLP_{name}"))?))
    };
    let word = |name| Ok::<_, anyhow::Error>(environment.text(name)?.map(str::to_lowercase));
    let is_wanted = match word("OTEL_TRACES_EXPORTER")?.as_deref() {
        _ if word("OTEL_SDK_DISABLED")?.as_deref() == Some("true") => false,
        None => otlp("ENDPOINT")?.is_some(),
        Some("otlp") => true,
        Some("none") => false,
        Some(other) => bail!("OTEL_TRACES_EXPORTER is {other:?}; set it to otlp or none"),
    };
    let protocol = otlp("PROTOCOL")?;
    // The library would silently use its default for an unknown protocol.
    if is_wanted && let Some(protocol) = protocol {
        ensure!(
            ["grpc", "http/protobuf"].iter().any(|known| protocol.eq_ignore_ascii_case(known)),
            "traces cannot be sent as {protocol:?}; set OTEL_EXPORTER_OTLP_PROTOCOL to grpc or \
             http/protobuf"
        );
    }
    Ok(is_wanted)
}

/// Describes this process. The environment's attributes take precedence over Covey's.
fn resource(environment: &Environment, node: &str) -> Result<Resource> {
    let given = EnvResourceDetector::new().detect();
    let ours = [
        ("service.name", environment.text("OTEL_SERVICE_NAME")?.unwrap_or("covey")),
        ("service.version", env!("CARGO_PKG_VERSION")),
        ("service.instance.id", node),
    ];
    let ours = ours.into_iter().filter(|(key, _)| given.get(&Key::new(*key)).is_none());
    let ours = ours.map(|(key, value)| KeyValue::new(key, value.to_owned()));
    Ok(Resource::builder().with_attributes(ours).build())
}

/// Logs the first failure of each outage. Spans that cannot be sent are dropped.
#[derive(Debug)]
struct Exporter {
    otlp: opentelemetry_otlp::SpanExporter,
    is_failing: AtomicBool,
}

impl SpanExporter for Exporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let outcome = self.otlp.export(batch).await;
        let was_failing = self.is_failing.swap(outcome.is_err(), Ordering::Relaxed);
        if let (Err(error), false) = (&outcome, was_failing) {
            tracing::warn!("traces are being lost; check OTEL_EXPORTER_OTLP_ENDPOINT: {error}");
        }
        outcome
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.otlp.set_resource(resource);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endpoint_turns_traces_on_and_what_cannot_be_honoured_is_refused() {
        let endpoint = ("OTEL_EXPORTER_OTLP_ENDPOINT", "http://collector:4318");
        let with = |variable| is_wanted(&Environment::with(&[endpoint, variable]));
        assert!(!is_wanted(&Environment::default()).unwrap());
        assert!(with(("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")).unwrap());
        assert!(!with(("OTEL_SDK_DISABLED", "TRUE")).unwrap());
        assert!(!with(("OTEL_TRACES_EXPORTER", "none")).unwrap());
        assert!(with(("OTEL_TRACES_EXPORTER", "zipkin")).is_err());
        assert!(with(("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/json")).is_err());
    }
}
