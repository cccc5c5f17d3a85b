//! Runs the reference checkpoints, both from llama.cpp's GGUF files and through the converter.

use covey_formats::{Header, TensorSource, Writer, dequantize};

use super::*;

pub fn folder(name: &str) -> PathBuf {
    let root = std::env::var_os("COVEY_REFERENCE").expect("COVEY_REFERENCE names a folder");
    Path::new(&root).join("families").join(name)
}

fn check_file(name: &str, file: &Path) {
    let expected = Expected::read(&folder(name).join("expected.json"));
    let (errors, greedy) = expected.compare(file, KvType::F32);
    let (rounded, _) = expected.compare(file, KvType::F16);
    let worst = errors[errors.len() - 1];
    let worst_rounded = rounded[rounded.len() - 1];
    println!("{name}, {}: {worst:.5} with f32 KV, {worst_rounded:.5} with f16", file.display());
    assert!(worst <= 0.002 && worst_rounded <= 0.02);
    assert_eq!(greedy, expected.greedy);
}

fn check_converted(name: &str) {
    let scratch = tempfile::tempdir().unwrap();
    check_file(name, &convert(&folder(name), BlockType::BF16, scratch.path()).unwrap());
}

macro_rules! families {
    ($($name:ident)*) => {$(
        #[test]
        #[ignore = "needs the reference checkpoints in COVEY_REFERENCE"]
        fn $name() {
            let name = stringify!($name);
            check_file(name, &folder(name).join("model.gguf"));
            check_converted(name);
        }
    )*};
}

families!(llama3 granitemoe mistral mixtral qwen2 qwen3 qwen3_moe olmoe phi3 qwen3_5 qwen3_5_moe);
families!(gpt_oss gpt_oss_untruncated gemma2 gemma3 gemma4 gemma4_moe deepseek_v3 glm4_moe minimax_m2);

#[test]
#[ignore = "needs the reference checkpoints in COVEY_REFERENCE"]
fn the_converter_keeps_mistrals_window() {
    check_converted("mistral_swa");
}

/// MXFP4 weights take int8 activations, so the formulas are checked on a dequantized copy.
#[test]
#[ignore = "needs the reference checkpoints in COVEY_REFERENCE"]
fn gpt_oss_mxfp4() {
    let name = "gpt_oss_mxfp4";
    let scratch = tempfile::tempdir().unwrap();
    let converted = convert(&folder(name), BlockType::BF16, scratch.path()).unwrap();
    for path in [folder(name).join("model.gguf"), converted] {
        let packed = GgufFile::open(&path).unwrap();
        let copy = scratch.path().join("copy.gguf");
        let mut header = packed.header().clone();
        assert!(header.tensors.iter().any(|tensor| tensor.ty == BlockType::Mxfp4));
        for tensor in header.tensors.iter_mut() {
            tensor.ty = BlockType::F32;
        }
        let header = Header::new(header.metadata, header.tensors).unwrap();
        let mut writer = Writer::create(&copy, &header).unwrap();
        for tensor in &packed.header().tensors {
            let mut bytes = vec![0; tensor.bytes() as usize];
            let mut values = vec![0.0; tensor.elements() as usize];
            packed.read(tensor, 0, &mut bytes).unwrap();
            dequantize(tensor.ty, &bytes, &mut values).unwrap();
            writer.write(bytemuck::cast_slice(&values)).unwrap();
        }
        writer.finish().unwrap();
        check_file(name, &copy);
        let (errors, _) =
            Expected::read(&folder(name).join("expected.json")).compare(&path, KvType::F16);
        assert!(errors[errors.len() / 2] <= 0.15);
    }
}

#[test]
#[ignore = "needs the reference checkpoints in COVEY_REFERENCE"]
fn newer_architectures_are_refused_by_name() {
    for name in ["glm_moe_dsa", "deepseek_v4"] {
        let error = Conversion::plan(&folder(name), BlockType::BF16).err().unwrap().to_string();
        assert!(error.contains(&format!("\"{name}\" is not supported")), "{error}");
    }
}
