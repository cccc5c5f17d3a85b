//! Compares one node's GPU with its measured bandwidth, and with the same machine's CPU.

use std::{ops::ControlFlow, sync::Arc};

use anyhow::{Context, Error, Result};
use covey_backend::KvType;
use covey_formats::{GgufFile, TensorSource};
use covey_gpu::{Gpu, GpuRoofline, WgpuDevice};
use covey_integration::{Cluster, Launch};
use covey_model::{
    CacheLayout, Executor, ExecutorConfig, ExpertLocation, ForwardPass, Readout, Sampling, Span,
    Spec, Step,
};

use crate::{
    Arguments,
    one_node::step_bytes,
    ours::{Work, load, serve},
    print_titles,
    race::{MEASURES, race},
    stem,
};

pub async fn run(arguments: &Arguments, work: Work) -> Result<()> {
    let gpu = GpuRoofline::of_first_gpu().map_err(Error::msg)?;
    println!("{gpu}\n");
    let own = ["Decode", "CPU", "Ratio", "Of bandwidth", "Dispatches a token"];
    print_titles(&[&["Model", "Prefill", "CPU", "Ratio"], &own[..]].concat());

    let [prefill, decode] = MEASURES;
    let threads = arguments.threads.iter().copied().max();
    let threads = threads.context("give --threads")?;
    for model in &arguments.models {
        let file = Arc::new(GgufFile::open(model)?);
        let spec = Spec::from_header(file.header())?;
        let on_gpu = Cluster::start([Launch::named("a").with(&["--device", "gpu"])]).await?;
        let all = format!("a/gpu={}", spec.layers.len());
        load(&on_gpu, model, &["--layers", &all]).await?;
        let on_cpu = serve(model, 1, threads, arguments.isa).await?;
        let rival = work.rival(&format!("{threads} cores"), on_cpu.nodes[0].api());
        let api = on_gpu.nodes[0].api();
        let results = race(arguments, async || work.time(&api).await, vec![rival]).await?;
        drop(on_gpu);
        let dispatches = dispatches_per_token(&gpu.device, file)?;
        let bytes = results.our(decode) / f64::from(work.streams) * step_bytes(&spec, work);
        println!(
            "| {} | {} | {} | {:.0}% | {dispatches} |",
            stem(model),
            results.cells(prefill),
            results.cells(decode),
            100.0 * bytes / gpu.bytes_per_second,
        );
    }
    Ok(())
}

/// Counts the dispatches of one decode step, by running the model in this process.
fn dispatches_per_token(device: &Arc<WgpuDevice>, file: Arc<GgufFile>) -> Result<u64> {
    let limits =
        ExecutorConfig { max_rows: 1, context: 1, experts: ExpertLocation::WithLayer, mtp: false };
    let mut executor = Executor::new(Arc::new(Gpu::new(device)), file, limits)?;
    executor.load(0..executor.spec().layers.len(), |_, _| ControlFlow::Continue(()))?;
    let mut kv = executor.new_kv(KvType::F16, &CacheLayout::simple(1))?;
    let tables = &kv.layout().simple_tables(&[0]);
    let readout = Readout::sample(Sampling::default());
    let spans = &[Span { tokens: &[0], tables, readout, ..Span::default() }];
    let before = device.counts();
    let mut pass = ForwardPass::new(&**executor.backend());
    executor.run(&mut kv, &Step { spans, ..Step::default() }, &mut pass)?;
    executor.backend().finish()?;
    Ok(device.counts().dispatches - before.dispatches)
}
