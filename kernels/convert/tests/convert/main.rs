//! Runs checkpoints through the converter and the executor, and compares them with independent
//! answers.
#![expect(clippy::unwrap_used, reason = "helpers of tests may panic too")]

mod checkpoints;
mod gpu;
mod oracles;
mod reference;

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use covey_backend::{Backend, KvType, PAGE_TOKENS};
use covey_convert::{Conversion, ConvertError};
use covey_cpu::{Cpu, Isa};
use covey_formats::{BlockType, GgufFile};
use covey_model::{
    CacheLayout, Executor, ExecutorConfig, ExpertLocation, ForwardPass, KvStore, Output, Readout,
    Sample, Sampling, Span, SpanResult, Step, Token, TokenReadout,
};
use serde::Deserialize;

/// Scores some tokens, and samples the next with its 64 likeliest rivals.
fn sample(scored: &[u32], mtp_drafts: usize) -> Readout<'_> {
    let sampling = Sampling { top_logprobs: Some(64), ..Sampling::default() };
    let sample = Some(Sample { mtp_drafts, ..Sample::default() });
    Readout::Tokens(TokenReadout { sampling, scored, sample })
}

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

    /// Returns the largest difference at each position, in rising order, and the greedy
    /// continuation.
    fn compare(&self, file: &Path, kv_type: KvType) -> (Vec<f32>, Vec<u32>) {
        self.compare_on(cpu(), file, kv_type)
    }

    fn compare_on(&self, backend: impl Backend, file: &Path, ty: KvType) -> (Vec<f32>, Vec<u32>) {
        let mut model = Model::on(backend, file, ty, self.prompt.len() + self.greedy.len());
        let mut scores = Vec::new();
        let mut drawn = 0;
        for chunk in self.prompt.chunks(CHUNK) {
            let (more, next) = model.feed(chunk);
            scores.extend(more);
            drawn = next;
        }
        assert_eq!(scores.len(), self.top_logprobs.len());
        let mut errors: Vec<_> = scores.iter().zip(&self.top_logprobs).map(error).collect();
        errors.sort_by(f32::total_cmp);
        let greedy = self.greedy.iter().map(|_| {
            let next = model.feed(&[drawn]).1;
            std::mem::replace(&mut drawn, next)
        });
        (errors, greedy.collect())
    }
}

/// Returns the largest difference in log-probability among the reference's likeliest tokens.
fn error((ours, theirs): (&Token, &Vec<(u32, f32)>)) -> f32 {
    let errors = theirs.iter().map(|&(id, logprob)| {
        let ours = ours.top.iter().find(|token| token.id == id);
        ours.map_or(f32::INFINITY, |token| (token.logprob - logprob).abs())
    });
    errors.fold(0.0, f32::max)
}

const CHUNK: usize = 200;

/// A whole model with one sequence.
struct Model<B: Backend> {
    executor: Executor<B>,
    kv: KvStore<B>,
    pass: ForwardPass<B>,
    pages: Vec<u32>,
    position: u32,
}

fn cpu() -> Cpu {
    Cpu::new(1, Isa::best()).unwrap()
}

impl<B: Backend> Model<B> {
    fn on(backend: B, file: &Path, kv_type: KvType, context: usize) -> Self {
        let backend = Arc::new(backend);
        let source = Arc::new(GgufFile::open(file).unwrap());
        let limits = ExecutorConfig {
            max_rows: CHUNK,
            context: context as u32,
            experts: ExpertLocation::WithLayer,
            mtp: true,
        };
        let pass = ForwardPass::new(&*backend);
        let mut executor = Executor::new(backend, source, limits).unwrap();
        executor.load(0..executor.spec().layers.len(), |_, _| ControlFlow::Continue(())).unwrap();
        let pages = context.div_ceil(PAGE_TOKENS);
        let kv = executor.new_kv(kv_type, &CacheLayout::simple(pages as u32)).unwrap();
        Self { executor, kv, pass, pages: (0..pages as u32).collect(), position: 0 }
    }

    /// Returns the likeliest tokens after each of these tokens, and the greedy token after the
    /// last.
    fn feed(&mut self, tokens: &[u32]) -> (Vec<Token>, u32) {
        let result = self.run(Span { tokens, readout: sample(tokens, 0), ..Span::default() });
        (result.scored, result.sampled.unwrap().id)
    }

    /// Returns the MTP head's drafts after the greedy token. The prompt goes in two chunks.
    fn draft(&mut self, prompt: &[u32], mtp_drafts: usize) -> Vec<Token> {
        let (first, tokens) = prompt.split_at(prompt.len() - 3);
        self.run(Span { tokens: first, next_token: tokens[0], ..Span::default() });
        self.run(Span { tokens, readout: sample(&[], mtp_drafts), ..Span::default() }).drafts
    }

    fn run(&mut self, span: Span<'_>) -> SpanResult {
        let tables = &self.kv.layout().simple_tables(&self.pages);
        let span = Span { position: self.position, tables, ..span };
        self.position += span.tokens.len() as u32;
        let step = Step { spans: &[span], ..Step::default() };
        let output = self.executor.run(&mut self.kv, &step, &mut self.pass).unwrap();
        let Output::Tokens(mut results) = output else {
            unreachable!("the last stage gives tokens")
        };
        results.remove(0).unwrap()
    }
}
