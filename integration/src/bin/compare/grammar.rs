//! Compares decode under a JSON schema with free decode on the same nodes.

use anyhow::{Context, Result};
use covey_integration::Api;
use serde_json::{Value, json};

use crate::{Arguments, ours::serve, print_titles, race::paired_medians, stem};

const TOKENS: u32 = 128;

pub async fn run(arguments: &Arguments) -> Result<()> {
    print_titles(&["Model", "Nodes", "Threads", "Streams", "Under a schema", "Free", "Ratio"]);
    for model in &arguments.models {
        for (nodes, threads) in [(1, 2), (2, 1)] {
            let cluster = serve(model, nodes, threads, arguments.isa).await?;
            let api = cluster.nodes[0].api();
            for streams in [1, 8] {
                let mut rounds = Vec::new();
                for seed in 0..arguments.close_rounds {
                    let speed = async |format| decode(&api, format, streams, seed).await;
                    rounds.push([speed(people()).await?, speed(Value::Null).await?]);
                }
                let [guided, free, ratio] = paired_medians(&rounds);
                let model = stem(model);
                println!(
                    "| {model} | {nodes} | {threads} | {streams} | {guided:.1} | {free:.1} | {ratio:.2} |"
                );
            }
        }
    }
    Ok(())
}

/// A schema that is too long to finish, so that both ways decode the same number of tokens.
fn people() -> Value {
    let record = |properties: Value| {
        let required: Vec<_> =
            properties.as_object().into_iter().flat_map(|object| object.keys()).collect();
        json!({"type": "object", "properties": properties, "required": required,
            "additionalProperties": false})
    };
    let text = json!({"type": "string"});
    let person = record(json!({
        "name": text, "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["owner", "guest"]}, "address": record(json!({"street": text, "city": text})),
    }));
    let schema = record(json!({"people": {"type": "array", "items": person, "minItems": 20}}));
    json!({"type": "json_schema", "json_schema": {"schema": schema}})
}

/// Measures the tokens per second, from the first token on.
async fn decode(api: &Api, format: Value, streams: u32, seed: u32) -> Result<f64> {
    let request = json!({
        "model": "m", "messages": [{"role": "user", "content": "List twenty people as JSON."}],
        "response_format": format, "n": streams, "max_tokens": TOKENS, "ignore_eos": true,
        "temperature": 0.7, "seed": seed,
    });
    let timings = api.post("/v1/chat/completions", &request).await?["timings"].take();
    let timing = |name: &str| timings[name].as_f64().context("the reply has no timings");
    Ok(1e3 * (timing("predicted_n")? - f64::from(streams)) / timing("predicted_ms")?)
}
