//! The context and the KV pool that the flags allow.

use covey_proto::{Failure, PAGE_TOKENS, peer::LoadOptions};

use super::invalid;

const MAX_DEFAULT_CONTEXT: u32 = 65_536;

/// A default context is not lowered below this: the model does not fit instead.
const LEAST_DEFAULT_CONTEXT: u32 = 512;

/// A default context is worth a slower plan up to this length, and no further.
const NEEDED_DEFAULT_CONTEXT: u32 = 4096;

/// The sizes that the pool may have, in pages.
pub(super) struct Pool {
    /// No plan has less.
    pub least: u32,
    /// Up to here, size matters more than speed.
    pub needed: u32,
    /// No plan has more.
    pub wanted: u32,
    /// The context, given enough pages.
    full_context: u32,
    trained_context: u32,
}

impl Pool {
    pub fn new(options: &LoadOptions, trained_context: u32) -> Result<Self, Failure> {
        let default_context = trained_context.min(MAX_DEFAULT_CONTEXT);
        let (full_context, tokens) = match (options.context, options.kv_tokens) {
            (Some(0), _) => return Err(invalid("--context must be at least 1")),
            (_, Some(0)) => return Err(invalid("--kv-tokens must be at least 1")),
            (Some(context), Some(tokens)) if tokens < context => {
                return Err(invalid(format!(
                    "--kv-tokens {tokens} cannot hold one sequence of --context {context}; \
                     raise the first or lower the second"
                )));
            }
            (context, Some(tokens)) => {
                (context.unwrap_or(default_context.min(tokens)), [tokens; 3])
            }
            (Some(context), None) => (context, [context, context, context.saturating_mul(2)]),
            (None, None) => {
                let least = default_context.min(LEAST_DEFAULT_CONTEXT);
                let needed = default_context.min(NEEDED_DEFAULT_CONTEXT);
                (default_context, [least, needed, 2 * default_context])
            }
        };
        let [least, needed, wanted] = tokens.map(|tokens| tokens.div_ceil(PAGE_TOKENS));
        Ok(Self { least, needed, wanted, full_context, trained_context })
    }

    /// The longest sequence in a pool of `pages`.
    pub fn context(&self, pages: u32) -> u32 {
        self.full_context.min(pages.saturating_mul(PAGE_TOKENS))
    }

    /// What a user should know about a pool of `pages`. If it was `held_back`, a slower plan could
    /// have had more.
    pub fn notes(&self, pages: u32, held_back: bool) -> Vec<String> {
        let (context, tokens) = (self.context(pages), pages.saturating_mul(PAGE_TOKENS));
        let cause = |flag| match held_back {
            true => format!("to fit the fastest nodes; a larger {flag} takes a slower plan"),
            false => "to fit in memory".to_owned(),
        };
        let mut notes = Vec::new();
        if context < self.full_context {
            let (full, cause) = (self.full_context, cause("--context"));
            notes.push(format!("the context is lowered from {full} to {context} tokens {cause}"));
        } else if pages < self.wanted {
            let cause = cause("--kv-tokens");
            notes.push(format!(
                "the KV pool is lowered from twice the context to {tokens} tokens {cause}"
            ));
        }
        if context > self.trained_context {
            notes.push(format!(
                "the model was trained on {} tokens, and may answer badly beyond them",
                self.trained_context
            ));
        }
        notes
    }
}
