//! Llama 2 and 3, the many models built like them, such as SmolLM2, and Mistral and Mixtral, which
//! add a window and experts.

use super::blocks::{self, AttentionStyle};
use super::reader::Reader;
use super::rules::{ATTENTION, DENSE, EMBEDDING_AND_HEAD, EXPERTS, INTERLEAVED_ROPE, NORMS};
use super::{ConfigError, Family, Settings, keys};
use crate::spec::{Spec, SpecError};

pub const LLAMA: Family = Family {
    model_type: "llama",
    aliases: &[],
    architecture: "llama",
    tensors: &[EMBEDDING_AND_HEAD, NORMS, INTERLEAVED_ROPE, ATTENTION, DENSE, EXPERTS],
    settings: keys::llama_like,
    spec,
    defaults: "",
    synthetic: r#""rope_scaling": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1,
        "high_freq_factor": 4, "original_max_position_embeddings": 64}"#,
};

pub const MISTRAL: Family = Family {
    model_type: "mistral",
    settings: mistral,
    synthetic: r#""sliding_window": 20"#,
    ..LLAMA
};

pub const MIXTRAL: Family = Family {
    model_type: "mixtral",
    settings: |settings| mistral(settings).and_then(|()| keys::experts(settings)),
    synthetic: r#""num_local_experts": 4, "num_experts_per_tok": 2"#,
    ..LLAMA
};

fn mistral(settings: &mut Settings) -> Result<(), ConfigError> {
    keys::llama_like(settings)?;
    keys::window(settings, usize::MAX)
}

fn spec(file: &Reader) -> Result<Spec, SpecError> {
    let has_experts = file.count_if_any("expert_count", usize::MAX)?.is_some();
    blocks::model(file, |layer| {
        let style = AttentionStyle {
            window: blocks::window(layer, usize::MAX)?,
            ..AttentionStyle::INTERLEAVED
        };
        let mixer = blocks::grouped_query(layer, style)?;
        if has_experts {
            blocks::pre_norm_layer(layer, mixer, blocks::experts(layer, true)?)
        } else {
            blocks::pre_norm_layer(layer, mixer, blocks::dense(layer)?)
        }
    })
}
