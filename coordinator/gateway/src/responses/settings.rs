//! The settings that a response repeats.

use covey_proto::peer::Sampling;
use serde_json::{Value, json};

/// Those that the model's defaults have a part in.
pub(super) fn of_sampling(sampling: &Sampling) -> Value {
    // Widened as it is, 0.8 would come back as 0.800000011920929.
    let decimal = |number: f32| number.to_string().parse::<f64>().ok();
    json!({
        "temperature": decimal(sampling.temperature),
        "top_p": decimal(sampling.top_p),
        "presence_penalty": decimal(sampling.presence_penalty),
        "frequency_penalty": decimal(sampling.frequency_penalty),
    })
}
