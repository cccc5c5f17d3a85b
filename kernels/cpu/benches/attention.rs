//! Measures attention at depth, and the Gated DeltaNet, as shares of the roofline that is measured
//! in the same run.

use std::time::{Duration, Instant};

use anyhow::{Error, Result};
use clap::{Parser, ValueEnum};
use covey_backend::{
    Attention, Backend, Batch, DeltaInputs, DeltaShape, KvFloat, KvShape, KvType, PAGE_TOKENS,
    Packed, PackedShape, Slots,
};
use covey_cpu::{Cpu, Isa, Roofline};

/// Decode reads at least this many bytes of layers in turn, which is far more than a cache holds.
const COLD_BYTES: u64 = 200 << 20;
/// Each figure is the best of the runs that start within this time.
const RUN_TIME: Duration = Duration::from_millis(150);
/// A step of prefill has about this many queries for each KV head.
const PREFILL_QUERIES: usize = 384;

#[derive(Parser)]
struct Arguments {
    /// The layers; default: all
    layers: Vec<Layer>,
    #[arg(long, default_value_t = 16_000)]
    depth: usize,
    /// The KV types, for the layers that can use them
    #[arg(long, default_value = "f16,q8_0,kvarn4", value_delimiter = ',')]
    kv_type: Vec<KvType>,
    #[arg(long, default_value_t = 1)]
    threads: usize,
    #[arg(long, default_value_t = Isa::best())]
    isa: Isa,
    /// Cargo passes this flag to every benchmark
    #[arg(long, hide = true)]
    bench: bool,
}

/// A kind of layer. A grouped-query layer is named by its group size and its head size.
#[derive(Clone, Copy, Debug, ValueEnum)]
enum Layer {
    G1x64,
    G3x64,
    G4x128,
    G8x128,
    G16x128,
    G8x256,
    Latent16,
    Latent64,
    Delta,
}

impl Layer {
    /// Returns the number of query heads and the cache's shape, if the layer has attention.
    fn attention(self, ty: KvFloat) -> Option<(usize, KvShape)> {
        let (group, heads, key_size, value_size) = match self {
            Self::G1x64 => (1, 8, 64, 64),
            Self::G3x64 => (3, 5, 64, 64),
            Self::G4x128 => (4, 4, 128, 128),
            Self::G8x128 => (8, 2, 128, 128),
            Self::G16x128 => (16, 2, 128, 128),
            Self::G8x256 => (8, 2, 256, 256),
            Self::Latent16 => (16, 1, 576, 512),
            Self::Latent64 => (64, 1, 576, 512),
            Self::Delta => return None,
        };
        let values_in_keys = value_size < key_size;
        Some((group * heads, KvShape { ty, heads, key_size, value_size, values_in_keys }))
    }
}

/// One step through one layer.
struct Step {
    seconds: f64,
    operations: f64,
    bytes: f64,
}

fn main() -> Result<()> {
    let Arguments { layers, depth, kv_type, threads, isa, .. } = Arguments::parse();
    let layers = if layers.is_empty() { Layer::value_variants() } else { &layers };
    let cpu = Cpu::new(threads, isa)?;
    let roofline = Roofline::measure(&cpu)?;
    let bandwidth = roofline.read_bytes_per_second;
    let peak = roofline.f32_operations_per_second;
    println!("{isa} x {threads}: {:.1} GB/s, {:.0} GFLOP/s", bandwidth / 1e9, peak / 1e9);
    println!("\n| Layer | KV | Decode, µs | Of bandwidth | Of peak | Prefill, GFLOP/s | Of peak |");
    println!("|---|---|---|---|---|---|---|");
    let report = |layer: Layer, ty: KvType, [decode, prefill]: [Step; 2]| {
        println!(
            "| {layer:?} | {ty} | {:.0} | {:.0}% | {:.0}% | {:.1} | {:.0}% |",
            decode.seconds * 1e6,
            100.0 * decode.bytes / decode.seconds / bandwidth,
            100.0 * decode.operations / decode.seconds / peak,
            prefill.operations / prefill.seconds / 1e9,
            100.0 * prefill.operations / prefill.seconds / peak,
        );
    };
    for &layer in layers {
        if let Layer::Delta = layer {
            report(layer, KvType::F32, time_delta_net(&cpu)?);
        }
        for &ty in &kv_type {
            if let Some((heads, shape)) = layer.attention(ty.float())
                && !(shape.values_in_keys && matches!(ty, KvType::Packed(_)))
            {
                report(layer, ty, time_attention(&cpu, heads, shape, ty, depth)?);
            }
        }
    }
    Ok(())
}

/// Runs `work` on each of `layers` in turn, again and again, and returns its best time.
fn best_seconds(layers: usize, mut work: impl FnMut(usize)) -> f64 {
    // The first round makes the memory resident, and leaves only the last layers in the caches.
    (0..layers).for_each(&mut work);
    let first = Instant::now();
    let mut best = f64::MAX;
    for layer in (0..layers).cycle().take_while(|_| first.elapsed() < RUN_TIME) {
        let start = Instant::now();
        work(layer);
        best = best.min(start.elapsed().as_secs_f64());
    }
    best
}

