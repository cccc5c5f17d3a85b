//! Converts `tokenizer.model`, from the fields of SentencePiece's `ModelProto` that decide the
//! tokens.

use covey_formats::Metadata;
use covey_formats::vocabulary::{TokenType, keys};
use prost::Message;

use super::{Table, Token, TokenizerConfig, VocabularyError, damaged};

pub(super) const FILE: &str = "tokenizer.model";

/// The value of `TrainerSpec.ModelType.BPE`.
const BPE: i32 = 2;

#[derive(Message)]
struct Model {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    #[prost(message, required, tag = "2")]
    trainer: Trainer,
    #[prost(message, required, tag = "3")]
    normalizer: Normalizer,
}

#[derive(Message)]
struct Piece {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(float, tag = "2")]
    score: f32,
    #[prost(int32, optional, tag = "3")]
    ty: Option<i32>,
}

#[derive(Message)]
struct Trainer {
    #[prost(int32, tag = "3")]
    model_type: i32,
}

#[derive(Message)]
struct Normalizer {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(bytes = "vec", tag = "2")]
    rules: Vec<u8>,
    #[prost(bool, optional, tag = "3")]
    add_dummy_prefix: Option<bool>,
}

pub(super) fn convert(
    bytes: &[u8],
    settings: &TokenizerConfig,
    table: &mut Table,
    metadata: &mut Metadata,
) -> Result<(), VocabularyError> {
    let model = Model::decode(bytes).map_err(|error| damaged(FILE, error))?;
    if model.trainer.model_type != BPE {
        return Err(VocabularyError::Unsupported("SentencePiece model, which is not BPE,".into()));
    }
    if !model.normalizer.rules.is_empty() {
        return Err(VocabularyError::Unsupported(format!("normalizer {}", model.normalizer.name)));
    }
    let mut scores = vec![0.0; table.rows.len()];
    for (id, piece) in model.pieces.into_iter().enumerate() {
        let ty = piece.ty.map_or(Some(TokenType::Normal), TokenType::from_id);
        let ty = ty.ok_or_else(|| damaged(FILE, format!("token {id} is of no known type")))?;
        // User-defined tokens are matched in text that still has its spaces.
        let is_spelled = ty == TokenType::UserDefined;
        let text = if is_spelled { piece.text.replace('▁', " ") } else { piece.text };
        table.set(FILE, id, Token { text, ty })?;
        scores[id] = piece.score;
    }
    for added in settings.added_tokens() {
        table.add(added);
    }
    let prefix = settings.flag("add_prefix_space").or(model.normalizer.add_dummy_prefix);
    write_scheme(prefix.unwrap_or(true), settings.flag("legacy") == Some(false), metadata);
    metadata.insert(keys::SCORES, scores);
    metadata.insert(keys::ADD_BOS, true);
    Ok(())
}

pub(super) fn write_scheme(space_prefix: bool, first_only: bool, metadata: &mut Metadata) {
    metadata.insert(keys::MODEL, "llama");
    metadata.insert(keys::PRE, "default");
    metadata.insert(keys::ADD_SPACE_PREFIX, space_prefix);
    metadata.insert(keys::PREFIX_FIRST_ONLY, first_only);
}
