//! The `tokenizer.*` keys of a GGUF file, checked and borrowed.
//!
//! - `end_tokens`: the tokens that end a turn though the file does not say so.

mod end_tokens;

use covey_formats::vocabulary::{Scheme, TokenType, keys};
use covey_formats::{Metadata, Strings};

use super::TokenizerError;

/// Two pieces that join into a third.
pub(super) type Pair<'a> = (&'a str, &'a str);

/// Tokens that begin a turn or its text. Typed as normal, they would reach the model in pieces.
const TURN_MARKERS: [&str; 5] =
    ["<start_of_turn>", "<|turn>", "<|im_start|>", "<|start_header_id|>", "<|end_header_id|>"];

pub(super) struct Vocabulary<'a> {
    pub scheme: Scheme,
    pub tokens: &'a Strings,
    pub types: Vec<TokenType>,
    /// Each token's score. The scores are needed only if `merges` is absent.
    pub scores: Vec<f32>,
    pub merges: Option<&'a Strings>,
    pub added_bos: Option<u32>,
    pub added_eos: Option<u32>,
    pub end_tokens: Vec<u32>,
    pub strip_before: Vec<u32>,
    pub strip_after: Vec<u32>,
}

impl<'a> Vocabulary<'a> {
    pub fn read(metadata: &'a Metadata) -> Result<Self, TokenizerError> {
        let scheme = Scheme::read(metadata)?;
        let tokens: &Strings = metadata.required(keys::TOKENS)?;
        let mut vocabulary = Self {
            scheme,
            tokens,
            types: types(metadata, tokens.len())?,
            scores: metadata.optional(keys::SCORES)?.unwrap_or_default(),
            merges: match scheme {
                Scheme::ByteLevel(_) => Some(metadata.required(keys::MERGES)?),
                Scheme::SentencePiece(_) => metadata.optional(keys::MERGES)?,
            },
            added_bos: None,
            added_eos: None,
            end_tokens: Vec::new(),
            strip_before: metadata.optional(keys::STRIP_BEFORE)?.unwrap_or_default(),
            strip_after: Vec::new(),
        };
        if vocabulary.merges.is_none() {
            one_for_each(keys::SCORES, vocabulary.scores.len(), tokens.len())?;
        }
        let known_ends = end_tokens::known(&vocabulary);
        vocabulary.end_tokens = [vocabulary.stated_ends(metadata)?, known_ends.clone()].concat();
        vocabulary.end_tokens.sort_unstable();
        vocabulary.end_tokens.dedup();
        let usually_adds_bos = match scheme {
            Scheme::ByteLevel(pre) => pre.adds_bos,
            Scheme::SentencePiece(_) => true,
        };
        let bos = vocabulary.token(metadata, keys::BOS)?;
        if metadata.optional(keys::ADD_BOS)?.unwrap_or(usually_adds_bos) || is_gemma4(metadata) {
            vocabulary.added_bos = bos;
        }
        let adds_eos = metadata.optional(keys::ADD_EOS)? == Some(true);
        let eos = if adds_eos { vocabulary.token(metadata, keys::EOS)? } else { None };
        vocabulary.added_eos = vocabulary.token(metadata, keys::CLOSING)?.or(eos);
        vocabulary.correct_types(&known_ends, bos);
        vocabulary.strip_after = vocabulary.find_strip_after(metadata)?;
        Ok(vocabulary)
    }

    /// Marks as control tokens the markers that converters often type as text. A template could not
    /// write such a marker if it were a normal token, and a message could end its own turn with a
    /// user-defined one.
    fn correct_types(&mut self, known_ends: &[u32], bos: Option<u32>) {
        let has_byte_fallback = matches!(self.scheme, Scheme::SentencePiece(_));
        for ((token, text), ty) in (0..).zip(self.tokens.iter()).zip(&mut self.types) {
            let is_end = self.end_tokens.binary_search(&token).is_ok();
            let is_tag = text.len() > 2 && text.starts_with('<') && text.ends_with('>');
            *ty = match *ty {
                TokenType::Unknown => TokenType::Unknown,
                _ if known_ends.binary_search(&token).is_ok() => TokenType::Control,
                TokenType::UserDefined if is_end => TokenType::Control,
                TokenType::Normal if !is_tag => TokenType::Normal,
                TokenType::Normal if has_byte_fallback && fallback_byte(text).is_some() => {
                    TokenType::Byte
                }
                TokenType::Normal
                    if is_end || bos == Some(token) || TURN_MARKERS.contains(&text) =>
                {
                    TokenType::Control
                }
                stated => stated,
            };
        }
    }

