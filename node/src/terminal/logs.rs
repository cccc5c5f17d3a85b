//! The `tracing` subscriber.

use std::io;

use anyhow::{Result, anyhow};
use covey_actors::traces;
use opentelemetry_sdk::trace::SdkTracer;
use tracing::Level;
use tracing_subscriber::{EnvFilter, filter::Targets, fmt, prelude::*};

use super::{text, write_stderr};

/// Sends events to standard error, one line each. `filter` is in `tracing`'s notation. The tracer
/// gets the spans that are made for it, and no events.
pub fn start(filter: &str, tracer: Option<SdkTracer>) -> Result<()> {
    let filter = EnvFilter::try_new(filter).map_err(|error| {
        anyhow!("COVEY_LOG is not a log filter ({error}); write one like `info` or `covey=debug`")
    })?;
    let lines = fmt::layer().with_ansi(false).with_target(false).with_writer(|| EventWriter);
    let spans = tracer.map(|tracer| {
        let layer = tracing_opentelemetry::layer().with_tracer(tracer).with_target(false);
        let layer = layer.with_location(false).with_threads(false).with_tracked_inactivity(false);
        layer.with_filter(Targets::new().with_target(traces::TARGET, Level::INFO))
    });
    tracing_subscriber::registry().with(lines.with_filter(filter)).with(spans).init();
    Ok(())
}

/// Escapes each event, so that a peer's name can neither drive the terminal nor forge a line. The
/// subscriber formats a whole event before it writes.
struct EventWriter;

impl io::Write for EventWriter {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        write_stderr(&format!("{}\n", text::line(String::from_utf8_lossy(event).trim_end())));
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
