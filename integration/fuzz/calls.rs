//! Fuzzes the parsers of tool calls and reasoning, in every format.
//!
//! An input is a format, some switches, a chunk size and a model's text, of which any part before
//! a NUL is the prompt's. The chunks must give the events that the whole text gives,
//! and a call's arguments must be an object exactly if it is complete.

#![no_main]

#[path = "../../coordinator/text/src/markup/samples.rs"]
mod samples;
mod seeds;

use covey_text::{Ending, Markup, OutputParser, Parsed, Tool};
use serde_json::{json, value::RawValue};

libfuzzer_sys::fuzz_target!(init: write_seeds(), |bytes: &[u8]| parse(bytes));

const REASONING: [&str; 4] = ["think", "mistral", "gemma4", "harmony"];

fn write_seeds() {
    let leads = [
        "<think>a</think>",
        "[THINK]a[/THINK]```",
        "<|channel>thought\na<channel|>",
        "<|channel|>analysis<|message|>a<|end|><|start|>assistant",
    ];
    seeds::write((0..).zip(samples::CALLS).flat_map(|(format, (_, call))| {
        (0..)
            .zip(leads)
            .map(move |(way, lead)| [&[format, way, 3], lead.as_bytes(), call.as_bytes()].concat())
    }));
}

fn parse(bytes: &[u8]) {
    let Some((&[format, switches, size], text)) = bytes.split_first_chunk() else { return };
    let Some((format, _)) = samples::CALLS.get(usize::from(format)) else { return };
    let markup = Markup::named(format, REASONING[usize::from(switches & 3)]);
    let properties =
        json!({"id": {"type": "string"}, "n": {"type": ["integer", "null"]}, "x": {"$ref": "#"}});
    let tool =
        Tool { name: "f".into(), parameters: json!({"properties": properties}), strict: false };
    let text = String::from_utf8_lossy(text);
    let (continued, text) = text.split_once('\0').unwrap_or(("", &text));
    let parser = OutputParser::new(markup, [tool].into(), switches & 4 != 0)
        .continuing(continued)
        .with_stops((switches & 16 != 0).then_some("a\n"));
    let chars: Vec<char> = text.chars().collect();
    let [whole, split] = [usize::MAX, usize::from(size) + 1].map(|size| {
        let mut parser = parser.clone();
        let mut all: Vec<_> =
            chars.chunks(size).flat_map(|chunk| parser.push(&String::from_iter(chunk))).collect();
        all.extend(parser.finish(switches & 8 != 0));
        Parsed::join(&mut all);
        all
    });
    assert_eq!(whole, split);
    for (index, parsed) in whole.iter().enumerate() {
        if let Parsed::CallArguments(arguments) = parsed {
            assert!(matches!(whole[index - 1], Parsed::CallName(_)));
            let Parsed::CallEnd(ending) = whole[index + 1] else { panic!("a call has no end") };
            let is_valid = serde_json::from_str::<&RawValue>(arguments).is_ok();
            assert!(arguments.starts_with('{') && is_valid == (ending == Ending::Complete));
        }
    }
}
