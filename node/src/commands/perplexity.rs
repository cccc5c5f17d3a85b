//! `covey perplexity`: runs a model over a text in this process, a passage at a time.

use std::{
    fs::File,
    io::{BufRead, BufReader, Read},
    ops::ControlFlow,
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use covey_actors::{SourceResolver, kv_notes};
use covey_backend::KvType;
use covey_cpu::Cpu;
use covey_device::{CpuDevice, Device};
use covey_formats::TensorSource;
use covey_model::{Executor, ExecutorConfig, ExpertLocation, Scorer, Scores, Spec};
use covey_proto::{MAX_STEP_ROWS, peer::Progress};
use covey_text::Tokenizer;
use serde_json::{Value, json};

use crate::{
    cli::Perplexity,
    runtime::threads,
    settings::{DeviceChoice, Settings},
    terminal,
};

const DEFAULT_CONTEXT: u32 = 4096;

/// This much text is tokenized at once, plus at most as much again to end its line.
const BLOCK_BYTES: u64 = 64 << 10;

pub async fn perplexity(settings: &Settings, arguments: Perplexity) -> Result<()> {
    let Perplexity {
        model, file: path, kv_types, against, context, passages, quant, format, ..
    } = arguments;
    ensure!(settings.device != DeviceChoice::Gpu, "perplexity runs on the CPU; use --device cpu");
    let unreadable = || format!("cannot read {} as UTF-8 text", path.display());
    let file = File::open(&path).with_context(unreadable)?;
    let total_bytes = file.metadata().with_context(unreadable)?.len();
    let source = super::model_arg::source(settings, &model, quant.as_deref()).await?;
    let weights = SourceResolver::new(settings.weights.clone())
        .open(&source, terminal::local_progress())
        .await?;
    let spec = Spec::from_header(weights.header())?;
    let tokenizer = Tokenizer::from_metadata(&weights.header().metadata)?;
    let all_types = || kv_types.iter().copied().chain(against);
    for ty in all_types() {
        for note in kv_notes(&spec, ty)? {
            terminal::note(note);
        }
    }
    let context = context.unwrap_or(DEFAULT_CONTEXT.min(spec.trained_context).max(2));
    let limits = ExecutorConfig {
        max_rows: MAX_STEP_ROWS as usize,
        context,
        experts: ExpertLocation::WithLayer,
        mtp: false,
    };
    let device = CpuDevice::new(Cpu::new(threads::choose(settings), settings.isa)?);
    let cpu = Arc::clone(device.backend());
    let footprint = device.footprint(&spec, limits.max_rows)?;
    // The weights are shared, and each KV type has buffers and a cache of its own.
    let weight_bytes =
        footprint.stage_bytes(0..spec.layers.len(), false, None) - footprint.scratch_bytes;
    let run_bytes = |ty| footprint.scratch_bytes + u64::from(context) * token_bytes(&spec, ty);
    let bytes = weight_bytes + all_types().map(run_bytes).sum::<u64>();
    ensure!(
        settings.memory_cap_bytes.is_none_or(|cap| bytes <= cap),
        "scoring takes {}, which is more than --memory; raise that, or lower --context",
        ByteSize(bytes)
    );
    let mut executor = Executor::new(Arc::clone(&cpu), Arc::new(weights), limits)?;
    executor.load(0..spec.layers.len(), |_, _| ControlFlow::Continue(()))?;
    let mut scorer = Scorer::new(&*cpu, &executor, &kv_types, against)?;

    let mut reader = BufReader::new(file);
    let progress_display = terminal::local_progress();
    let mut tokens = Vec::new();
    let mut done_bytes = 0;
    let start = Vec::from_iter(tokenizer.added_bos());
    let length = context as usize - start.len();
    for _ in 0..passages.unwrap_or(u32::MAX) {
        while tokens.len() < length {
            let block = read_block(&mut reader).with_context(unreadable)?;
            if block.is_empty() {
                break;
            }
            let text = block.strip_prefix('\u{feff}').unwrap_or(&block).replace("\r\n", "\n");
            tokens.extend(tokenizer.encode_text(&text));
            done_bytes += block.len() as u64;
        }
        if tokens.is_empty() {
            break;
        }
        let passage = start.iter().copied().chain(tokens.drain(..length.min(tokens.len())));
        scorer.score(&passage.collect::<Vec<_>>())?;
        progress_display(Progress { activity: "scoring".into(), done_bytes, total_bytes });
    }
    drop(progress_display);
    ensure!(scorer.scores()[0].tokens > 0, "{} has too little text to score", path.display());
    let run = |(ty, scores)| Run { ty, token_bytes: token_bytes(&spec, ty), scores };
    let runs: Vec<_> = all_types().zip(scorer.scores()).map(run).collect();
    let (runs, reference) = runs.split_at(kv_types.len());
    report(runs, reference.first(), format.json)
}

/// Reads the next block, which is empty at the end of the text.
fn read_block(reader: &mut impl BufRead) -> Result<String> {
    let mut block = Vec::new();
    reader.by_ref().take(BLOCK_BYTES).read_to_end(&mut block)?;
    reader.by_ref().take(BLOCK_BYTES).read_until(b'\n', &mut block)?;
    // A longer line is cut between two characters.
    for _ in 0..3 {
        let Some(&byte @ 0x80..0xc0) = reader.fill_buf()?.first() else { break };
        block.push(byte);
        reader.consume(1);
    }
    Ok(String::from_utf8(block)?)
}

fn token_bytes(spec: &Spec, ty: KvType) -> u64 {
    spec.states(0..spec.layers.len(), ty).map(|(_, state)| state.size().bytes_per_token()).sum()
}

struct Run<'a> {
    ty: KvType,
    token_bytes: u64,
    scores: &'a Scores,
}

