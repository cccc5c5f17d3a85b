//! One step's way through the toy model, on one rank.

use std::{collections::BTreeMap, ops::Range};

use covey_cache::{BlockCopy, PAGE_TOKENS};
use covey_device::{ExpertChoice, ExpertHits};
use covey_model::{Rank, Recipients, Span, SpanResult, Token};

use super::model::{
    KV_HEADS, Kv, QUERY_HEADS, TOP_K, combine, first_kv, hash, route, sample, sum_heads,
};

/// A page has room for every head, but a rank writes only its own.
pub type Page = [Kv; PAGE_TOKENS];
pub const EMPTY_PAGE: Page = [[0; KV_HEADS]; PAGE_TOKENS];

#[derive(Default)]
pub struct Pass {
    pub layer: usize,
    pub phase: Phase,
    pub copies: Vec<BlockCopy>,
    pub spans: Vec<PassSpan>,
    pub hidden: Vec<f32>,
    pub gather: Gather,
    pub requested: Vec<u32>,
    pub results: Vec<f32>,
    pub choices: Vec<ExpertChoice>,
    pub hits: ExpertHits,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Phase {
    /// The pass has yet to enter its layer, or the LM head.
    #[default]
    Before,
    /// It has written the layer's KV, and waits for the other ranks' sums.
    Gathering,
    /// It waits for its experts.
    Routed,
    /// It has been through the LM head.
    ReadOut,
}

pub struct PassSpan {
    pub position: usize,
    pub rows: Range<usize>,
    pub pages: Vec<u32>,
}

/// The latest gather of a pass.
#[derive(Default)]
pub struct Gather {
    /// How many gathers the pass has opened.
    pub count: u32,
    pub is_for_first: bool,
    /// This rank's own sum for each row.
    pub part: Vec<u8>,
    /// Each row's sum over the ranks that have been heard.
    sums: Vec<u32>,
    pub awaited: Vec<usize>,
}

impl Gather {
    fn open(&mut self, sums: Vec<u32>, rank: &Rank, recipients: Recipients) {
        self.count += 1;
        self.is_for_first = recipients == Recipients::First;
        self.part = sums.iter().flat_map(|sum| sum.to_le_bytes()).collect();
        self.sums = sums;
        let senders = if self.is_for_first && rank.index() > 0 { 0 } else { rank.count() };
        self.awaited = (0..senders).filter(|&sender| sender != rank.index()).collect();
    }

    /// Adds another rank's sums, and says whether they were awaited and have the right length.
    pub fn receive(&mut self, from: usize, part: &[u8]) -> bool {
        let fits = self.awaited.contains(&from) && part.len() == self.part.len();
        if fits {
            self.awaited.retain(|&sender| sender != from);
            for (sum, &more) in self.sums.iter_mut().zip(part.as_chunks().0) {
                *sum = sum.wrapping_add(u32::from_le_bytes(more));
            }
        }
        fits
    }
}

fn own_query_heads(rank: &Rank) -> Range<usize> {
    rank.shares().cut(rank.index(), QUERY_HEADS.count as usize)
}

impl Pass {
    /// Does the step's copies in one layer, takes every row through the rank's KV heads, and opens
    /// the layer's gather.
    pub fn attend(&mut self, pages: &mut BTreeMap<u32, Page>, rank: &Rank) {
        for copy in &self.copies {
            pages.insert(copy.to, *pages.get(&copy.from).unwrap_or(&EMPTY_PAGE));
        }
        let kv_heads = QUERY_HEADS.held(rank);
        let query_heads = own_query_heads(rank);
        let mut sums = Vec::new();
        for span in &self.spans {
            let page_of = |position: usize| span.pages[position / PAGE_TOKENS];
            let mut kv = match span.position.checked_sub(1) {
                Some(last) => pages.get(&page_of(last)).unwrap_or(&EMPTY_PAGE)[last % PAGE_TOKENS],
                None => first_kv(self.layer),
            };
            for (position, hidden) in (span.position..).zip(&self.hidden[span.rows.clone()]) {
                let page = pages.entry(page_of(position)).or_insert_with(|| EMPTY_PAGE);
                for head in kv_heads.clone() {
                    kv[head] = hash(kv[head], hidden.to_bits());
                    page[position % PAGE_TOKENS][head] = kv[head];
                }
                sums.push(sum_heads(&kv, query_heads.clone()));
            }
        }
        self.gather.open(sums, rank, Recipients::All);
    }

    /// Opens the LM head's gather.
    pub fn begin_head(&mut self, rank: &Rank) {
        let heads = own_query_heads(rank);
        let sum = |hidden: &f32| sum_heads(&[hidden.to_bits(); KV_HEADS], heads.clone());
        self.gather.open(self.hidden.iter().map(sum).collect(), rank, Recipients::First);
    }

    /// Takes a complete gather into the hidden states.
    pub fn close_gather(&mut self) {
        for (hidden, &sum) in self.hidden.iter_mut().zip(&self.gather.sums) {
            *hidden = f32::from_bits(hash(hidden.to_bits(), sum));
        }
    }

    /// Has every row choose its experts, and says whether any did.
    pub fn route(&mut self) -> bool {
        self.requested.clear();
        self.results.clear();
        for (index, span) in (0..).zip(&self.spans) {
            for hidden in &self.hidden[span.rows.clone()] {
                let Some(experts) = route(self.layer, hidden.to_bits()) else { return false };
                self.requested.extend(experts);
                self.choices.extend(experts.map(|expert| ExpertChoice { span: index, expert }));
            }
        }
        self.results.resize(self.requested.len(), 0.0);
        !self.requested.is_empty()
    }

    pub fn run_resident_experts(&mut self) {
        for (slot, (&expert, result)) in self.requested.iter().zip(&mut self.results).enumerate() {
            *result = f32::from_bits(hash(self.hidden[slot / TOP_K].to_bits(), expert));
        }
        self.hits.pinned += self.requested.len() as u64;
    }

    pub fn combine_experts(&mut self) {
        for (hidden, results) in self.hidden.iter_mut().zip(self.results.chunks(TOP_K)) {
            let results = results.iter().map(|result| result.to_bits());
            *hidden = f32::from_bits(combine(hidden.to_bits(), results));
        }
    }
}

/// Samples in the place of each draft, up to the first that differs.
pub fn sample_span(span: &Span<'_>, hidden: &[f32]) -> SpanResult {
    let mut result = SpanResult::default();
    let Some(request) = span.sample() else { return result };
    for (row, hidden) in hidden.iter().enumerate().skip(hidden.len() - 1 - request.num_drafts) {
        let token = Token { id: sample(hidden.to_bits()), ..Token::default() };
        if span.tokens.get(row + 1) != Some(&token.id) {
            result.sampled = Some(token);
            break;
        }
        result.accepted.push(token);
    }
    result
}
