//! Compares one node with other runtimes, and with the machine's roofline.

use anyhow::Result;
use covey_backend::KvType;
use covey_cpu::{Cpu, Isa, Roofline};
use covey_formats::{GgufFile, TensorSource};
use covey_model::{Spec, matrix_operations};

use crate::{
    Arguments, Device, gpu,
    ours::{OUTPUT_TOKENS, Work, serve_with},
    peers::rivals,
    print_titles,
    race::{MEASURES, median, race},
    stem,
};

pub async fn run(arguments: &Arguments, work: Work) -> Result<()> {
    if arguments.device == Device::Gpu {
        return gpu::run(arguments, work).await;
    }
    let [prefill, decode] = MEASURES;
    print_titles(&[
        "Model",
        "Threads",
        "Prefill",
        "Peer",
        "Ratio",
        "Of peak",
        "Decode",
        "Peer",
        "Ratio",
        "Of bandwidth",
        "Rounds",
    ]);
    let context = work.context().to_string();
    for model in &arguments.models {
        let spec = Spec::from_header(GgufFile::open(model)?.header())?;
        for &threads in &arguments.threads {
            let cluster =
                serve_with(model, 1, threads, arguments.isa, &["--context", &context]).await?;
            let api = cluster.nodes[0].api();
            let rivals = rivals(arguments, model, threads, work);
            let cpu = Cpu::new(threads, Isa::best())?;
            let mut rooflines = Vec::new();
            let ours = async || {
                rooflines.push(Roofline::measure(&cpu)?);
                work.time(&api).await
            };
            let results = race(arguments, ours, rivals).await?;
            let peak = median(rooflines.iter().map(|roofline| roofline.int8_operations_per_second));
            let bandwidth = median(rooflines.iter().map(|roofline| roofline.read_bytes_per_second));
            eprintln!("{:.1} GB/s, {:.0} GOP/s", bandwidth / 1e9, peak / 1e9);
            let operations = results.our(prefill) * prefill_operations(&spec);
            let bytes = results.our(decode) / f64::from(work.streams) * step_bytes(&spec, work);
            println!(
                "| {} | {threads} | {} | {:.0}% | {} | {:.0}% | {} |",
                stem(model),
                results.cells(prefill),
                100.0 * operations / peak,
                results.cells(decode),
                100.0 * bytes / bandwidth,
                results.ours.len(),
            );
        }
    }
    Ok(())
}

/// The operations for one token: two for each weight of the layers. Attention and the head are not
/// counted.
fn prefill_operations(spec: &Spec) -> f64 {
    let used = spec.layers.iter().flat_map(|layer| layer.matrices());
    used.map(|usage| usage.read as f64 * matrix_operations(usage.matrix)).sum()
}

/// The bytes that one step reads: the weights at their size in the file, and every stream's KV.
pub fn step_bytes(spec: &Spec, work: Work) -> f64 {
    let cached = u64::from(work.streams * (work.depth + OUTPUT_TOKENS / 2));
    spec.read_bytes_per_step(cached, KvType::F16) as f64
}
