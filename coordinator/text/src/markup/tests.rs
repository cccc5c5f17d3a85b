use std::collections::{BTreeMap, BTreeSet};

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use serde_json::json;

use super::Parsed::{CallArguments, CallEnd, CallName, Reasoning, Text};
use super::samples::CALLS;
use super::typed::{Types, ValueReader};
use super::*;
use crate::json::schema::argument_branches;
use crate::{ChatRequest, ChatTemplate, ZonedDateTime, reference};

pub(crate) fn markup(format: &str) -> Markup {
    let reasoning = REASONING_FORMATS.iter().find(|known| known.name == format);
    Markup {
        tools: TOOL_FORMATS.iter().find(|known| known.name == format),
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
    called(r#"{"id":"00731","n":2}"#, Ending::Complete)
}

fn called(arguments: &str, ending: Ending) -> Vec<Parsed> {
    vec![CallName("f".into()), CallArguments(arguments.into()), CallEnd(ending)]
}

/// The arguments of a text that is exactly one call.
#[track_caller]
fn arguments_of(format: &str, text: &str) -> String {
    match &parse(format, text)[..] {
        [CallName(_), CallArguments(arguments), CallEnd(Ending::Complete)] => arguments.clone(),
        other => panic!("{text}: {other:?}"),
    }
}

#[test]
fn every_format_reads_one_call_or_two_and_sends_arguments_as_they_come() {
    assert_eq!(CALLS.len(), TOOL_FORMATS.len());
    for (format, text) in CALLS {
        assert_eq!(parse(format, text), call(), "{format}");
        let early = &text[..text.find("731").unwrap()];
        let begun = called(r#"{"id":"00"#, Ending::Cut);
        assert_eq!(parser(format).push(early), begun[..2], "{format}");
        assert_eq!(run(parser(format), [early].into_iter(), true), begun, "{format}");
        if format != "harmony" {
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
fn llama_may_put_its_tag_before_a_call() {
    assert_eq!(parse("llama", &format!("<|python_tag|>{}", CALLS[3].1)), call());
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
    let parsed = parse("hermes", &format!("<think>Hm.\n{}\n", CALLS[0].1));
    assert_eq!(parsed, [vec![Reasoning("Hm.".into())], call()].concat());
}

#[test]
fn a_call_in_reasoning_that_closes_later_is_reasoning_in_every_format() {
    for (format, sample) in CALLS.into_iter().filter(|(format, _)| *format != "harmony") {
        let ReasoningFormat { open, close, .. } = markup(format).reasoning.unwrap();
        let broken_off = &sample[..sample.find("731").unwrap()];
        let mention = &sample[..sample.find('>').map_or(1, |end| end + 1)];
        for tentative in [sample, &format!("{sample}\n{sample} But no."), broken_off, mention] {
            let reasoning = format!("I could say {tentative}");
            let parsed = parse(format, &format!("{open}{reasoning}{close}Done."));
            assert_eq!(parsed, [Reasoning(reasoning), Text("Done.".into())], "{format}");
        }
        let parsed = parse(format, &format!("{open}Try {sample}{close}{sample}"));
        assert_eq!(parsed, [vec![Reasoning(format!("Try {sample}"))], call()].concat(), "{format}");
    }
}

#[test]
fn a_call_in_reasoning_that_a_limit_cuts_is_reasoning() {
    let reasoning = format!("{} would be wrong, bec", CALLS[0].1);
    let parsed = run(parser("hermes"), ["<think>", &reasoning].into_iter(), true);
    assert_eq!(parsed, [Reasoning(reasoning)]);
}

#[test]
fn a_call_that_breaks_keeps_invalid_arguments_and_comes_back_as_text() {
    let cases = [
        ("hermes", r#"<tool_call>{"name": "f", "arguments": {"id": "\d+"}}"#, r#"{"id":""#),
        ("hermes", r#"<tool_call>{"name": "f", "arguments": {}</tool_call>"#, "{"),
        ("hermes", r#"<tool_call>{"name": "f", "arguments": {"id": "a"}, "n": 2}"#, r#"{"id":"a""#),
        ("mistral", "[TOOL_CALLS]f[ARGS]{\"n\": two}", r#"{"n":"#),
        ("qwen-xml", "<function=f>\nOr not.", "{"),
        ("glm", "<tool_call>f<arg_key>id</arg_key><arg_value>a", r#"{"id":"a"#),
    ];
    for (format, text, sent) in cases {
        let expected = [called(sent, Ending::Malformed), vec![Text(text.into())]].concat();
        assert_eq!(parse(format, text), expected);
    }
}

#[test]
fn slips_in_json_that_have_one_meaning_are_read_and_nothing_is_rewritten() {
    let long = "-123456789012345678901234567890";
    let cases = [
        ("{\"id\": \"a\r\nb\u{1B}\"}", r#"{"id":"a\r\nb\u001b"}"#),
        (r#"{'id': 'It\'s "None"', 'n': None,}"#, r#"{"id":"It's \"None\"","n":null}"#),
        (r#"{id: "\ud83c\udf50 True", n: [True, 1.50,]}"#, r#"{"id":"🍐 True","n":[true,1.50]}"#),
        (&format!(r#"{{"n": {long}}}"#), &format!(r#"{{"n":{long}}}"#)),
    ];
    for (written, json) in cases {
        let texts = [
            ("hermes", format!(r#"<tool_call>{{"name": "f", "arguments": {written}}}"#)),
            ("hermes", format!(r#"<tool_call>{{"arguments": {written}, "name": "f"}}"#)),
            ("hermes", format!("<tool_call>{}", json!({"name": "f", "arguments": written}))),
            ("mistral", format!("[TOOL_CALLS]f[ARGS]{written}")),
            ("gemma4", format!("<|tool_call>call:f{written}<tool_call|>")),
            ("qwen-xml", format!("<function=f><parameter=x>\n{written}\n</parameter></function>")),
        ];
        for (format, text) in texts {
            let expected = if format == "qwen-xml" { &format!(r#"{{"x":{json}}}"#) } else { json };
            assert_eq!(arguments_of(format, &text), expected);
        }
    }
}

#[test]
fn a_dropped_closing_tag_neither_swallows_the_next_value_nor_loses_the_call() {
    for (format, sample) in CALLS {
        let formats::Body::Tagged(tags) = &markup(format).tools.unwrap().body else { continue };
        let close = tags.value.close.trim();
        let padded = if format == "qwen-xml" { format!("{close}\n") } else { close.into() };
        let (before_last, after_last) = sample.rsplit_once(&padded).unwrap();
        let texts = [
            sample.replacen(&padded, "", 1),
            [before_last, after_last].concat(),
            sample.replace(&padded, ""),
        ];
        for text in texts {
            assert_eq!(parse(format, &text), call(), "{text}");
            assert_eq!(parse(format, &format!("{text}\n{text}")), [call(), call()].concat());
        }
    }
}

#[test]
fn a_tagged_value_may_hold_its_own_markers() {
    let ids = [
        "<parameter name=\"size\">4</parameter>\n<end/>",
        "Write <parameter=n> and then\n</parameter>\nagain",
        "<parameter=other>\n</function>\n</tool_call>\nend\n",
    ];
    for id in ids {
        let text = format!("<function=f>\n<parameter=id>\n{id}\n</parameter>\n</function>");
        assert_eq!(arguments_of("qwen-xml", &text), json!({"id": id}).to_string());
    }
    let twice = "<function=f><parameter=id>\n<parameter=n>\n</parameter><parameter=n>\n1\n</parameter></function>";
    assert!(parse("qwen-xml", twice).contains(&CallEnd(Ending::Malformed)));
}

#[test]
fn a_call_that_a_value_quotes_does_not_end_the_call_around_it() {
    for name in ["qwen-xml", "glm", "minimax", "deepseek-v3.2"] {
        let format = markup(name).tools.unwrap();
        let write = |arguments| {
            format.write(&[formats::ToolCall { name: "f", arguments: &arguments }], &|text| {
                text.to_owned()
            })
        };
        let example = write(json!({"id": "1", "n": 2}));
        for id in [format!("Like this:\n{example}\nDone."), format!("{example}\n{example}.")] {
            let arguments = json!({"id": id, "n": 3});
            assert_eq!(arguments_of(name, &write(arguments.clone())), arguments.to_string());
        }
    }
    // The end of the output shows that an unfinished example had no closing markers of its own.
    let id = "<function=g>\n<parameter=x>\n1";
    let start = format!("<function=f>\n<parameter=id>\n{id}\n</parameter>\n");
    let last = format!("{start}</function>");
    assert_eq!(arguments_of("qwen-xml", &last), json!({"id": id}).to_string());
    let ambiguous = format!("{start}<parameter=n>\n1\n</parameter>\n</function>");
    assert!(parse("qwen-xml", &ambiguous).contains(&CallEnd(Ending::Malformed)));
}

#[test]
fn a_tuple_is_a_list_only_where_no_string_is_allowed() {
    let read = |schema, text: &str| {
        let schema = json!({"properties": {"x": schema}});
        let mut value = ValueReader::new(Types::of(&argument_branches(&schema, "x")), false);
        let mut json = String::new();
        text.chars().for_each(|c| value.push(c, &mut json).unwrap());
        value.finish(true, &mut json).unwrap();
        json
    };
    assert_eq!(read(json!({"type": "array"}), "('a (b)', (1, 2),)"), r#"["a (b)",[1,2]]"#);
    assert_eq!(read(json!({"type": ["array", "string"]}), "(1, 2)"), r#""(1, 2)""#);
    assert_eq!(read(json!({"type": "integer"}), "(1)"), r#""(1)""#);
}

#[test]
fn a_brace_too_many_after_a_call_is_dropped() {
    assert_eq!(parse("hermes", &CALLS[0].1.replace("}}", "}}}")), call());
}

#[test]
fn a_long_value_between_tags_is_sent_as_it_comes_whatever_its_type() {
    let text = format!("<function=f><parameter=n>\n[{}", "'red', ".repeat(50));
    let sent = format!(r#"{{"n":[{}"#, [r#""red""#; 50].join(","));
    assert_eq!(parser("qwen-xml").push(&text)[1], CallArguments(sent));
    let nullable = parser("qwen-xml").push("<function=f><parameter=note>\nNonesuch");
    assert_eq!(nullable[1], CallArguments(r#"{"note":"Nonesuch"#.into()));
}

#[test]
fn stop_strings_end_the_answer_and_neither_reasoning_nor_a_call() {
    let stopping = |stop, text: &str| {
        let mut parser = parser("hermes").with_stops([stop]);
        let mut parsed = [parser.push(text), parser.finish(false)].concat();
        Parsed::join(&mut parsed);
        (parsed, parser.stop_string().is_some())
    };
    let thought = || Reasoning("See: it\nwaits.".into());
    let text = "<think>\nSee: it\nwaits.\n</think>\n\nGo on. See: more\nlines";
    assert_eq!(stopping("See:", text), (vec![thought(), Text("Go on. ".into())], true));
    assert_eq!(stopping("\n", text), (vec![thought(), Text("Go on. See: more".into())], true));
    assert_eq!(stopping("007", CALLS[0].1), (call(), false));
    let text = format!("So 0\n{}", CALLS[0].1);
    assert_eq!(stopping("0\n1", &text), ([vec![Text("So 0".into())], call()].concat(), false));
    assert_eq!(stopping("o 0", &text), (vec![Text("S".into())], true));
}

#[test]
fn a_continued_text_leaves_the_parser_where_it_ends() {
    let go_on = |format, in_reasoning, begun: &str, rest: &str| {
        let parser = OutputParser::new(markup(format), [tool()].into(), in_reasoning);
        run(parser.continuing(begun), [rest].into_iter(), false)
    };
    let text = |text: &str| vec![Text(text.into())];
    assert_eq!(go_on("harmony", false, "One,", " two"), text(" two"));
    assert_eq!(go_on("hermes", false, "Tags: ", "<think>"), text("<think>"));
    assert_eq!(go_on("hermes", false, "```\n", CALLS[0].1), text(CALLS[0].1));
    assert_eq!(go_on("hermes", false, "a <", "b"), text("b"));
    assert_eq!(go_on("llama", false, "{", "\"a\": 1}"), text("\"a\": 1}"));
    let reasoned = [Reasoning(" so.".into()), Text("Yes".into())];
    assert_eq!(go_on("hermes", true, "Hm,", " so.</think>Yes"), reasoned);
    let (begun, rest) = CALLS[0].1.split_at(CALLS[0].1.find("731").unwrap());
    assert_eq!(go_on("hermes", false, begun, rest), call());
}

#[test]
fn an_answer_keeps_the_indentation_of_its_first_line() {
    assert_eq!(parse("hermes", "<think></think>\n\n    pass"), [Text("    pass".into())]);
}

#[test]
fn what_only_looks_like_markup_stays_text_and_loses_nothing() {
    let cases = [
        ("hermes", " Use <tool_call> and <think>, or </think> <tool_c"),
        ("hermes", "<tool_call>\n{\"name\": \"g\", \"arguments\": {\"a\": 1}\n</tool_call>"),
        ("hermes", "<tool_call></tool_call>"),
        ("hermes", r#"<tool_call>{"name": "f", "args": {"n": 2}}</tool_call>"#),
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
}

#[test]
fn backticks_that_are_no_fence_hide_no_call() {
    let leads = [
        "Hello~~~",
        "The file lacks its last ``` line.",
        "It should end with ```",
        "```inline``` code",
        "Run this: ```sh\nls\n```",
        "1. ```sh\n   ls\n   ```",
        "```sh\nls```",
    ];
    for lead in leads {
        let parsed = parse("hermes", &format!("{lead}\n{}", CALLS[0].1));
        assert_eq!(parsed, [vec![Text(lead.into())], call()].concat());
    }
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
        assert_eq!(arguments_of(format, &text), json!({"id": id}).to_string());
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
        ("unlisted", "True Grit", json!("True Grit")),
        ("n", "['red', 'None']", json!(["red", "None"])),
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
        if matches!(parsed, CallName(_) | CallArguments(_) | CallEnd(_)) {
            let start = whole[..=index].iter().rposition(|event| matches!(event, CallName(_)));
            let call = start
                .filter(|start| index < start + 3)
                .and_then(|start| whole.get(start..start + 3));
            let Some([_, CallArguments(arguments), CallEnd(ending)]) = call else {
                panic!("seed {seed}: {whole:?}")
            };
            let is_object =
                serde_json::from_str::<Value>(arguments).is_ok_and(|value| value.is_object());
            assert_eq!(is_object, *ending == Ending::Complete, "seed {seed}: {whole:?}");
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
        let mut parsed = OutputParser::new(markup, request.tools().into(), false).push(turn);
        Parsed::join(&mut parsed);
        let at = parsed.iter().position(|event| *event == CallName("find_trains".into()));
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
    let without_tools: Vec<_> =
        formats.iter().filter(|(_, format)| format.is_none()).map(|(name, _)| name).collect();
    let expected =
        ["HuggingFaceTB-SmolLM3-3B", "google-gemma-2-2b-it", "microsoft-Phi-3.5-mini-instruct"];
    assert_eq!(without_tools, expected);
}

#[test]
#[ignore = "needs COVEY_REFERENCE, and the templates that .ci/install puts in COVEY_TEMPLATES"]
fn calls_in_the_formats_that_the_reference_lacks_are_read_back() {
    let formats: BTreeSet<_> =
        read_back_the_calls_of(reference::more_templates()).into_values().collect();
    assert!(
        formats.is_superset(&["granite", "harmony", "minimax", "mistral-list"].map(Some).into())
    );
}
