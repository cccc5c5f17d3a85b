use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use super::*;
use crate::Parsed::{CallArguments, CallEnd, CallName, Text};
use crate::constraint::tests::{END, Markers, Run, grammar_request, vocabulary};
use crate::markup::{samples::CALLS, tests::tool};

const KINDS: [Markers; 3] = [Markers::Control, Markers::UserDefined, Markers::Spelled];

fn with(parameters: Value) -> Tool {
    Tool { parameters, ..tool() }
}

#[test]
fn a_required_call_is_taken_as_its_family_writes_it_and_prose_is_not() {
    let tools = [Tool { name: "ff".into(), ..tool() }, tool()];
    for vocabulary in KINDS.map(vocabulary) {
        for (format, text) in CALLS {
            let mut run =
                Run::new(&vocabulary, grammar_request(format, &tools, &ToolChoice::Required), None);
            assert!(!run.allowed().contains(&END) && !run.writes("Sure"), "{format}");
            assert!(run.writes(text), "{format} stops at {}", run.text());
            assert!(run.allowed().contains(&END), "{format}");
        }
    }
}

#[test]
fn a_strict_tool_leaves_prose_free_and_holds_its_arguments_once_a_call_has_begun() {
    let tools = [tool()];
    for vocabulary in KINDS.map(vocabulary) {
        for (format, call) in CALLS {
            let start =
                || Run::new(&vocabulary, grammar_request(format, &tools, &ToolChoice::Auto), None);
            let lead = if ["llama", "harmony"].contains(&format) { "" } else { "Let me {see}.\n" };
            assert!(start().writes(&format!("{lead}{call}")), "{format}");
            let mut run = start();
            let wrong = call.replace('2', "two").replace("a1Btwo", "a1B2");
            assert!(!run.writes(&format!("{lead}{wrong}")), "{format}");
            assert!(run.text().contains("00731"), "{format} stops at {}", run.text());
            run.assert_resumes();
        }
    }
}

