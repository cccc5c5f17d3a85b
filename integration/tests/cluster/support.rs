//! Models and requests that the tests share.

use std::{fs, path::Path, process::Command};

use covey_formats::{BlockType, GgufFile, TensorInfo, TensorSource, Writer};
use covey_integration::{Api, Node, covey, eventually, stdout_of};
use covey_model::{Synthetic, spec::layer_of};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const SMOLLM: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
pub const GRANITE: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";

/// A GGUF file that lasts as long as this value.
pub struct ModelFile {
    pub path: String,
    _folder: TempDir,
}

impl ModelFile {
    pub fn made_by(write: impl FnOnce(&str)) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model.gguf").to_str().unwrap().to_owned();
        write(&path);
        Self { path, _folder: folder }
    }

    pub fn synthetic(recipe: Synthetic) -> Self {
        Self::made_by(|path| recipe.write(path).unwrap())
    }

    /// A model of f32 weights, each tensor of which `edit` may change.
    pub fn edited(recipe: Synthetic, edit: impl Fn(&TensorInfo, &mut [f32])) -> Self {
        let model = Synthetic { weights: BlockType::F32, ..recipe }.build().unwrap();
        Self::made_by(|path| {
            let mut writer = Writer::create(path, model.header()).unwrap();
            for tensor in &model.header().tensors {
                let mut bytes = vec![0; tensor.bytes() as usize];
                model.read(tensor, 0, &mut bytes).unwrap();
                let mut values: Vec<_> =
                    bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
                edit(tensor, &mut values);
                let bytes: Vec<_> = values.into_iter().flat_map(f32::to_le_bytes).collect();
                writer.write(&bytes).unwrap();
            }
            writer.finish().unwrap();
        })
    }

    /// The bytes in the file of a last stage that begins at `first_layer`.
    pub fn last_stage_bytes(&self, first_layer: usize) -> f64 {
        let tensors = &GgufFile::open(&self.path).unwrap().shared_header().tensors;
        let is_tied = tensors.iter().all(|tensor| tensor.name != "output.weight");
        let own = tensors.iter().filter(|tensor| match layer_of(tensor) {
            Some(layer) => layer >= first_layer,
            None => is_tied || tensor.name.starts_with("output"),
        });
        own.map(|tensor| tensor.bytes() as f64).sum()
    }

    /// Converts a model of the hub with `covey model convert`.
    pub fn converted(name: &str, quant: &str) -> Self {
        Self::made_by(|path| {
            let mut convert = covey(&[]).unwrap();
            convert.env("COVEY_DATA_DIR", Path::new(path).with_file_name("data"));
            stdout_of(convert.args(["model", "convert", name, "--quant", quant, "--output", path]))
                .unwrap();
        })
    }
}

/// Ordinary English, which the repository happens to have.
pub fn prose() -> String {
    let text =
        fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../LICENSE-APACHE")).unwrap();
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// A completion of fixed length that reports its tokens and their log-probabilities.
pub fn completion(prompt: impl Into<Value>, max_tokens: u32, temperature: f64) -> Value {
    json!({
        "model": "m", "prompt": prompt.into(), "max_tokens": max_tokens, "temperature": temperature,
        "seed": 7, "ignore_eos": true, "logprobs": 5, "return_tokens_as_token_ids": true,
    })
}

/// Gets a greedy and a sampled answer to a prompt of more than one page.
pub async fn answers(api: &Api) -> Vec<Value> {
    answers_to(api, &prose()[..800]).await
}

/// Gets a greedy and a sampled answer to a prompt.
pub async fn answers_to(api: &Api, prompt: &str) -> Vec<Value> {
    let mut answers = Vec::new();
    for temperature in [0.0, 0.9] {
        let request = completion(prompt, 24, temperature);
        let mut reply = api.post("/v1/completions", &request).await.unwrap();
        assert_eq!(reply["choices"][0]["logprobs"]["tokens"].as_array().unwrap().len(), 24);
        answers.push(reply["choices"].take());
    }
    answers
}

/// The nodes of a model's stages, in order.
pub fn holders(model: &Value) -> Vec<&str> {
    model["stages"]
        .as_array()
        .unwrap()
        .iter()
        .map(|stage| stage["node"].as_str().unwrap())
        .collect()
}

/// Waits until a request through this node is answered.
pub async fn await_serving(node: &Node) {
    let api = node.api();
    let request = completion("a", 1, 0.0);
    eventually(async || api.post("/v1/completions", &request).await).await.unwrap();
}

pub fn python(script: &str) -> Command {
    let mut command = Command::new("python3");
    command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("python").join(script));
    command
}

/// The state of a node in a status.
pub fn state<'a>(status: &'a Value, name: &str) -> Option<&'a str> {
    status["nodes"].as_array()?.iter().find(|node| node["name"] == name)?["state"].as_str()
}
