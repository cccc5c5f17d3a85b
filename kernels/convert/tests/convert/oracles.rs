//! Checks against transformers and llama.cpp, run as programs.

use std::process::Command;

use covey_formats::TensorSource;

use super::*;

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Runs one of the scripts beside this file, and gives the lines that it prints.
fn transformers(script: &str, into: &Path) -> Vec<String> {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/convert").join(script);
    let printed = run(Command::new("python3").arg("-B").arg(script).arg(into));
    printed.lines().map(str::to_owned).collect()
}

#[test]
#[ignore = "needs python3 with transformers, and llama-quantize"]
fn small_checkpoints_agree_with_transformers_and_open_in_llama_cpp() {
    let scratch = tempfile::tempdir().unwrap();
    let names = transformers("transformers_answers.py", scratch.path());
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

#[test]
#[ignore = "needs python3 with transformers, and llama-quantize"]
fn mtp_heads_agree_with_transformers() {
    let scratch = tempfile::tempdir().unwrap();
    let names = transformers("mtp_answers.py", scratch.path());
    assert_eq!(names.len(), 3);
    for name in names {
        let folder = scratch.path().join(&name);
        let file = convert(&folder, BlockType::F32, &folder).unwrap();
        let Expected { prompt, top_logprobs, .. } = Expected::read(&folder.join("drafts.json"));
        let mut model = Model::on(cpu(), &file, KvType::F32, 2 * prompt.len());
        let drafts = model.draft(&prompt, top_logprobs.len());
        assert_eq!(drafts.len(), top_logprobs.len());
        let worst = drafts.iter().zip(&top_logprobs).map(error).fold(0.0, f32::max);
        println!("{name}: {worst:.5} at worst");
        // The head's KV is f16.
        assert!(worst <= 0.02, "{name}");
        run(Command::new("llama-quantize")
            .args([&file, &folder.join("q.gguf")])
            .args(["Q8_0", "1"]));
    }
}
