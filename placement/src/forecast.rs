//! A plan's predicted speed, for one stream.

use crate::{Drafts, Goal, Problem, Stage, Workload};

impl Problem {
    /// One stage's share of a decoded token.
    pub fn decode_us(&self, stage: &Stage) -> f64 {
        let node = &self.nodes[stage.node];
        let head_us = if stage.layers.end == self.model.layers.len() { node.head_us } else { 0.0 };
        node.time(stage.layers.clone()).decode_us + head_us
    }

    /// The time that a decoded token spends between nodes, on its way round from the scheduler.
    pub fn travel_us(&self, stages: &[Stage]) -> f64 {
        let row = self.model.cut_bytes_per_token as f64;
        let hops = stages.windows(2).map(|pair| self.links[pair[0].node][pair[1].node]);
        self.legs_us(stages) + hops.map(|link| link.crossing_us(row)).sum::<f64>()
    }

    /// From one decoded token to the next.
    pub fn token_us(&self, stages: &[Stage]) -> f64 {
        stages.iter().map(|stage| self.decode_us(stage)).sum::<f64>() + self.travel_us(stages)
    }

    /// What one more row adds to a step's way.
    pub fn row_us(&self, stages: &[Stage]) -> f64 {
        stages.iter().map(|it| self.nodes[it.node].time(it.layers.clone()).prefill_us).sum()
    }

    /// The mean time for a token with drafts, each of which takes `draft_us` to make.
    pub fn drafted_token_us(&self, stages: &[Stage], drafts: Drafts, draft_us: f64) -> f64 {
        let workload = Workload {
            goal: Goal::Latency,
            prompt_tokens: 0,
            chunk_tokens: 0,
            output_tokens: 1,
            drafts: Some(drafts),
        };
        let (waited, overlapped) = drafts.windows();
        let rows = f64::from(drafts.rows);
        Self { workload, ..self.clone() }.request_us(stages)
            + draft_us * (waited * (rows - 1.0) + overlapped * rows)
    }

    /// From submitting a prompt, which passes in chunks, to its first token.
    pub fn first_token_us(&self, stages: &[Stage], prompt_tokens: u32, chunk_tokens: u32) -> f64 {
        let workload = Workload {
            goal: Goal::Latency,
            prompt_tokens,
            chunk_tokens,
            output_tokens: 0,
            drafts: None,
        };
        let head_us = stages.last().map_or(0.0, |stage| self.nodes[stage.node].head_us);
        Self { workload, ..self.clone() }.request_us(stages) + self.legs_us(stages) + head_us
    }

    /// From the scheduler to the first stage, and back from the last.
    fn legs_us(&self, stages: &[Stage]) -> f64 {
        let ends = stages.first().into_iter().chain(stages.last());
        ends.map(|stage| self.nodes[stage.node].scheduler_round_trip_us / 2.0).sum()
    }
}
