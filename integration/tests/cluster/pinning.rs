//! Granite's own selections, replayed through the tiers and through a plain LRU cache.

use std::{collections::VecDeque, ops::ControlFlow, sync::Arc};

use covey_backend::{Backend, KvType};
use covey_cpu::{Cpu, Isa};
use covey_device::{Tier, Tiers};
use covey_formats::{GgufFile, TensorSource};
use covey_model::{
    CacheLayout, Executor, ExecutorConfig, ExpertLocation, ForwardPass, Output, Readout,
    RoutedRows, Sampling, Span, Step,
};
use covey_text::Tokenizer;

use crate::support::{GRANITE, ModelFile};

/// The prompts alternate between the history and the held-out part.
const PROMPTS: [&str; 12] = [
    "Write a Python function that merges two sorted lists.",
    "Explain why the sky is blue.",
    "Give me a recipe for lentil soup.",
    "Write a SQL query for the ten best customers.",
    "What caused the fall of the Roman Empire?",
    "Write a short story about a lighthouse keeper.",
    "Solve 3x + 7 = 31 step by step.",
    "Plan a three-day trip to Lisbon.",
    "Write an email that asks for a day off.",
    "How does a vaccine work?",
    "Erkläre mir, wie ein Kühlschrank funktioniert.",
    "Compare renting and buying a home.",
];
const ANSWER_TOKENS: usize = 64;

const LAYERS: usize = 24;
const EXPERTS: usize = 32;
const CHOSEN: usize = 8;

/// The experts that each prompt's answer selects, in the order that a stage would ask for them.
fn traces(file: GgufFile) -> Vec<Vec<u32>> {
    let tokenizer = Tokenizer::from_metadata(&file.header().metadata).unwrap();
    let cpu = Arc::new(Cpu::new(2, Isa::best()).unwrap());
    let limits = ExecutorConfig {
        max_rows: 64,
        context: 128,
        experts: ExpertLocation::WithLayer,
        mtp: false,
    };
    let mut executor = Executor::new(Arc::clone(&cpu), Arc::new(file), limits).unwrap();
    executor.load(0..executor.spec().layers.len(), |_, _| ControlFlow::Continue(())).unwrap();
    let mut kv = executor.new_kv(KvType::F16, &CacheLayout::simple(1)).unwrap();
    let tables = &kv.layout().simple_tables(&[0]);
    let mut pass = ForwardPass::new(&*cpu);
    let mut choices = Vec::new();
    let trace = |prompt: &str| {
        let mut tokens = tokenizer.encode_prompt(&format!("Question: {prompt}\nAnswer:"));
        let mut trace = Vec::new();
        let mut position = 0;
        for _ in 0..=ANSWER_TOKENS {
            let sampling = Sampling { temperature: 0.7, ..Sampling::default() };
            let spans = &[Span {
                position,
                tokens: &tokens,
                tables,
                readout: Readout::sample(sampling),
                ..Span::default()
            }];
            let step = Step { spans, ..Step::default() };
            executor.begin(&kv, &step, &mut pass).unwrap();
            let record = |routed: RoutedRows<'_, Cpu>| {
                if position > 0 {
                    cpu.read_routes(routed.routes, &mut choices);
                    let first = (routed.layer * EXPERTS) as u32;
                    trace.extend(choices.iter().map(|choice| first + choice.expert));
                }
            };
            executor.advance(&mut kv, &mut pass, usize::MAX, record).unwrap();
            let Output::Tokens(mut results) = executor.finish(&mut kv, &step, &mut pass).unwrap()
            else {
                unreachable!()
            };
            position += tokens.len() as u32;
            tokens = vec![results.remove(0).unwrap().sampled.unwrap().id];
        }
        trace
    };
    PROMPTS.map(trace).into()
}

fn pinned_hits(history: &[f64], requests: &[&Vec<u32>], room: usize) -> usize {
    let mut tiers = Tiers::new(&[(EXPERTS, 1); LAYERS]);
    let mut hits = 0;
    tiers.assign((0..).zip(history.iter().copied()));
    tiers.resize(room as u64);
    for request in requests {
        tiers.repin();
        for chosen in request.chunks(CHOSEN) {
            let missed: Vec<_> =
                chosen.iter().filter(|&&expert| tiers.claim(expert, 1) == Tier::Disk).collect();
            hits += CHOSEN - missed.len();
            for &expert in missed {
                tiers.admit(expert).unwrap();
            }
            for &expert in chosen {
                tiers.release(expert);
            }
        }
    }
    hits
}

fn lru_hits(requests: &[&Vec<u32>], room: usize) -> usize {
    let mut cache = VecDeque::new();
    let mut hits = 0;
    for &expert in requests.iter().copied().flatten() {
        let place = cache.iter().position(|&held| held == expert);
        hits += usize::from(place.and_then(|place| cache.remove(place)).is_some());
        cache.push_front(expert);
        cache.truncate(room);
    }
    hits
}

#[test]
#[ignore = "needs the hub"]
fn pinning_by_history_beats_plain_lru_on_held_out_prompts() {
    let model = ModelFile::converted(GRANITE, "q8_0");
    let traces = traces(GgufFile::open(&model.path).unwrap());
    let mut history = vec![0.0; LAYERS * EXPERTS];
    for &expert in traces.iter().step_by(2).flatten() {
        history[expert as usize] += 1.0;
    }
    let held_out: Vec<_> = traces.iter().skip(1).step_by(2).collect();
    let selections: usize = held_out.iter().map(|trace| trace.len()).sum();
    let hits = [10, 20, 30, 50, 70].map(|percent| {
        let room = history.len() * percent / 100;
        let hits = [pinned_hits(&history, &held_out, room), lru_hits(&held_out, room)];
        let [pinned, lru] = hits.map(|hits| 100.0 * hits as f64 / selections as f64);
        println!(
            "room for {percent}% of the experts: {pinned:.1}% hits with pins, {lru:.1}% with LRU"
        );
        hits
    });
    assert!(hits.iter().all(|[pinned, lru]| pinned > lru));
}
