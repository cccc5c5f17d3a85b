//! Constrained decoding: which tokens may come next, given a grammar and bounds on reasoning.
//!
//! A constraint is a pure function of its spec and the tokens so far. One that is compiled again
//! and given the same tokens, as after a failover, gives the same masks.
//!
//! - `repetition`: detects reasoning that is stuck in a loop.

mod repetition;

use std::collections::VecDeque;
use std::sync::Arc;

use llguidance::Matcher;
use llguidance::earley::Parser;
use llguidance::toktrie::SimpleVob;
use serde_json::Value;

use repetition::RepetitionDetector;

use crate::grammar::cost::{Allowance, OUT_OF_MEMORY, compile_bytes};
use crate::grammar::vocabulary::{Compiled, GrammarVocabulary, MatcherError, with_deep_stack};
use crate::markup::formats::harmony;
use crate::{Grammar, Markup, OutputParser, StreamDecoder, Tool};

/// A parser keeps a row or two of items for each token that it has taken.
const BYTES_PER_TOKEN: usize = 512;

/// What constrains one output.
#[derive(Debug, Clone, Default)]
pub struct ConstraintSpec {
    /// How the model marks its output.
    pub markup: Markup,
    /// The names of the tools on offer.
    pub tools: Vec<String>,
    /// Whether the prompt has opened the reasoning.
    pub in_reasoning: bool,
    /// The text of the reasoning, or else of the answer, that the output goes on from.
    pub continued: String,
    /// The most tokens of reasoning.
    pub reasoning_budget: Option<u32>,
    /// What the answer and the calls must fit.
    pub grammar: Option<Grammar>,
}

/// A grammar cannot be compiled, or cannot be followed any further.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ConstraintError {
    /// The grammar is at fault.
    #[error("{0}")]
    Grammar(String),
    /// The constraint has outgrown its memory allowance. One that is compiled again and given the
    /// same tokens is smaller.
    #[error("{OUT_OF_MEMORY}; try again shortly")]
    OutOfMemory,
}

impl From<MatcherError> for ConstraintError {
    fn from(error: MatcherError) -> Self {
        Self::Grammar(error.0)
    }
}

/// What the sampler must do for the next token.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct TokenMask {
    /// The tokens that may be sampled.
    pub allowed: Allowed,
    /// If an end token is sampled, this token takes its place.
    pub in_place_of_end: Option<u32>,
}

/// A set of tokens, in whichever form is shorter.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Allowed {
    /// Every token is allowed.
    #[default]
    All,
    /// The allowed ids. There is at least one.
    Listed(Vec<u32>),
    /// Token `i` is bit `i % 8` of byte `i / 8`.
    Bits(Vec<u8>),
}

impl Allowed {
    fn of(mask: &SimpleVob) -> Self {
        if mask.num_set() < mask.as_slice().len() {
            return Self::Listed(mask.to_list());
        }
        Self::Bits(mask.as_slice().iter().flat_map(|word| word.to_le_bytes()).collect())
    }
}

/// Follows one output, and gives the mask for each next token.
pub struct OutputConstraint {
    vocabulary: Arc<GrammarVocabulary>,
    decoder: StreamDecoder,
    parser: OutputParser,
    grammar: Option<GrammarState>,
    reasoning: Reasoning,
    /// The tokens that must come next.
    forced: VecDeque<u32>,
    is_stopped: bool,
    /// This is the last field, so that it is dropped after the memory that it stands for.
    allowance: Option<Box<dyn Allowance>>,
}

/// A compiled grammar, and how far the output has come in it.
struct GrammarState {
    matcher: Matcher,
    /// This parser shares the matcher's lexer, which grows as it meets new text.
    parser: Parser,
    /// The memory of the grammar's rules, and of the parser's rows so far.
    parser_bytes: usize,
    is_whole: bool,
    /// Whether the matcher is applied. Until it is, the output is free, and the matcher waits for
    /// the answer or for a tool call.
    is_engaged: bool,
    /// The matcher as it was before the call that engaged it. A model that sketches a call in its
    /// reasoning must be free to reject it.
    before_call: Option<Matcher>,
}

