//! Checks against other programs' answers: llama.cpp's test vectors and transformers' renderings.

use std::fs;
use std::path::{Path, PathBuf};

use covey_formats::{GgufFile, TensorSource};
use serde_json::Value;

use crate::{ChatRequest, ChatTemplate, Tokenizer, ZonedDateTime};

pub fn folder(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("COVEY_REFERENCE").expect("COVEY_REFERENCE is set")).join(name)
}

fn read(folder_name: &str, file: &str) -> String {
    fs::read_to_string(folder(folder_name).join(file)).unwrap()
}

/// The templates in `COVEY_REFERENCE`, by name.
pub fn templates() -> Vec<(String, ChatTemplate)> {
    templates_in(&folder("templates"))
}

/// The templates in `COVEY_TEMPLATES`, which cover the formats that the reference lacks.
pub fn more_templates() -> Vec<(String, ChatTemplate)> {
    templates_in(std::env::var_os("COVEY_TEMPLATES").expect("COVEY_TEMPLATES is set").as_ref())
}

fn templates_in(folder: &Path) -> Vec<(String, ChatTemplate)> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let load = |path: PathBuf| {
        let name = path.file_name()?.to_str()?.strip_suffix(".jinja")?.to_owned();
        Some((name, ChatTemplate::new(&fs::read_to_string(path).unwrap(), "<s>", "</s>").unwrap()))
    };
    paths.filter_map(load).collect()
}

fn template(name: &str) -> ChatTemplate {
    ChatTemplate::new(&read("templates", &format!("{name}.jinja")), "<s>", "</s>").unwrap()
}

#[test]
#[ignore = "needs COVEY_REFERENCE"]
fn every_vocabulary_gives_llama_cpps_tokens() {
    let paths = fs::read_dir(folder("vocabularies")).unwrap().map(|entry| entry.unwrap().path());
    let paths: Vec<_> = paths.filter(|path| path.extension().unwrap() == "gguf").collect();
    assert!(!paths.is_empty());
    for path in paths {
        let file = GgufFile::open(&path).unwrap();
        let tokenizer = Tokenizer::from_metadata(&file.header().metadata).unwrap();
        let texts = fs::read_to_string(path.with_extension("gguf.inp")).unwrap();
        let answers = fs::read_to_string(path.with_extension("gguf.out")).unwrap();
        let texts: Vec<_> = texts.split_terminator("\n__ggml_vocab_test__\n").collect();
        assert_eq!(texts.len(), answers.lines().count());
        for (text, answer) in texts.into_iter().zip(answers.lines()) {
            let ids: Vec<u32> = answer.split_whitespace().map(|id| id.parse().unwrap()).collect();
            assert_eq!(tokenizer.encode_with_control(text), ids, "{path:?}: {text:?}");
            let spelled = tokenizer.decode(&ids);
            assert!(spelled == text || spelled == format!(" {text}"), "{path:?}: {spelled:?}");
        }
    }
}

#[test]
#[ignore = "needs COVEY_REFERENCE"]
fn every_template_renders_as_in_transformers() {
    let json = |file| serde_json::from_str::<Value>(&read("templates", file)).unwrap();
    let requests = json("requests.json");
    let expected = json("expected.json");
    let expected = expected.as_object().unwrap();
    assert!(!expected.is_empty());
    let mut faults = Vec::new();
    for (name, renderings) in expected {
        for (case, text) in renderings.as_object().unwrap() {
            let request = ChatRequest::from_json(&requests[case]).unwrap();
            match template(name).render(&request, &ZonedDateTime::now()) {
                Ok(rendered) if rendered == *text => {}
                other => faults.push(format!("{name}, {case}:\n{other:?}\nOk({text})")),
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n\n"));
}
