//! Measures the speed of each weight type and of attention, on the CPU or on a GPU, as a share of
//! the roofline that is measured in the same run.

use std::time::Instant;

use anyhow::{Error, Result};
use clap::{Parser, ValueEnum};
use covey_backend::{
    Attention, Backend, Batch, KvFloat, KvShape, PAGE_TOKENS, Projection, WeightLayout, WeightShape,
};
use covey_cpu::{Cpu, Isa, Roofline};
use covey_formats::BlockType;
use covey_gpu::{Gpu, GpuRoofline};

const COLUMNS: usize = 2048;
/// The size of the weights that are read, which is far more than any cache holds.
const COLD_BYTES: usize = 400 << 20;

#[derive(Parser)]
struct Arguments {
    /// The weight types; default: all
    types: Vec<BlockType>,
    #[arg(long, default_value = "cpu")]
    device: Device,
    #[arg(long, default_value_t = 1)]
    threads: usize,
    #[arg(long, default_value_t = Isa::best())]
    isa: Isa,
    /// Hold IQ1 to IQ3 in the CPU's wide layout
    #[arg(long)]
    wide: bool,
    /// Cargo passes this flag to every benchmark
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Device {
    Cpu,
    Gpu,
}

trait Measured: Backend {
    /// Waits for the backend's operations, and returns its number of dispatches so far, if it
    /// counts them.
    fn settle(&self) -> Result<Option<u64>>;
}

impl Measured for Cpu {
    fn settle(&self) -> Result<Option<u64>> {
        Ok(None)
    }
}

impl Measured for Gpu {
    fn settle(&self) -> Result<Option<u64>> {
        self.finish()?;
        Ok(Some(self.device().counts().dispatches))
    }
}

fn main() -> Result<()> {
    let Arguments { types, device, threads, isa, wide, .. } = Arguments::parse();
    let types = if types.is_empty() { BlockType::ALL } else { &types };
    if let Device::Gpu = device {
        let gpu = GpuRoofline::of_first_gpu().map_err(Error::msg)?;
        println!("{gpu}");
        return report(&Gpu::new(&gpu.device), types, gpu.bytes_per_second, None);
    }
    let roofline = Roofline::measure(&Cpu::new(threads, Isa::best())?)?;
    let bandwidth = roofline.read_bytes_per_second;
    let peak = roofline.int8_operations_per_second;
    println!("{isa} x {threads}: {:.1} GB/s, {:.0} GOP/s", bandwidth / 1e9, peak / 1e9);
    let layout = if wide { WeightLayout::Wide } else { WeightLayout::Compact };
    report(&Cpu::new(threads, isa)?.with_layout(layout), types, bandwidth, Some(peak))
}

/// Prints the table. Without a `peak`, it gives rates of operations and not shares.
fn report(
    backend: &impl Measured,
    types: &[BlockType],
    bandwidth: f64,
    peak: Option<f64>,
) -> Result<()> {
    let unit = if peak.is_some() { "of peak" } else { "GOP/s" };
    println!("\n| Type | 1 token, of bandwidth | 8 tokens, {unit} | 128 tokens, {unit} |");
    println!("|---|---|---|---|");
    for &ty in types {
        let row_bytes = WeightShape { ty, rows: 1, columns: COLUMNS }.row_bytes();
        let shape = WeightShape { ty, rows: COLD_BYTES / row_bytes, columns: COLUMNS };
        if backend.weight_bytes(shape).is_err() {
            continue;
        }
        let speed = |tokens, rows| {
            let seconds = time_matmul(backend, WeightShape { rows, ..shape }, tokens)?.seconds;
            let rate = (2 * tokens * rows * COLUMNS) as f64 / seconds;
            anyhow::Ok(match peak {
                Some(peak) => format!("{:.0}%", 100.0 * rate / peak),
                None => format!("{:.1}", rate / 1e9),
            })
        };
        let Best { seconds, dispatches } = time_matmul(backend, shape, 1)?;
        let one = 100.0 * COLD_BYTES as f64 / seconds / bandwidth;
        let dispatches =
            dispatches.map(|count| format!(", in {count} dispatches")).unwrap_or_default();
        let eight = speed(8, shape.rows)?;
        let many = speed(128, 4096)?;
        println!("| {ty} | {one:.0}%{dispatches} | {eight} | {many} |");
    }
    let (bytes, seconds) = attention_seconds(backend, 1, 64)?;
    println!("\nAttention, 1 token: {:.0}% of bandwidth", 100.0 * bytes / seconds / bandwidth);
    let (bytes, seconds) = attention_seconds(backend, 128, 1)?;
    println!("Attention, 128 tokens: {:.1} GFLOP/s", 128.0 * 3.0 * bytes / seconds / 1e9);
    Ok(())
}

/// The fastest of a few runs.
struct Best {
    seconds: f64,
    dispatches: Option<u64>,
}

fn best(backend: &impl Measured, mut work: impl FnMut()) -> Result<Best> {
    let mut best = Best { seconds: f64::MAX, dispatches: None };
    for _ in 0..5 {
        let before = backend.settle()?;
        let start = Instant::now();
        work();
        best.dispatches = backend.settle()?.zip(before).map(|(after, before)| after - before);
        best.seconds = best.seconds.min(start.elapsed().as_secs_f64());
    }
    Ok(best)
}

fn rows<B: Backend>(backend: &B, rows: usize, columns: usize) -> B::Buffer {
    let values: Vec<f32> = (0..rows * columns).map(|_| rand::random_range(-1.0..1.0)).collect();
    let mut buffer = backend.new_buffer();
    backend.upload(&values, columns, &mut buffer);
    buffer
}

fn time_matmul(backend: &impl Measured, shape: WeightShape, tokens: usize) -> Result<Best> {
    // In every type, this byte makes scales that are neither denormal nor infinite.
    let weight = backend.load_weight(shape, &mut |_, bytes| {
        bytes.fill(0x3c);
        Ok(())
    })?;
    let input = rows(backend, tokens, COLUMNS);
    let mut output = backend.new_buffer();
    best(backend, || backend.matmul(&input, &mut [Projection::new(&weight, &mut output)]))
}

/// Returns the cache's size, and the time of attention for the last `tokens` of 4,096 in each of
/// `layers`, with three query heads to each KV head.
fn attention_seconds(backend: &impl Measured, tokens: usize, layers: usize) -> Result<(f64, f64)> {
    const DEPTH: usize = 4096;
    let shape =
        KvShape { ty: KvFloat::F16, heads: 5, key_size: 64, value_size: 64, values_in_keys: false };
    let pages: Vec<u32> = (0..(DEPTH / PAGE_TOKENS) as u32).collect();
    let mut batch = Batch::default();
    let cached = rows(backend, DEPTH, 5 * 64);
    batch.push(0, DEPTH, &pages);
    let mut caches = Vec::new();
    for _ in 0..layers {
        let mut kv = backend.new_kv(shape, pages.len())?;
        backend.append_kv(&batch, &cached, &cached, &mut kv);
        caches.push(kv);
    }
    batch.clear();
    batch.push(DEPTH - tokens, tokens, &pages);
    let queries = rows(backend, tokens, 15 * 64);
    let mut output = backend.new_buffer();
    let attention = Attention::plain(15, 0.125);
    let Best { seconds, .. } = best(backend, || {
        for kv in &caches {
            backend.attention(attention, &batch, &queries, (kv, None), None, &mut output)
        }
    })?;
    Ok(((layers * pages.len()) as f64 * shape.page_bytes() as f64, seconds))
}
