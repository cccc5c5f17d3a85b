//! Rewrites tools for templates that walk their schemas and fail on some. No rewriting loses
//! information.

use serde_json::{Value, json};

use super::turns::text;
use crate::json::dumps::dumps;

/// Gives a tool the fields that templates take for granted.
pub(super) fn complete(tool: &mut Value) {
    let Some(function) = tool["function"].as_object_mut() else { return };
    function.retain(|_, value| !value.is_null());
    function.entry("description").or_insert("".into());
    function.entry("parameters").or_insert(json!({"type": "object", "properties": {}}));
}

/// Rewrites a tool in ever simpler forms, until the template renders it or no simpler one is left.
pub(super) fn fit(tool: &mut Value, is_rendered: impl Fn(&Value) -> bool) {
    let sent = tool["function"]["parameters"].clone();
    if is_rendered(tool) {
        return;
    }
    complete(tool);
    tidy(&mut tool["function"]["parameters"]);
    if is_rendered(tool) {
        return;
    }
    let function = &mut tool["function"];
    let description = text(&function["description"]);
    let description = format!("{description} Its parameters' JSON schema: {}", dumps(&sent));
    function["description"] = description.trim_start().into();
    function["parameters"] = json!({"type": "object", "properties": {}, "required": []});
}

/// Spells a schema in the way that templates expect of one.
fn tidy(schema: &mut Value) {
    if *schema == true {
        *schema = json!({});
    }
    let Value::Object(fields) = schema else { return };
    for (keyword, value) in fields.iter_mut() {
        match (keyword.as_str(), value) {
            ("properties" | "$defs", Value::Object(named)) => named.values_mut().for_each(tidy),
            ("anyOf" | "oneOf" | "allOf", Value::Array(parts)) => parts.iter_mut().for_each(tidy),
            ("items", items) => tidy(items),
            _ => {}
        }
    }
    fields.retain(|keyword, value| !value.is_null() || keyword == "default" || keyword == "const");
    // Templates concatenate the default of an `enum` or a `oneOf` with other text, so it must be a
    // string.
    let is_choice = fields.contains_key("enum") || fields.contains_key("oneOf");
    if let Some(default) = fields.get_mut("default").filter(|value| is_choice && !value.is_string())
    {
        *default = dumps(default).into();
    }
    let types = match fields.get("type") {
        Some(Value::Array(types)) => types.as_slice(),
        other => other.map(std::slice::from_ref).unwrap_or_default(),
    };
    if types.iter().any(|name| name == "null") {
        let union: Value = types.iter().map(|name| json!({"type": name})).collect();
        fields.shift_remove("type");
        fields.entry("anyOf").or_insert(union);
    }
}
