//! Measures this machine's GPU against its own limits, on random weights, and prints Markdown tables.
//!
//! - `model`: a model on the GPU, and the steps that are timed.

mod model;

use anyhow::{Error, Result};
use covey_formats::BlockType;
use covey_gpu::{Gpu, GpuRoofline, KernelTime, Kind};
use covey_model::synthetic::{llama_8b, smollm2_1_7b};
use model::{Model, STEP_ROWS, StepShape};
use serde_json::Value;

use crate::terminal::{print, print_line};

/// The depth of a short conversation, and of a long one.
const SHALLOW: usize = 64;
const DEEP: usize = 4096;
const STREAMS: usize = 8;

/// A slower GPU would take many minutes over the larger model.
const MIN_BYTES_PER_SECOND_FOR_8B: f64 = 200e9;

/// Prints each row as soon as it is measured.
pub fn report() -> Result<()> {
    let gpu = GpuRoofline::of_first_gpu().map_err(Error::msg)?;
    print(&format!("{gpu}\n"))?;
    // The tables would take a software renderer hours.
    if gpu.device.info().kind == Kind::Software {
        return Ok(());
    }
    report_types(&gpu)?;
    report_models(&gpu)?;
    report_kernels(&gpu)
}

/// Loads three layers of the 8B model, which is more than any GPU's cache holds.
fn few_layers(gpu: &GpuRoofline, ty: BlockType) -> Result<Model> {
    let mut config = llama_8b();
    config["num_hidden_layers"] = 3.into();
    config["vocab_size"] = 4096.into();
    Model::load(&gpu.device, config, ty, DEEP + STEP_ROWS)
}

fn report_types(gpu: &GpuRoofline) -> Result<()> {
    print_titles(&["Products", "1 token, of bandwidth", "8 tokens", "256 tokens, of peak"])?;
    for &ty in BlockType::ALL.iter().filter(|&&ty| Gpu::has_kernels_for(ty)) {
        print_measured(ty.to_string(), product_shares(gpu, ty))?;
    }
    Ok(())
}

fn product_shares(gpu: &GpuRoofline, ty: BlockType) -> Result<Vec<String>> {
    let mut model = few_layers(gpu, ty)?;
    let mut products = |shape| -> Result<KernelTime> {
        let mut kernels = model.profile(shape)?.into_iter();
        Ok(kernels.find(|kernel| kernel.weights == Some(ty)).unwrap_or_default())
    };
    Ok(vec![
        share_of_bandwidth(gpu, &products(StepShape::decode(1, 0))?),
        share_of_bandwidth(gpu, &products(StepShape::decode(STREAMS, 0))?),
        share_of_peak(gpu, &products(StepShape::prefill(0))?),
    ])
}

fn report_models(gpu: &GpuRoofline) -> Result<()> {
    let mut models = vec![("1.7B", smollm2_1_7b())];
    if gpu.bytes_per_second >= MIN_BYTES_PER_SECOND_FOR_8B {
        models.push(("8B", llama_8b()));
    }
    print_titles(&[
        "Model, in tokens/s",
        "Prefill",
        "At 4,096",
        "Decode",
        "Of bandwidth",
        "At 4,096",
        "Of bandwidth",
        "8 streams",
    ])?;
    for (name, config) in &models {
        for ty in [BlockType::Q4K, BlockType::Q8_0, BlockType::F16] {
            print_measured(format!("{name} {ty}"), model_speeds(gpu, config.clone(), ty))?;
        }
    }
    Ok(())
}

fn model_speeds(gpu: &GpuRoofline, config: Value, ty: BlockType) -> Result<Vec<String>> {
    let mut model = Model::load(&gpu.device, config, ty, DEEP + STEP_ROWS)?;
    model.fill_cache(DEEP)?;
    let speed = |tokens: usize, seconds: f64| format!("{:.0}", tokens as f64 / seconds);
    let mut cells = Vec::new();
    for depth in [0, DEEP] {
        cells.push(speed(STEP_ROWS, model.seconds(StepShape::prefill(depth))?));
    }
    for depth in [SHALLOW, DEEP] {
        let seconds = model.seconds(StepShape::decode(1, depth))?;
        cells.push(speed(1, seconds));
        cells.push(percent(model.bytes_per_token(depth) as f64 / seconds / gpu.bytes_per_second));
    }
    cells.push(speed(STREAMS, model.seconds(StepShape::decode(STREAMS, SHALLOW))?));
    Ok(cells)
}

fn report_kernels(gpu: &GpuRoofline) -> Result<()> {
    let mut model = few_layers(gpu, BlockType::Q4K)?;
    model.fill_cache(DEEP)?;
    for (title, shape) in [
        ("Decode", StepShape::decode(1, SHALLOW)),
        ("Decode at 4,096", StepShape::decode(1, DEEP)),
        ("Prefill at 4,096", StepShape::prefill(DEEP)),
    ] {
        let kernels = model.profile(shape)?;
        let step_seconds: f64 = kernels.iter().map(|kernel| kernel.seconds).sum();
        print_titles(&[title, "Dispatches", "µs each", "Of the step", "Of bandwidth", "Of peak"])?;
        for kernel in &kernels {
            print_row(&[
                kernel.name.clone(),
                kernel.dispatches.to_string(),
                format!("{:.1}", 1e6 * kernel.seconds / kernel.dispatches as f64),
                percent(kernel.seconds / step_seconds),
                share_of_bandwidth(gpu, kernel),
                share_of_peak(gpu, kernel),
            ])?;
        }
    }
    Ok(())
}

fn share_of_bandwidth(gpu: &GpuRoofline, kernel: &KernelTime) -> String {
    percent(kernel.bytes as f64 / kernel.seconds / gpu.bytes_per_second)
}

fn share_of_peak(gpu: &GpuRoofline, kernel: &KernelTime) -> String {
    let peak = match kernel.weights {
        Some(ty) if ty.block_len() > 1 => gpu.int8_multiplications_per_second,
        _ => gpu.f32_multiplications_per_second,
    };
    percent(kernel.multiplications as f64 / kernel.seconds / peak)
}

/// Formats a share, which is not finite where the device has no timestamps for its kernels.
fn percent(share: f64) -> String {
    if share.is_finite() { format!("{:.0}%", 100.0 * share) } else { "unknown".into() }
}

fn print_titles(titles: &[&str]) -> Result<()> {
    print(&format!("\n| {} |\n|{}\n", titles.join(" | "), "---|".repeat(titles.len())))
}

/// Prints a row, or its error. Most errors mean that the weights do not fit, so the other rows go
/// on. A lost device fails the last table.
fn print_measured(title: String, cells: Result<Vec<String>>) -> Result<()> {
    let cells = cells.unwrap_or_else(|error| vec![error.to_string()]);
    print_row(&[vec![title], cells].concat())
}

fn print_row(cells: &[String]) -> Result<()> {
    print_line(format_args!("| {} |", cells.join(" | ")))
}
