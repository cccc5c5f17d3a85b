use std::collections::{BTreeMap, BTreeSet};

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use serde_json::json;

use super::Parsed::{CallArguments, CallName, Reasoning, Text};
use super::samples::CALLS;
use super::*;
use crate::{ChatRequest, ChatTemplate, ZonedDateTime, reference};

pub(crate) fn markup(format: &str) -> Markup {
    let reasoning = REASONING_FORMATS.iter().find(|it| it.name == format);
    Markup {
        tools: TOOL_FORMATS.iter().find(|it| it.name == format),
        reasoning: reasoning.or(REASONING_FORMATS.last()),
    }
}

pub(crate) fn tool() -> Tool {
    let properties = json!({
        "id": {"type": "string"},
        "n": {"type": "integer"},
        "note": {"anyOf": [{"$ref": "#/$defs/text"}, {"type": "null"}]},
    });
    let parameters = json!({"type": "object", "properties": properties, "required": ["id", "n"],
        "additionalProperties": false, "$defs": {"text": {"type": "string"}}});
    Tool { name: "f".into(), parameters, strict: true }
}

fn run<'a>(
    mut parser: OutputParser,
    chunks: impl Iterator<Item = &'a str>,
    cut: bool,
) -> Vec<Parsed> {
    let mut all: Vec<_> = chunks.flat_map(|chunk| parser.push(chunk)).collect();
    all.extend(parser.finish(cut));
    Parsed::join(&mut all);
    all
}

fn parser(format: &str) -> OutputParser {
    OutputParser::new(markup(format), [tool()].into(), false)
}

pub(crate) fn parse(format: &str, text: &str) -> Vec<Parsed> {
    run(parser(format), [text].into_iter(), false)
}

