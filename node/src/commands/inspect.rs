//! `covey model inspect`: what a model's header says.

use std::collections::BTreeMap;

use anyhow::Result;
use covey_actors::SourceResolver;
use covey_model::Spec;
use covey_text::{ChatTemplate, Tokenizer};
use serde::Serialize;

use super::model_arg;
use crate::{
    cli::Inspect,
    settings::Settings,
    terminal::{self, Table, text::bytes},
};

#[derive(Serialize)]
struct Description {
    architecture: &'static str,
    parameters: u64,
    layers: usize,
    hidden_size: usize,
    vocabulary_size: usize,
    trained_context: u32,
    has_chat_template: bool,
    file_bytes: u64,
    bytes_by_type: BTreeMap<&'static str, u64>,
}

pub async fn inspect(settings: &Settings, inspect: Inspect) -> Result<()> {
    let source = model_arg::source(settings, &inspect.model, inspect.quant.as_deref()).await?;
    let resolver = SourceResolver::new(settings.weights.clone());
    let header = resolver.read_header(&source, terminal::local_progress()).await?.header;
    let spec = Spec::from_header(&header)?;
    Tokenizer::check(&header.metadata)?;
    let mut bytes_by_type = BTreeMap::new();
    for tensor in &header.tensors {
        *bytes_by_type.entry(tensor.ty.name()).or_default() += tensor.bytes();
    }
    let model = Description {
        architecture: spec.architecture,
        parameters: header.tensors.iter().map(|tensor| tensor.elements()).sum(),
        layers: spec.layers.len(),
        hidden_size: spec.hidden_size(),
        vocabulary_size: spec.vocabulary_size(),
        trained_context: spec.trained_context,
        has_chat_template: ChatTemplate::from_metadata(&header.metadata).is_ok(),
        file_bytes: header.file_bytes(),
        bytes_by_type,
    };
    if inspect.format.json {
        return terminal::print_json(&model);
    }
    let mut table = Table::new(&["Architecture", model.architecture]);
    table.row(&[&"Parameters", &format!("{:.1} million", model.parameters as f64 / 1e6)]);
    table.row(&[&"Layers", &model.layers]);
    table.row(&[&"Hidden size", &model.hidden_size]);
    table.row(&[&"Vocabulary", &model.vocabulary_size]);
    table.row(&[&"Trained context", &model.trained_context]);
    table.row(&[&"Chat template", &if model.has_chat_template { "yes" } else { "no" }]);
    table.row(&[&"As GGUF", &bytes(model.file_bytes)]);
    for (name, size) in model.bytes_by_type {
        table.row(&[&format!("  in {name}"), &bytes(size)]);
    }
    terminal::print(&table.to_string())
}
