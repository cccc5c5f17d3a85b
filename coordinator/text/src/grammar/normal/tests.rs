use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};

use crate::constraint::tests::{END, Markers, Run, grammar_request, vocabulary};
use crate::{Enforcement, GrammarError, GrammarRequest, ToolChoice};

fn answering(schema: &Value) -> GrammarRequest<'_> {
    GrammarRequest { schema: Some(schema), ..grammar_request("hermes", &[], &ToolChoice::Auto) }
}

/// The outcome, and the most memory that was asked for.
fn enforce(schema: &Value) -> (Result<Option<Enforcement>, GrammarError>, usize) {
    let max_bytes = AtomicUsize::new(0);
    let allowance = |bytes| {
        max_bytes.fetch_max(bytes, Ordering::Relaxed);
        true
    };
    (answering(schema).enforce(&vocabulary(Markers::Control), &allowance), max_bytes.into_inner())
}

#[track_caller]
fn assert_holds(schema: Value, right: &[&str], wrong: &[&str]) {
    let vocabulary = vocabulary(Markers::Control);
    for text in right.iter().chain(wrong) {
        let mut run = Run::new(&vocabulary, answering(&schema), None);
        let is_taken = run.writes(text) && run.allowed().contains(&END);
        assert_eq!(is_taken, right.contains(text), "{text} under {schema}");
    }
}

