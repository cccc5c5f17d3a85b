//! A third kind of device, written against the public traits alone. It has no `Backend`, and nothing
//! in the actors, the coordinator or the planner knows of it.

use std::sync::Arc;

use covey_backend::{KvType, WeightShape};
use covey_cache::{BlockRef, CacheLayout};
use covey_device::{
    Device, DeviceError, DeviceInfo, Finished, Footprint, LayerFootprint, MemoryLimit, MemoryPool,
    ModelRunner, OnProgress, PassId, RunnerError, ShardConfig, Unsupported, Waker,
};
use covey_formats::TensorSource;
use covey_model::{
    LayerTime, LoadError, NoSuchBlock, Output, RunError, Span, SpanResult, Spec, Step, Synthetic,
    Timing, Token, Yield,
    spec::{Layer, Mixer},
};
use covey_proto::{admin::Model, peer::LoadOptions};
use serde_json::json;

use crate::{in_process::InProcessNode, support::ModelFile};

/// Every layer takes this much of the toy's memory, which is more than its whole node has.
const LAYER_BYTES: u64 = 2 << 30;

/// A device whose head always predicts the token after the last one. The synthetic models' tokens are
/// bytes, so it recites the alphabet, which no CPU would do with their random weights.
struct Abacus(DeviceInfo);

impl Abacus {
    fn with_room_for(layers: u64) -> Arc<dyn Device> {
        Arc::new(Self(DeviceInfo {
            kind: "toy",
            name: "Abacus".into(),
            fingerprint: "Abacus, 10 rods".into(),
            pool: MemoryPool::Dedicated,
            limit: Some(MemoryLimit { bytes: layers * LAYER_BYTES + (1 << 30), flag: "--beads" }),
            is_forced: true,
            can_migrate_kv: false,
            is_approximate: true,
            can_be_rank: false,
        }))
    }
}

impl Device for Abacus {
    fn info(&self) -> &DeviceInfo {
        &self.0
    }

    fn supports_layer(&self, layer: &Layer, _: KvType) -> Result<(), Unsupported> {
        if layer.feed_forward.experts().is_some() {
            return Err(Unsupported::RoutedExperts);
        }
        match layer.mixer {
            Mixer::DeltaNet(_) => Err(Unsupported::RecurrentLayers),
            _ => Ok(()),
        }
    }

    fn supports_weight(&self, _: WeightShape) -> Result<(), Unsupported> {
        Ok(())
    }

    fn footprint(&self, spec: &Spec, _: usize) -> Result<Footprint, DeviceError> {
        let layer = LayerFootprint { trunk_bytes: LAYER_BYTES, ..LayerFootprint::default() };
        Ok(Footprint { layers: vec![layer; spec.layers.len()], ..Footprint::default() })
    }

    fn time(&self, spec: &Spec, _: KvType, _: u64) -> Result<Timing, DeviceError> {
        let layer = LayerTime { decode_us: 0.01, prefill_us: 0.01, ..LayerTime::default() };
        Ok(Timing { layers: vec![layer; spec.layers.len()], head_us: 0.01 })
    }

    fn new_runner(&self, _: Waker) -> Box<dyn ModelRunner> {
        Box::<AbacusRunner>::default()
    }
}

/// The runner keeps no weights and no KV.
#[derive(Default)]
struct AbacusRunner {
    /// The values a token that the stage takes from the one before it. The first stage takes none.
    input_width: usize,
    /// The values a token that the stage gives to the next. The last stage has no next.
    output_width: Option<usize>,
    vocabulary_size: u32,
    activations: Vec<f32>,
}

impl AbacusRunner {
    fn answer(&self, span: &Span<'_>) -> SpanResult {
        let mut result = SpanResult::default();
        let Some(sample) = span.token_readout().and_then(|readout| readout.sample.as_ref()) else {
            return result;
        };
        // The span's last tokens may be drafts, and each is accepted if it is what would be sampled.
        for row in span.tokens.len().saturating_sub(sample.num_drafts + 1)..span.tokens.len() {
            let id = (span.tokens[row] + 1) % self.vocabulary_size;
            let token = Token { id, logprob: 0.0, top: Vec::new() };
            if span.tokens.get(row + 1) != Some(&id) {
                result.sampled = Some(token);
                break;
            }
            result.accepted.push(token);
        }
        result
    }
}

impl ModelRunner for AbacusRunner {
    fn can_keep(&self, _: &ShardConfig) -> bool {
        false
    }

    fn unload(&mut self) {}

    fn load(
        &mut self,
        source: Arc<dyn TensorSource>,
        ShardConfig { layers, .. }: &ShardConfig,
        _: &mut OnProgress<'_>,
    ) -> Result<(), RunnerError> {
        let spec = Spec::from_header(source.header()).map_err(LoadError::from)?;
        self.input_width = if layers.start == 0 { 0 } else { spec.width_before(layers.start) };
        self.output_width = (layers.end < spec.layers.len()).then(|| spec.width_before(layers.end));
        self.vocabulary_size = spec.vocabulary_size() as u32;
        Ok(())
    }

