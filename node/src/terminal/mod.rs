//! All that the binary writes. Results go to standard output; notes, logs and progress go to
//! standard error. Colour is for terminals, and `NO_COLOR` turns it off.
//!
//! - `text`: escapes for text that came from a peer or a file, and units.
//! - `table`: aligned columns.
//! - `progress`: bars on a terminal, occasional lines elsewhere.
//! - `logs`: the `tracing` subscriber.

pub mod logs;
mod progress;
mod table;
pub mod text;

use std::{
    fmt,
    io::{self, Read, Write},
};

use anyhow::{Context, Result, anyhow, ensure};
pub use progress::{load_progress, local_progress};
use serde::Serialize;
pub use table::Table;

/// The most that a command reads from standard input.
const MAX_INPUT_BYTES: u64 = 256 << 20;

/// The reader of standard output has gone, as `head` does. The command ends without a message.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub struct ClosedPipe;

/// Writes a result exactly as it is.
pub fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).map_err(|error| {
        match error.kind() {
            io::ErrorKind::BrokenPipe => ClosedPipe.into(),
            _ => anyhow!("cannot write to standard output: {error}"),
        }
    })
}

/// Writes a result that is one line.
pub fn print_line(line: impl fmt::Display) -> Result<()> {
    print(&format!("{}\n", text::line(&line.to_string())))
}

/// Writes a result as indented JSON.
pub fn print_json(value: &impl Serialize) -> Result<()> {
    print(&format!("{}\n", text::json(&serde_json::to_string_pretty(value)?)))
}

/// Writes what a model or its template wrote: byte for byte to a program, and with control
/// characters escaped to a terminal.
pub fn print_model_text(model_text: &str) -> Result<()> {
    if io::IsTerminal::is_terminal(&io::stdout()) {
        print(&text::paragraphs(model_text))
    } else {
        print(model_text)
    }
}

/// Tells the user something on standard error.
pub fn note(message: impl fmt::Display) {
    write_stderr(&format!("{}\n", text::paragraphs(&message.to_string())));
}

/// Tells the user why something failed.
pub fn fail(error: &anyhow::Error) {
    let label = console::style("error:").for_stderr().red().bold();
    write_stderr(&format!("{label} {}\n", text::paragraphs(&describe(error))));
}

/// Writes above any progress bars. There is nowhere to report a failure of standard error.
pub fn write_stderr(text: &str) {
    progress::BARS.suspend(|| io::stderr().write_all(text.as_bytes()).ok());
}

/// All of standard input, as text.
pub fn read_stdin() -> Result<String> {
    if io::IsTerminal::is_terminal(&io::stdin()) {
        note("Reading standard input; end it with Ctrl-D (Ctrl-Z on Windows).");
    }
    let mut bytes = Vec::new();
    io::stdin()
        .take(MAX_INPUT_BYTES + 1)
        .read_to_end(&mut bytes)
        .context("cannot read standard input")?;
    ensure!(
        bytes.len() as u64 <= MAX_INPUT_BYTES,
        "standard input is longer than {}; send it in parts",
        text::bytes(MAX_INPUT_BYTES)
    );
    String::from_utf8(bytes).map_err(|error| {
        let offset = error.utf8_error().valid_up_to();
        anyhow!("standard input is not UTF-8 at byte {offset}; save the text as UTF-8")
    })
}

/// An error and its causes as one message. Many errors already quote their cause, which is then
/// not said twice.
pub fn describe(error: &anyhow::Error) -> String {
    let mut message = error.to_string();
    for cause in error.chain().skip(1).map(ToString::to_string) {
        if !message.contains(&cause) {
            message = format!("{message}: {cause}");
        }
    }
    message
}

/// The innermost cause, such as "Connection refused". The layers around it name library
/// internals.
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cause_that_the_error_already_quotes_is_said_once() {
        let error = anyhow!("disk full").context("cannot write a: disk full").context("no model");
        assert_eq!(describe(&error), "no model: cannot write a: disk full");
    }
}
