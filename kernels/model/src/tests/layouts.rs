//! Checks files as other converters write them against the same weights in our own layout.

use covey_formats::{BlockType, GgufFile, Header, Metadata, Strings, TensorInfo, Writer};

use super::*;
use crate::families::FAMILIES;

/// A model in F32 that a test rewrites.
#[derive(Clone)]
struct Model {
    metadata: Metadata,
    tensors: Vec<(TensorInfo, Vec<f32>)>,
}

impl Model {
    fn of(model_type: &str) -> Self {
        let family = FAMILIES.iter().find(|family| family.model_type == model_type).unwrap();
        let source = build(&Synthetic { weights: BlockType::F32, ..Synthetic::of(family) });
        let read = |info: &TensorInfo| {
            let mut bytes = vec![0; info.bytes() as usize];
            source.read(info, 0, &mut bytes).unwrap();
            let values = bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes);
            (info.clone(), values.collect())
        };
        let Header { metadata, tensors } = source.header();
        Self { metadata: metadata.clone(), tensors: tensors.iter().map(read).collect() }
    }

    fn add(&mut self, name: &str, dims: &[u64], values: Vec<f32>) {
        self.tensors.push((TensorInfo::new(name, BlockType::F32, dims), values));
    }

    fn take(&mut self, name: &str) -> Vec<f32> {
        let index = self.tensors.iter().position(|(info, _)| info.name == name).unwrap();
        self.tensors.remove(index).1
    }

    fn rename(&mut self, ours: &str, theirs: &str) {
        assert!(self.tensors.iter().any(|(info, _)| info.name.contains(ours)), "{ours}");
        for (info, _) in &mut self.tensors {
            info.name = info.name.replace(ours, theirs);
        }
    }

    fn rename_architecture(&mut self, ours: &str, theirs: &str) {
        for (key, value) in std::mem::take(&mut self.metadata).iter() {
            self.metadata.insert(key.replace(ours, theirs), value.clone());
        }
        self.metadata.insert("general.architecture", theirs);
    }

    fn add_encoders(&mut self) {
        for name in ["v.blk.0.attn_q.weight", "a.conv1d.0.weight", "mm.input_projection.weight"] {
            self.add(name, &[8], vec![1.0; 8]);
        }
    }

    /// Writes the file, and opens it as a node would.
    fn open(&self) -> Arc<dyn TensorSource> {
        let infos = self.tensors.iter().map(|(info, _)| info.clone()).collect();
        let header = Header::new(self.metadata.clone(), infos).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model.gguf");
        let mut writer = Writer::create(&path, &header).unwrap();
        for (info, values) in &self.tensors {
            let mut bytes = Vec::new();
            covey_formats::quantize(info.ty, values, &mut bytes).unwrap();
            writer.write(&bytes).unwrap();
        }
        writer.finish().unwrap();
        Arc::new(GgufFile::open(path).unwrap())
    }

    /// Scores a text, and checks that a tensor group finds its rows in the same layout.
    fn scores(&self) -> Vec<Token> {
        let file = self.open();
        let text = tokens(1, 40);
        let scores = Pipeline::new(&cpu(1), &file, &[1]).score(&text, 40);
        let layers = 0..Spec::from_header(file.header()).unwrap().layers.len();
        let group = group::Group::new(|_| file.clone(), layers, &[1, 2, 2], KvType::F16);
        let sequence = Sequence::new(0, &text);
        let [pages, slots, _] = sequence.tables();
        let tables = [pages, slots, pages, pages];
        assert!(group::run_stages(&mut [group], &[sequence.span(40, &tables)])[0].scored == scores);
        scores
    }

    /// Returns the MTP head's drafts after a short prompt, with their log-probabilities.
    fn drafts(&self) -> Vec<Token> {
        let backend = cpu(1);
        let limits = ExecutorConfig { mtp: true, ..LIMITS };
        let mut executor = Executor::new(backend.clone(), self.open(), limits).unwrap();
        executor.load(0..executor.spec().layers.len(), |_, _| ControlFlow::Continue(())).unwrap();
        let kv = executor.new_kv(KvType::F16, &layout(true)).unwrap();
        let sequence = Sequence::new(0, &tokens(1, 10));
        let tables = sequence.tables();
        let readout = Readout::Tokens(TokenReadout {
            sampling: Sampling { top_logprobs: Some(2), ..Sampling::default() },
            scored: &[],
            sample: Some(Sample { mtp_drafts: 2, ..Sample::default() }),
        });
        let span = Span { readout, ..sequence.span(9, &tables) };
        let mut pipeline = Pipeline(vec![(executor, kv)], ForwardPass::new(&*backend));
        pipeline.run(Step { spans: &[span], ..Step::default() }).unwrap().remove(0).drafts
    }
}

