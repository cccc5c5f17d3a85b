//! The rows of a prompt that are reported: scored for log-probabilities, or pooled into an embedding.

use std::ops::Range;

use covey_proto::peer::Pooling;

/// Counts rows from the prompt's first. Row `i` scores token `i + 1`, or is pooled. Rows before the
/// first that is pooled count as issued and reported.
pub struct PromptReadout {
    /// The rows before this one are to be reported.
    pub wanted: usize,
    /// The rows before this one have been in a step that reports them.
    pub issued: usize,
    reported: usize,
    /// The sum of the rows pooled so far. It is `None` unless the prompt is embedded.
    pooled: Option<Vec<i64>>,
}

impl PromptReadout {
    pub fn new(prompt_len: usize, pooling: Pooling, is_scored: bool) -> Self {
        let rows = match pooling {
            Pooling::None if is_scored => 0..prompt_len - 1,
            Pooling::None => 0..0,
            Pooling::Mean => 0..prompt_len,
            Pooling::First => 0..1,
            Pooling::Last => prompt_len - 1..prompt_len,
        };
        let pooled = (pooling != Pooling::None).then(Vec::new);
        Self { wanted: rows.end, issued: rows.start, reported: rows.start, pooled }
    }

    pub fn is_pooled(&self) -> bool {
        self.pooled.is_some()
    }

    pub fn is_issued(&self) -> bool {
        self.issued >= self.wanted
    }

    pub fn is_reported(&self) -> bool {
        self.reported == self.wanted
    }

    /// Records that a span runs these `rows`, and returns how many of them it reports. Those are its
    /// last rows if they are pooled, and its first if they are scored.
    pub fn issue(&mut self, rows: Range<usize>) -> usize {
        let count = if self.is_pooled() {
            rows.end.saturating_sub(self.issued)
        } else if rows.start == self.issued {
            rows.end.min(self.wanted).saturating_sub(self.issued)
        } else {
            0
        };
        self.issued += count;
        count
    }

    /// Records that `count` more tokens were scored, and returns the first one's position.
    pub fn record_scores(&mut self, count: usize) -> u32 {
        let position = self.reported + 1;
        self.reported += count;
        position as u32
    }

    /// Adds the sum of `rows` more rows to the embedding.
    pub fn record_pooled(&mut self, rows: usize, sums: &[i64]) {
        if let Some(pooled) = &mut self.pooled
            && rows > 0
        {
            pooled.resize(sums.len(), 0);
            for (total, &sum) in pooled.iter_mut().zip(sums) {
                *total = total.wrapping_add(sum);
            }
            self.reported += rows;
        }
    }

    /// The pooled rows' sum, scaled to length 1. It is empty unless the prompt is embedded.
    pub fn embedding(&self) -> Vec<f32> {
        let sums = self.pooled.as_deref().unwrap_or_default();
        let length = sums.iter().map(|&sum| sum as f64 * sum as f64).sum::<f64>().sqrt().max(1.0);
        sums.iter().map(|&sum| (sum as f64 / length) as f32).collect()
    }
}