    fn open_kv(&mut self, _: KvType, _: &CacheLayout) -> Result<Vec<usize>, RunnerError> {
        Ok(Vec::new())
    }

    fn close_kv(&mut self) {}

    fn warm_up(&mut self, _: usize) -> Result<usize, RunnerError> {
        Ok(1)
    }

    fn cache_layers(&self) -> Vec<usize> {
        Vec::new()
    }

    fn state_heads(&self, _: usize) -> std::ops::Range<usize> {
        0..0
    }

    fn head_bytes(&self, _: usize, _: u32) -> usize {
        0
    }

    fn read_heads(
        &self,
        _: usize,
        _: BlockRef,
        _: std::ops::Range<usize>,
        _: &mut Vec<u8>,
    ) -> Result<(), NoSuchBlock> {
        Err(NoSuchBlock)
    }

    fn write_heads(
        &mut self,
        _: usize,
        _: BlockRef,
        _: std::ops::Range<usize>,
        _: &[u8],
    ) -> Result<(), NoSuchBlock> {
        Err(NoSuchBlock)
    }

    fn begin(&mut self, _: PassId, step: &Step<'_>) -> Result<(), RunnerError> {
        let expected = step.rows() * self.input_width;
        if step.activations.len() != expected {
            return Err(RunError::Activations { found: step.activations.len(), expected }.into());
        }
        Ok(())
    }

    fn resume(&mut self, _: PassId, _: usize) -> Result<Yield, RunnerError> {
        Ok(Yield::Done)
    }

    fn frontier(&self, _: PassId) -> usize {
        usize::MAX
    }

    fn finish(&mut self, _: PassId, step: &Step<'_>) -> Result<Finished<'_>, RunnerError> {
        let output = match self.output_width {
            Some(width) => {
                self.activations.resize(step.rows() * width, 1.0);
                Output::Activations(&self.activations)
            }
            None => Output::Tokens(step.spans.iter().map(|span| Ok(self.answer(span))).collect()),
        };
        Ok(Finished { output, choices: &[], hits: Default::default() })
    }
}

async fn load(node: &InProcessNode, file: &ModelFile) -> Model {
    node.load(file, LoadOptions { context: Some(256), ..LoadOptions::default() }).await
}

/// Describes each stage by its device and its layers.
fn stages(model: &Model) -> Vec<String> {
    let stages = model.stages.iter();
    stages
        .map(|stage| format!("{} {}..{}", stage.device, stage.first_layer, stage.end_layer))
        .collect()
}

async fn continuation(node: &InProcessNode, prompt: &str) -> String {
    let request = json!({"model": "m", "prompt": prompt, "max_tokens": 6, "ignore_eos": true});
    let reply = node.api.post("/v1/completions", &request).await.unwrap();
    reply["choices"][0]["text"].as_str().unwrap().to_owned()
}

#[actix::test]
async fn a_new_kind_of_device_serves_as_many_layers_as_its_own_memory_holds() {
    let file = ModelFile::synthetic(Synthetic::dense());
    for (room, expected) in [(4, &["Abacus 0..4"][..]), (3, &["cpu 0..1", "Abacus 1..4"])] {
        let node = InProcessNode::start(vec![Abacus::with_room_for(room)]).await;
        assert_eq!(stages(&load(&node, &file).await), expected);
        assert_eq!(continuation(&node, "abc").await, "defghi");
    }
}

#[actix::test]
async fn layers_that_a_new_device_lacks_go_to_the_cpu_and_the_plan_says_why() {
    let hybrid =
        Synthetic::every_family().find(|recipe| recipe.family.model_type == "qwen3_5_text");
    // The model has two recurrent layers, and then one of attention.
    let file = ModelFile::synthetic(Synthetic { layers: 3, ..hybrid.unwrap() });
    let node = InProcessNode::start(vec![Abacus::with_room_for(4)]).await;
    let model = load(&node, &file).await;
    assert_eq!(stages(&model), ["cpu 0..2", "Abacus 2..3"]);
    let note = "a/toy has no kernels for recurrent layers, so a CPU runs layers 0-1";
    assert!(model.notes.iter().any(|found| found == note), "{:?}", model.notes);
    assert_eq!(continuation(&node, "pqr").await, "stuvwx");
}

#[actix::test]
async fn a_new_device_that_supports_no_layer_is_left_out_by_its_own_name() {
    let node = InProcessNode::start(vec![Abacus::with_room_for(4)]).await;
    let model = load(&node, &ModelFile::synthetic(Synthetic::moe())).await;
    assert_eq!(stages(&model), ["cpu 0..4"]);
    let [unused] = &model.unused[..] else { panic!("expected one: {:?}", model.unused) };
    assert_eq!(unused.node, "a/toy");
    assert_eq!(unused.reason, "it has no kernels for routed experts");
}
