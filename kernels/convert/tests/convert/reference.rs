//! The reference checkpoints, from llama.cpp's GGUF files and through the converter.

use super::*;

fn folder(name: &str) -> PathBuf {
    let root = std::env::var_os("COVEY_REFERENCE").expect("COVEY_REFERENCE names a folder");
    Path::new(&root).join("families").join(name)
}

fn check_file(name: &str, file: &Path) {
    let expected = Expected::read(&folder(name).join("expected.json"));
    let (errors, greedy) = expected.compare(file, KvType::F32);
    let (rounded, _) = expected.compare(file, KvType::F16);
    let (worst, worst_rounded) = (errors[errors.len() - 1], rounded[rounded.len() - 1]);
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

families!(llama3 granitemoe);

#[test]
#[ignore = "needs the reference checkpoints in COVEY_REFERENCE"]
fn newer_architectures_are_refused_by_name() {
    for name in ["glm_moe_dsa", "deepseek_v4"] {
        let error = Conversion::plan(&folder(name), BlockType::BF16).err().unwrap().to_string();
        assert!(error.contains(&format!("\"{name}\" is not supported")), "{error}");
    }
}
