//! Compares many weight types with the peers in little time. Prefill and decode are separate races, so
//! only a measure that is close gets more rounds, and only against the settings that are good at it.

use anyhow::Result;
use covey_backend::{Backend, WeightLayout};
use covey_cpu::Cpu;
use covey_formats::{GgufFile, TensorSource};
use covey_model::{Spec, spec::Layer};

use crate::{
    Arguments,
    ours::{Work, serve_with},
    peers::rivals,
    print_titles,
    race::{MEASURES, race},
    stem,
};

const PROMPT_TOKENS: u32 = 256;

pub async fn run(arguments: &Arguments) -> Result<()> {
    let [prefill, decode] = MEASURES;
    print_titles(&[
        "Model",
        "Threads",
        "Prefill",
        "Peer",
        "Ratio",
        "Decode",
        "Peer",
        "Ratio",
        "Memory, times the file",
        "Wide decode",
        "Ratio",
        "Memory, times the file",
        "Rounds",
    ]);
    let cpu = Cpu::new(1, arguments.isa)?;
    for (model, threads) in arguments.models_and_threads() {
        let spec = Spec::from_header(GgufFile::open(model)?.header())?;
        let compact_size = size_over_file(&cpu, &spec)?;
        let wide_size = size_over_file(&cpu.with_layout(WeightLayout::Wide), &spec)?;
        let serve = async |flags| serve_with(model, 1, threads, arguments.isa, flags).await;
        let compact = serve(&["--compact"]).await?;
        let compact_api = compact.nodes[0].api();
        let roomy = if wide_size > compact_size { Some(serve(&[]).await?) } else { None };

        let work = Work::prefill(PROMPT_TOKENS);
        let ours = async || work.time(&compact_api).await;
        let prefills = race(arguments, ours, rivals(arguments, model, threads, work)).await?;

        let work = Work::streams(1);
        let mut wide_speeds = Vec::new();
        let ours = async || {
            if let Some(roomy) = &roomy {
                wide_speeds.push(work.time(&roomy.nodes[0].api()).await?);
            }
            work.time(&compact_api).await
        };
        let decodes = race(arguments, ours, rivals(arguments, model, threads, work)).await?;

        let mut wide_cells = "| |".to_owned();
        if let Some(roomy) = &roomy {
            let results = decodes.of_other(wide_speeds);
            let ratio = results.verdict(decode).map(|verdict| format!("{:.2}", verdict.ratio));
            // The planner keeps the compact layout where that measures as fast.
            let is_wide = roomy.nodes[0].status()?["models"][0]["wide_nodes"][0].is_string();
            let size = if is_wide { wide_size } else { compact_size };
            wide_cells =
                format!("{:.1} | {} | {size:.2}", results.our(decode), ratio.unwrap_or_default());
        }
        println!(
            "| {} | {threads} | {} | {} | {compact_size:.2} | {wide_cells} | {}, {} |",
            stem(model),
            prefills.cells(prefill),
            decodes.cells(decode),
            prefills.ours.len(),
            decodes.ours.len(),
        );
    }
    Ok(())
}

/// Returns the size of the layers' matrices in memory, divided by their size in the file.
fn size_over_file(cpu: &Cpu, spec: &Spec) -> Result<f64> {
    let mut bytes = 0;
    for usage in spec.layers.iter().flat_map(Layer::matrices) {
        bytes += cpu.weight_bytes(usage.matrix.shape)? * usage.held as u64;
    }
    Ok(bytes as f64 / spec.layers.iter().map(Layer::file_bytes).sum::<u64>() as f64)
}