#[test]
fn a_call_that_begins_oddly_is_still_held_and_one_in_a_fence_is_not() {
    let tools = [tool()];
    let vocabulary = vocabulary(Markers::UserDefined);
    let writes = |format, text| {
        Run::new(&vocabulary, grammar_request(format, &tools, &ToolChoice::Auto), None).writes(text)
    };
    assert!(!writes("llama", r#"{"type":"function","name":"f","parameters":{"n""#));
    assert!(!writes("harmony", r#" to=functions.f<|channel|>commentary json<|message|>{"n""#));
    assert!(!writes("qwen-xml", "<function=f>\n<parameter=n>"));
    assert!(writes("llama", r#"{"name": "Ada", "parameters": {"n""#));
    assert!(writes("hermes", "```\n<tool_call>anything"));
}

/// A schema with every kind of value, all of them short, and whether arguments fit it.
fn rich_tool() -> (Tool, fn(&Value) -> bool) {
    let place = json!({"type": "object", "required": ["x"], "additionalProperties": false,
        "properties": {"x": {"type": "integer", "minimum": 3, "maximum": 9}, "on": {"type": "boolean"}}});
    let properties = json!({
        "day": {"type": "string", "format": "date"},
        "pair": {"type": "array", "prefixItems": [{"const": 1}, {"type": "boolean"}], "items": false},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "mode": {"anyOf": [{"enum": ["a", "ab"]}, {"type": "null"}]},
        "note": {"type": "string", "minLength": 1, "maxLength": 4},
        "path": {"type": "array", "items": {"$ref": "#/$defs/place"}, "minItems": 1, "maxItems": 2},
    });
    let fits = |arguments: &Value| {
        let is_place = |place: &Value| (3..=9).contains(&place["x"].as_i64().unwrap());
        let path = arguments["path"].as_array().unwrap();
        let length =
            |key: &str| arguments.get(key).map(|text| text.as_str().unwrap().chars().count());
        let pairs = [json!([]), json!([1]), json!([1, true]), json!([1, false])];
        length("code") == Some(2)
            && length("day").is_none_or(|length| length == 10)
            && arguments.get("pair").is_none_or(|pair| pairs.contains(pair))
            && [json!("a"), json!("ab"), json!(null)].contains(arguments.get("mode").unwrap())
            && length("note").is_none_or(|length| (1..=4).contains(&length))
            && (1..=2).contains(&path.len())
            && path.iter().all(is_place)
    };
    let required = ["code", "mode", "path"];
    (with(json!({"properties": properties, "required": required, "$defs": {"place": place}})), fits)
}

#[test]
fn any_walk_through_a_grammar_parses_to_calls_that_fit_the_schema() {
    let (tool, fits) = rich_tool();
    let tools = [tool];
    let vocabularies = KINDS.map(vocabulary);
    for seed in 0..6 * CALLS.len() {
        let format = CALLS[seed % CALLS.len()].0;
        let mut rng = StdRng::seed_from_u64(seed as u64);
        let grammar_request = GrammarRequest {
            prompt_end: "",
            ..grammar_request(format, &tools, &ToolChoice::Required)
        };
        let markup = Markup { reasoning: None, ..grammar_request.markup };
        let mut run = Run::new(
            &vocabularies[seed / CALLS.len() % 3],
            GrammarRequest { markup, ..grammar_request },
            None,
        );
        loop {
            let allowed = run.allowed();
            if allowed.contains(&END) && rng.random_bool(0.6) {
                break;
            }
            let ends = vocabularies[seed / CALLS.len() % 3].tokenizer().end_tokens();
            let others: Vec<_> =
                allowed.into_iter().filter(|token| !ends.contains(token)).collect();
            let Some(&token) = others.choose(&mut rng) else { break };
            run.push(token);
        }
        run.assert_resumes();
        let parsed = run.parsed();
        assert!(!parsed.is_empty(), "seed {seed}");
        for call in parsed.chunks(3) {
            let [CallName(_), CallArguments(arguments), CallEnd(crate::Ending::Complete)] = call
            else {
                panic!("seed {seed}: {format}: {}: {parsed:?}", run.text())
            };
            assert!(fits(&serde_json::from_str(arguments).unwrap()), "seed {seed}: {arguments}");
        }
    }
}

#[test]
fn a_named_tool_is_called_once_and_required_ones_any_number_of_times() {
    let tools = [tool(), Tool { name: "g".into(), ..tool() }];
    let vocabulary = vocabulary(Markers::Spelled);
    let writes = |call, text: &str| {
        Run::new(&vocabulary, grammar_request("hermes", &tools, &call), None).writes(text)
    };
    let once = CALLS[0].1;
    let twice = format!("{0}\n{0}", CALLS[0].1);
    assert!(writes(ToolChoice::Required, &twice) && writes(ToolChoice::Named("f".into()), once));
    assert!(!writes(ToolChoice::Named("f".into()), &twice));
    assert!(!writes(ToolChoice::Named("g".into()), once));
}

#[test]
fn a_tool_without_listed_parameters_takes_any_or_none() {
    let vocabulary = vocabulary(Markers::Control);
    for (format, text) in CALLS {
        for (parameters, is_taken) in [(json!({"type": "object"}), true), (json!(null), false)] {
            let tools = [with(parameters)];
            let mut run =
                Run::new(&vocabulary, grammar_request(format, &tools, &ToolChoice::Required), None);
            let text = text.replace(r#"string="false""#, r#"string="true""#);
            assert_eq!(run.writes(&text), is_taken, "{format} stops at {}", run.text());
        }
    }
}

#[test]
fn with_a_schema_and_tools_the_output_is_an_answer_or_a_call() {
    let tools = [Tool { strict: false, ..tool() }];
    let vocabulary = vocabulary(Markers::Control);
    let schema = json!({"properties": {"n": {"$ref": "#/$defs/one"}}, "type": "object",
        "additionalProperties": false, "$defs": {"one": {"const": 1}}});
    for (format, call) in [CALLS[0], CALLS[3], CALLS[14]] {
        let grammar_request = GrammarRequest {
            schema: Some(&schema),
            ..grammar_request(format, &tools, &ToolChoice::Auto)
        };
        let [mut calling, mut answering] =
            [(); 2].map(|()| Run::new(&vocabulary, grammar_request, None));
        assert!(calling.writes(call), "{format} stops at {}", calling.text());
        assert!(!answering.writes(r#"{"n": 2"#) && answering.writes("1}"), "{}", answering.text());
        assert_eq!(answering.parsed(), [Text(r#"{"n": 1}"#.into())]);
    }
}

#[test]
fn white_space_is_bounded_whatever_the_schema_asks_of_llguidance() {
    let schema = json!({"type": "object", "x-guidance": {"whitespace_flexible": true}});
    let grammar_request = GrammarRequest {
        schema: Some(&schema),
        ..grammar_request("hermes", &[], &ToolChoice::Auto)
    };
    let writes = |text| Run::new(&vocabulary(Markers::Control), grammar_request, None).writes(text);
    assert!(writes("{\n    \"a\": [1, 2]\n}") && !writes("{\n\n") && !writes("{  "));
}

#[test]
fn what_no_grammar_follows_is_checked_in_the_finished_value() {
    let cases = [
        ("hermes", json!({"type": "array", "uniqueItems": true}), "[1, 2]", "[1, 1]"),
        ("hermes", json!({"contains": {"const": 2}}), "[1, 2]", "[1]"),
        ("hermes", json!({"not": {"const": 1}}), "2", "1"),
        ("hermes", json!({"minimum": 1_u64 << 63}), "9223372036854775808", "9223372036854775807"),
        ("hermes", json!({"if": {"minimum": 5}, "then": {"multipleOf": 5}}), "4", "6"),
        ("hermes", json!({"oneOf": [{"type": "integer"}, {"minimum": 3}]}), "2", "3"),
        ("hermes", json!({"dependentRequired": {"b": ["c"]}}), r#"{"c": 1}"#, r#"{"b": 1}"#),
        ("hermes", json!({"pattern": r"^(\w)(?!\1)"}), r#""ab""#, r#""aa""#),
        ("qwen-xml", json!({"type": ["string", "integer"], "minimum": 1}), "1", "0"),
        ("gemma4", json!({"type": "object", "maxProperties": 0}), "{}", r#"{"b": 1}"#),
    ];
    let vocabulary = vocabulary(Markers::Control);
    for (format, schema, right, wrong) in cases {
        let tools = [tool(), with(json!({"properties": {"a": schema}}))];
        let grammar_request = grammar_request(format, &tools, &ToolChoice::Required);
        let checks = grammar_request.enforce(&vocabulary, &|_| true).unwrap().unwrap().checks;
        let [check] = &checks[..] else { panic!("{schema} has {checks:?}") };
        let fits = |value| check.verify(&format!(r#"{{"a": {value}}}"#)).is_ok();
        assert!(check.tool == Some(1) && fits(right) && !fits(wrong), "{schema}");
    }
}

#[test]
fn what_can_be_neither_enforced_nor_checked_is_refused_by_its_keyword() {
    let link = |n: usize| {
        (n.to_string(), json!({"items": {"$ref": format!("#/$defs/{}", (n + 1) % 5000)}}))
    };
    let chain = json!({"properties": {"a": {"$ref": "#/$defs/0"}},
        "$defs": Value::from_iter((0..5000).map(link))});
    let cases = [
        ("hermes", json!({"type": "string", "pattern": "(a"}), "pattern"),
        ("hermes", json!({"type": "text"}), "type"),
        ("hermes", json!({"$ref": "other.json"}), "$ref"),
        ("hermes", json!({"type": "integer", "minimum": 2, "maximum": 1}), "no value"),
        ("gemma4", json!({"type": "object", "required": ["a:b"]}), "properties"),
    ];
    let vocabulary = vocabulary(Markers::Control);
    let refusal = |format, parameters| {
        let tools = [tool(), with(parameters)];
        grammar_request(format, &tools, &ToolChoice::Required)
            .enforce(&vocabulary, &|_| true)
            .unwrap_err()
    };
    for (format, schema, keyword) in cases {
        let error = refusal(format, json!({"properties": {"a": schema}, "required": ["a"]}));
        assert!(error.tool == Some(1) && error.problem.contains(keyword), "{keyword}: {error:?}");
    }
    assert!(refusal("hermes", chain).problem.contains("over 2048 kinds"));
}

#[test]
fn text_that_a_schema_forces_is_not_looked_through_ahead_of_the_output() {
    let schema = json!({"type": "string", "pattern": "^a{1000000000}$"});
    let grammar_request = GrammarRequest {
        schema: Some(&schema),
        ..grammar_request("hermes", &[], &ToolChoice::Auto)
    };
    assert!(Run::new(&vocabulary(Markers::Control), grammar_request, None).writes("\"aaaa"));
}

#[test]
fn the_longest_chain_of_references_that_is_let_through_compiles() {
    let link = |n: usize| {
        (n.to_string(), json!({"items": {"$ref": format!("#/$defs/{}", (n + 1) % 1360)}}))
    };
    let schema = json!({"$ref": "#/$defs/0", "$defs": Value::from_iter((0..1360).map(link))});
    let grammar_request = GrammarRequest {
        schema: Some(&schema),
        ..grammar_request("hermes", &[], &ToolChoice::Auto)
    };
    assert!(Run::new(&vocabulary(Markers::Control), grammar_request, None).writes("[[1]]"));
}
