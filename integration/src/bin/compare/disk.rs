//! Runs a model in a control group whose memory holds half of its file, against llama.cpp in the
//! same.
//!
//! Each run starts with the file out of the page cache, and Covey with no history of its experts.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use covey_formats::{Advice, advise};
use covey_integration::{Cluster, Launch};

use crate::{
    Arguments,
    ours::{OUTPUT_TOKENS, Reply, pinned, prompt},
    peers::Peer,
    print_titles,
    race::{MEASURES, Speed, median},
    stem,
};

const PREFILL_TOKENS: u32 = 2048;

/// `llama-bench` feeds random tokens. A greedy answer could loop, and would then miss no expert.
const TEMPERATURE: f64 = 2.0;

pub async fn run(arguments: &Arguments) -> Result<()> {
    let parent = arguments.cgroup.as_deref().context("this suite needs --cgroup")?;
    let folder = arguments.llama_cpp.as_deref().context("this suite needs --llama-cpp")?;
    print_titles(&[
        "Model",
        "Contender",
        "Prefill",
        "Times llama.cpp",
        "Decode",
        "Times llama.cpp",
        "GB read",
    ]);
    for model in &arguments.models {
        let limit_bytes = fs::metadata(model)?.len() / 2;
        let groups = [Cgroup::new(parent, 0, limit_bytes)?, Cgroup::new(parent, 1, limit_bytes)?];
        let peer = Peer { folder, model, wrapper: groups[0].wrapper(0..2), threads: 2 };
        let mut runs = [const { Vec::new() }; 3];
        for _ in 0..arguments.rounds {
            runs[0].push(
                cold(model, async || peer.single("-fa 1 --no-warmup", PREFILL_TOKENS)).await?,
            );
            runs[1].push(cold(model, async || ours(model, &groups[..1]).await).await?);
            runs[2].push(cold(model, async || ours(model, &groups).await).await?);
            eprintln!("{runs:.1?}");
        }
        for (name, own) in
            ["llama.cpp", "one node, two cores", "two nodes, a core each"].iter().zip(&runs)
        {
            let [prefill, decode] = MEASURES.map(|of| {
                let ratios =
                    own.iter().zip(&runs[0]).map(|(own, peer)| of(&own.speed) / of(&peer.speed));
                format!(
                    "{:.1} | {:.2}",
                    median(own.iter().map(|run| of(&run.speed))),
                    median(ratios)
                )
            });
            let read = median(own.iter().map(|run| run.read_bytes)) / 1e9;
            println!("| {} | {name} | {prefill} | {decode} | {read:.1} |", stem(model));
        }
    }
    Ok(())
}

#[derive(Debug)]
struct ColdRun {
    speed: Speed,
    /// The bytes that the machine read from its disks during the run.
    read_bytes: f64,
}

/// Drops the model from the page cache, and then does a run.
async fn cold(model: &str, run: impl AsyncFnOnce() -> Result<Speed>) -> Result<ColdRun> {
    let read_bytes = || {
        let counters = fs::read_to_string("/proc/vmstat")?;
        let kib = counters.lines().find_map(|line| line.strip_prefix("pgpgin "));
        anyhow::Ok(kib.context("no pgpgin in /proc/vmstat")?.parse::<f64>()? * 1024.0)
    };
    let file = File::open(model)?;
    file.sync_data()?;
    advise(&file, 0..file.metadata()?.len(), Advice::DontNeed);
    let before = read_bytes()?;
    Ok(ColdRun { speed: run().await?, read_bytes: read_bytes()? - before })
}

/// Times the first two requests of a cluster with a node in each group. The nodes share two cores.
async fn ours(model: &str, groups: &[Cgroup]) -> Result<Speed> {
    let threads = 2 / groups.len();
    let launches = groups.iter().enumerate().map(|(index, group)| {
        let wrapper = group.wrapper(index * threads..(index + 1) * threads);
        Launch { wrapper, ..Launch::named(&format!("node{index}")) }
            .with(&["--threads", &threads.to_string()])
    });
    let cluster = Cluster::start(launches).await?;
    let tokens = (PREFILL_TOKENS + 1).to_string();
    cluster.nodes[0]
        .load(model, &["--context", &tokens, "--kv-tokens", &tokens, "--draft", "off"])?;
    let api = cluster.nodes[0].api();
    let answer = Reply::sample(&api, prompt(1), OUTPUT_TOKENS + 1, TEMPERATURE).await?;
    let prefill = Reply::time(&api, prompt(PREFILL_TOKENS), 1).await?;
    eprint!("{}", cluster.nodes[0].run(&["status"])?);
    Ok(Speed {
        prefill: f64::from(PREFILL_TOKENS) / prefill.first_token_seconds(),
        decode: f64::from(OUTPUT_TOKENS) / answer.decode_seconds(),
    })
}

/// A control group with a limit on its memory, the page cache included.
struct Cgroup(PathBuf);

impl Cgroup {
    fn new(parent: &Path, index: usize, limit_bytes: u64) -> Result<Self> {
        let path = parent.join(format!("covey-{}-{index}", std::process::id()));
        fs::create_dir(&path).with_context(|| format!("cannot make {}", path.display()))?;
        let group = Self(path);
        let files = ["memory.max", "memory.limit_in_bytes"].map(|name| group.0.join(name));
        let limit =
            files.iter().find(|file| file.exists()).context("it has no memory controller")?;
        fs::write(limit, limit_bytes.to_string())?;
        Ok(group)
    }

    /// The command prefix that runs a program in the group, on these cores.
    fn wrapper(&self, cores: std::ops::Range<usize>) -> Vec<String> {
        let script = r#"echo $$ > "$0/cgroup.procs" && exec "$@""#;
        let enter = ["sh", "-c", script, &self.0.to_string_lossy()].map(String::from);
        enter.into_iter().chain(pinned(cores)).collect()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        fs::remove_dir(&self.0).ok();
    }
}
