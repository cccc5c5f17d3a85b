//! One node, against the peers and the machine's limits.

use anyhow::Result;
use covey_backend::KvType;
use covey_cpu::{Cpu, Isa, Limits};
use covey_formats::{GgufFile, TensorSource};
use covey_model::Spec;

use crate::{
    Arguments,
    ours::{OUTPUT_TOKENS, Work, serve},
    peers::rivals,
    print_titles,
    race::{MEASURES, race},
    stem,
};

pub async fn run(arguments: &Arguments, work: Work) -> Result<()> {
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
    for model in &arguments.models {
        let spec = Spec::from_header(GgufFile::open(model)?.header())?;
        for &threads in &arguments.threads {
            let cluster = serve(model, 1, threads, arguments.isa).await?;
            let limits = Limits::measure(&Cpu::new(threads, Isa::best())?)?;
            eprintln!("{limits:.0?}");
            let (api, rivals) = (cluster.nodes[0].api(), rivals(arguments, model, threads, work));
            let results = race(arguments, async || work.time(&api).await, rivals).await?;
            let operations = results.our(prefill) * prefill_operations(&spec);
            let bytes = results.our(decode) / f64::from(work.streams) * step_bytes(&spec, work);
            println!(
                "| {} | {threads} | {} | {:.0}% | {} | {:.0}% | {} |",
                stem(model),
                results.cells(prefill),
                100.0 * operations / limits.int8_operations_per_second,
                results.cells(decode),
                100.0 * bytes / limits.read_bytes_per_second,
                results.ours.len(),
            );
        }
    }
    Ok(())
}

/// For one token: two for each weight of the layers. Attention and the head are not counted.
fn prefill_operations(spec: &Spec) -> f64 {
    let used = spec.layers.iter().flat_map(|layer| layer.matrices());
    used.map(|usage| 2 * usage.read * usage.matrix.shape.rows * usage.matrix.shape.columns)
        .sum::<usize>() as f64
}

/// The weights that one token reads, at their size in the file, and every stream's KV.
fn step_bytes(spec: &Spec, work: Work) -> f64 {
    let cached = u64::from(work.streams * (work.depth + OUTPUT_TOKENS / 2));
    let layers = spec.layers.iter();
    let layers = layers
        .map(|layer| layer.read_bytes_per_token() + cached * layer.kv_bytes_per_token(KvType::F16));
    (layers.sum::<u64>() + spec.head.output.file_bytes()) as f64
}
