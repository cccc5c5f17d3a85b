//! Tests on checkpoints that are made here: whole, sharded and damaged.

use std::collections::BTreeMap;
use std::fs;

use covey_formats::vocabulary::BYTE_LETTERS;
use covey_formats::{TensorSource, dequantize, quantize};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;

const QUERY: &str = "model.layers.0.self_attn.q_proj.weight";
const DOWN: &str = "model.layers.0.mlp.down_proj.weight";

/// A Llama checkpoint with one layer.
#[derive(Clone)]
struct Checkpoint {
    config: Value,
    tensors: BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>,
}

/// Returns a multiple of a sixteenth, which every float type holds exactly.
fn value(index: usize) -> f32 {
    (index * 37 % 61) as f32 / 16.0 - 2.0
}

impl Checkpoint {
    fn new() -> Self {
        let config = json!({
            "model_type": "llama", "vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 1,
            "num_attention_heads": 2, "intermediate_size": 48, "max_position_embeddings": 128,
            "tie_word_embeddings": true,
        });
        let mut checkpoint = Self { config, tensors: BTreeMap::new() };
        checkpoint.add("model.embed_tokens.weight", &[256, 64]);
        checkpoint.add("model.norm.weight", &[64]);
        let mut add = |parts: &[&str], shape| {
            let name = |part| format!("model.layers.0.{part}.weight");
            for part in parts.iter() {
                checkpoint.add(&name(part), shape);
            }
        };
        add(&["input_layernorm", "post_attention_layernorm"], &[64]);
        add(&["self_attn.q_proj", "self_attn.k_proj"], &[64, 64]);
        add(&["self_attn.v_proj", "self_attn.o_proj"], &[64, 64]);
        add(&["mlp.gate_proj", "mlp.up_proj"], &[48, 64]);
        add(&["mlp.down_proj"], &[64, 48]);
        checkpoint
    }

    fn add(&mut self, name: &str, shape: &[usize]) {
        self.set(name, shape, &Vec::from_iter((0..shape.iter().product()).map(value)));
    }

    fn set(&mut self, name: &str, shape: &[usize], values: &[f32]) {
        let mut bytes = Vec::new();
        quantize(BlockType::BF16, values, &mut bytes).unwrap();
        self.tensors.insert(name.into(), (Dtype::BF16, shape.to_vec(), bytes));
    }

    fn save(&self, shards: usize) -> TempDir {
        let folder = tempfile::tempdir().unwrap();
        let write = |name, json: &Value| fs::write(folder.path().join(name), json.to_string());
        write("config.json", &self.config).unwrap();
        write("generation_config.json", &json!({"temperature": 0.5, "top_k": 20})).unwrap();
        let vocab: BTreeMap<_, _> = BYTE_LETTERS.iter().zip(0..).collect();
        let tokenizer = json!({
            "model": {"type": "BPE", "vocab": vocab, "merges": []},
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "use_regex": true},
            "decoder": {"type": "ByteLevel"},
            "added_tokens": [],
        });
        write("tokenizer.json", &tokenizer).unwrap();
        let mut listed = BTreeMap::new();
        for shard in 0..shards {
            let file = if shards == 1 { "model".into() } else { format!("model-{shard}") };
            let file = file + ".safetensors";
            let tensors = self.tensors.iter().skip(shard).step_by(shards);
            listed.extend(tensors.clone().map(|(name, _)| (name, file.clone())));
            let views = tensors.map(|(name, (dtype, shape, bytes))| {
                (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
            });
            safetensors::serialize_to_file(views, None, &folder.path().join(&file)).unwrap();
        }
        if shards > 1 {
            write("model.safetensors.index.json", &json!({"weight_map": listed})).unwrap();
        }
        folder
    }

