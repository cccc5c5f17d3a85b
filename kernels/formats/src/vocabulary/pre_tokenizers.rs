//! The ways in which byte-level vocabularies cut text into words, as their makers publish them.

/// What a value of `tokenizer.ggml.pre` means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PreTokenizer {
    /// llama.cpp's names for it. The converter writes the first.
    pub names: &'static [&'static str],
    /// Oniguruma patterns. Each cuts, around its matches, the pieces that the one before left.
    pub splits: &'static [&'static str],
    /// Text is put in Unicode's composed form first.
    pub nfc: bool,
    /// A word that is in the vocabulary is one token, whatever the merges would make of it.
    pub whole_words: bool,
    /// A prompt begins with BOS unless the file says otherwise.
    pub adds_bos: bool,
}

impl PreTokenizer {
    /// The pre-tokenizer that a file names.
    pub fn named(name: &str) -> Option<&'static Self> {
        PRE_TOKENIZERS.iter().find(|pre| pre.names.contains(&name))
    }

    const fn new(names: &'static [&'static str], splits: &'static [&'static str]) -> Self {
        Self { names, splits, nfc: false, whole_words: false, adds_bos: false }
    }

    const fn nfc(self) -> Self {
        Self { nfc: true, ..self }
    }

    const fn whole_words(self) -> Self {
        Self { whole_words: true, ..self }
    }

    const fn adds_bos(self) -> Self {
        Self { adds_bos: true, ..self }
    }
}

/// The pattern that is built into the `ByteLevel` step of a `tokenizer.json`.
pub const GPT2_SPLIT: &str =
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";

const LLAMA3: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

const QWEN2: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

const QWEN35: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}",
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

const O200K: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

const KIMI_K2: &str = concat!(
    r"[\p{Han}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

const DEEPSEEK_V3: &[&str] = &[
    r"\p{N}{1,3}",
    "[\u{4E00}-\u{9FA5}\u{3040}-\u{309F}\u{30A0}-\u{30FF}]+",
    concat!(
        r##"[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"##,
        r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*",
        r"|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
];

const DEEPSEEK_CODER: &[&str] = &[
    r"[\r\n]",
    r"\s?\p{L}+",
    r"\s?\p{P}+",
    "[\u{4E00}-\u{9FA5}\u{800}-\u{4E00}\u{AC00}-\u{D7FF}]+",
    r"\p{N}",
];

/// Every supported pre-tokenizer.
pub const PRE_TOKENIZERS: &[PreTokenizer] = &[
    PreTokenizer::new(&["gpt-2", "phi-2"], &[GPT2_SPLIT]),
    PreTokenizer::new(&["olmo", "mpt"], &[GPT2_SPLIT]).nfc(),
    PreTokenizer::new(&["smollm", "starcoder", "refact"], &[r"\p{N}", GPT2_SPLIT]),
    PreTokenizer::new(&["llama-bpe", "llama3", "llama-v3"], &[LLAMA3]).whole_words().adds_bos(),
    PreTokenizer::new(&["dbrx", "smaug-bpe"], &[LLAMA3]),
    PreTokenizer::new(&["glm4", "chatglm-bpe"], &[LLAMA3]).whole_words(),
    PreTokenizer::new(&["qwen2", "deepseek-r1-qwen"], &[QWEN2]).nfc(),
    PreTokenizer::new(&["qwen35"], &[QWEN35]).nfc(),
    PreTokenizer::new(&["tekken"], &[TEKKEN]).whole_words().adds_bos(),
    PreTokenizer::new(&["gpt-4o", "llama4"], &[O200K]).whole_words(),
    PreTokenizer::new(&["minimax-m2"], &[O200K]).nfc(),
    PreTokenizer::new(&["kimi-k2"], &[KIMI_K2]).whole_words(),
    PreTokenizer::new(&["deepseek-v3"], DEEPSEEK_V3),
    PreTokenizer::new(&["deepseek-coder"], DEEPSEEK_CODER),
];
