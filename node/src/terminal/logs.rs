//! The `tracing` subscriber.

use std::io;

use anyhow::{Result, anyhow};
use tracing_subscriber::EnvFilter;

use super::{text, write_stderr};

/// Sends events to standard error, one line each. `filter` is in `tracing`'s notation.
pub fn start(filter: &str) -> Result<()> {
    let filter = EnvFilter::try_new(filter).map_err(|error| {
        anyhow!("COVEY_LOG is not a log filter ({error}); write one like `info` or `covey=debug`")
    })?;
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_ansi(false)
        .with_target(false)
        .with_writer(|| EventWriter)
        .init();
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
