//! Compares tokenizers with their authors' own and with llama.cpp's.

use std::process::Command;

use covey_formats::{GgufFile, Header, TensorSource, Writer, vocabulary::PRE_TOKENIZERS};
use covey_integration::stdout_of;
use covey_text::Tokenizer;
use serde_json::Value;

use crate::support::python;

/// The pre-tokenizers that are newer than the llama.cpp that conda-forge has.
const NEWER: [&str; 8] =
    ["flint", "k2-horizon", "laguna", "minicpm5", "spark2_5", "tekken-num3", "ufakzeka", "zonos3"];

fn encode(header: &Header, text: &str) -> Value {
    Tokenizer::from_metadata(&header.metadata).unwrap().encode_with_control(text).into()
}

#[test]
#[ignore = "needs llama-tokenize, and Python with the makers' packages"]
fn vocabularies_match_their_makers_and_every_pre_tokenizer_matches_llama_cpp() {
    let folder = tempfile::tempdir().unwrap();
    let printed = stdout_of(python("vocabularies.py").arg(folder.path())).unwrap();
    let cases: Vec<Value> = serde_json::from_str(&printed).unwrap();
    assert_eq!(cases.len(), 5);
    for case in &cases {
        let file = GgufFile::open(case["file"].as_str().unwrap()).unwrap();
        assert!(
            encode(file.header(), case["text"].as_str().unwrap()) == case["tokens"],
            "{}",
            case["file"]
        );
    }

    // llama.cpp does not compose characters.
    let text = cases[0]["text"].as_str().unwrap().replace('\u{301}', "");
    let mut header = GgufFile::open(folder.path().join("qwen2.gguf")).unwrap().header().clone();
    let path = folder.path().join("renamed.gguf");
    let differs = |name: &&str| {
        header.metadata.insert("tokenizer.ggml.pre", *name);
        Writer::create(&path, &header).unwrap().finish().unwrap();
        let mut theirs = Command::new("llama-tokenize");
        theirs
            .args(["--ids", "--no-bos", "--no-escape", "--log-disable", "-p", &text, "-m"])
            .arg(&path);
        encode(&header, &text)
            != serde_json::from_str::<Value>(&stdout_of(&mut theirs).unwrap()).unwrap()
    };
    let names = PRE_TOKENIZERS.iter().map(|pre| pre.names[0]).filter(|name| !NEWER.contains(name));
    let differing: Vec<_> = names.filter(differs).collect();
    assert!(differing.is_empty(), "{differing:?}");
}
