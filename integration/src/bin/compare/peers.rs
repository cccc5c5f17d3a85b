//! Runs llama.cpp and ik_llama.cpp for comparison, timed by their own benchmarks.

use std::{
    net::{TcpListener, TcpStream},
    path::Path,
    process::{Child, Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use covey_integration::{eventually, stdout_of};
use serde_json::Value;

use crate::{
    Arguments,
    ours::{OUTPUT_TOKENS, Work, pinned},
    race::{Rival, Speed},
};

/// One way to run a peer.
#[derive(Clone, Copy)]
struct Setting {
    name: &'static str,
    /// The flags for `llama-bench`.
    flags: &'static str,
    /// The flags that mean the same to `llama-batched-bench`.
    batched_flags: &'static str,
}

const IK: [Setting; 2] = [
    Setting { name: "ik", flags: "-thp 1", batched_flags: "-thp" },
    Setting { name: "ik -rtr", flags: "-thp 1 -rtr 1", batched_flags: "-thp -rtr" },
];
const LLAMA_CPP: [Setting; 2] = [
    Setting { name: "llama.cpp", flags: "-fa 0", batched_flags: "-fa off" },
    Setting { name: "llama.cpp -fa", flags: "-fa 1", batched_flags: "-fa on" },
];

/// Each peer that was given, at each of its settings, on the first `threads` cores.
pub fn rivals<'a>(
    arguments: &'a Arguments,
    model: &'a str,
    threads: usize,
    work: Work,
) -> Vec<Rival<'a>> {
    let peers = [(&arguments.ik, IK), (&arguments.llama_cpp, LLAMA_CPP)];
    let given =
        peers.into_iter().filter_map(|(folder, settings)| Some((folder.as_deref()?, settings)));
    let each = given.flat_map(|(folder, settings)| settings.map(|setting| (folder, setting)));
    let wanted = &arguments.peer_settings;
    let each =
        each.filter(|(_, setting)| wanted.is_empty() || wanted.contains(&setting.name.into()));
    each.map(|(folder, Setting { name, flags, batched_flags })| {
        let peer = Peer { folder, model, wrapper: pinned(0..threads), threads };
        let run = move || match work {
            Work { depth: 1, streams: 1, prefill } => peer.single(flags, prefill),
            Work { streams: 0, prefill, .. } => peer.bench(flags, prefill, 0),
            _ => peer.batched(batched_flags, work),
        };
        Rival { name: name.into(), run: Box::new(run) }
    })
    .collect()
}

pub struct Peer<'a> {
    pub folder: &'a Path,
    pub model: &'a str,
    /// The command prefix under which the peer's programs run.
    pub wrapper: Vec<String>,
    pub threads: usize,
}

impl Peer<'_> {
    fn command(&self, program: &str, flags: &str) -> Command {
        let mut command = wrapped(&self.wrapper, &self.folder.join(program));
        command.args(["-m", self.model, "-t", &self.threads.to_string()]).args(flags.split(' '));
        command
    }

    pub fn single(&self, flags: &str, prefill: u32) -> Result<Speed> {
        self.bench(flags, prefill, OUTPUT_TOKENS)
    }

    /// Runs `llama-bench`, which leaves out a test of no tokens.
    fn bench(&self, flags: &str, prefill: u32, output_tokens: u32) -> Result<Speed> {
        let flags = format!("{flags} -p {prefill} -n {output_tokens} -r 1 -o json");
        let output = stdout_of(&mut self.command("llama-bench", &flags))?;
        // ik_llama.cpp prints notes among its results, so only the figures' own lines are read.
        let figures = output.lines().filter_map(|line| line.trim().strip_prefix("\"avg_ts\":"));
        let figures = figures.map(|figure| serde_json::from_str(figure.trim_end_matches(',')));
        match figures
            .collect::<Result<Vec<Value>, _>>()?
            .iter()
            .filter_map(Value::as_f64)
            .collect::<Vec<_>>()[..]
        {
            [prefill, decode] => Ok(Speed { prefill, decode }),
            [decode] if prefill == 0 => Ok(Speed { prefill: 0.0, decode }),
            [prefill] if output_tokens == 0 => Ok(Speed { prefill, decode: 0.0 }),
            _ => anyhow::bail!("llama-bench gave no results: {output}"),
        }
    }

    /// Runs `llama-batched-bench`, with a short prompt first, which brings the weights into memory.
    fn batched(&self, flags: &str, work: Work) -> Result<Speed> {
        let context = (work.depth.max(work.prefill) + 256) * work.streams;
        let flags = format!(
            "{flags} -c {context} -npp 16,{} -ntg {OUTPUT_TOKENS} -npl {}",
            work.depth, work.streams
        );
        let output = self.command("llama-batched-bench", &flags).output()?;
        let text = [output.stderr, output.stdout].concat();
        let text = String::from_utf8_lossy(&text);
        ensure!(output.status.success(), "llama-batched-bench {flags}: {text}");
        let mut rows = text.lines().filter_map(|line| {
            let cells = line.strip_prefix('|')?.strip_suffix('|')?.split('|');
            let row: Vec<f64> =
                cells.map(|cell| cell.trim().parse().ok()).collect::<Option<_>>()?;
            let prefill = if work.prefill == 0 { 0.0 } else { *row.get(5)? };
            Some(Speed { prefill, decode: *row.get(7)? })
        });
        rows.next_back().with_context(|| format!("llama-batched-bench printed no table: {text}"))
    }
}

/// Two of llama.cpp's RPC workers on loopback, with a core each.
pub struct Rpc<'a> {
    folder: &'a Path,
    workers: Vec<(Child, String)>,
}

impl<'a> Rpc<'a> {
    pub async fn start(folder: &'a Path) -> Result<Self> {
        let mut rpc = Self { folder, workers: Vec::new() };
        for core in 0..2 {
            let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
            let mut worker = wrapped(&pinned(core..core + 1), &folder.join("rpc-server"));
            worker.args(["-t", "1", "-H", "127.0.0.1", "-p", &address.port().to_string()]);
            let worker = worker.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
            rpc.workers.push((worker, address.to_string()));
            eventually(async || Ok(TcpStream::connect(address)?)).await?;
        }
        Ok(rpc)
    }

    pub fn rivals(&self, model: &'a str, work: Work) -> Vec<Rival<'a>> {
        let addresses: Vec<_> = self.workers.iter().map(|(_, address)| address.as_str()).collect();
        let rival = |Setting { name, batched_flags: flags, .. }| {
            let flags = format!("{flags} -ngl 99 --rpc {}", addresses.join(","));
            let peer = Peer { folder: self.folder, model, wrapper: pinned(0..2), threads: 2 };
            Rival { name: name.into(), run: Box::new(move || peer.batched(&flags, work)) }
        };
        LLAMA_CPP.map(rival).into()
    }
}

impl Drop for Rpc<'_> {
    fn drop(&mut self) {
        for (worker, _) in &mut self.workers {
            worker.kill().and_then(|()| worker.wait()).ok();
        }
    }
}

pub fn wrapped(wrapper: &[String], program: &Path) -> Command {
    let mut command = Command::new(&wrapper[0]);
    command.args(&wrapper[1..]).arg(program).stdin(Stdio::null());
    command
}
