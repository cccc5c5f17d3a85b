//! Turns one choice's tokens into its text, reasoning and tool calls.

use std::{sync::Arc, time::Duration};

use covey_proto::peer::{Finished, Submit, Token, finished::Reason};
use covey_registry::ModelAssets;
use covey_text::{Ending, OutputParser, Parsed, StreamDecoder, Tokenizer};

use super::{
    event::{FinishReason, Piece, ScoredToken, TopLogprob, Usage},
    request::{Prompt, Request},
    validation::ValueCollector,
};

/// A prompt as it is echoed back to the client.
pub(crate) struct Echo {
    text: String,
    first_token: u32,
    /// The characters that the tokens spell ahead of `text`: an added BOS, or a leading space.
    added_chars: usize,
}

impl Echo {
    /// `tokens` are the prompt's, and must not be empty.
    pub fn new(prompt: &Prompt, tokens: &[u32], tokenizer: &Tokenizer) -> Self {
        let spelled = tokenizer.decode(tokens);
        let spelled_chars = spelled.chars().count();
        let text = if let Prompt::Text(text) = prompt { text.clone() } else { spelled };
        let added_chars = spelled_chars.saturating_sub(text.chars().count());
        Self { text, first_token: tokens[0], added_chars }
    }
}

/// Newly parsed output, and the tokens that came with it. Either may be empty.
#[derive(Debug, Default)]
pub(crate) struct Delta {
    pub output: Vec<Parsed>,
    pub tokens: Vec<ScoredToken>,
}

/// The decoder, the parser and the counts of one choice.
pub(crate) struct Choice {
    assets: Arc<ModelAssets>,
    decoder: StreamDecoder,
    parser: OutputParser,
    pub collector: ValueCollector,
    single_call: bool,
    has_called: bool,
    echo: Option<Arc<Echo>>,
    end_tokens: Vec<u32>,
    wants_logprobs: bool,
    /// Whether this is its prompt's first choice, under which the prompt's tokens are counted.
    is_first: bool,
    prompt_len: usize,
    /// How many prompt tokens have yet to arrive with their log-probabilities.
    unscored: usize,
    output_len: usize,
    reasoning_len: usize,
    /// How many characters the tokens so far have begun.
    chars: usize,
    /// The prompt and the output so far, without end tokens, if the request wants them back.
    pub transcript: Option<Vec<u32>>,
}

impl Choice {
    pub fn new(
        submit: &Submit,
        request: &Request,
        parser: OutputParser,
        collector: ValueCollector,
        echo: Option<Arc<Echo>>,
        assets: Arc<ModelAssets>,
    ) -> Self {
        let sampling = submit.sampling.as_ref();
        // A forced tool call has no answer to stop, and cutting it would turn it into prose.
        let stops =
            if request.requirements.tool_choice.is_forced() { &[] } else { &request.stops[..] };
        Self {
            assets,
            decoder: StreamDecoder::default(),
            parser: parser.with_stops(stops),
            collector,
            single_call: request.requirements.single_call,
            has_called: false,
            echo,
            end_tokens: submit.end_tokens.clone(),
            wants_logprobs: sampling.is_some_and(|sampling| sampling.top_logprobs.is_some()),
            is_first: sampling.is_some_and(|sampling| sampling.choice == 0),
            prompt_len: submit.prompt.len(),
            unscored: if submit.score_prompt { submit.prompt.len() - 1 } else { 0 },
            output_len: 0,
            reasoning_len: 0,
            chars: 0,
            transcript: request.returns_transcript.then(|| submit.prompt.clone()),
        }
    }

    /// Gives the output that is known before the model has run, which is the echoed prompt.
    pub fn begin(&mut self) -> Delta {
        let Some(echo) = self.echo.clone() else { return Delta::default() };
        let mut delta = Delta { output: vec![Parsed::Text(echo.text.clone())], tokens: Vec::new() };
        let first = Token { id: echo.first_token, ..Token::default() };
        let first = self.score(&first, true).map(|first| ScoredToken { logprob: None, ..first });
        delta.tokens.extend(first);
        delta
    }

