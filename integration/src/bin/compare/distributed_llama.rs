//! Runs distributed-llama on two one-core nodes for comparison, timed by its own report.

use std::{net::TcpListener, path::Path, process::Stdio, thread, time::Duration};

use anyhow::{Context, Result};
use covey_integration::stdout_of;

use crate::{
    ours::{OUTPUT_TOKENS, pinned},
    peers::wrapped,
};

/// The root tries its worker only once, and a trial connection would take the root's place.
const WORKER_START: Duration = Duration::from_millis(300);

/// Decodes one stream with the program and the model in `folder`, and returns its tokens a second.
pub fn decode_speed(folder: &Path) -> Result<f64> {
    let program = folder.join("dllama");
    let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    // The worker spins while it waits, so it lives only as long as one run.
    let mut worker = wrapped(&pinned(1..2), &program)
        .args(["worker", "--nthreads", "1", "--host", "127.0.0.1", "--port"])
        .arg(address.port().to_string())
        .stdout(Stdio::null())
        .spawn()?;
    thread::sleep(WORKER_START);
    let mut root = wrapped(&pinned(0..1), &program);
    root.args(["inference", "--nthreads", "1", "--workers", &address.to_string()]);
    root.args(["--buffer-float-type", "q80", "--max-seq-len", "512", "--temperature", "0"]);
    root.args(["--prompt", "Once upon", "--steps", &OUTPUT_TOKENS.to_string()]);
    root.arg("--model").arg(folder.join("model.m"));
    root.arg("--tokenizer").arg(folder.join("tokenizer.t"));
    let report = stdout_of(&mut root);
    worker.kill()?;
    worker.wait()?;

    // The report has the prompt's speed first, and that of the prediction last.
    let report = report?;
    let figure =
        report.rsplit_once("tokens/s:").and_then(|(_, rest)| rest.split_whitespace().next());
    Ok(figure.with_context(|| format!("dllama printed no speed: {report}"))?.parse()?)
}
