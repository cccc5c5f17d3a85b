//! The commands that need no running node.

#![cfg(test)]

use std::{
    fs::{self, File},
    process::{Command, Output},
};

use covey_model::Synthetic;
use serde_json::Value;
use tempfile::TempDir;

/// A working folder that holds `model.gguf`.
struct Workdir(TempDir);

impl Workdir {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Synthetic::dense().write(folder.path().join("model.gguf")).unwrap();
        Self(folder)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), content).unwrap();
    }

    fn covey(&self, line: &str, input: &str) -> Output {
        self.write("input", input);
        let mut command = Command::new(env!("CARGO_BIN_EXE_covey"));
        command.args(line.split(' ')).current_dir(self.0.path());
        command.env_remove("COVEY_SECRET").env("COVEY_DATA_DIR", "data").env("COVEY_DEVICE", "cpu");
        command.stdin(File::open(self.0.path().join("input")).unwrap()).output().unwrap()
    }

    fn result(&self, line: &str, input: &str) -> String {
        let output = self.covey(line, input);
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    fn refuses(&self, line: &str, input: &str, naming: &str) {
        let output = self.covey(line, input);
        let message = String::from_utf8(output.stderr).unwrap();
        assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0), "{line}: {message}");
        let last = message.lines().last().unwrap();
        assert!(last.starts_with("error: ") && last.contains(naming), "{line}: {message}");
    }
}

#[test]
fn run_embeds_a_node_and_takes_the_prompt_from_an_argument_or_a_pipe() {
    let workdir = Workdir::new();
    let run = "run model.gguf --seed 1 --max-tokens 20";
    let answer = workdir.result(&format!("{run} Hello"), "");
    assert!(answer.len() > 1);
    assert_eq!(workdir.result(run, "Hello"), answer);
    workdir.refuses(run, " \n", "prompt is empty");
}

#[test]
fn with_no_node_the_plan_is_for_this_machine() {
    let workdir = Workdir::new();
    let plan = workdir.result("plan model.gguf --json --name desk --context 128", "");
    let plan: Value = serde_json::from_str(&plan).unwrap();
    assert_eq!((&plan["name"], &plan["context"]), (&"model".into(), &128.into()));
    assert_eq!(plan["stages"][0]["node"], "desk");
    assert_eq!(plan["stages"][0]["layers"], Value::from([0, 4]));
    assert!(plan["predicted_tokens_per_second"].as_f64().unwrap() > 0.0);
}

#[test]
fn tokenize_and_render_add_nothing() {
    let workdir = Workdir::new();
    assert_eq!(workdir.result("model tokenize model.gguf", "ab<|im_end|>\n"), "[97,98,262,10]\n");
    let request = "\u{feff}{\"messages\": [{\"role\": \"user\", \"content\": \"Hi\"}]}\r\n";
    let prompt = workdir.result("model render model.gguf", request);
    assert_eq!(prompt, "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n");

    workdir.write("own.jinja", "\u{feff}{{ bos_token }}{{ messages[0].content }}{{ eos_token }}");
    let line = "model render model.gguf --chat-template own.jinja --bos [ --eos ]";
    assert_eq!(workdir.result(line, request), "[Hi]");
    workdir.refuses(line, "{", "JSON");
}

#[test]
fn a_damaged_or_foreign_model_gets_one_clear_error_from_each_command() {
    let workdir = Workdir::new();
    let mut model = fs::read(workdir.0.path().join("model.gguf")).unwrap();
    workdir.write("short.gguf", &model[..model.len() - 100]);
    workdir.write("page.gguf", "<!doctype html><title>Sign in to download this file</title>");
    let architecture = model.windows(5).position(|word| word == b"llama").unwrap();
    model[architecture..][..5].copy_from_slice(b"camel");
    workdir.write("camel.gguf", model);
    for command in ["run", "plan", "model inspect"] {
        workdir.refuses(&format!("{command} short.gguf"), "Hi", "short.gguf");
        workdir.refuses(&format!("{command} page.gguf"), "Hi", "not a GGUF");
        workdir.refuses(&format!("{command} camel.gguf"), "Hi", "architecture");
        workdir.refuses(&format!("{command} absent.gguf"), "Hi", "no file");
    }
}

#[test]
fn a_mistyped_file_gets_a_suggestion() {
    let workdir = Workdir::new();
    for command in ["run", "model inspect"] {
        workdir.refuses(&format!("{command} modle.gguf"), "Hi", "Did you mean `model.gguf`?");
    }
}

#[test]
fn a_refused_start_founds_no_cluster() {
    let workdir = Workdir::new();
    workdir.refuses("node join covey1abc", "", "invite");
    workdir.refuses("node join --api 0.0.0.0:0", "", "--api-key");
    workdir.refuses("status", "", "covey node join");
}

#[test]
fn convert_writes_over_nothing_but_a_gguf_file() {
    let workdir = Workdir::new();
    workdir.refuses("model convert . --output model.safetensors", "", ".gguf");
    workdir.refuses("model convert model.gguf --output other.gguf", "", "already a GGUF");
}