/// The bounds on the reasoning, and how much of them it has used.
#[derive(Default)]
struct Reasoning {
    close: &'static str,
    close_tokens: Vec<u32>,
    /// The tokens that are forced after a forced close, to keep the model from reasoning again.
    after_close: Vec<u32>,
    budget: Option<u32>,
    tokens: u32,
    repetition: RepetitionDetector,
    was_closed: bool,
    was_cut: bool,
}

impl OutputConstraint {
    /// Compiles a constraint, which takes up to a second for a large grammar.
    pub fn new(
        vocabulary: Arc<GrammarVocabulary>,
        spec: ConstraintSpec,
    ) -> Result<Self, ConstraintError> {
        let ConstraintSpec {
            markup,
            tools,
            in_reasoning,
            continued,
            reasoning_budget: budget,
            grammar,
        } = spec;
        let compile = |Grammar { lark, is_whole }: Grammar| {
            // Most of what a compiler takes is freed when it ends.
            let parser_bytes = compile_bytes(&lark) / 3;
            let Compiled { mut matcher, parser } = with_deep_stack(|| vocabulary.compile(lark))??;
            // An answer goes on from its start. Prose before a required call is no part of the
            // call.
            if is_whole && !in_reasoning && !continued.is_empty() {
                vocabulary.advance(&mut matcher, &continued);
            }
            Ok::<_, ConstraintError>(GrammarState {
                matcher,
                parser,
                parser_bytes,
                is_whole,
                is_engaged: is_whole && !in_reasoning,
                before_call: None,
            })
        };
        let grammar = grammar.map(compile).transpose()?;
        let close = markup.reasoning.map_or("", |format| format.close);
        let must_answer = markup.tools.is_some_and(|format| format.is_harmony())
            && tools.is_empty()
            && grammar.is_none();
        let after_close = if must_answer { &[harmony::START, harmony::FINAL][..] } else { &[] };
        let reasoning = Reasoning {
            close,
            close_tokens: vocabulary.encode_markup(close),
            after_close: after_close
                .iter()
                .flat_map(|marker| vocabulary.encode_markup(marker))
                .collect(),
            budget,
            ..Reasoning::default()
        };
        let tools =
            tools.into_iter().map(|name| Tool { name, parameters: Value::Null, strict: false });
        let mut constraint = Self {
            vocabulary,
            decoder: StreamDecoder::default(),
            parser: OutputParser::new(markup, tools.collect(), in_reasoning).continuing(&continued),
            grammar,
            reasoning,
            forced: VecDeque::new(),
            is_stopped: false,
            allowance: None,
        };
        constraint.bound_reasoning(false);
        Ok(constraint)
    }

    /// Makes the constraint ask `allowance` for the memory that its grammar takes, which grows with
    /// the output.
    pub fn keep_within(&mut self, allowance: Box<dyn Allowance>) -> Result<(), ConstraintError> {
        self.allowance = Some(allowance);
        self.cover_growth()
    }

    fn cover_growth(&self) -> Result<(), ConstraintError> {
        let (Some(grammar), Some(allowance)) = (&self.grammar, &self.allowance) else {
            return Ok(());
        };
        // The lexer counts what its tables hold, and they grow by doubling.
        let bytes = grammar.parser_bytes + 2 * grammar.parser.lexer_stats().num_bytes;
        if allowance.cover(bytes) { Ok(()) } else { Err(ConstraintError::OutOfMemory) }
    }