#[test]
fn an_unknown_format_and_keywords_that_forbid_nothing_are_annotations() {
    assert_holds(json!({"type": "string", "format": "path"}), &[r#""a/b""#], &["1"]);
    let record = json!({"type": "object", "propertyNames": {"type": "string"}, "required": null,
        "additionalProperties": {"type": "integer"}, "dependentRequired": {}, "if": {"const": 1}});
    assert_holds(record, &[r#"{"a b": 1}"#, "{}"], &[r#"{"a": "b"}"#]);
    let list =
        json!({"type": "array", "uniqueItems": false, "unevaluatedItems": true, "not": false});
    assert_holds(list, &["[1, 1]"], &["1"]);
}

#[test]
fn a_not_of_everything_or_of_a_type_is_enforced() {
    assert_holds(json!({"anyOf": [{"not": {}}, {"type": "string"}]}), &[r#""a""#], &["1"]);
    assert_holds(json!({"not": {"type": "null"}}), &["1.5", "[null]"], &["null"]);
}

#[test]
fn the_names_of_a_records_properties_are_enforced() {
    let record = |names: Value| {
        json!({"type": "object", "propertyNames": names, "additionalProperties": {"const": 1},
            "$defs": {"side": {"enum": ["left", "right"]}}})
    };
    let sides = record(json!({"$ref": "#/$defs/side"}));
    assert_holds(sides, &[r#"{"right": 1}"#], &[r#"{"up": 1}"#, r#"{"left": 2}"#]);
    assert_holds(record(json!({"pattern": "^x"})), &[r#"{"xy": 1}"#], &[r#"{"yx": 1}"#]);
}

#[test]
fn patterns_are_searched_for_and_leading_look_aheads_are_enforced() {
    let string = |pattern: &str| json!({"type": "string", "pattern": pattern});
    assert_holds(string("^a|b$"), &[r#""ax""#, r#""xb""#], &[r#""xa""#, r#""bx""#]);
    assert_holds(string(r"\d/\["), &[r#""a1/[z""#], &[r#""1/""#]);
    assert_holds(string(r"\Aa+\Z"), &[r#""aa""#], &[r#""ab""#]);
    let decimal = string(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$");
    assert_holds(decimal, &[r#""-1.50""#, r#"".5""#], &[r#""""#, r#""-.""#, r#""1a""#]);
    let password = string(r"^(?=.*[A-Z])(?=.*\d).{3,}$");
    assert_holds(password, &[r#""a1B""#], &[r#""a1b""#, r#""aaB""#, r#""1B""#]);
}

#[test]
fn known_formats_are_enforced() {
    let cases = [
        ("date", "2024-02-29", "2100-02-29"),
        ("date", "2023-12-31", "2023-04-31"),
        ("time", "23:59:59.5+01:00", "24:00:00Z"),
        ("date-time", "2000-02-29T00:00:00Z", "2000-02-29"),
        ("duration", "P1Y2MT30M", "PT"),
        ("email", "a.b+c@example.org", "a..b@example.org"),
        ("hostname", "a-b.example", "-a.example"),
        ("ipv4", "192.0.2.255", "192.0.2.256"),
        ("ipv6", "2001:db8::1", "1::2::3"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
        ("uuid4", "123e4567-e89b-42d3-a456-426614174000", "123e4567-e89b-12d3-a456-426614174000"),
        ("uri", "https://me@example.org:80/a%20b?c=d#e", "https://a b"),
    ];
    for (format, right, wrong) in cases {
        let [right, wrong] = [right, wrong].map(|text| json!(text).to_string());
        assert_holds(json!({"type": "string", "format": format}), &[&right], &[&wrong]);
    }
}

#[test]
fn parts_are_merged_in_the_order_of_the_text_even_if_they_contain_themselves() {
    let base = json!({"properties": {"n": {"type": "integer", "minimum": 1}}, "required": ["n"]});
    let own = json!({"n": {"maximum": 3}, "next": {"$ref": "#", "required": ["last"]},
        "last": {"type": "boolean"}});
    let schema = json!({"type": "object", "allOf": [{"$ref": "#/$defs/base"}], "properties": own,
        "additionalProperties": false, "$defs": {"base": base}});
    let right = [r#"{"n": 3, "next": {"n": 1, "last": true}}"#];
    assert_holds(schema, &right, &[r#"{"n": 0}"#, r#"{"n": 4}"#, r#"{"n": 1, "next": {"n": 1}}"#]);
}

#[test]
fn a_one_of_whose_options_a_property_tells_apart_is_enforced_through_references() {
    let pet = |kind: &str| json!({"type": "object", "properties": {"kind": {"const": kind}}, "required": ["kind"]});
    let schema = json!({"oneOf": [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/dog"}],
        "$defs": {"cat": pet("cat"), "dog": pet("dog")}});
    assert_holds(schema, &[r#"{"kind": "dog"}"#], &[r#"{"kind": "cow"}"#]);
}

#[test]
fn crossed_unions_are_held_to_some_of_their_combinations_at_a_small_cost() {
    let crossed = |count: usize| {
        let side = |key: String| json!({"properties": {&key: {"const": 1}}, "required": [key]});
        let union = |n| json!({"anyOf": [side(format!("a{n}")), side(format!("b{n}"))]});
        json!({"type": "object", "allOf": Value::from_iter((0..count).map(union))})
    };
    assert_holds(crossed(2), &[r#"{"b0": 1, "b1": 1}"#], &[r#"{"a0": 1}"#]);
    let (outcome, bytes) = enforce(&crossed(12));
    assert!(outcome.is_ok() && bytes < 16 << 20, "{bytes}");
}

#[test]
fn a_schema_whose_cost_outgrows_its_size_is_refused_before_it_is_compiled() {
    let optional =
        Value::from_iter((0..4000).map(|n| (format!("p{n}"), json!({"type": "string"}))));
    let (outcome, bytes) = enforce(&json!({"properties": optional}));
    assert!(outcome.unwrap_err().problem.contains("500 optional") && bytes < 16 << 20, "{bytes}");

    let twice = |n: usize| {
        let next = json!({"$ref": format!("#/$defs/{}", n + 1)});
        (n.to_string(), json!({"anyOf": [next, next]}))
    };
    let mut doubling = json!({"$ref": "#/$defs/0", "$defs": Value::from_iter((0..60).map(twice))});
    doubling["$defs"]["60"] = false.into();
    assert!(enforce(&doubling).0.unwrap_err().problem.contains("too many `anyOf`"));
}

#[test]
fn an_object_with_the_most_optional_properties_can_be_followed() {
    let optional =
        Value::from_iter((0..500).map(|n| (format!("p{n}"), json!({"type": "integer"}))));
    assert_holds(json!({"properties": optional}), &[r#"{"p0": 1, "p499": 2}"#], &[r#"{"p7": []}"#]);
}

#[test]
fn a_reference_may_be_percent_encoded() {
    let schema = json!({"$ref": "#/$defs/Page%3CItem%3E", "$defs": {"Page<Item>": {"const": 1}}});
    assert_holds(schema, &["1"], &["2"]);
}

#[test]
fn work_stops_when_its_allowance_is_refused() {
    let schema = json!({"type": "object"});
    let outcome =
        answering(&schema).enforce(&vocabulary(Markers::Control), &|bytes| bytes < 100_000);
    assert!(outcome.unwrap_err().problem.contains("no memory"));
}
