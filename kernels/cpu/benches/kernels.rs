//! Each weight type's and attention's speed, as a share of the limits measured in the same run.

use std::time::Instant;

use anyhow::Result;
use clap::Parser;
use covey_backend::{
    Attention, Backend, Batch, KvFloat, KvShape, PAGE_TOKENS, Projection, WeightShape,
};
use covey_cpu::{Cpu, Isa, Limits};
use covey_formats::BlockType;

const COLUMNS: usize = 2048;
/// Far more than any cache holds.
const COLD_BYTES: usize = 400 << 20;

#[derive(Parser)]
struct Arguments {
    /// The weight types; default: all
    types: Vec<BlockType>,
    #[arg(long, default_value_t = 1)]
    threads: usize,
    #[arg(long, default_value_t = Isa::best())]
    isa: Isa,
    /// Cargo passes it
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let Arguments { types, threads, isa, .. } = Arguments::parse();
    let (limits, cpu) =
        (Limits::measure(&Cpu::new(threads, Isa::best())?)?, Cpu::new(threads, isa)?);
    let (bandwidth, peak) = (limits.read_bytes_per_second, limits.int8_operations_per_second);
    println!("{isa} x {threads}: {:.1} GB/s, {:.0} GOP/s\n", bandwidth / 1e9, peak / 1e9);
    println!("| Type | 1 token, of bandwidth | 8 tokens, of peak | 128 tokens, of peak |");
    println!("|---|---|---|---|");
    for &ty in if types.is_empty() { BlockType::ALL } else { &types } {
        let row_bytes = WeightShape { ty, rows: 1, columns: COLUMNS }.row_bytes();
        let shape = WeightShape { ty, rows: COLD_BYTES / row_bytes, columns: COLUMNS };
        if cpu.weight_bytes(shape).is_err() {
            continue;
        }
        let share = |tokens, rows| {
            let seconds = product_seconds(&cpu, WeightShape { rows, ..shape }, tokens)?;
            anyhow::Ok(100.0 * (2 * tokens * rows * COLUMNS) as f64 / seconds / peak)
        };
        let one = 100.0 * COLD_BYTES as f64 / product_seconds(&cpu, shape, 1)? / bandwidth;
        println!(
            "| {ty} | {one:.0}% | {:.0}% | {:.0}% |",
            share(8, shape.rows)?,
            share(128, 4096)?
        );
    }
    let (bytes, seconds) = attention_seconds(&cpu, 1, 64)?;
    println!("\nAttention, 1 token: {:.0}% of bandwidth", 100.0 * bytes / seconds / bandwidth);
    let (bytes, seconds) = attention_seconds(&cpu, 128, 1)?;
    println!("Attention, 128 tokens: {:.0} GFLOP/s", 128.0 * 3.0 * bytes / seconds / 1e9);
    Ok(())
}

fn best_seconds(mut work: impl FnMut()) -> f64 {
    let once = |_| {
        let start = Instant::now();
        work();
        start.elapsed().as_secs_f64()
    };
    (0..5).map(once).fold(f64::MAX, f64::min)
}

fn rows(cpu: &Cpu, rows: usize, columns: usize) -> <Cpu as Backend>::Buffer {
    let values: Vec<f32> = (0..rows * columns).map(|_| rand::random_range(-1.0..1.0)).collect();
    let mut buffer = cpu.new_buffer();
    cpu.upload(&values, columns, &mut buffer);
    buffer
}

fn product_seconds(cpu: &Cpu, shape: WeightShape, tokens: usize) -> Result<f64> {
    // In every type, this byte makes scales that are neither denormal nor infinite.
    let weight = cpu.load_weight(shape, &mut |_, bytes| {
        bytes.fill(0x3c);
        Ok(())
    })?;
    let (input, mut output) = (rows(cpu, tokens, COLUMNS), cpu.new_buffer());
    Ok(best_seconds(|| cpu.matmul(&input, &mut [Projection::new(&weight, &mut output)])))
}

/// The cache's bytes, and the time for the last `tokens` of 4,096 in each of `layers`, with three
/// queries to each KV head.
fn attention_seconds(cpu: &Cpu, tokens: usize, layers: usize) -> Result<(f64, f64)> {
    const DEPTH: usize = 4096;
    let shape =
        KvShape { ty: KvFloat::F16, heads: 5, key_size: 64, value_size: 64, values_in_keys: false };
    let pages: Vec<u32> = (0..(DEPTH / PAGE_TOKENS) as u32).collect();
    let (mut batch, cached) = (Batch::default(), rows(cpu, DEPTH, 5 * 64));
    batch.push(0, DEPTH, &pages);
    let mut caches = Vec::new();
    for _ in 0..layers {
        let mut kv = cpu.new_kv(shape, pages.len())?;
        cpu.append_kv(&batch, &cached, &cached, &mut kv);
        caches.push(kv);
    }
    batch.clear();
    batch.push(DEPTH - tokens, tokens, &pages);
    let (queries, mut output) = (rows(cpu, tokens, 15 * 64), cpu.new_buffer());
    let attention = Attention::plain(15, 0.125);
    let seconds = best_seconds(|| {
        caches.iter().for_each(|kv| {
            cpu.attention(attention, &batch, &queries, (kv, None), None, &mut output)
        });
    });
    Ok(((layers * pages.len()) as f64 * shape.page_bytes() as f64, seconds))
}
