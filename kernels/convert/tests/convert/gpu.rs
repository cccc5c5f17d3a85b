//! Runs the reference checkpoints on a GPU, within the tolerances that hold for a CPU.

use covey_gpu::{Gpu, adapters};

use super::reference::folder;
use super::*;

/// Every family that has only grouped-query attention.
const FAMILIES: &str = "llama3 granitemoe mistral mixtral qwen2 qwen3 qwen3_moe olmoe phi3 gpt_oss \
    gpt_oss_untruncated gemma2 gemma3 gemma4 gemma4_moe glm4_moe minimax_m2";

#[test]
#[ignore = "needs a GPU or lavapipe, and the reference checkpoints in COVEY_REFERENCE"]
fn every_reference_family_of_grouped_query_attention_agrees_with_transformers() {
    let adapter = &adapters()[0];
    let device = adapter.open(adapter.options(256 << 20)).unwrap();
    let compare = |name: &str, ty| {
        let expected = Expected::read(&folder(name).join("expected.json"));
        let (errors, greedy) =
            expected.compare_on(Gpu::new(&device), &folder(name).join("model.gguf"), ty);
        (errors, greedy == expected.greedy)
    };
    for name in FAMILIES.split(' ') {
        let (exact, is_same) = compare(name, KvType::F32);
        let (rounded, _) = compare(name, KvType::F16);
        let [worst, worst_rounded] = [exact, rounded].map(|errors| errors[errors.len() - 1]);
        println!("{name}: {worst:.5} with f32 KV, {worst_rounded:.5} with f16");
        assert!(worst <= 0.002 && worst_rounded <= 0.02 && is_same, "{name}");
    }
    // These weights take int8 activations, which transformers' do not.
    let (errors, _) = compare("gpt_oss_mxfp4", KvType::F16);
    println!("gpt_oss_mxfp4: a median of {:.5}", errors[errors.len() / 2]);
    assert!(errors[errors.len() / 2] <= 0.15);
}
