//! How a GGUF file describes its tokenizer: what the converter writes and the tokenizer reads.

mod pre_tokenizers;
mod scheme;
mod splits;

pub use pre_tokenizers::{PRE_TOKENIZERS, PreTokenizer};
pub use scheme::{Scheme, SchemeError, SpacePrefix};
pub use splits::GPT2_SPLIT;

/// The metadata keys. Those under `tokenizer.covey` hold what llama.cpp infers from names; they
/// are optional, and llama.cpp ignores them.
pub mod keys {
    /// The kind of tokenizer: `gpt2` for byte-level BPE, and `llama` or `gemma4` for SentencePiece
    /// BPE.
    pub const MODEL: &str = "tokenizer.ggml.model";
    /// The name of a [`PreTokenizer`](super::PreTokenizer).
    pub const PRE: &str = "tokenizer.ggml.pre";
    /// Each token's spelling.
    pub const TOKENS: &str = "tokenizer.ggml.tokens";
    /// Each token's [`TokenType`](super::TokenType).
    pub const TYPES: &str = "tokenizer.ggml.token_type";
    /// Each token's SentencePiece score.
    pub const SCORES: &str = "tokenizer.ggml.scores";
    /// The BPE merges in the order in which they apply, each as two pieces with a space between
    /// them.
    pub const MERGES: &str = "tokenizer.ggml.merges";
    /// The token that begins a text.
    pub const BOS: &str = "tokenizer.ggml.bos_token_id";
    /// The token that ends a text.
    pub const EOS: &str = "tokenizer.ggml.eos_token_id";
    /// The token that ends a turn.
    pub const EOT: &str = "tokenizer.ggml.eot_token_id";
    /// The token that ends a message to a tool.
    pub const EOM: &str = "tokenizer.ggml.eom_token_id";
    /// Every token that ends generation, in Ollama's files.
    pub const EOS_LIST: &str = "tokenizer.ggml.eos_token_ids";
    /// The tokens that pad a code completion, name a repository and begin another file.
    pub const FIM_ENDS: [&str; 3] = [
        "tokenizer.ggml.fim_pad_token_id",
        "tokenizer.ggml.fim_rep_token_id",
        "tokenizer.ggml.fim_sep_token_id",
    ];
    /// The tokens that must never be sampled.
    pub const SUPPRESS: &str = "tokenizer.ggml.suppress_tokens";
    /// The token for what the vocabulary cannot spell.
    pub const UNKNOWN: &str = "tokenizer.ggml.unknown_token_id";
    /// The padding token.
    pub const PADDING: &str = "tokenizer.ggml.padding_token_id";
    /// Whether a prompt begins with BOS.
    pub const ADD_BOS: &str = "tokenizer.ggml.add_bos_token";
    /// Whether a text that is embedded ends with EOS.
    pub const ADD_EOS: &str = "tokenizer.ggml.add_eos_token";
    /// Whether SentencePiece puts a space before the text.
    pub const ADD_SPACE_PREFIX: &str = "tokenizer.ggml.add_space_prefix";
    /// Where SentencePiece puts that space, in newer files: `never`, `first` or `always`.
    pub const PREPEND_SCHEME: &str = "tokenizer.ggml.metaspace.prepend_scheme";
    /// The chat template.
    pub const CHAT_TEMPLATE: &str = "tokenizer.chat_template";
    /// The chat template for requests with tools, if the model has a separate one.
    pub const TOOL_CHAT_TEMPLATE: &str = "tokenizer.chat_template.tool_use";
    /// Every token that the checkpoint lists as ending generation.
    pub const END_TOKENS: &str = "tokenizer.covey.end_token_ids";
    /// The token that follows a text that is embedded, where that need not be EOS.
    pub const CLOSING: &str = "tokenizer.covey.closing_token_id";
    /// A flag that overrides the pre-tokenizer's `nfc`.
    pub const NFC: &str = "tokenizer.covey.nfc";
    /// A flag that overrides the pre-tokenizer's `whole_words`.
    pub const WHOLE_WORDS: &str = "tokenizer.covey.whole_words";
    /// Whether the space prefix comes at the start only, and not after each control token.
    pub const PREFIX_FIRST_ONLY: &str = "tokenizer.covey.space_prefix_first_only";
    /// The tokens that absorb the white space before them (`lstrip`).
    pub const STRIP_BEFORE: &str = "tokenizer.covey.strip_before_ids";
    /// The tokens that absorb the white space after them (`rstrip`).
    pub const STRIP_AFTER: &str = "tokenizer.covey.strip_after_ids";
}

/// A token's role, with GGUF's number for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenType {
    /// An ordinary piece of text, which BPE merges produce.
    Normal = 1,
    /// The token that stands for text that the vocabulary cannot spell.
    Unknown = 2,
    /// A special token, such as BOS or a role marker.
    Control = 3,
    /// An added token, which is matched as a whole wherever its text appears.
    UserDefined = 4,
    /// An entry that only pads the vocabulary to the size of the embedding table.
    Unused = 5,
    /// A byte-fallback token, spelled like `<0x0A>`.
    Byte = 6,
}

impl TokenType {
    /// Returns the type with this number. SentencePiece's files use the same numbers.
    pub fn from_id(id: i32) -> Option<Self> {
        [Self::Normal, Self::Unknown, Self::Control, Self::UserDefined, Self::Unused, Self::Byte]
            .into_iter()
            .find(|&ty| ty as i32 == id)
    }
}

/// The character that spells each byte in a byte-level vocabulary (GPT-2's `bytes_to_unicode`). A
/// printable Latin-1 byte is itself, and the others take U+0100 onwards.
pub const BYTE_LETTERS: [char; 256] = {
    let mut letters = ['\0'; 256];
    let mut byte = 0;
    let mut spare = 0x100;
    while byte < 256 {
        letters[byte] = byte as u8 as char;
        if !matches!(byte, 0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF) {
            letters[byte] = char::from_u32(spare).expect("below the surrogates");
            spare += 1;
        }
        byte += 1;
    }
    letters
};

/// Spells bytes as a byte-level vocabulary does.
pub fn spell_bytes(bytes: &[u8]) -> String {
    bytes.iter().map(|&byte| BYTE_LETTERS[usize::from(byte)]).collect()
}
