//! The schemas that real libraries and servers write, and random ones, in every format.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::Arc;

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use serde_json::{Map, Value, json};

use crate::constraint::tests::{END, Markers, Run, grammar_request, vocabulary};
use crate::markup::formats::Body;
use crate::markup::samples::CALLS;
use crate::{GrammarRequest, GrammarVocabulary, Parsed, Tool, ToolChoice};

/// What zod 4.4's `toJSONSchema` and zod-to-json-schema 3.25 wrote for zod's usual types.
const ZOD: &str = include_str!("corpus/zod.json");

const MAX_WALK_TOKENS: usize = 1500;

/// A walk leans towards the characters that end things, so that it ends.
const CLOSERS: &[u8] = b"\"]}\n</";

#[derive(Debug, Default)]
struct Tally {
    enforced: usize,
    checked: usize,
    refused: Vec<String>,
    walks: usize,
    ended_walks: usize,
    /// How many outputs a grammar allowed and the check then rejected.
    violations: usize,
}

impl Tally {
    /// Counts a schema, and holds one random output under its grammar against a validator.
    fn add(
        &mut self,
        name: &str,
        schema: &Value,
        format: &str,
        vocabulary: &Arc<GrammarVocabulary>,
    ) {
        let tools = [Tool { name: "f".into(), parameters: schema.clone(), strict: true }];
        let mut grammar_request = match format {
            "answer" => GrammarRequest {
                schema: Some(schema),
                ..grammar_request(format, &[], &ToolChoice::Auto)
            },
            _ => GrammarRequest {
                single_call: true,
                ..grammar_request(format, &tools, &ToolChoice::Required)
            },
        };
        grammar_request.markup.reasoning = None;
        let checks = match grammar_request.enforce(vocabulary, &|_| true) {
            Ok(enforcement) => enforcement.unwrap().checks,
            Err(error) => return self.refused.push(format!("{name}: {error}")),
        };
        *(if checks.is_empty() { &mut self.enforced } else { &mut self.checked }) += 1;
        self.walks += 1;
        let seed = self.walks as u64;
        let mut run = Run::new(vocabulary, grammar_request, None);
        let closer = match grammar_request.markup.tools.map(|format| &format.body) {
            Some(Body::Tagged(tags)) => tags.value.close.trim_end(),
            _ => "",
        };
        if !walk(&mut run, closer, seed) {
            return;
        }
        self.ended_walks += 1;
        let parsed = run.parsed();
        let json = parsed.iter().find_map(|parsed| match parsed {
            Parsed::CallArguments(json) => Some(json),
            Parsed::Text(json) if grammar_request.schema.is_some() => Some(json),
            _ => None,
        });
        let context = format!("{name}, seed {seed}, {format}: {}", run.text());
        let json = json.unwrap_or_else(|| panic!("{context} gives {parsed:?}"));
        let value = serde_json::from_str(json).unwrap_or_else(|error| panic!("{context}: {error}"));
        let oracle = jsonschema::options()
            .without_content_encoding_support("base64")
            .should_validate_formats(false)
            .build(schema)
            .unwrap();
        let is_let_through = checks.iter().all(|check| check.verify(json).is_ok());
        assert_eq!(is_let_through, oracle.is_valid(&value), "{context} gives {json}");
        self.violations += usize::from(!is_let_through);
    }
}

/// Writes allowed tokens at random, and says whether the output came to its end.
fn walk(run: &mut Run, closer: &str, seed: u64) -> bool {
    let mut rng = StdRng::seed_from_u64(seed);
    for _ in 0..MAX_WALK_TOKENS {
        let allowed = run.allowed();
        if allowed.contains(&END) {
            return true;
        }
        let among = |is_wanted: &dyn Fn(u32) -> bool| -> Vec<u32> {
            allowed.iter().copied().filter(|&token| is_wanted(token)).collect()
        };
        let closers = among(&|token| token > END || CLOSERS.contains(&(token as u8)));
        // An exponent of random digits would pass what a float holds.
        let is_exponent = |token| allowed.len() < 40 && b"eE".contains(&(token as u8));
        let printable = among(&|token| (32..127).contains(&token) && !is_exponent(token));
        let may_close = rng.random_bool(0.3);
        // Text that is not in JSON may have control characters. Its closer would never come by
        // chance.
        if may_close && allowed.contains(&1) && !closer.is_empty() {
            run.writes(closer);
            continue;
        }
        let pools = [if may_close { &closers[..] } else { &[] }, &printable, &allowed];
        run.push(*pools.iter().find_map(|pool| pool.choose(&mut rng)).unwrap());
    }
    false
}

