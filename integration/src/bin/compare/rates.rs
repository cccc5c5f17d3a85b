//! Measures each kernel on one thread, as a node's profiler does, and prints the table that ends
//! `kernels/model/src/timing/rates.rs`.

use anyhow::{Context, Result};
use covey_backend::{Backend, KvType, WeightLayout, WeightShape};
use covey_cpu::{Cpu, Roofline};
use covey_formats::{BlockType, TensorSource};
use covey_model::{
    Spec, Timing, attention_operations, matrix_operations,
    synthetic::{llama_8b, random, smollm2_1_7b},
};
use serde_json::Value;

use crate::Arguments;

const BUDGET_BYTES: u64 = 1 << 30;

/// A time for decode, and one for prefill.
type Times = [f64; 2];

pub fn run(arguments: &Arguments) -> Result<()> {
    let compact = Cpu::new(1, arguments.isa)?;
    let wide = compact.with_layout(WeightLayout::Wide);
    let peak = Roofline::measure(&compact)?.int8_operations_per_second;
    // A disturbance only ever adds time, so the best of the rounds counts.
    let rate = |operations: f64, measure: &dyn Fn() -> Result<Times>| -> Result<String> {
        let mut best = [f64::INFINITY; 2];
        for _ in 0..arguments.rounds {
            let times = measure()?;
            best = [0, 1].map(|way| best[way].min(times[way]));
        }
        let [decode, prefill] = best.map(|us| operations / (us / 1e6) / peak);
        Ok(format!("rate({decode:.3}, {prefill:.3})"))
    };

    // These have the heads of Llama 3.1 8B, around weights that take no time to load.
    let mut config = llama_8b();
    config["hidden_size"] = 256.into();
    config["head_dim"] = 128.into();
    config["intermediate_size"] = 256.into();
    let spec = spec_of(config, BlockType::Q8_0)?;
    for (name, kv_type) in [("FLOAT_ATTENTION", KvType::F16), ("PACKED_ATTENTION", "q8_0".parse()?)]
    {
        let measure = || {
            let timing = Timing::measure(&compact, &spec, kv_type, BUDGET_BYTES)?;
            let time = timing.layers[0].per_cached_token;
            Ok([time.decode_us, time.prefill_us])
        };
        let operations = attention_operations(&spec.layers[0].mixer);
        println!("pub const {name}: Rate = {};", rate(operations, &measure)?);
    }

    let size = |cpu: &Cpu, ty| cpu.weight_bytes(WeightShape { ty, rows: 2048, columns: 2048 }).ok();
    for (name, cpu) in [("COMPACT", &compact), ("WIDE", &wide)] {
        println!("const {name}: &[(BlockType, Rate)] = &[");
        for &ty in BlockType::ALL {
            let is_repeat =
                cpu.layout() == WeightLayout::Wide && size(cpu, ty) == size(&compact, ty);
            if size(cpu, ty).is_none() || is_repeat {
                continue;
            }
            // A short context keeps the measurement of attention short.
            let mut config = smollm2_1_7b();
            config["max_position_embeddings"] = 512.into();
            let spec = spec_of(config, ty)?;
            let measure = || {
                let timing = Timing::measure(cpu, &spec, KvType::F16, BUDGET_BYTES)?;
                Ok([timing.layers[0].decode_us, timing.layers[0].prefill_us])
            };
            let matrices = spec.layers.first().context("no layers")?.matrices();
            let operations = matrices.iter().map(|usage| matrix_operations(usage.matrix)).sum();
            println!("    (BlockType::{ty:?}, {}),", rate(operations, &measure)?);
        }
        println!("];");
    }
    Ok(())
}

fn spec_of(mut config: Value, ty: BlockType) -> Result<Spec> {
    config["vocab_size"] = 512.into();
    Ok(Spec::from_header(random(config, ty.into())?.header())?)
}
