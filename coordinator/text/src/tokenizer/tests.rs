use covey_formats::vocabulary::{PRE_TOKENIZERS, keys};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use super::*;
use crate::fixtures::{byte_level, chatml, pieces, sentencepiece};

fn build(metadata: &Metadata) -> Tokenizer {
    Tokenizer::from_metadata(metadata).unwrap()
}

#[test]
fn merges_apply_in_order_and_never_across_words() {
    let tokenizer = build(&byte_level(&["b c", "a b", "Ġ a", "c Ġ"], &[], &[]));
    assert_eq!(pieces(&tokenizer, &tokenizer.encode_text("abc ac")), ["a", "bc", " a", "c"]);
}

#[test]
fn sentencepiece_joins_by_score_and_falls_back_to_bytes() {
    let tokenizer = build(&sentencepiece(&["bc", "ab", "▁a", "▁", "a", "b", "c"]));
    assert_eq!(pieces(&tokenizer, &tokenizer.encode_text("abc")), [" a", "bc"]);
    assert_eq!(tokenizer.encode_text("é")[1..], [0xC3, 0xA9]);
}

#[test]
fn a_prompt_has_one_bos() {
    let tokenizer = build(&sentencepiece(&["▁", "a"]));
    assert_eq!(tokenizer.encode_prompt("a"), [256, 258, 259]);
    assert_eq!(tokenizer.encode_prompt("<s>a"), [256, 258, 259]);
}

#[test]
fn control_tokens_are_parsed_only_on_request() {
    let tokenizer = chatml();
    assert_eq!(tokenizer.encode_with_control("a<|im_end|><think>"), [97, 257, 259]);
    let plain = tokenizer.encode_text("<|im_end|><think>");
    assert_eq!((plain.len(), plain[10]), (11, 259));
}

#[test]
fn end_tokens_are_those_listed_and_those_known() {
    let mut metadata = byte_level(&[], &["<a>", "<b>", "<c>", "<|eot_id|>"], &[]);
    metadata.insert(keys::EOS, 256_u32);
    metadata.insert(keys::END_TOKENS, vec![258_u32]);
    assert_eq!(build(&metadata).end_tokens(), [256, 258, 259]);
    let harmony = byte_level(&[], &["<|end|>", "<|return|>", "<|call|>"], &[]);
    assert_eq!(build(&harmony).end_tokens(), [257, 258]);
}

#[test]
fn every_pre_tokenizer_keeps_all_of_any_text() {
    let parts = ["a", "Zé", " ", "\n", "\r\n", "\t", "12", "'s", "你好", "🙂", "\0", "_", "…"];
    let mut rng = StdRng::seed_from_u64(1);
    for pre in PRE_TOKENIZERS {
        let mut metadata = byte_level(&["Ġ Ġ", "Ġ a", "1 2"], &[], &[]);
        metadata.insert(keys::PRE, pre.names[0]);
        let tokenizer = build(&metadata);
        for _ in 0..50 {
            let length = rng.random_range(0..30);
            let text: String = (0..length).map(|_| *parts.choose(&mut rng).unwrap()).collect();
            assert_eq!(tokenizer.decode(&tokenizer.encode_text(&text)), text, "{:?}", pre.names);
        }
    }
}

#[test]
fn long_text_is_cut_into_windows_without_changing_its_tokens() {
    let tokenizer = build(&byte_level(&["a b", "Ġ ab", "Ġab c"], &[], &[]));
    assert_eq!(tokenizer.encode_text(&" abc".repeat(WINDOW_BYTES)), vec![258; WINDOW_BYTES]);
    let unbroken = " ".repeat(3 * WINDOW_BYTES);
    assert_eq!(tokenizer.decode(&tokenizer.encode_text(&unbroken)), unbroken);
}

#[test]
fn an_unknown_or_damaged_vocabulary_is_refused_by_name() {
    let cases: [(&str, covey_formats::Value, &str); 4] = [
        (keys::PRE, "martian".into(), "\"martian\""),
        (keys::MODEL, "bert".into(), "\"bert\""),
        (keys::EOS, 999_u32.into(), "eos_token_id is 999"),
        (keys::TYPES, vec![1_i32].into(), "1 items for 256 tokens"),
    ];
    for (key, value, words) in cases {
        let mut metadata = byte_level(&[], &[], &[]);
        metadata.insert(key, value);
        let message = Tokenizer::check(&metadata).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
}
