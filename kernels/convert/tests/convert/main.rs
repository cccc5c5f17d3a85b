//! Checkpoints through the converter and the executor, against independent answers.
#![expect(clippy::unwrap_used, reason = "helpers of tests may panic too")]

mod checkpoints;
mod oracles;
mod reference;

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use covey_backend::{KvType, PAGE_TOKENS};
use covey_convert::{Conversion, ConvertError};
use covey_cpu::{Cpu, Isa};
use covey_formats::{BlockType, GgufFile};
use covey_model::{
    Executor, Experts, KvStore, Limits, Output, Passage, Pools, Sampling, Span, Step, Token,
};
use serde::Deserialize;

fn convert(folder: &Path, ty: BlockType, into: &Path) -> Result<PathBuf, ConvertError> {
    let output = into.join(format!("{ty}.gguf"));
    Conversion::plan(folder, ty)?.write(&output, |_, _| ControlFlow::Continue(()))?;
    Ok(output)
}

/// transformers' answers for one text.
#[derive(Deserialize)]
struct Expected {
    prompt: Vec<u32>,
    /// The likeliest tokens after each of the prompt's.
    top_logprobs: Vec<Vec<(u32, f32)>>,
    #[serde(default)]
    greedy: Vec<u32>,
}

impl Expected {
    fn read(path: &Path) -> Self {
        serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
    }

    /// The largest difference at each position, in rising order, and the greedy continuation.
    fn compare(&self, file: &Path, kv_type: KvType) -> (Vec<f32>, Vec<u32>) {
        let mut model = Model::open(file, kv_type, self.prompt.len() + self.greedy.len());
        let mut scores = Vec::new();
        let mut drawn = 0;
        for chunk in self.prompt.chunks(CHUNK) {
            let (more, next) = model.feed(chunk);
            scores.extend(more);
            drawn = next;
        }
        assert_eq!(scores.len(), self.top_logprobs.len());
        let error = |(ours, theirs): (&Token, &Vec<(u32, f32)>)| {
            let errors = theirs.iter().map(|&(id, logprob)| {
                let ours = ours.top.iter().find(|token| token.id == id);
                ours.map_or(f32::INFINITY, |token| (token.logprob - logprob).abs())
            });
            errors.fold(0.0, f32::max)
        };
        let mut errors: Vec<_> = scores.iter().zip(&self.top_logprobs).map(error).collect();
        errors.sort_by(f32::total_cmp);
        let greedy = self.greedy.iter().map(|_| {
            let next = model.feed(&[drawn]).1;
            std::mem::replace(&mut drawn, next)
        });
        (errors, greedy.collect())
    }
}

const CHUNK: usize = 200;

/// A whole model with one sequence.
struct Model {
    executor: Executor<Cpu>,
    kv: KvStore<Cpu>,
    passage: Passage<Cpu>,
    pages: Vec<u32>,
    position: u32,
}

impl Model {
    fn open(file: &Path, kv_type: KvType, context: usize) -> Self {
        let backend = Arc::new(Cpu::new(1, Isa::best()).unwrap());
        let source = Arc::new(GgufFile::open(file).unwrap());
        let limits = Limits { max_rows: CHUNK, context: context as u32, experts: Experts::Inside };
        let passage = Passage::new(&*backend);
        let mut executor = Executor::new(backend, source, limits).unwrap();
        executor.load(0..executor.spec().layers.len(), |_, _| ControlFlow::Continue(())).unwrap();
        let pages = context.div_ceil(PAGE_TOKENS);
        let kv = executor.new_kv(kv_type, Pools { pages, window_pages: 0, slots: 1 }).unwrap();
        Self { executor, kv, passage, pages: (0..pages as u32).collect(), position: 0 }
    }

    /// The likeliest tokens after each of these, and the very likeliest after the last.
    fn feed(&mut self, tokens: &[u32]) -> (Vec<Token>, u32) {
        let sampling = Sampling { top_logprobs: Some(64), ..Sampling::default() };
        let (position, pages, scored) = (self.position, &self.pages, tokens);
        let span =
            Span { position, tokens, pages, scored, draw: true, sampling, ..Span::default() };
        self.position += tokens.len() as u32;
        let step = Step { spans: &[span], ..Step::default() };
        let output = self.executor.run(&mut self.kv, &step, &mut self.passage).unwrap();
        let Output::Tokens(mut results) = output else {
            unreachable!("the last stage gives tokens")
        };
        let result = results.remove(0).unwrap();
        (result.scored, result.drawn.unwrap().id)
    }
}
