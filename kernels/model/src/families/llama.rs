//! Llama 2 and 3, and the many models built like them, such as SmolLM2.

use covey_backend::Pairing;

use super::{Family, blocks, keys, rules};
use crate::spec::{FeedForward, LayerReader, Mixer, Reader, Spec, SpecError};

pub const FAMILY: Family = Family {
    model_type: "llama",
    aliases: &[],
    architecture: "llama",
    tensors: &[rules::ENDS, rules::NORMS, rules::ADJACENT_ROPE, rules::ATTENTION, rules::DENSE],
    settings: keys::llama_like,
    spec,
    defaults: "",
    example: r#""rope_scaling": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1,
        "high_freq_factor": 4, "original_max_position_embeddings": 64}"#,
};

fn spec(file: &Reader) -> Result<Spec, SpecError> {
    file.refuse("expert_count", "Mixtral's experts")?;
    let layer = |layer: LayerReader| {
        let mixer = Mixer::GroupedQuery(blocks::grouped_query(layer, Pairing::Adjacent)?);
        blocks::pre_norm_layer(layer, mixer, FeedForward::Dense(blocks::dense(layer)?))
    };
    file.spec(blocks::embedding(file)?, layer, blocks::head(file)?)
}