#[test]
fn encoders_in_the_same_file_are_neither_refused_nor_fetched() {
    let ours = Model::of("gemma4_text");
    let mut theirs = ours.clone();
    theirs.add_encoders();
    theirs.rename("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale");
    assert!(theirs.scores() == ours.scores());

    let file = theirs.open();
    let spec = Spec::from_header(file.header()).unwrap();
    let extents = spec.shard_extents(file.header(), 0..spec.layers.len(), None);
    assert!(extents.iter().all(|extent| extent.tensor < ours.tensors.len()));
}

#[test]
fn ollamas_gemma_3_gets_the_keys_that_its_engine_knew() {
    let mut ours = Model::of("gemma3_text");
    ours.metadata.insert("gemma3.context_length", 131_072_u32);
    ours.metadata.insert("gemma3.attention.layer_norm_rms_epsilon", 1e-6_f32);
    ours.metadata.insert("gemma3.rope.freq_base_swa", 500_f32);
    let mut theirs = ours.clone();
    theirs.add_encoders();
    let absent = ["freq_base", "freq_base_swa", "scaling.type", "scaling.factor"];
    for key in absent {
        theirs.metadata.remove(&format!("gemma3.rope.{key}")).unwrap();
    }
    theirs.metadata.remove("gemma3.attention.layer_norm_rms_epsilon");
    theirs.metadata.insert("gemma3.rope.local.freq_base", 500_f32);
    let mut spellings =
        ours.metadata.required::<&Strings>("tokenizer.ggml.tokens").unwrap().clone();
    spellings.push("<image_soft_token>");
    theirs.metadata.insert("tokenizer.ggml.tokens", spellings);
    assert!(theirs.scores() == ours.scores());
}

#[test]
fn ollamas_gpt_oss_runs_with_its_experts_apart_or_interleaved() {
    let ours = Model::of("gpt_oss");
    let mut theirs = ours.clone();
    theirs.rename_architecture("gpt-oss", "gptoss");
    theirs.metadata.remove("gptoss.rope.scaling.type").unwrap();
    theirs.rename("attn_output", "attn_out");
    theirs.rename("attn_sinks.weight", "attn_sinks");
    theirs.rename("post_attention_norm", "ffn_norm");
    assert!(theirs.scores() == ours.scores());
    assert_eq!(theirs.open().header().metadata.required("tokenizer.ggml.pre"), Ok("gpt-4o"));

    for layer in 0..4 {
        for (kind, dims) in [("weight", &[64, 192, 4][..]), ("bias", &[192, 4])] {
            let name = |part| format!("blk.{layer}.ffn_{part}_exps.{kind}");
            let [gate, up] = ["gate", "up"].map(|part| theirs.take(&name(part)));
            let row = gate.len() / (96 * 4);
            let pairs = gate.chunks(row).zip(up.chunks(row));
            let values = pairs.flat_map(|(gate, up)| [gate, up].concat()).collect();
            theirs.add(&name("gate_up"), dims, values);
        }
    }
    assert!(theirs.scores() == ours.scores());
}

#[test]
fn ollamas_glm_flash_is_a_latent_model() {
    let ours = Model::of("glm4_moe_lite");
    let mut theirs = ours.clone();
    theirs.rename_architecture("deepseek2", "glm4moelite");
    for (key, size) in [("key_length", 40), ("value_length", 32), ("value_length_mla", 7_u32)] {
        theirs.metadata.insert(format!("glm4moelite.attention.{key}"), size);
    }
    assert!(theirs.scores() == ours.scores());
}

