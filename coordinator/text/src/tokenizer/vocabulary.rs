//! The `tokenizer.*` keys of a GGUF file, checked and borrowed.

use covey_formats::vocabulary::{PRE_TOKENIZERS, PreTokenizer, TokenType, keys};
use covey_formats::{Metadata, Strings};

use super::TokenizerError;
use super::merges::Pair;
use super::sentencepiece::SpacePrefix;

/// Tokens that end a turn in some family. Many files name only one of their end tokens.
const END_OF_TURN: [&str; 17] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|im_end|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<|observation|>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<|EOT|>",
    "[EOT]",
    "[EOS]",
    "<｜end▁of▁sentence｜>",
];

#[derive(Debug, Clone, Copy)]
pub(super) enum Scheme {
    ByteLevel(PreTokenizer),
    SentencePiece(SpacePrefix),
}

pub(super) struct Vocabulary<'a> {
    pub scheme: Scheme,
    pub tokens: &'a Strings,
    pub types: Vec<TokenType>,
    /// One for each token wherever `merges` is absent.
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
        let scheme = scheme(metadata)?;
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
        vocabulary.end_tokens = vocabulary.find_end_tokens(metadata)?;
        vocabulary.strip_after = vocabulary.find_strip_after(metadata)?;
        let usually_adds_bos = match scheme {
            Scheme::ByteLevel(pre) => pre.adds_bos,
            Scheme::SentencePiece(_) => true,
        };
        let bos = vocabulary.token(metadata, keys::BOS)?;
        if metadata.optional(keys::ADD_BOS)?.unwrap_or(usually_adds_bos) {
            vocabulary.added_bos = bos;
        }
        let adds_eos = metadata.optional(keys::ADD_EOS)? == Some(true);
        let eos = vocabulary.token(metadata, keys::EOS)?.filter(|_| adds_eos);
        vocabulary.added_eos = vocabulary.token(metadata, keys::CLOSING)?.or(eos);
        // Were an end token user-defined, a message could end its own turn.
        for &token in &vocabulary.end_tokens {
            if let ty @ TokenType::UserDefined = &mut vocabulary.types[token as usize] {
                *ty = TokenType::Control;
            }
        }
        Ok(vocabulary)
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

    fn find_end_tokens(&self, metadata: &Metadata) -> Result<Vec<u32>, TokenizerError> {
        let known = |&(_, text, ty): &(u32, &str, TokenType)| {
            ty != TokenType::Normal && END_OF_TURN.contains(&text)
        };
        let known: Vec<_> = self.entries().filter(known).collect();
        // In Harmony `<|end|>` only separates the messages of one turn.
        let is_harmony = known.iter().any(|&(_, text, _)| text == "<|return|>");
        let known = known.into_iter().filter(|&(_, text, _)| !(is_harmony && text == "<|end|>"));
        let mut ends: Vec<_> = known.map(|(token, ..)| token).collect();
        for key in [keys::EOS, keys::EOT, keys::EOM] {
            ends.extend(self.token(metadata, key)?);
        }
        for token in metadata.optional::<Vec<u32>>(keys::END_TOKENS)?.unwrap_or_default() {
            ends.push(self.within(keys::END_TOKENS, token)?);
        }
        ends.sort_unstable();
        ends.dedup();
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

fn scheme(metadata: &Metadata) -> Result<Scheme, TokenizerError> {
    let flag = |key, usual| metadata.optional(key).map(|flag| flag.unwrap_or(usual));
    match metadata.required(keys::MODEL)? {
        "gpt2" => {
            let name = metadata.optional(keys::PRE)?.unwrap_or("default");
            let pre = PreTokenizer::named(name).ok_or_else(|| {
                let known: Vec<_> = PRE_TOKENIZERS.iter().map(|pre| pre.names[0]).collect();
                TokenizerError::UnknownPreTokenizer { name: name.into(), known: known.join(", ") }
            })?;
            let nfc = flag(keys::NFC, pre.nfc)?;
            let whole_words = flag(keys::WHOLE_WORDS, pre.whole_words)?;
            Ok(Scheme::ByteLevel(PreTokenizer { nfc, whole_words, ..*pre }))
        }
        model @ ("llama" | "gemma4") => {
            let prefixed = flag(keys::ADD_SPACE_PREFIX, model == "llama")?;
            Ok(Scheme::SentencePiece(match (prefixed, flag(keys::PREFIX_FIRST_ONLY, false)?) {
                (false, _) => SpacePrefix::Never,
                (true, false) => SpacePrefix::EachSpan,
                (true, true) => SpacePrefix::FirstSpan,
            }))
        }
        other => Err(TokenizerError::UnknownModel(other.into())),
    }
}

fn types(metadata: &Metadata, tokens: usize) -> Result<Vec<TokenType>, TokenizerError> {
    let Some(ids) = metadata.optional::<Vec<i32>>(keys::TYPES)? else {
        return Ok(vec![TokenType::Normal; tokens]);
    };
    one_for_each(keys::TYPES, ids.len(), tokens)?;
    let unknown = |id| TokenizerError::Damaged(format!("{id} is no token type"));
    ids.into_iter().map(|id| TokenType::from_id(id).ok_or_else(|| unknown(id))).collect()
}

fn one_for_each(key: &str, items: usize, tokens: usize) -> Result<(), TokenizerError> {
    if items == tokens {
        return Ok(());
    }
    Err(TokenizerError::Damaged(format!("{key} has {items} items for {tokens} tokens")))
}
