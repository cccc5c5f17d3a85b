//! A stand-in for a stage worker, around the real epoch check.
//!
//! A token's KV in a layer is a hash of the token and the KV before it, and the next token is a hash
//! of every layer's. One stale, missing or misplaced entry therefore changes the rest of an answer.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use covey_actors::{Assignment, Assignments, Change, kv_wire};
use covey_model::BlockTable;
use covey_proto::{
    Body, Epoch, Failure, NodeId, PAGE_TOKENS, PipelineId,
    peer::{
        Assign, DeviceProfile, HeadCost, LayerCost, LayerProfile, ModelProfile, ProfileReply,
        ProfileRequest, Span, SpanResult, StageReport, Step, StepResult, Token,
        profile_reply::Outcome, stage_report,
    },
};

pub const DIGEST: &[u8] = b"digest";
pub const VOCABULARY: u32 = 1000;
/// Answers use few tokens, so that they repeat themselves and are drafted.
const ANSWER_TOKENS: u32 = 4;
const LAYERS: usize = 8;
const LAYER_BYTES: u64 = 100 << 20;
const PAGE: usize = PAGE_TOKENS as usize;

/// One layer's KV, by page.
pub type Pages = BTreeMap<u32, [u32; PAGE]>;

/// One node's stage worker. Every model has 8 layers of 100 MiB.
pub struct Stage {
    me: NodeId,
    pub(super) orders: Assignments,
    pub(super) parts: BTreeMap<PipelineId, Part>,
    /// The latest epoch that has changed each model, kept apart from `orders` to check it.
    applied: BTreeMap<PipelineId, Option<Epoch>>,
}

pub struct Part {
    pub order: Assignment,
    /// By layer.
    pub kv: BTreeMap<usize, Pages>,
    /// The epoch whose steps `kv` is fit for.
    pub ready: Option<Epoch>,
}

impl Stage {
    pub(super) fn new(me: NodeId) -> Self {
        Self { me, orders: Assignments::new(me), parts: BTreeMap::new(), applied: BTreeMap::new() }
    }

    /// What it holds.
    pub fn reports(&self) -> Vec<StageReport> {
        self.orders.reports()
    }

    /// Says whether there is something to load.
    pub(super) fn assign(&mut self, assign: Assign) -> Result<bool> {
        let model = assign.pipeline.clone().unwrap_or_default();
        let epoch = assign.epoch;
        let change = self.orders.handle_assign(assign);
        if change == Change::Nothing {
            return Ok(false);
        }
        let last = self.applied.insert(model.clone(), epoch).flatten();
        ensure!(last < epoch, "node {} applied the stale epoch {epoch:?} after {last:?}", self.me);
        let old = self.parts.remove(&model);
        let Change::Hold(mut orders) = change else { return Ok(false) };
        let order = orders.remove(0);
        let heritage = order.kv_migration.as_ref().map(|kv_migration| kv_migration.epoch);
        let kv = old.filter(|old| Some(old.ready) == heritage).map(|old| old.kv);
        self.parts.insert(model, Part { order, kv: kv.unwrap_or_default(), ready: None });
        Ok(true)
    }

    /// A layer's KV, as the steps of `epoch` left it.
    pub(super) fn pages(&self, epoch: Option<Epoch>, layer: usize) -> Option<Pages> {
        self.parts.values().find(|part| part.ready == epoch)?.kv.get(&layer).cloned()
    }

    pub(super) fn finish(&mut self, model: &PipelineId, epoch: Epoch, failure: Option<Failure>) {
        if let Some(part) = self.parts.get_mut(model).filter(|_| failure.is_none()) {
            part.ready = Some(epoch);
            part.order.layers.clone().for_each(|layer| _ = part.kv.entry(layer).or_default());
        }
        let ready = stage_report::State::Ready(stage_report::Ready {});
        self.orders.handle_state(model, epoch, failure.map_or(ready, stage_report::State::Failed));
    }

