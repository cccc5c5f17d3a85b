//! Digests of the answers that seeded models give, by which two builds are compared bit for bit.

use anyhow::{Result, ensure};
use covey_formats::{BlockType, dequantize};
use covey_model::Synthetic;
use serde_json::{Value, json};

use crate::Node;

/// The prompt is longer than one page of KV.
const PROMPT_TOKENS: u32 = 150;
const OUTPUT_TOKENS: u32 = 12;

/// Returns a small seeded model of every family in every weight type that Covey reads.
pub fn every_family_and_weight_type() -> impl Iterator<Item = Synthetic> {
    Synthetic::every_family().flat_map(|recipe| {
        let readable =
            BlockType::ALL.iter().filter(|&&weights| dequantize(weights, &[], &mut []).is_ok());
        readable.map(move |&weights| in_weight_type(&recipe, weights))
    })
}

/// Large blocks widen a model, which then gets more heads so that each keeps its size.
fn in_weight_type(recipe: &Synthetic, weights: BlockType) -> Synthetic {
    let widening = (weights.block_len() as u32).div_ceil(recipe.hidden_size);
    let heads = recipe.heads * widening;
    Synthetic { weights, heads, kv_heads: recipe.kv_heads * widening, ..*recipe }
}

/// Loads a model on `node`, and returns one line with its family, its weight type, a digest of its
/// file, and a digest of the tokens and log-probabilities of a greedy and a seeded completion.
pub async fn answer_line(node: &Node, recipe: &Synthetic) -> Result<String> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.gguf");
    recipe.write(&path)?;
    let file_digest = blake3::hash(&std::fs::read(&path)?).to_hex();
    node.load(&path.to_string_lossy(), &["--context", "256"])?;

    let mut answers = blake3::Hasher::new();
    for temperature in [0.0, 0.9] {
        let reply = node.api().post("/v1/completions", &request(temperature)).await?;
        let logprobs = &reply["choices"][0]["logprobs"];
        let token_count = logprobs["tokens"].as_array().map_or(0, Vec::len);
        ensure!(token_count == OUTPUT_TOKENS as usize, "the reply is incomplete: {reply}");
        for field in ["tokens", "token_logprobs", "top_logprobs"] {
            answers.update(logprobs[field].to_string().as_bytes());
        }
    }
    node.run(&["model", "unload", "m"])?;

    let family = recipe.family.model_type;
    let answer_digest = answers.finalize().to_hex();
    Ok(format!("{family} {} {} {}", recipe.weights, &file_digest[..8], &answer_digest[..16]))
}

/// Every sampling field is given, so that a change of a default changes no digest.
fn request(temperature: f64) -> Value {
    let prompt: Vec<u32> = (0..PROMPT_TOKENS).map(|index| index * index % 251).collect();
    json!({
        "model": "m", "prompt": prompt, "max_tokens": OUTPUT_TOKENS, "ignore_eos": true,
        "logprobs": 5, "return_tokens_as_token_ids": true,
        "temperature": temperature, "seed": 7, "top_k": 50, "top_p": 0.97, "min_p": 0.01,
        "repeat_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": 0.2,
        "logit_bias": {"65": 0.5},
    })
}