    fn converted(&self, ty: BlockType, name: &str) -> (BlockType, Vec<f32>) {
        let folder = self.save(1);
        let file = GgufFile::open(convert(folder.path(), ty, folder.path()).unwrap()).unwrap();
        let info = file.header().tensor(name).unwrap();
        let mut bytes = vec![0; info.bytes() as usize];
        file.read(info, 0, &mut bytes).unwrap();
        let mut values = vec![0.0; info.elements() as usize];
        dequantize(info.ty, &bytes, &mut values).unwrap();
        (info.ty, values)
    }
}

/// Returns the error of a conversion, and checks that it left no file behind.
fn refusal(folder: &TempDir) -> String {
    let into = tempfile::tempdir().unwrap();
    let error = convert(folder.path(), BlockType::F16, into.path()).unwrap_err().to_string();
    assert_eq!(fs::read_dir(into.path()).unwrap().count(), 0);
    error
}

#[test]
fn shards_give_the_same_file_whose_header_is_known_without_them() {
    let [whole, sharded] = [1, 3].map(|shards| Checkpoint::new().save(shards));
    let [first, second] = [&whole, &sharded]
        .map(|folder| convert(folder.path(), BlockType::Q8_0, folder.path()).unwrap());
    assert!(fs::read(&first).unwrap() == fs::read(second).unwrap());

    let names = covey_convert::shard_names(sharded.path()).unwrap();
    assert_eq!(names.len(), 3);
    for name in names.iter() {
        fs::remove_file(sharded.path().join(name)).unwrap();
    }
    let header = Conversion::plan(sharded.path(), BlockType::Q8_0).unwrap().into_header();
    assert!(header == *GgufFile::open(first).unwrap().header());
    assert_eq!(header.metadata.required("general.sampling.temp"), Ok(0.5f32));
    assert!(refusal(&sharded).contains("model-0.safetensors is missing"));
}

#[test]
fn query_rows_alternate_between_the_halves_of_their_head() {
    let (_, values) = Checkpoint::new().converted(BlockType::F16, "blk.0.attn_q.weight");
    for (row, source) in [(0, 0), (1, 16), (2, 1), (31, 31), (33, 48)] {
        assert_eq!(values[row * 64..][..64], Vec::from_iter((source * 64..).take(64).map(value)));
    }
}

#[test]
fn only_matrices_of_whole_blocks_take_four_bits_and_the_head_takes_eight() {
    let type_of = |name| Checkpoint::new().converted(BlockType::Q4_0, name).0;
    assert_eq!(type_of("blk.0.ffn_up.weight"), BlockType::Q4_0);
    assert_eq!(type_of("blk.0.ffn_down.weight"), BlockType::F16);
    assert_eq!(type_of("blk.0.ffn_norm.weight"), BlockType::F32);
    assert_eq!(type_of("token_embd.weight"), BlockType::Q8_0);
}

#[test]
fn fp8_weights_are_multiplied_by_the_scale_of_their_block() {
    let mut checkpoint = Checkpoint::new();
    checkpoint.config["quantization_config"] =
        json!({"quant_method": "fp8", "weight_block_size": [32, 32]});
    let codes = [(0x38, 1.0), (0xc4, -3.0), (0x7e, 448.0), (0x03, 3.0 / 512.0), (0, 0.0)];
    let bytes = (0..64 * 48).map(|index| codes[index % 5].0).collect();
    checkpoint.tensors.insert(DOWN.into(), (Dtype::F8_E4M3, vec![64, 48], bytes));
    let scales = [1.0, 2.0, 0.5, 4.0];
    checkpoint.set(&format!("{DOWN}_scale_inv"), &[2, 2], &scales);
    let expected = (0..64 * 48).map(|i| codes[i % 5].1 * scales[i / 48 / 32 * 2 + i % 48 / 32]);
    let (_, values) = checkpoint.converted(BlockType::F16, "blk.0.ffn_down.weight");
    assert_eq!(values, Vec::from_iter(expected));
}