    /// Runs a step unless its epoch is another, and gives what follows and for whom.
    pub(super) fn step(
        &mut self,
        mut step: Step,
        failure: Option<Failure>,
    ) -> Option<(NodeId, Body)> {
        let part = self.parts.values_mut().find(|part| part.ready == step.epoch)?;
        let rows = step.activations.as_chunks().0.iter().copied().map(u32::from_le_bytes);
        let mut rows = rows.chain(std::iter::repeat(0));
        let mut sums: Vec<Vec<_>> =
            step.spans.iter().map(|span| rows.by_ref().take(span.tokens.len()).collect()).collect();
        for (&layer, pages) in part.kv.range_mut(part.order.layers.clone()) {
            for copy in kv_wire::copies(&step) {
                pages.insert(copy.to, *pages.get(&copy.from).unwrap_or(&[0; PAGE]));
            }
            for (span, sums) in step.spans.iter().zip(&mut sums) {
                let BlockTable::Pages(table) = kv_wire::table(&span.tables[0]) else { return None };
                let place = |at: usize| (table.pages[at / PAGE], at % PAGE);
                let before = (span.position as usize).checked_sub(1).map(place);
                let mut kv = before.map_or(layer as u32, |(page, row)| {
                    pages.get(&page).map_or(0, |page| page[row])
                });
                let places = (span.position as usize..).map(place);
                for ((&token, sum), (page, row)) in span.tokens.iter().zip(sums).zip(places) {
                    kv = mix(kv, token);
                    pages.entry(page).or_insert([0; PAGE])[row] = kv;
                    *sum = mix(*sum, kv);
                }
            }
        }
        if let Some(next) = part.order.next.map(|device| device.node) {
            step.activations = sums.iter().flatten().flat_map(|sum| sum.to_le_bytes()).collect();
            return Some((next, step.into()));
        }
        let spans = step.spans.iter().zip(&sums).map(|(span, sums)| draws(span, sums));
        let epoch = step.epoch;
        let spans = spans.collect();
        let result = StepResult { epoch, id: step.id, spans, failure, ..StepResult::default() };
        Some((epoch?.coordinator?, result.into()))
    }
}

/// Draws in the place of each draft, up to the first that differs.
fn draws(span: &Span, sums: &[u32]) -> SpanResult {
    let mut result = SpanResult::default();
    let rows = sums.iter().enumerate().skip(sums.len() - 1 - span.num_drafts());
    for (row, sum) in rows.filter(|_| span.sample().is_some()) {
        let token = Token { id: drawn(*sum), ..Token::default() };
        if span.tokens.get(row + 1) != Some(&token.id) {
            result.sampled = Some(token);
            break;
        }
        result.accepted.push(token);
    }
    result
}

/// What one node in peace would answer.
pub fn answer(prompt: &[u32], length: u32) -> Vec<u32> {
    let start = |layer| prompt.iter().fold(layer as u32, |kv, &token| mix(kv, token));
    let mut kv: [u32; LAYERS] = std::array::from_fn(start);
    let next = |_| {
        let token = drawn(kv.iter().fold(0, |sum, &kv| mix(sum, kv)));
        kv = kv.map(|kv| mix(kv, token));
        token
    };
    (0..length).map(next).collect()
}

fn drawn(sum: u32) -> u32 {
    (sum >> 16) % ANSWER_TOKENS
}

fn mix(state: u32, value: u32) -> u32 {
    (state.rotate_left(13) ^ value).wrapping_add(1).wrapping_mul(0x9E37_79B1)
}

pub fn profiled(profiling: ProfileRequest, kv_bytes_per_token: u64) -> ProfileReply {
    let block_bytes = kv_bytes_per_token * u64::from(PAGE_TOKENS);
    let states = vec![covey_proto::peer::StateSize { block_bytes, ..Default::default() }];
    let layer = LayerProfile { states, ..LayerProfile::default() };
    let cost = LayerCost {
        trunk_bytes: LAYER_BYTES,
        decode_us: 1000.0,
        prefill_us: 50.0,
        ..LayerCost::default()
    };
    let cpu = DeviceProfile {
        kind: "cpu".into(),
        label: "cpu".into(),
        name: "cpu".into(),
        has_expert_store: true,
        can_migrate_kv: true,
        layers: vec![cost; LAYERS],
        head: Some(HeadCost { us: 500.0, ..HeadCost::default() }),
        ..DeviceProfile::default()
    };
    let costs = ModelProfile {
        source: profiling.model_revision.and_then(|model_revision| model_revision.source),
        header_digest: DIGEST.into(),
        trained_context: 2048,
        vocabulary_size: VOCABULARY,
        layers: vec![layer; LAYERS],
        devices: vec![cpu],
        cut_bytes_per_token: 4096,
        ..ModelProfile::default()
    };
    ProfileReply { id: profiling.id, outcome: Some(Outcome::Profile(costs)) }
}
