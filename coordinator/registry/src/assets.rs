//! What a node keeps of one model's header.

use std::{collections::BTreeMap, sync::Arc};

use covey_formats::{Header, Metadata};
use covey_proto::peer::{Manners, Pooling};
use covey_text::{ChatTemplate, GrammarVocabulary, TemplateError, Tokenizer, TokenizerError};

use crate::generation::GenerationConfig;

/// Everything but the weights that is needed to serve a model: its tokenizer, its chat template and
/// its defaults.
pub struct ModelAssets {
    /// Turns text into token ids and back.
    pub tokenizer: Arc<Tokenizer>,
    /// The same vocabulary, in the form that grammars are compiled against.
    pub grammar_vocabulary: Arc<GrammarVocabulary>,
    /// The chat template. A model without a usable one still serves plain prompts.
    pub template: Result<ChatTemplate, TemplateError>,
    /// The sampling settings that a request's own are laid over.
    pub generation_config: GenerationConfig,
    /// The pooling that the file names, if any, or why the model cannot make embeddings.
    pub pooling: Result<Option<Pooling>, &'static str>,
    /// The figures that lists of models show.
    pub summary: ModelSummary,
}

/// A model's architecture and size.
pub struct ModelSummary {
    /// The file's `general.architecture`.
    pub architecture: String,
    /// The number of weights in all tensors.
    pub parameters: u64,
    /// The size of the model's file.
    pub weight_bytes: u64,
    /// The type that most weights have, such as `Q4_K`.
    pub weight_type: String,
}

impl ModelAssets {
    /// Builds the assets, which takes up to a second for a large vocabulary.
    pub(crate) fn build(header: &Header, options: &Manners) -> Result<Self, TokenizerError> {
        let metadata = &header.metadata;
        let architecture = metadata.optional::<&str>("general.architecture")?.unwrap_or("");
        let tokenizer = Arc::new(Tokenizer::from_metadata(metadata)?);
        let mut template = match options.chat_template.as_str() {
            "" => ChatTemplate::from_metadata(metadata),
            source => ChatTemplate::for_model(source, metadata),
        };
        if options.generic_tools {
            template = template.map(ChatTemplate::with_generic_tools);
        }
        Ok(Self {
            grammar_vocabulary: Arc::new(GrammarVocabulary::new(tokenizer.clone())),
            tokenizer,
            template,
            generation_config: GenerationConfig::from_metadata(metadata),
            pooling: pooling(metadata, architecture),
            summary: ModelSummary::new(header, architecture),
        })
    }
}

impl ModelSummary {
    fn new(header: &Header, architecture: &str) -> Self {
        let mut weights_by_type = BTreeMap::<String, u64>::new();
        for tensor in &header.tensors {
            let count = weights_by_type.entry(tensor.ty.to_string()).or_default();
            *count = count.saturating_add(tensor.elements());
        }
        let parameters = weights_by_type.values().copied().fold(0, u64::saturating_add);
        let (weight_type, _) =
            weights_by_type.into_iter().max_by_key(|&(_, count)| count).unwrap_or_default();
        Self {
            architecture: architecture.into(),
            parameters,
            weight_bytes: header.file_bytes(),
            weight_type,
        }
    }
}

/// Reads the pooling from llama.cpp's keys.
fn pooling(metadata: &Metadata, architecture: &str) -> Result<Option<Pooling>, &'static str> {
    if metadata.optional(&format!("{architecture}.attention.causal")).ok() == Some(Some(false)) {
        return Err("its attention is bidirectional, and Covey runs only decoders");
    }
    let pooling_type = metadata.get(&format!("{architecture}.pooling_type"));
    match pooling_type.and_then(|value| value.as_integer()) {
        None | Some(0) => Ok(None),
        Some(1) => Ok(Some(Pooling::Mean)),
        Some(2) => Ok(Some(Pooling::First)),
        Some(3) => Ok(Some(Pooling::Last)),
        Some(_) => Err("its pooling is not mean, first or last; it may be a reranker"),
    }
}