#[test]
fn ollamas_qwen_3_5_answers_and_drafts_as_ours() {
    let mut ours = Model::of("qwen3_5_text");
    let mut theirs = ours.clone();
    // The gains are rounded to sixteenths, from which 1 can be taken exactly.
    for ((info, own), (_, stored)) in ours.tensors.iter_mut().zip(&mut theirs.tensors) {
        if info.name.starts_with("blk.4.") && info.name.ends_with("norm.weight") {
            for gain in own.iter_mut() {
                *gain = (*gain * 16.0).round() / 16.0;
            }
            *stored = own.iter().map(|gain| gain - 1.0).collect();
        }
    }
    theirs.add_encoders();
    theirs.rename("ssm_dt.bias", "ssm_dt");
    theirs.rename("blk.4.nextn.eh_proj", "mtp.fc");
    theirs.rename("blk.4.nextn.enorm", "mtp.pre_fc_norm_embedding");
    theirs.rename("blk.4.nextn.hnorm", "mtp.pre_fc_norm_hidden");
    theirs.rename("blk.4.nextn.shared_head_norm", "mtp.norm");
    theirs.rename("blk.4.", "mtp.layers.0.");
    theirs.metadata.remove("qwen35.nextn_predict_layers").unwrap();
    theirs.metadata.insert("qwen35.block_count", 4_u32);
    theirs.metadata.insert("qwen35.attention.head_count_kv", vec![0_u32, 0, 2, 0]);
    assert!(theirs.scores() == ours.scores());
    assert_eq!(ours.drafts().len(), 2);
    assert_eq!(theirs.drafts(), ours.drafts());

    for name in ["mtp.norm.weight", "mtp.fc.weight"] {
        theirs.take(name);
        assert!(theirs.scores() == ours.scores() && theirs.drafts().is_empty(), "{name}");
    }
}

#[test]
fn an_early_deepseek_file_with_one_matrix_for_keys_and_values_runs() {
    let ours = Model::of("deepseek_v3");
    let mut early = ours.clone();
    for name in ["key_length", "value_length"] {
        let key = format!("deepseek2.attention.{name}");
        let size = early.metadata.remove(&format!("{key}_mla")).unwrap();
        early.metadata.insert(key, size);
    }
    // Each of the 4 heads has 32 rows of its key and 16 of its value, over a latent of 32.
    for layer in 0..5 {
        let name = |part| format!("blk.{layer}.attn_{part}_b.weight");
        let [keys, values] = ["k", "v"].map(|part| early.take(&name(part)));
        let mut both = Vec::new();
        for (key, value) in keys.chunks(32 * 32).zip(values.chunks(16 * 32)) {
            both.extend((0..32 * 32).map(|index| key[index % 32 * 32 + index / 32]));
            both.extend(value);
        }
        early.add(&name("kv"), &[32, 4 * 48], both);
    }
    assert!(early.scores() == ours.scores());

    for (info, _) in early.tensors.iter_mut().filter(|(info, _)| info.name.contains("kv_b")) {
        info.ty = BlockType::Q8_0;
    }
    let file = early.open();
    let spec = Spec::from_header(file.header()).unwrap();
    let spec::Mixer::Latent(mixer) = &spec.layers[0].mixer else { unreachable!() };
    let mut bytes = vec![0; 6 * mixer.w_uk.shape.row_bytes()];
    mixer.w_uk.nth(2).read(&*file, 3..9, &mut bytes).unwrap();
    let mut values = vec![0.0; 6 * 32];
    covey_formats::dequantize(BlockType::F16, &bytes, &mut values).unwrap();
    let exact = ours.clone().take("blk.0.attn_k_b.weight");
    let mut pairs = values.iter().zip(&exact[(2 * 32 + 3) * 32..]);
    assert!(pairs.all(|(rounded, exact)| (rounded - exact).abs() < 0.005));
}

#[test]
fn yarns_attention_factor_counts_only_where_transformers_would_read_it() {
    let magnitude = |stated: f32, converter: Option<u32>| {
        let mut header = Synthetic::of(&FAMILIES[0]).header().unwrap();
        header.metadata.insert("llama.rope.scaling.type", "yarn");
        header.metadata.insert("llama.rope.scaling.factor", 4_f32);
        header.metadata.insert("llama.rope.scaling.yarn_attn_factor", stated);
        if let Some(version) = converter {
            header.metadata.insert("covey.converter_version", version);
        }
        let spec = Spec::from_header(&header).unwrap();
        let spec::Mixer::GroupedQuery(mixer) = &spec.layers[0].mixer else { unreachable!() };
        mixer.rope.magnitude
    };
    assert!((magnitude(0.878, None) - 1.138_629_4).abs() < 1e-6);
    assert_eq!(magnitude(1.25, None), 1.25);
    assert_eq!(magnitude(0.878, Some(2)), 0.878);
}