fn noise(cpu: &Cpu, rows: usize, columns: usize) -> <Cpu as Backend>::Buffer {
    let values: Vec<f32> = (0..rows * columns).map(|_| rand::random_range(-1.0..1.0)).collect();
    let mut buffer = cpu.new_buffer();
    cpu.upload(&values, columns, &mut buffer);
    buffer
}

/// Times a step of decode and a step of prefill, which both end at `depth`.
fn time_attention(
    cpu: &Cpu,
    heads: usize,
    shape: KvShape,
    ty: KvType,
    depth: usize,
) -> Result<[Step; 2]> {
    let packed_shape = match ty {
        KvType::Packed(codecs) => Some(PackedShape::new(shape, codecs).map_err(Error::msg)?),
        KvType::F16 | KvType::F32 => None,
    };
    let pages: Vec<u32> = (0..depth.div_ceil(PAGE_TOKENS) as u32).collect();
    // A packed layer has only a few float pages, which its tiles use in turn.
    let float_count = if packed_shape.is_some() { 8 } else { pages.len() as u32 };
    let float_pages: Vec<u32> = pages.iter().map(|page| page % float_count).collect();
    let batch = |position, rows, pages: &[u32]| {
        let mut batch = Batch::default();
        batch.push(position, rows, pages);
        batch
    };
    let page_bytes = packed_shape.map_or(shape.page_bytes(), |shape| shape.page_bytes());
    let bytes = page_bytes * pages.len() as u64;
    let keys = noise(cpu, PAGE_TOKENS, shape.heads * shape.key_size);
    let values = noise(cpu, PAGE_TOKENS, shape.heads * shape.value_size);
    let first_page = batch(0, PAGE_TOKENS, &pages);
    let mut layers = Vec::new();
    for _ in 0..COLD_BYTES.div_ceil(bytes) {
        let mut kv = cpu.new_kv(shape, float_count as usize)?;
        cpu.append_kv(&first_page, &keys, &values, &mut kv);
        (1..float_count).for_each(|page| cpu.copy_page(&mut kv, 0, page));
        let mut packed =
            packed_shape.map(|shape| cpu.new_packed(shape, pages.len())).transpose()?;
        if let Some(packed) = &mut packed {
            let mut page = Vec::new();
            let second_page = batch(PAGE_TOKENS, PAGE_TOKENS, &[0, 0]);
            cpu.pack_kv(&second_page, &kv, Packed { pages: packed, batch: &second_page });
            cpu.read_packed(packed, 0, &mut page);
            pages.iter().for_each(|&to| cpu.write_packed(packed, to, &page));
        }
        layers.push((kv, packed));
    }

    let attention = Attention::plain(heads, 0.125);
    let mut output = cpu.new_buffer();
    let prefill_rows = depth.min(PREFILL_QUERIES * shape.heads / heads);
    Ok([(1, &layers[..]), (prefill_rows, &layers[..1])].map(|(rows, layers)| {
        let float_batch = batch(depth - rows, rows, &float_pages);
        let batch = &batch(depth - rows, rows, &pages);
        let queries = noise(cpu, rows, heads * shape.key_size);
        let seconds = best_seconds(layers.len(), |layer| {
            let (kv, packed) = &layers[layer];
            let cache = (kv, packed.as_ref().map(|pages| Packed { pages, batch }));
            cpu.attention(attention, &float_batch, &queries, cache, None, &mut output);
        });
        let seen: usize = (depth - rows + 1..=depth).sum();
        Step {
            seconds,
            operations: (2 * seen * heads * (shape.key_size + shape.value_size)) as f64,
            bytes: bytes as f64,
        }
    }))
}

/// Times a step of decode and a step of prefill at Qwen3.5's sizes, with the convolution.
fn time_delta_net(cpu: &Cpu) -> Result<[Step; 2]> {
    let shape =
        DeltaShape { key_heads: 16, value_heads: 32, key_size: 128, value_size: 128, taps: 4 };
    let state_len = shape.value_heads * shape.key_size * shape.value_size;
    let bytes = state_len * size_of::<f32>();
    let slots = COLD_BYTES as usize / bytes;
    let mut states = cpu.new_states(shape, slots)?;
    let mut output = cpu.new_buffer();
    let mut decay = cpu.new_buffer();
    cpu.upload(&vec![-0.1; 2 * shape.value_heads], shape.value_heads, &mut decay);
    Ok([(1, slots), (256, 1)].map(|(rows, slots)| {
        let inputs = DeltaInputs {
            qkv: &noise(cpu, rows, shape.channels()),
            betas: &noise(cpu, rows, shape.value_heads),
            alphas: &noise(cpu, rows, shape.value_heads),
            convolution: &noise(cpu, shape.taps, shape.channels()),
            decay: &decay,
        };
        let seconds = best_seconds(slots, |slot| {
            let slot = slot as u32;
            let mut batch = Batch::default();
            batch.push_with(1, rows, 0.., Slots { from: slot, to: slot, ..Slots::default() });
            cpu.delta_net(&batch, &inputs, &mut states, &mut output);
        });
        // Each element of a state takes one multiplication and three multiply-adds, which all cost
        // the same.
        Step { seconds, operations: (8 * rows * state_len) as f64, bytes: bytes as f64 }
    }))
}
