//! A tokenizer in the form that llguidance compiles grammars against.

use std::sync::{Arc, OnceLock};
use std::thread;

use llguidance::api::TopLevelGrammar;
use llguidance::earley::Parser;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use crate::tokenizer::{Segment, Tokenizer};

/// A lexer's state takes a kilobyte or two, and every constrained sequence has a lexer of its own.
const MAX_LEXER_STATES: usize = 50_000;

/// Where any of an object's 500 optional properties may come next, a row has four items for each,
/// and a mask tries a row for each token that ends the value before.
const MAX_ROW_ITEMS: usize = 4096;
const MAX_MASK_ITEMS: usize = 400_000;

/// This stack has room for the deepest schema that has a normal form.
const STACK_BYTES: usize = 64 << 20;

/// llguidance cannot compile a grammar, or cannot follow it any further.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0}")]
pub(crate) struct MatcherError(pub String);

impl MatcherError {
    /// Keeps the first lines of llguidance's message. Its internal state and backtraces follow
    /// them.
    pub fn new(cause: impl ToString) -> Self {
        let cause = cause.to_string();
        let lines = cause.lines().map(str::trim).take_while(|line| !line.starts_with('<'));
        Self(lines.take(6).collect::<Vec<_>>().join("; "))
    }
}

/// A tokenizer, with the tables that grammars need. Those are built when the first grammar is
/// compiled.
pub struct GrammarVocabulary {
    tokenizer: Arc<Tokenizer>,
    factory: OnceLock<Result<ParserFactory, MatcherError>>,
}

/// A compiled grammar, before its first token.
pub(crate) struct Compiled {
    pub matcher: Matcher,
    /// A copy of the matcher's parser. The two share one lexer, whose size only a parser tells.
    pub parser: Parser,
}

impl GrammarVocabulary {
    /// Wraps a tokenizer. This is cheap, since the tables are built later.
    pub fn new(tokenizer: Arc<Tokenizer>) -> Self {
        Self { tokenizer, factory: OnceLock::new() }
    }

    pub(crate) fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Tokenizes part of an output, in which a control token's spelling is that token.
    pub(crate) fn encode_markup(&self, text: &str) -> Vec<u32> {
        let spans = self.tokenizer.split_control(text).into_iter();
        let tokens =
            |Segment { span, token }| self.tokenizer.encode_fragment(span).into_iter().chain(token);
        spans.flat_map(tokens).collect()
    }

    /// Advances a matcher over a text if all of it fits, and says whether it did. Otherwise the
    /// matcher is unchanged.
    pub(crate) fn advance(&self, matcher: &mut Matcher, text: &str) -> bool {
        let tokens = self.encode_markup(text);
        let mut trial = matcher.clone();
        let fits = trial.try_consume_tokens(&tokens).is_ok_and(|taken| taken == tokens.len());
        if fits {
            *matcher = trial;
        }
        fits
    }

    pub(crate) fn all_but_end_tokens(&self) -> SimpleVob {
        let mut mask = SimpleVob::alloc_ones(self.tokenizer.vocabulary_size());
        for &token in self.tokenizer.end_tokens() {
            mask.disallow_token(token);
        }
        mask
    }

    /// Compiles a grammar that allows at least one token. It needs a deep stack.
    pub(crate) fn compile(&self, lark: String) -> Result<Compiled, MatcherError> {
        let factory = self.factory.get_or_init(|| build_factory(&self.tokenizer));
        let parser =
            factory.as_ref().map_err(Clone::clone)?.create_parser(TopLevelGrammar::from_lark(lark));
        let token_parser = parser.map_err(MatcherError::new)?;
        let parser = token_parser.parser.clone();
        let mut matcher = Matcher::new(Ok(token_parser));
        matcher.compute_mask().map_err(MatcherError::new)?;
        Ok(Compiled { matcher, parser })
    }
}

/// Runs `work` on a thread with a large stack. Compilers recurse through schemas and their
/// references, and an overflow would end the process.
pub(crate) fn with_deep_stack<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T, MatcherError> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work);
        thread
            .map_err(MatcherError::new)?
            .join()
            .map_err(|_| MatcherError::new("the compiler failed"))
    })
}

fn build_factory(tokenizer: &Tokenizer) -> Result<ParserFactory, MatcherError> {
    let ends = tokenizer.end_tokens();
    let first_end = *ends.first().ok_or_else(|| MatcherError::new("the model has no end token"))?;
    // A token with llguidance's special marker matches only where a grammar names its id.
    let word = |token| match tokenizer.token_bytes(token) {
        bytes if tokenizer.is_control(token) || ends.contains(&token) => {
            [&[TokTrie::SPECIAL_TOKEN_MARKER], bytes].concat()
        }
        [TokTrie::SPECIAL_TOKEN_MARKER, ..] => Vec::new(),
        bytes => bytes.to_vec(),
    };
    let size = tokenizer.vocabulary_size() as u32;
    let words: Vec<_> = (0..size).map(word).collect();
    let trie = TokTrie::from(&TokRxInfo::new(size, first_end), &words).with_eos_tokens(ends);
    // With a real tokenizer llguidance would look ahead through all text that the grammar forces,
    // at a cost that none of its limits bounds. Without one, the model chooses that text's tokens.
    let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    let mut factory = ParserFactory::new_simple(&environment).map_err(MatcherError::new)?;
    let limits = factory.quiet().limits_mut();
    limits.max_lexer_states = MAX_LEXER_STATES;
    limits.verbose_errors = false;
    limits.max_items_in_row = MAX_ROW_ITEMS;
    limits.step_max_items = MAX_MASK_ITEMS;
    Ok(factory)
}
