//! Checks against transformers and llama.cpp, run as programs.

use std::process::Command;

use covey_formats::TensorSource;

use super::*;

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Runs `transformers_answers.py`, and gives the lines that it prints.
fn transformers(into: &Path) -> Vec<String> {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/convert/transformers_answers.py");
    let printed = run(Command::new("python3").arg(script).arg(into));
    printed.lines().map(str::to_owned).collect()
}

#[test]
#[ignore = "needs python3 with transformers, and llama-quantize"]
fn small_checkpoints_agree_with_transformers_and_open_in_llama_cpp() {
    let scratch = tempfile::tempdir().unwrap();
    let names = transformers(scratch.path());
    assert!(!names.is_empty());
    for name in names {
        let folder = scratch.path().join(&name);
        let file = convert(&folder, BlockType::F32, &folder).unwrap();
        let (errors, _) = Expected::read(&folder.join("expected.json")).compare(&file, KvType::F32);
        let worst = errors[errors.len() - 1];
        println!("{name}: {worst:.5} at worst over {} positions", errors.len());
        assert!(worst <= 0.002, "{name}");

        let quantized = folder.join("quantized.gguf");
        run(Command::new("llama-quantize").args([&file, &quantized]).args(["Q4_K_M", "1"]));
        covey_model::Spec::from_header(GgufFile::open(quantized).unwrap().header()).unwrap();
    }
}
