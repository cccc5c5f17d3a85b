//! Log-probabilities, in the form of chat and in the older form of completions.

use serde::{Serialize, Serializer};

use crate::{
    error::ApiError,
    http::fields::Fields,
    service::event::{Piece, ScoredToken, TopLogprob},
};

/// JSON has no minus infinity, and this is what OpenAI writes in its place.
const IMPOSSIBLE: f32 = -9999.0;

#[derive(Clone, Copy)]
pub(super) enum TokenNames {
    Text,
    /// Tokens are named like `token_id:123`, which tells apart those that have the same text.
    Ids,
}

impl TokenNames {
    pub fn read(fields: &mut Fields) -> Result<Self, ApiError> {
        Ok(if fields.take_flag("return_tokens_as_token_ids")? { Self::Ids } else { Self::Text })
    }

    fn name(self, piece: &Piece) -> String {
        match (self, std::str::from_utf8(&piece.bytes)) {
            (Self::Ids, _) => format!("token_id:{}", piece.id),
            (Self::Text, Ok(text)) => text.to_owned(),
            (Self::Text, Err(_)) => {
                let escapes = piece.bytes.iter().map(|byte| format!("\\x{byte:02x}"));
                format!("bytes:{}", escapes.collect::<String>())
            }
        }
    }
}

#[derive(Serialize)]
pub(super) struct ChatLogprobs {
    content: Vec<ChatToken>,
    refusal: (),
}

#[derive(Serialize)]
struct ChatToken {
    token: String,
    logprob: f32,
    bytes: Vec<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<ChatToken>>,
}

impl ChatLogprobs {
    pub fn new(tokens: Vec<ScoredToken>, names: TokenNames) -> Self {
        let entry = |piece: Piece, logprob: f32, top_logprobs| ChatToken {
            token: names.name(&piece),
            logprob: logprob.max(IMPOSSIBLE),
            bytes: piece.bytes,
            top_logprobs,
        };
        let content = tokens.into_iter().map(|token| {
            let top = token.top.into_iter().map(|top| entry(top.piece, top.logprob, None));
            entry(token.piece, token.logprob.unwrap_or(IMPOSSIBLE), Some(top.collect()))
        });
        Self { content: content.collect(), refusal: () }
    }
}

#[derive(Default, Serialize)]
pub(super) struct CompletionLogprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    top_logprobs: Vec<Option<Ranking>>,
    text_offset: Vec<usize>,
}

/// An object from names to log-probabilities, best first.
struct Ranking(Vec<(String, f32)>);

impl Serialize for Ranking {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, logprob)| (name, logprob)))
    }
}

impl CompletionLogprobs {
    pub fn new(tokens: Vec<ScoredToken>, names: TokenNames) -> Self {
        let mut all = Self::default();
        for ScoredToken { piece, offset, logprob, top } in tokens {
            all.tokens.push(names.name(&piece));
            all.token_logprobs.push(logprob.map(|logprob| logprob.max(IMPOSSIBLE)));
            all.text_offset.push(offset);
            // The sampled token is always listed too, as it is by OpenAI.
            all.top_logprobs.push(logprob.map(|logprob| {
                let mut ranking: Vec<(String, f32)> = Vec::new();
                for TopLogprob { piece, logprob } in
                    top.into_iter().chain([TopLogprob { piece, logprob }])
                {
                    let name = names.name(&piece);
                    if ranking.iter().all(|(listed, _)| *listed != name) {
                        ranking.push((name, logprob.max(IMPOSSIBLE)));
                    }
                }
                Ranking(ranking)
            }));
        }
        all
    }
}