#[test]
fn an_embedding_checkpoint_keeps_its_pooling_and_its_closing_token() {
    let Checkpoint { mut config, tensors } = Checkpoint::new();
    // The base model had an output matrix of its own, which the embedding model has dropped.
    config["tie_word_embeddings"] = json!(false);
    let tensors =
        tensors.into_iter().map(|(name, tensor)| (name.replacen("model.", "", 1), tensor));
    let folder = Checkpoint { config, tensors: tensors.collect() }.save(1);
    fs::create_dir(folder.path().join("1_Pooling")).unwrap();
    let pooling = json!({"pooling_mode_mean_tokens": false, "pooling_mode_lasttoken": true});
    fs::write(folder.path().join("1_Pooling/config.json"), pooling.to_string()).unwrap();
    let path = folder.path().join("tokenizer.json");
    let mut tokenizer: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    tokenizer["post_processor"] = json!({
        "single": [{"Sequence": {"id": "A"}}, {"SpecialToken": {"id": "end"}}],
        "special_tokens": {"end": {"ids": [7]}},
    });
    fs::write(path, tokenizer.to_string()).unwrap();

    let file = convert(folder.path(), BlockType::F16, folder.path()).unwrap();
    let header = GgufFile::read_header(file).unwrap();
    assert_eq!(header.metadata.required("llama.pooling_type"), Ok(3u32));
    assert_eq!(header.metadata.required("tokenizer.covey.closing_token_id"), Ok(7u32));
}

