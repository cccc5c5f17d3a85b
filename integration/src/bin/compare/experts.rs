//! Compares two one-core nodes that share each layer's experts with one such node.

use anyhow::{Context, Result};
use covey_cpu::{Cpu, Isa, Roofline};
use covey_formats::{GgufFile, TensorSource};
use covey_model::Spec;
use serde_json::{Value, json};

use crate::{
    Arguments,
    ours::{OUTPUT_TOKENS, Work, prompt, serve, serve_with},
    print_titles,
    race::{MEASURES, race},
    stem,
};

pub async fn run(arguments: &Arguments) -> Result<()> {
    let [_, decode] = MEASURES;
    let work = Work::streams(1);
    print_titles(&[
        "Model",
        "Two nodes",
        "Against",
        "Ratio",
        "Rounds",
        "Bandwidth, two cores over one",
        "Worker's selections",
        "Bytes a token: sent",
        "With an f32 row for each expert",
        "Received",
        "Transfer, ms a token",
    ]);
    for model in &arguments.models {
        let two = serve_with(model, 2, 1, arguments.isa, &["--split", "experts"]).await?;
        let api = two.nodes[0].api();
        let one = serve(model, 1, 1, arguments.isa).await?;
        let rivals = vec![work.rival("one node", one.nodes[0].api())];
        let results = race(arguments, async || work.time(&api).await, rivals).await?;
        let bandwidth = |threads| {
            anyhow::Ok(Roofline::measure(&Cpu::new(threads, Isa::best())?)?.read_bytes_per_second)
        };

        let figure = |value: &Value| value.as_f64().context("a figure is missing");
        let request = json!({"model": "m", "prompt": prompt(1), "max_tokens": OUTPUT_TOKENS, "ignore_eos": true});
        let timings = api.post("/v1/completions", &request).await?["timings"].take();
        let each = |key: &str| figure(&timings[key]).map(|total| total / f64::from(OUTPUT_TOKENS));
        let plan = two.nodes[0].status()?["models"][0].take();
        let theirs = figure(&plan["expert_workers"][0]["selections"])?;
        let share = theirs / (theirs + figure(&plan["stages"][0]["experts"]["selections"])?);
        let spec = Spec::from_header(GgufFile::open(model)?.header())?;
        let layers = spec.layers.iter().filter_map(|layer| layer.feed_forward.experts());
        let rows = share * layers.map(|experts| experts.router.top_k).sum::<usize>() as f64;
        println!(
            "| {} | {} | {} | {:.2} | {:.0}% | {:.0} | {:.0} | {:.0} | {:.1} |",
            stem(model),
            results.cells(decode),
            results.ours.len(),
            bandwidth(2)? / bandwidth(1)?,
            100.0 * share,
            each("sent_bytes")?,
            rows * (spec.hidden_size() * size_of::<f32>()) as f64,
            each("received_bytes")?,
            each("transfer_ms")?,
        );
    }
    Ok(())
}