fn call() -> Vec<Parsed> {
    vec![CallName("f".into()), CallArguments(r#"{"id":"00731","n":2}"#.into())]
}

#[test]
fn every_format_reads_one_call_or_two_and_names_it_early() {
    assert_eq!(CALLS.len(), TOOL_FORMATS.len());
    for (format, text) in CALLS {
        assert_eq!(parse(format, text), call(), "{format}");
        let early = &text[..text.find("00731").unwrap()];
        assert_eq!(run(parser(format), [early].into_iter(), true), call()[..1], "{format}");
        if !["harmony", "mistral-list"].contains(&format) {
            assert_eq!(
                parse(format, &format!("{text}\n{text}")),
                [call(), call()].concat(),
                "{format}"
            );
        }
    }
}

#[test]
fn granite_may_open_its_calls_in_either_spelling() {
    let text = r#"<tool_call>[{"arguments": {"id": "00731", "n": 2}, "name": "f"}]"#;
    assert_eq!(parse("granite", text), call());
}

#[test]
fn reasoning_comes_apart_from_the_answer() {
    let cases = [
        ("hermes", "\n<think>\nHm.\n</think>\n\nYes. "),
        ("mistral", "[THINK]Hm.[/THINK]Yes. "),
        ("gemma4", "<|channel>thought\nHm.\n<channel|>Yes. "),
        (
            "harmony",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes. ",
        ),
    ];
    let expected = [Reasoning("Hm.".into()), Text("Yes. ".into())];
    for (format, text) in cases {
        assert_eq!(parse(format, text), expected, "{format}");
    }
    let opened = OutputParser::new(markup("hermes"), [].into(), true);
    assert_eq!(run(opened, ["Hm.</think>Yes. "].into_iter(), false), expected);
}

#[test]
fn a_call_inside_unclosed_reasoning_is_a_call() {
    let parsed = parse("hermes", &format!("<think>Hm.\n{}\n</think>", CALLS[0].1));
    assert_eq!(parsed, [vec![Reasoning("Hm.".into())], call()].concat());
}

#[test]
fn what_only_looks_like_markup_stays_text_and_loses_nothing() {
    let cases = [
        ("hermes", " Use <tool_call> and <think>, or </think> <tool_c"),
        ("hermes", "<tool_call>\n{\"name\": \"g\", \"arguments\": {\"a\": 1}\n</tool_call>"),
        ("hermes", "<tool_call></tool_call>"),
        ("qwen-xml", "A tag such as <function=g> opens it."),
        ("llama", r#"{"name": "Ada", "born": 1815}"#),
    ];
    for (format, text) in cases {
        assert_eq!(parse(format, text), [Text(text.into())]);
    }
}

#[test]
fn a_call_is_text_in_any_code_fence_and_a_call_again_after_it() {
    let sample = CALLS[0].1;
    for [open, close] in [["```", "```"], ["~~~xml\n", "~~~~"], ["````md\n```\n", "```\n````"]] {
        let fenced = format!("Like so:\n{open}{sample}\n{close}");
        let parsed = parse("hermes", &format!("{fenced}\n{sample}"));
        assert_eq!(parsed, [vec![Text(fenced)], call()].concat(), "{open}");
    }
    assert_eq!(parse("hermes", &format!("Hello~~~\n{sample}"))[1..], call());
}

#[test]
fn markers_inside_an_argument_are_its_text() {
    let id = "</tool_call> </function> {\"\\\n```";
    let calls = [
        (
            "hermes",
            format!("<tool_call>{}</tool_call>", json!({"arguments": {"id": id}, "name": "f"})),
        ),
        ("qwen-xml", format!("<function=f><parameter=id>\n{id}\n</parameter></function>")),
        ("gemma4", format!("<|tool_call>call:f{{id:<|\"|>{id}<|\"|>}}<tool_call|>")),
    ];
    for (format, text) in calls {
        assert_eq!(parse(format, &text)[1..], [CallArguments(json!({"id": id}).to_string())]);
    }
}

#[test]
fn a_tagged_value_takes_its_type_from_the_schema() {
    let cases = [
        ("id", "12", json!("12")),
        ("id", " true\n", json!(" true\n")),
        ("n", "12", json!(12)),
        ("n", "many", json!("many")),
        ("note", "None", json!(null)),
        ("note", "12", json!("12")),
        ("unlisted", "[True]", json!([true])),
    ];
    for (key, raw, value) in cases {
        let text = format!("<function=f>\n<parameter={key}>\n{raw}\n</parameter>\n</function>");
        assert_eq!(parse("qwen-xml", &text)[1], CallArguments(json!({key: value}).to_string()));
    }
}

/// Joins pieces of real calls at random, and divides the text at random.
fn check_any_split(seed: u64) {
    let mut rng = StdRng::seed_from_u64(seed);
    let (format, sample) = *CALLS.choose(&mut rng).unwrap();
    let reasoning = markup(format).reasoning.unwrap();
    let others = [sample, reasoning.open, reasoning.close, "```", " ", "é", "{", "}", "\"", "\\"];
    let mut text = String::new();
    for _ in 0..rng.random_range(1..10) {
        let [start, end] =
            [(); 2].map(|()| sample.floor_char_boundary(rng.random_range(0..=sample.len())));
        let fragments = [&sample[..end], &sample[start..], &sample[start.min(end)..end]];
        let from: &[&str] = if rng.random() { &others } else { &fragments };
        text += from.choose(&mut rng).unwrap();
    }
    let cut = rng.random();
    let whole = run(parser(format), [text.as_str()].into_iter(), cut);
    let chunks = text.split_inclusive(|_| rng.random_bool(0.3));
    assert_eq!(run(parser(format), chunks, cut), whole, "seed {seed}");
    for (index, parsed) in whole.iter().enumerate() {
        if let CallArguments(arguments) = parsed {
            assert!(matches!(whole[index - 1], CallName(_)), "seed {seed}");
            assert!(serde_json::from_str::<Value>(arguments).unwrap().is_object(), "seed {seed}");
        }
    }
}

#[test]
fn any_split_of_any_text_gives_the_same_events() {
    (0..3000).for_each(check_any_split);
}

/// Has each template write a call, reads that back, and gives each one's format.
fn read_back_the_calls_of(
    templates: Vec<(String, ChatTemplate)>,
) -> BTreeMap<String, Option<&'static str>> {
    let folder = reference::folder("templates");
    let requests = std::fs::read_to_string(folder.join("requests.json")).unwrap();
    let body = serde_json::from_str::<Value>(&requests).unwrap()["tool_result"].take();
    let function = &body["messages"][1]["tool_calls"][0]["function"];
    let arguments: Value = serde_json::from_str(function["arguments"].as_str().unwrap()).unwrap();
    let request = ChatRequest::from_json(&body).unwrap();
    let tokenizer = crate::fixtures::chatml();

    let mut formats = BTreeMap::new();
    for (name, template) in templates {
        let markup = template.markup(true);
        formats.insert(name.clone(), markup.tool_format());
        let Some(format) = markup.tools else { continue };
        let prompt = template.encode(&request, &tokenizer, &ZonedDateTime::now());
        let prompt = tokenizer.decode(&prompt.unwrap_or_else(|error| panic!("{name}: {error}")));
        assert!(prompt.contains("save_note") && prompt.contains("IC 1"), "{name}: {prompt}");
        let turn = prompt.rsplit_once("please.").unwrap().1;
        let turn = if format.is_bare() { &turn[turn.find('{').unwrap()..] } else { turn };
        let turn = if format.is_harmony() { turn.split_once("<|end|>").unwrap().1 } else { turn };
        let parsed = OutputParser::new(markup, request.tools().into(), false).push(turn);
        let at = parsed.iter().position(|it| *it == CallName("find_trains".into()));
        let Some(CallArguments(read)) = at.map(|at| &parsed[at + 1]) else {
            panic!("{name}: {parsed:?}")
        };
        assert_eq!(serde_json::from_str::<Value>(read).unwrap(), arguments, "{name}");
    }
    formats
}

#[test]
#[ignore = "needs COVEY_REFERENCE"]
fn calls_that_a_reference_template_writes_are_read_back() {
    let formats = read_back_the_calls_of(reference::templates());
    let without_tools: Vec<_> = formats.iter().filter(|it| it.1.is_none()).map(|it| it.0).collect();
    let expected =
        ["HuggingFaceTB-SmolLM3-3B", "google-gemma-2-2b-it", "microsoft-Phi-3.5-mini-instruct"];
    assert_eq!(without_tools, expected);
}

#[test]
#[ignore = "needs COVEY_REFERENCE, and the templates that .ci/install puts in COVEY_TEMPLATES"]
fn calls_in_the_formats_that_the_reference_lacks_are_read_back() {
    let formats: BTreeSet<_> =
        read_back_the_calls_of(reference::more_templates()).into_values().collect();
    assert_eq!(formats, ["granite", "harmony", "minimax", "mistral-list"].map(Some).into());
}
