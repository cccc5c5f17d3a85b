//! Fuzzes the rewriting of JSON schemas into grammars and checks.
//!
//! An input is one byte that chooses a tool format, or else a plain JSON answer, and then a schema.
//! Each schema must be enforced or refused, with no panic and within the memory that it is allowed.

#![no_main]

mod seeds;

use std::sync::{Arc, LazyLock};

use covey_model::Synthetic;
use covey_text::{
    GrammarRequest, GrammarVocabulary, Markup, OutputStart, Tokenizer, Tool, ToolChoice,
};
use serde_json::{Value, json};

libfuzzer_sys::fuzz_target!(init: write_seeds(), |bytes: &[u8]| enforce(bytes));

const TOOL_FORMATS: [&str; 4] = ["hermes", "gemma4", "qwen-xml", "deepseek-v3.2"];
const ALLOWED_BYTES: usize = 64 << 20;

static VOCABULARY: LazyLock<GrammarVocabulary> = LazyLock::new(|| {
    let header = Synthetic::dense().header().expect("a seeded model");
    let tokenizer = Tokenizer::from_metadata(&header.metadata).expect("its tokenizer");
    GrammarVocabulary::new(Arc::new(tokenizer))
});

fn write_seeds() {
    let properties = [
        json!({"type": "string", "pattern": "^[a-f]{2,4}(x|y)?$", "maxLength": 9}),
        json!({"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}]}),
        json!({"type": "integer", "minimum": -3, "exclusiveMaximum": 70, "multipleOf": 5}),
        json!({"type": "array", "prefixItems": [{"const": 1}], "items": {"$ref": "#"}, "uniqueItems": true}),
        json!({"oneOf": [{"enum": ["a", 2.5]}, {"not": {"type": "object"}}]}),
        json!({"allOf": [{"required": ["b"]}, {"patternProperties": {"^b": {"type": "boolean"}}}]}),
        json!({"if": {"minProperties": 1}, "then": {"additionalProperties": false}}),
    ];
    seeds::write(properties.iter().flat_map(|property| {
        let schema = json!({"type": "object", "properties": {"a": property}, "required": ["a"]});
        (0..=TOOL_FORMATS.len() as u8)
            .map(move |format| [&[format], schema.to_string().as_bytes()].concat())
    }));
}

fn enforce(bytes: &[u8]) {
    let Some((&format, text)) = bytes.split_first() else { return };
    let Ok(schema) = serde_json::from_slice::<Value>(text) else { return };
    let tool_format = TOOL_FORMATS.get(usize::from(format));
    let request = GrammarRequest {
        schema: Some(&schema),
        tools: &[Tool { name: "f".into(), parameters: schema.clone(), strict: true }],
        tool_choice: if tool_format.is_some() { &ToolChoice::Required } else { &ToolChoice::None },
        single_call: false,
        markup: Markup::named(tool_format.unwrap_or(&""), ""),
        prompt_end: "",
        start: &OutputStart::default(),
    };
    let allowance = |bytes: usize| bytes <= ALLOWED_BYTES;
    if let Ok(Some(enforcement)) = request.enforce(&VOCABULARY, &allowance) {
        for check in enforcement.checks {
            check.verify(r#"{"a": ["b", 1, {"a": null}]}"#).ok();
        }
    }
}