impl Run<'_> {
    fn json(&self) -> Value {
        json!({
            "kv_type": self.ty.to_string(), "bytes_per_token": self.token_bytes,
            "perplexity": self.scores.perplexity(), "tokens": self.scores.tokens,
        })
    }

    fn line(&self) -> String {
        let Self { ty, token_bytes, scores } = self;
        format!("{ty}: perplexity {:.4}, {token_bytes} bytes of KV a token\n", scores.perplexity())
    }
}

/// Prints the scores. The JSON is one object for one KV type, and an array for several.
fn report(runs: &[Run<'_>], reference: Option<&Run<'_>>, is_json: bool) -> Result<()> {
    let mut objects = Vec::new();
    let mut text = format!("{} tokens\n", runs[0].scores.tokens);
    text.extend(reference.map(Run::line));
    for run in runs {
        let mut json = run.json();
        text += &run.line();
        if let Some(reference) = reference {
            let mut sorted = run.scores.divergences.clone();
            sorted.sort_by(f32::total_cmp);
            let [median, p99] = [50, 99].map(|percent| sorted[sorted.len() * percent / 100]);
            let mean = sorted.iter().copied().map(f64::from).sum::<f64>() / sorted.len() as f64;
            let same = run.scores.agreements as f64 / run.scores.tokens as f64;
            json["against"] = reference.json();
            json["kl_divergence"] = json!({"mean": mean, "median": median, "p99": p99});
            json["same_best_token"] = same.into();
            text += &format!(
                "  KL divergence: mean {mean:.6}, median {median:.6}, 99th percentile {p99:.6}\n"
            );
            text += &format!("  The best token is the same for {:.2}%.\n", 100.0 * same);
        }
        objects.push(json);
    }
    match &objects[..] {
        _ if !is_json => terminal::print(&text),
        [one] => terminal::print_json(one),
        _ => terminal::print_json(&objects),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_without_lines_is_read_whole_in_bounded_blocks() {
        let text = "語".repeat(100_000);
        let mut reader = text.as_bytes();
        let blocks = [(); 4].map(|()| read_block(&mut reader).unwrap());
        assert!(blocks.iter().all(|block| block.len() < 2 * BLOCK_BYTES as usize + 4));
        assert_eq!(blocks.concat(), text);
    }
}