    /// Whether the output must end here: its reasoning was cut short, and has overrun again.
    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    /// Computes the mask for the next token.
    pub fn token_mask(&mut self) -> Result<TokenMask, ConstraintError> {
        self.cover_growth()?;
        let only = |allowed| Ok(TokenMask { allowed, in_place_of_end: None });
        if let Some(&token) = self.forced.front() {
            return only(Allowed::Listed(vec![token]));
        }
        let Reasoning { close, close_tokens, was_closed, .. } = &self.reasoning;
        match (&mut self.grammar, &close_tokens[..]) {
            (Some(GrammarState { matcher, is_engaged: true, .. }), _) => {
                only(Allowed::of(&matcher.compute_mask_or_eos().map_err(MatcherError::new)?))
            }
            _ if *was_closed || !self.parser.in_reasoning() => only(Allowed::All),
            (_, &[token]) => Ok(TokenMask { allowed: Allowed::All, in_place_of_end: Some(token) }),
            // No one token closes the reasoning, so the model may not end before it has spelled the
            // marker, nor begin its answer inside the marker's last token.
            (Some(GrammarState { is_whole: true, .. }), _) => {
                only(match close.strip_prefix(self.parser.held()).filter(|rest| rest.len() == 1) {
                    Some(rest) => Allowed::Listed(self.vocabulary.encode_markup(rest)),
                    None => Allowed::of(&self.vocabulary.all_but_end_tokens()),
                })
            }
            _ => only(Allowed::All),
        }
    }

    /// Takes the token that was sampled.
    pub fn push(&mut self, token: u32) -> Result<(), ConstraintError> {
        let tokenizer = self.vocabulary.tokenizer();
        if tokenizer.end_tokens().contains(&token) {
            return Ok(());
        }
        let was_reasoning = self.parser.in_reasoning();
        let was_open = self.parser.has_open_reasoning();
        if self.parser.reads(tokenizer, token) {
            self.parser.push(&self.decoder.push_bytes(tokenizer.token_bytes(token)));
        }
        self.forced.pop_front();
        self.reasoning.was_closed |= was_open && !self.parser.has_open_reasoning();
        self.follow_grammar(token, was_open)?;
        self.reasoning.tokens += u32::from(was_reasoning);
        let is_looping = was_reasoning && self.reasoning.repetition.push(token);
        self.bound_reasoning(is_looping);
        Ok(())
    }

    /// Advances the grammar. It has the reasoning's two markers side by side, and never sees what
    /// is between them.
    fn follow_grammar(&mut self, token: u32, was_open: bool) -> Result<(), ConstraintError> {
        let Some(GrammarState { matcher, parser_bytes, is_whole, is_engaged, before_call, .. }) =
            &mut self.grammar
        else {
            return Ok(());
        };
        let is_open = self.parser.has_open_reasoning();
        if *is_engaged {
            *parser_bytes += BYTES_PER_TOKEN;
            matcher.consume_token(token).map_err(MatcherError::new)?;
            if is_open && !was_open {
                matcher.consume_tokens(&self.reasoning.close_tokens).map_err(MatcherError::new)?;
                *is_engaged = false;
            } else if self.parser.is_past_tentative_call()
                && let Some(waiting) = before_call.take()
            {
                *matcher = waiting;
                *is_engaged = false;
            }
        } else if let Some(call) = self.parser.open_call() {
            *before_call = (!*is_whole).then(|| matcher.clone());
            if self.vocabulary.advance(matcher, &call) {
                *is_engaged = true;
                self.forced.clear();
            }
        } else {
            *is_engaged = *is_whole && !is_open;
        }
        Ok(())
    }

    /// Forces the reasoning to close if it loops or has spent its budget. The second time, that
    /// also ends the output.
    fn bound_reasoning(&mut self, is_looping: bool) {
        let reasoning = &mut self.reasoning;
        let is_spent = reasoning.budget.is_some_and(|budget| reasoning.tokens >= budget);
        let is_free = self.forced.is_empty()
            && self.grammar.as_ref().is_none_or(|grammar| !grammar.is_engaged);
        if (is_looping || is_spent) && is_free && self.parser.in_reasoning() {
            self.is_stopped = std::mem::replace(&mut reasoning.was_cut, true);
            self.forced.extend(reasoning.close_tokens.iter().chain(&reasoning.after_close));
            reasoning.repetition = RepetitionDetector::default();
        }
    }
}

#[cfg(test)]
pub(crate) mod tests;
