//! Accessors for steps, and for the parts of a span that only some spans have.

use crate::peer::{Sample, Span, Step, TokenReadout, span::Readout};

impl Step {
    /// Whether this is the step that proves a new plan, which comes before any request.
    pub fn is_probe(&self) -> bool {
        self.requests == 0
    }
}

impl Span {
    /// The tokens that the span scores and samples, if it does either.
    pub fn token_readout(&self) -> Option<&TokenReadout> {
        match &self.readout {
            Some(Readout::TokenReadout(readout)) => Some(readout),
            _ => None,
        }
    }

    /// The tokens whose log-probabilities the span reports.
    pub fn scored(&self) -> &[u32] {
        self.token_readout().map_or(&[], |readout| &readout.scored)
    }

    /// The span's request for the next token, if it makes one.
    pub fn sample(&self) -> Option<&Sample> {
        self.token_readout()?.sample.as_ref()
    }

    /// How many of the span's last tokens are drafts.
    pub fn num_drafts(&self) -> usize {
        self.sample().map_or(0, |sample| sample.num_drafts as usize)
    }

    /// How many of the span's last rows are summed for an embedding.
    pub fn pooled_rows(&self) -> usize {
        match self.readout {
            Some(Readout::PooledRows(rows)) => rows as usize,
            _ => 0,
        }
    }
}
