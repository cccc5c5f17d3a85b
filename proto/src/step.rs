//! Accessors for steps, and for the parts of a span that only some spans have.

use prost::Message;

use crate::{
    Failure, FailureKind, NodeId,
    peer::{Sample, SamplerInput, Span, Step, TokenReadout, span::Readout},
};

impl Step {
    /// Whether this is the step that proves a new plan, which comes before any request.
    pub fn is_probe(&self) -> bool {
        self.requests == 0
    }

    /// Whether the step exports or imports KV blocks.
    pub fn has_transfers(&self) -> bool {
        let ops = self.cache_ops.as_ref();
        ops.is_some_and(|ops| !(ops.exports.is_empty() && ops.imports.is_empty()))
    }

    /// Addresses the step to each rank of a stage, whose `nodes` are in the order of their ranks.
    ///
    /// Only the first rank samples or sends the step on, so the others get neither its sampler inputs
    /// nor its statistics. They come first, since the first rank is often on the sender's own node.
    pub fn for_ranks(self, nodes: &[NodeId], mut send: impl FnMut(NodeId, Self)) {
        let Some((&first, others)) = nodes.split_first() else { return };
        for &node in others {
            let mut copy = Self { stats: None, ..self.clone() };
            for span in &mut copy.spans {
                if let Some(Readout::TokenReadout(readout)) = &mut span.readout {
                    readout.sampler_input.clear();
                }
            }
            send(node, copy);
        }
        send(first, self);
    }
}

impl TokenReadout {
    /// A readout that scores `scored`, and samples if there is a `sample`.
    pub fn new(input: &SamplerInput, scored: Vec<u32>, sample: Option<Sample>) -> Self {
        Self { sampler_input: input.encode_to_vec().into(), scored, sample }
    }

    /// Decodes what the sampler needs.
    ///
    /// # Errors
    ///
    /// Fails if the bytes are not a [`SamplerInput`].
    pub fn decode_sampler_input(&self) -> Result<SamplerInput, Failure> {
        SamplerInput::decode(self.sampler_input.clone())
            .map_err(|_| Failure::new(FailureKind::Invalid, "a span's sampler input is malformed"))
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
