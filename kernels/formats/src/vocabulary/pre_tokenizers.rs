//! The ways in which byte-level vocabularies cut text into words, as their makers publish them.

use super::splits::*;

/// What a value of `tokenizer.ggml.pre` means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PreTokenizer {
    /// llama.cpp's names for the pre-tokenizer. The converter writes the first.
    pub names: &'static [&'static str],
    /// The Oniguruma patterns, in order. Each splits, around its matches, the pieces that the one
    /// before it left.
    pub splits: &'static [&'static str],
    /// Whether text is first normalised to Unicode's NFC.
    pub nfc: bool,
    /// Whether a word that is in the vocabulary is one token, whatever the merges would make of it
    /// (`ignore_merges`).
    pub whole_words: bool,
    /// Whether a prompt begins with BOS when the file does not say.
    pub adds_bos: bool,
}

impl PreTokenizer {
    /// Finds the pre-tokenizer that a file names.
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

/// Every byte-level pre-tokenizer that llama.cpp names. Of several with the same patterns, the
/// converter takes the first that fits best.
pub const PRE_TOKENIZERS: &[PreTokenizer] = &[
    PreTokenizer::new(GPT2_NAMES, &[GPT2_SPLIT]),
    PreTokenizer::new(&["olmo", "mpt"], &[GPT2_SPLIT]).nfc(),
    PreTokenizer::new(STARCODER_NAMES, &[r"\p{N}", GPT2_SPLIT]),
    PreTokenizer::new(LLAMA3_NAMES, &[LLAMA3]).whole_words().adds_bos(),
    PreTokenizer::new(&["dbrx", "smaug-bpe"], &[LLAMA3]),
    PreTokenizer::new(&["glm4", "chatglm-bpe", "glm5"], &[LLAMA3]).whole_words(),
    PreTokenizer::new(&["qwen2", "deepseek-r1-qwen", "f2llmv2"], &[QWEN2]).nfc(),
    PreTokenizer::new(LIKE_QWEN2_NAMES, &[QWEN2]),
    PreTokenizer::new(&["qwen35"], &[QWEN35]).nfc(),
    PreTokenizer::new(&["tekken", "pixtral", "nemotron-3.5-embed"], &[TEKKEN])
        .whole_words()
        .adds_bos(),
    PreTokenizer::new(&["tekken-num3"], TEKKEN_THOUSANDS).whole_words().adds_bos(),
    PreTokenizer::new(&["gpt-4o", "llama4", "inkling2", "granite-embed-multi-97m"], &[O200K])
        .whole_words(),
    PreTokenizer::new(&["minimax-m2"], &[O200K]).nfc(),
    PreTokenizer::new(&["kanana2", "talkie"], &[O200K]),
    PreTokenizer::new(&["kimi-k2"], &[KIMI_K2]).whole_words(),
    PreTokenizer::new(&["deepseek-v3", "hunyuan-dense", "joyai-llm", "hy_v4"], DEEPSEEK_V3),
    PreTokenizer::new(&["deepseek-coder"], DEEPSEEK_CODER),
    PreTokenizer::new(&["deepseek-llm"], DEEPSEEK_LLM),
    PreTokenizer::new(&["default"], DEFAULT),
    PreTokenizer::new(&["afmoe"], AFMOE),
    PreTokenizer::new(&["bailingmoe", "bailingmoe2", "llada-moe"], &[BAILING]),
    PreTokenizer::new(&["bloom", "poro-chat", "gpt3-finnish"], &[BLOOM]),
    PreTokenizer::new(&["chameleon"], CHAMELEON).adds_bos(),
    PreTokenizer::new(&["exaone-moe"], &[EXAONE_MOE]),
    PreTokenizer::new(&["falcon"], FALCON),
    PreTokenizer::new(&["flint"], FLINT),
    PreTokenizer::new(&["jais-2"], &[JAIS2]),
    PreTokenizer::new(&["k2-horizon"], &[K2_HORIZON]),
    PreTokenizer::new(&["laguna"], &[r"[^\n]+|[\n]+", QWEN2]),
    PreTokenizer::new(&["minicpm5"], MINICPM5).whole_words(),
    PreTokenizer::new(&["seed-coder"], &[SEED_CODER]),
    PreTokenizer::new(&["spark2_5"], SPARK),
    PreTokenizer::new(&["superbpe"], SUPERBPE),
    PreTokenizer::new(&["tiny_aya", "cohere2moe"], TINY_AYA),
    PreTokenizer::new(&["ufakzeka"], &[UFAKZEKA]),
    PreTokenizer::new(&["viking"], &[BLOOM, r"\p{N}"]),
    PreTokenizer::new(&["youtu"], YOUTU).whole_words(),
    PreTokenizer::new(&["zonos3"], &[ZONOS3]),
];

const GPT2_NAMES: &[&str] = &[
    "gpt-2",
    "phi-2",
    "a.x-4.0",
    "exaone4",
    "gigachat",
    "granite-docling",
    "jais",
    "jina-de",
    "jina-es",
    "jina-v1-en",
    "jina-v2-code",
    "jina-v2-de",
    "jina-v2-es",
    "mellum",
    "modern-bert",
    "roberta-bpe",
    "trillion",
];

const STARCODER_NAMES: &[&str] =
    &["smollm", "starcoder", "refact", "codeshell", "command-r", "exaone", "mellum2", "minerva-7b"];

const LLAMA3_NAMES: &[&str] = &[
    "llama-bpe",
    "llama3",
    "llama-v3",
    "falcon3",
    "falcon-h1",
    "jina-v5-nano",
    "lfm2",
    "midm-2.0",
];

const LIKE_QWEN2_NAMES: &[&str] =
    &["stablelm2", "domyn-edge", "grok-2", "hunyuan", "kormo", "megrez", "solar-open"];