    /// Each token's id, spelling and type.
    pub fn entries(&self) -> impl Iterator<Item = (u32, &'a str, TokenType)> {
        (0..).zip(self.tokens.iter()).zip(&self.types).map(|((id, text), &ty)| (id, text, ty))
    }

    /// The file's merges, in order.
    pub fn pairs(&self) -> impl Iterator<Item = Pair<'a>> {
        self.merges.into_iter().flat_map(Strings::iter).filter_map(|pair| pair.split_once(' '))
    }

    fn token(&self, metadata: &Metadata, key: &str) -> Result<Option<u32>, TokenizerError> {
        metadata.optional(key)?.map(|token| self.within(key, token)).transpose()
    }

    fn within(&self, key: &str, token: u32) -> Result<u32, TokenizerError> {
        let size = self.tokens.len();
        let problem = || format!("{key} is {token}, and there are {size} tokens");
        ((token as usize) < size).then_some(token).ok_or_else(|| TokenizerError::Damaged(problem()))
    }

    /// The end tokens that the file's keys name.
    fn stated_ends(&self, metadata: &Metadata) -> Result<Vec<u32>, TokenizerError> {
        let mut ends = Vec::new();
        for key in [keys::EOS, keys::EOT, keys::EOM] {
            ends.extend(self.token(metadata, key)?);
        }
        for token in metadata.optional::<Vec<u32>>(keys::END_TOKENS)?.unwrap_or_default() {
            ends.push(self.within(keys::END_TOKENS, token)?);
        }
        // llama.cpp and Ollama pass over an id that is out of range here, so files with one are in
        // use.
        let mut others: Vec<i64> = metadata.optional(keys::EOS_LIST)?.unwrap_or_default();
        for key in keys::FIM_ENDS {
            others.extend(metadata.optional::<i64>(key)?);
        }
        let range = 0..self.tokens.len() as i64;
        ends.extend(others.into_iter().filter(|id| range.contains(id)).map(|id| id as u32));
        Ok(ends)
    }

    /// Files from llama.cpp's converter do not say that Phi-3's role markers swallow white space.
    fn find_strip_after(&self, metadata: &Metadata) -> Result<Vec<u32>, TokenizerError> {
        if let Some(tokens) = metadata.optional(keys::STRIP_AFTER)? {
            return Ok(tokens);
        }
        let is_phi3 = metadata.optional("general.architecture")? == Some("phi3")
            && matches!(self.scheme, Scheme::SentencePiece(_));
        let markers = self.entries().filter(|&(_, text, ty)| {
            is_phi3 && ty != TokenType::Normal && text.starts_with("<|") && text != "<|endoftext|>"
        });
        Ok(markers.map(|(token, ..)| token).collect())
    }
}

/// Gemma 4's files may say that it takes no BOS, since its template writes one. Without BOS, it
/// continues a plain prompt with nonsense.
fn is_gemma4(metadata: &Metadata) -> bool {
    let names = ["general.architecture", keys::MODEL, keys::PRE];
    names.iter().any(|key| metadata.required(key) == Ok("gemma4"))
}

fn types(metadata: &Metadata, tokens: usize) -> Result<Vec<TokenType>, TokenizerError> {
    let Some(ids) = metadata.optional::<Vec<i32>>(keys::TYPES)? else {
        return Ok(vec![TokenType::Normal; tokens]);
    };
    one_for_each(keys::TYPES, ids.len(), tokens)?;
    let unknown = |id| TokenizerError::Damaged(format!("{id} is not a token type"));
    ids.into_iter().map(|id| TokenType::from_id(id).ok_or_else(|| unknown(id))).collect()
}

fn one_for_each(key: &str, items: usize, tokens: usize) -> Result<(), TokenizerError> {
    if items == tokens {
        return Ok(());
    }
    Err(TokenizerError::Damaged(format!("{key} has {items} items for {tokens} tokens")))
}

/// The byte that a piece such as `<0x0A>` stands for.
pub(super) fn fallback_byte(piece: &str) -> Option<u8> {
    u8::from_str_radix(piece.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok()
}