    /// Decodes and parses new tokens. Those after a stop string are dropped and not counted, so a
    /// reply does not depend on how soon its cancel arrived.
    pub fn push(&mut self, tokens: &[Token]) -> Delta {
        let mut delta = Delta::default();
        for token in tokens {
            if self.unscored > 0 {
                self.unscored -= 1;
                delta.tokens.extend(self.score(token, true));
            } else if !self.is_stopped() {
                self.output_len += 1;
                if let Some(transcript) = &mut self.transcript
                    && !self.end_tokens.contains(&token.id)
                {
                    transcript.push(token.id);
                }
                self.reasoning_len += usize::from(self.parser.in_reasoning());
                let bytes = self.assets.tokenizer.token_bytes(token.id);
                let is_shown = self.parser.reads(&self.assets.tokenizer, token.id)
                    && !self.end_tokens.contains(&token.id);
                if is_shown {
                    let text = self.decoder.push_bytes(bytes);
                    let output = self.parser.push(&text);
                    self.add(output, &mut delta);
                }
                delta.tokens.extend(self.score(token, is_shown));
            }
        }
        delta
    }

    /// Whether a stop string, or the one call that was allowed, has ended the output.
    pub fn is_stopped(&self) -> bool {
        self.parser.stop_string().is_some() || (self.single_call && self.has_called)
    }

    fn add(&mut self, output: Vec<Parsed>, delta: &mut Delta) {
        for parsed in output {
            if !(self.single_call && self.has_called) {
                self.has_called |= parsed == Parsed::CallEnd(Ending::Complete);
                delta.output.push(parsed);
            }
        }
    }

    /// Gives the text that was held back, and adds the choice's counts and times to `usage`.
    pub fn finish(&mut self, finished: Finished, usage: &mut Usage) -> (Delta, FinishReason) {
        if self.is_first {
            usage.prompt_tokens += self.prompt_len;
            usage.cached_tokens += self.prompt_len.min(finished.cached_tokens as usize);
        }
        usage.output_tokens += self.output_len;
        usage.reasoning_tokens += self.reasoning_len;
        usage.drafted_tokens += finished.drafted as usize;
        usage.accepted_tokens += finished.accepted as usize;
        usage.prompt_time = usage.prompt_time.max(Duration::from_micros(finished.prompt_us));
        usage.output_time = usage.output_time.max(Duration::from_micros(finished.predicted_us));
        let traffic = finished.traffic.unwrap_or_default();
        let slowest_us = usage.traffic.transfer_us.max(traffic.transfer_us);
        usage.traffic.add(traffic);
        usage.traffic.transfer_us = slowest_us;

        let mut output = self.parser.push(&self.decoder.finish());
        let was_cut = finished.reason() == Reason::Length && !self.is_stopped();
        output.extend(self.parser.finish(was_cut));
        let mut delta = Delta::default();
        self.add(output, &mut delta);
        let reason = match self.parser.stop_string() {
            _ if was_cut => FinishReason::Length,
            _ if self.has_called => FinishReason::ToolCalls,
            Some(stop) => FinishReason::StopString(stop.into()),
            None => FinishReason::EndToken,
        };
        (delta, reason)
    }

    fn score(&mut self, token: &Token, is_shown: bool) -> Option<ScoredToken> {
        if !self.wants_logprobs {
            return None;
        }
        let piece = |id| Piece { id, bytes: self.assets.tokenizer.token_bytes(id).to_vec() };
        let added_chars = self.echo.as_ref().map_or(0, |echo| echo.added_chars);
        let scored = ScoredToken {
            piece: piece(token.id),
            offset: self.chars.saturating_sub(added_chars),
            logprob: Some(token.logprob),
            top: token
                .top
                .iter()
                .map(|top| TopLogprob { piece: piece(top.id), logprob: top.logprob })
                .collect(),
        };
        if is_shown {
            let begins_char = |&&byte: &&u8| !matches!(byte, 0x80..=0xBF);
            self.chars += scored.piece.bytes.iter().filter(begins_char).count();
        }
        Some(scored)
    }
}