#[test]
fn a_template_file_wins_unless_it_is_empty_and_every_listed_end_token_counts() {
    let mut checkpoint = Checkpoint::new();
    checkpoint.config["eos_token_id"] = json!(1);
    let folder = checkpoint.save(1);
    let write = |name, text: &str| fs::write(folder.path().join(name), text).unwrap();
    write("generation_config.json", r#"{"eos_token_id": [2, 3]}"#);
    write("tokenizer_config.json", r#"{"chat_template": "old", "eos_token": "a"}"#);
    write("chat_template.jinja", "new");
    let header = Conversion::plan(folder.path(), BlockType::F16).unwrap().into_header();
    assert_eq!(header.metadata.required("tokenizer.chat_template"), Ok("new"));
    assert_eq!(header.metadata.required("tokenizer.covey.end_token_ids"), Ok(vec![1u32, 2, 3, 97]));
    write("chat_template.jinja", "\n");
    assert!(refusal(&folder).contains("chat_template.jinja"));
}

#[test]
fn a_multimodal_checkpoint_gives_its_text_model() {
    let text = Checkpoint::new();
    let config = json!({"model_type": "llava", "text_config": text.config});
    let tensors = text
        .tensors
        .iter()
        .map(|(name, tensor)| (format!("language_model.{name}"), tensor.clone()));
    let mut both = Checkpoint { config, tensors: tensors.collect() };
    both.add("vision_tower.patch.weight", &[4, 4]);
    let name = "blk.0.attn_k.weight";
    assert_eq!(both.converted(BlockType::F16, name), text.converted(BlockType::F16, name));
}

#[test]
fn a_checkpoint_that_is_not_as_its_family_has_it_is_refused_by_name() {
    type Change = fn(&mut Checkpoint);
    let cases: [(Change, &str); 10] = [
        (|model| model.config["model_type"] = json!("mamba"), "\"mamba\" is not supported"),
        (|model| model.config["hidden_act"] = json!("relu"), "hidden_act to \"relu\""),
        (|model| model.config["rope_scaling"] = json!({"type": "dynamic"}), "\"dynamic\""),
        (|model| model.config["quantization_config"] = json!({"quant_method": "awq"}), "\"awq\""),
        (|model| model.config["hidden_size"] = json!(-1), "hidden_size is -1"),
        (
            |model| model.add("model.layers.0.novelty.weight", &[4]),
            "novelty.weight is not supported",
        ),
        (|model| drop(model.tensors.remove(QUERY)), "q_proj.weight is missing"),
        (|model| model.add(DOWN, &[48, 64]), "implies the shape [64, 48]"),
        (|model| model.set(QUERY, &[64, 64], &[1e6; 4096]), "F16 cannot hold"),
        (
            |model| model.set("lm_head.weight", &[256, 64], &[1.0; 256 * 64]),
            "differs from the embedding",
        ),
    ];
    for (change, expected) in cases {
        let mut checkpoint = Checkpoint::new();
        change(&mut checkpoint);
        let message = refusal(&checkpoint.save(1));
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn an_index_reveals_an_unknown_tensor_before_any_shard_is_read() {
    let mut checkpoint = Checkpoint::new();
    checkpoint.add("model.layers.0.novelty.weight", &[4]);
    let error = Conversion::plan(checkpoint.save(2).path(), BlockType::F16).err().unwrap();
    assert!(error.to_string().contains("novelty"));
}

fn planned(folder: &TempDir) -> Result<covey_formats::Header, String> {
    let conversion = Conversion::plan(folder.path(), BlockType::F16);
    conversion.map(Conversion::into_header).map_err(|error| error.to_string())
}

#[test]
fn a_single_file_is_checked_by_the_plan_whether_or_not_it_has_been_fetched() {
    let mut elsewhere = Checkpoint::new();
    let embedding = elsewhere.tensors.remove("model.embed_tokens.weight").unwrap();
    elsewhere.tensors.insert("model.decoder.embed_tokens.weight".into(), embedding);
    let mut misshapen = Checkpoint::new();
    misshapen.add(DOWN, &[48, 64]);
    let cases = [
        (Checkpoint::new(), None),
        (elsewhere, Some("model.embed_tokens.weight is missing")),
        (misshapen, Some("implies the shape")),
    ];
    for (checkpoint, expected) in cases {
        let folder = checkpoint.save(1);
        let local = planned(&folder);
        match (&local, expected) {
            (Err(error), Some(words)) => assert!(error.contains(words) && !error.contains("again")),
            _ => assert!(local.is_ok() && expected.is_none()),
        }
        let path = folder.path().join(covey_convert::SINGLE_SHARD);
        let bytes = fs::read(&path).unwrap();
        fs::remove_file(path).unwrap();
        let start = &bytes[..covey_convert::table_end(&bytes).unwrap() as usize];
        let remote = Conversion::plan_remote(folder.path(), BlockType::F16, start);
        assert!(remote.map(Conversion::into_header).map_err(|error| error.to_string()) == local);
    }
}

#[test]
fn smolvlm_is_refused_by_name_from_its_config_alone() {
    let config = json!({"model_type": "idefics3", "text_config": Checkpoint::new().config});
    let folder = Checkpoint { config, ..Checkpoint::new() }.save(1);
    fs::remove_file(folder.path().join("model.safetensors")).unwrap();
    assert!(planned(&folder).unwrap_err().contains("\"idefics3\" is not supported"));
    let vocabulary = covey_convert::read_vocabulary(folder.path()).unwrap();
    assert_eq!(vocabulary.required("tokenizer.ggml.pre"), Ok("gpt-2"));
}

#[test]
fn a_single_file_wins_over_a_stale_index() {
    let [whole, sharded] = [1, 2].map(|shards| Checkpoint::new().save(shards));
    let expected =
        fs::read(convert(whole.path(), BlockType::F16, sharded.path()).unwrap()).unwrap();
    let index = "model.safetensors.index.json";
    fs::copy(sharded.path().join(index), whole.path().join(index)).unwrap();
    let converted = convert(whole.path(), BlockType::F16, whole.path()).unwrap();
    assert!(fs::read(converted).unwrap() == expected);
}

#[test]
fn pythons_infinity_and_nan_are_read_and_refused_only_where_a_number_is_needed() {
    let checkpoint = Checkpoint::new();
    let folder = checkpoint.save(1);
    let write = |name, text: &str| fs::write(folder.path().join(name), text).unwrap();
    let config_with = |members| checkpoint.config.to_string().replacen('{', members, 1);
    write("config.json", &config_with(r#"{"limits": [0.0, Infinity, -Infinity], "loss": NaN,"#));
    write("generation_config.json", r#"{"max_time": Infinity, "temperature": 0.5}"#);
    write("tokenizer_config.json", r#"{"size": Infinity, "chat_template": "\"NaN\\ Infinity"}"#);
    let metadata = planned(&folder).unwrap().metadata;
    assert_eq!(metadata.required("general.sampling.temp"), Ok(0.5_f32));
    assert_eq!(metadata.required("tokenizer.chat_template"), Ok(r#""NaN\ Infinity"#));
    write("config.json", &config_with(r#"{"rope_theta": NaN,"#));
    assert!(planned(&folder).unwrap_err().contains("rope_theta is"));
}

#[test]
fn numbers_with_a_point_or_in_quotes_give_the_same_header() {
    let mut checkpoint = Checkpoint::new();
    let mut header_with = |layers: Value, generation: Value| {
        checkpoint.config["num_hidden_layers"] = layers;
        let folder = checkpoint.save(1);
        fs::write(folder.path().join("generation_config.json"), generation.to_string()).unwrap();
        planned(&folder).unwrap()
    };
    let plain = header_with(json!(1), json!({"top_p": 0.5, "top_k": 20, "eos_token_id": [2, 3]}));
    let edited = json!({"top_p": "0.5", "top_k": 20.0, "eos_token_id": [2.0, "3"]});
    assert!(header_with(json!(1.0), edited) == plain);
}

#[test]
fn suppressed_tokens_are_kept_as_llama_cpp_reads_them() {
    let folder = Checkpoint::new().save(1);
    let generation = r#"{"suppress_tokens": [7, 255, 256]}"#;
    fs::write(folder.path().join("generation_config.json"), generation).unwrap();
    let metadata = planned(&folder).unwrap().metadata;
    assert_eq!(metadata.get("tokenizer.ggml.suppress_tokens"), Some(&vec![7_i32, 255].into()));
}

#[test]
fn damaged_files_get_a_clear_error() {
    let whole = fs::read(Checkpoint::new().save(1).path().join("model.safetensors")).unwrap();
    let cases: [(&str, &[u8], &str); 7] = [
        ("model.safetensors", &whole[..whole.len() - 1], "and needs"),
        ("model.safetensors", &whole[..100], "and needs"),
        ("model.safetensors", b"", "and needs"),
        ("model.safetensors", &[0xff; 64], "not a safetensors file"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("config.json", b"{", "config.json is not valid JSON"),
        ("model.safetensors.index.json", br#"{"weight_map": {"a": "../b"}}"#, "outside its folder"),
    ];
    for (file, bytes, expected) in cases {
        let folder = Checkpoint::new().save(if file.contains("index") { 2 } else { 1 });
        fs::write(folder.path().join(file), bytes).unwrap();
        let message = refusal(&folder);
        assert!(message.contains(expected), "{message}");
    }
    let folder = tempfile::tempdir().unwrap();
    assert!(refusal(&folder).contains("has no config.json"));
    fs::write(folder.path().join("adapter_config.json"), "{}").unwrap();
    assert!(refusal(&folder).contains("LoRA adapter"));
}

#[test]
fn an_abandoned_conversion_leaves_no_file() {
    let folder = Checkpoint::new().save(1);
    let into = tempfile::tempdir().unwrap();
    let conversion = Conversion::plan(folder.path(), BlockType::F16).unwrap();
    let result = conversion.write(&into.path().join("m.gguf"), |_, _| ControlFlow::Break(()));
    assert!(matches!(result, Err(ConvertError::Abandoned)));
    assert_eq!(fs::read_dir(into.path()).unwrap().count(), 0);
}