/// Prints the tally of each source of schemas, as an answer and in each tool format.
fn assert_all_work(schemas: &Map<String, Value>) {
    let vocabulary = vocabulary(Markers::Control);
    let mut tallies = BTreeMap::<_, Tally>::new();
    for (name, schema) in schemas {
        let source = name.split([' ', ':']).next().unwrap();
        for format in CALLS.map(|(format, _)| format).into_iter().chain(["answer"]) {
            tallies.entry((source, format)).or_default().add(name, schema, format, &vocabulary);
        }
    }
    for ((source, format), tally) in &tallies {
        println!("{source}, {format}: {tally:?}");
    }
    for tally in tallies.values() {
        assert!(tally.refused.is_empty() && tally.checked < tally.enforced / 3, "{tally:?}");
        assert!(10 * tally.ended_walks >= 8 * tally.walks, "{tally:?}");
    }
}

#[test]
fn zods_usual_forms_work_in_every_format() {
    assert_all_work(&serde_json::from_str(ZOD).unwrap());
}

#[test]
#[ignore = "needs root, and Python with pydantic and the MCP servers"]
fn pydantics_types_and_mcp_servers_tools_work_in_every_format() {
    let script =
        concat!(env!("CARGO_MANIFEST_DIR"), "/../../integration/python/published_schemas.py");
    let output = Command::new("python3").arg(script).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let schemas: Map<String, Value> = serde_json::from_slice(&output.stdout).unwrap();
    assert!(schemas.len() >= 100);
    assert_all_work(&schemas);
}

/// A few keywords of any kind, over so few names and values that they often meet.
fn random_schema(rng: &mut StdRng, depth: u32) -> Value {
    const LEAVES: &str = r##"[
        {"type": "object"}, {"type": "array"}, {"type": "string"}, {"type": ["integer", "null"]},
        {"type": "number"}, {"enum": [1, "a", null, [1], {"a": 1}]}, {"const": "a"}, {"minimum": 2},
        {"exclusiveMaximum": 7}, {"multipleOf": 3}, {"minLength": 2}, {"maxLength": 3},
        {"pattern": "^a|b$"}, {"pattern": "^(?!b)(?=.?a)"}, {"minItems": 1}, {"maxItems": 2},
        {"uniqueItems": true}, {"required": ["a"]}, {"required": ["b"]}, {"minProperties": 1},
        {"maxProperties": 1}, {"additionalProperties": false}, {"unevaluatedProperties": false},
        {"items": false}, {"dependentRequired": {"a": ["b"]}}, {"$ref": "#/$defs/shared"}
    ]"##;
    let leaves: Vec<Map<String, Value>> = serde_json::from_str(LEAVES).unwrap();
    let mut schema = Map::new();
    for _ in 0..rng.random_range(1..4) {
        if depth == 0 || rng.random_bool(0.5) {
            schema.extend(leaves.choose(rng).unwrap().clone());
            continue;
        }
        let [one, other] = [(); 2].map(|()| random_schema(rng, depth - 1));
        let (keyword, value) = match rng.random_range(0..11) {
            0 => ("allOf", json!([one, other])),
            1 => ("anyOf", json!([one, other])),
            2 => ("oneOf", json!([one, other])),
            3 => ("prefixItems", json!([one, other])),
            4 => ("properties", json!({"a": one, "b": other})),
            5 => ("patternProperties", json!({"^a": one})),
            6 => ("additionalProperties", one),
            7 => ("propertyNames", one),
            8 => ("items", one),
            9 => ("not", one),
            _ => ("properties", json!({"b": one})),
        };
        schema.insert(keyword.into(), value);
    }
    schema.into()
}

#[test]
fn under_random_schemas_only_values_that_fit_are_let_through() {
    let vocabulary = vocabulary(Markers::Control);
    let mut tally = Tally::default();
    for seed in 0..400 {
        let value = random_schema(&mut StdRng::seed_from_u64(seed), 2);
        let shared = json!({"type": ["object", "integer"], "properties": {"a": {"const": 1}}});
        let schema = json!({"type": "object", "properties": {"v": value}, "required": ["v"],
            "$defs": {"shared": shared}});
        let format = ["answer", "hermes", "gemma4", "qwen-xml"][seed as usize % 4];
        tally.add(&schema.to_string(), &schema, format, &vocabulary);
    }
    assert!(tally.refused.len() < 40, "{tally:?}");
    assert!(tally.enforced > 100 && tally.checked > 50 && tally.ended_walks > 200, "{tally:?}");
}
