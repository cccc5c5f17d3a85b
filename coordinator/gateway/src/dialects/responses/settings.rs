//! The settings that a response repeats.
//!
//! OpenAI's schema and Open Responses' both ask more of a response than of a request, so what a
//! request leaves out is filled in. Each setting is given as it was applied.

use covey_proto::peer::Sampling;
use covey_text::Effort;
use serde_json::{Value, json};

use crate::{dialects::common::conversation::is_hosted, http::fields::Fields};

/// Gives the settings that come from the body, which has already been checked.
pub(super) fn of_request(fields: &Fields, effort: Option<Effort>, limit: Option<u32>) -> Value {
    let given = |name| fields.field(name).value;
    // Open Responses has neither `minimal` nor `max`.
    let effort = effort.map(|effort| match effort {
        Effort::None => "none",
        Effort::Minimal | Effort::Low => "low",
        Effort::Medium => "medium",
        Effort::High => "high",
        Effort::XHigh | Effort::Max => "xhigh",
    });
    json!({
        "instructions": given("instructions"),
        "tools": tools(given("tools")),
        "tool_choice": tool_choice(given("tool_choice")),
        "parallel_tool_calls": given("parallel_tool_calls") != false,
        "text": {"format": format(&given("text")["format"])},
        "reasoning": {"effort": effort, "summary": null},
        "max_output_tokens": limit.filter(|&limit| limit < u32::MAX),
        "metadata": given("metadata").as_object().cloned().unwrap_or_default(),
        "safety_identifier": given("safety_identifier").as_str(),
        "prompt_cache_key": given("prompt_cache_key").as_str(),
        "previous_response_id": null, "max_tool_calls": null, "top_logprobs": 0,
        "truncation": "disabled", "service_tier": "default", "store": false, "background": false,
    })
}

/// Gives the settings that the model's defaults may have filled in.
pub(super) fn of_sampling(sampling: &Sampling) -> Value {
    // Cast straight to f64, 0.8 would come back as 0.800000011920929.
    let decimal = |number: f32| number.to_string().parse::<f64>().ok();
    json!({
        "temperature": decimal(sampling.temperature),
        "top_p": decimal(sampling.top_p),
        "presence_penalty": decimal(sampling.presence_penalty),
        "frequency_penalty": decimal(sampling.frequency_penalty),
    })
}

/// Repeats the tools that the model was offered, which leaves out the hosted ones.
fn tools(given: &Value) -> Value {
    let tool = |tool: &Value| match tool["type"].as_str()? {
        "function" => {
            Some(completed(tool, json!({"description": null, "parameters": null, "strict": false})))
        }
        "custom" => Some(completed(tool, json!({}))),
        "namespace" => {
            let mut namespace = completed(tool, json!({"description": ""}));
            namespace["tools"] = tools(&tool["tools"]);
            Some(namespace)
        }
        _ => None,
    };
    given.as_array().into_iter().flatten().filter_map(tool).collect()
}

fn tool_choice(given: &Value) -> Value {
    match given["type"].as_str() {
        _ if given.is_null() => "auto".into(),
        Some("allowed_tools") if given["mode"] == "none" => "none".into(),
        Some("allowed_tools") => {
            let mut choice = completed(given, json!({"mode": "auto"}));
            let allowed = given["tools"].as_array().into_iter().flatten();
            choice["tools"] = allowed.filter(|tool| !is_hosted(tool)).cloned().collect();
            choice
        }
        _ => given.clone(),
    }
}

fn format(given: &Value) -> Value {
    match given["type"].as_str() {
        Some("json_schema") => {
            completed(given, json!({"name": "answer", "description": "", "strict": false}))
        }
        kind => json!({"type": kind.unwrap_or("text")}),
    }
}

/// Lays an object's fields that are not null over `defaults`.
fn completed(given: &Value, mut defaults: Value) -> Value {
    for (key, value) in given.as_object().into_iter().flatten() {
        if !value.is_null() {
            defaults[key] = value.clone();
        }
    }
    defaults
}
