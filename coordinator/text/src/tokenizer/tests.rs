use covey_formats::Header;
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

fn spelled_ends(metadata: &Metadata) -> Vec<String> {
    let tokenizer = build(metadata);
    pieces(&tokenizer, tokenizer.end_tokens())
}

#[test]
fn known_markers_are_control_tokens_whatever_the_file_types_them() {
    let tokenizer = build(&sentencepiece(&["<start_of_turn>", "<end_of_turn>", "<|fim_pad|>"]));
    assert_eq!(tokenizer.end_tokens(), [257, 259, 260]);
    assert_eq!(tokenizer.encode_with_control("<start_of_turn><end_of_turn>"), [258, 259]);
    assert!(tokenizer.is_control(259) && !tokenizer.encode_text("<end_of_turn>").contains(&259));
    let code = ["<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "[e~["];
    assert_eq!(spelled_ends(&byte_level(&[], &["<|fim_prefix|>"], &code)), code);
}

#[test]
fn a_spelling_ends_the_turn_only_in_the_vocabularies_where_it_means_that() {
    let ends = |merges, control, other| spelled_ends(&byte_level(merges, control, other));
    assert_eq!(ends(&[], &["<|im_end|>", "<|user|>"], &["</s>"]), ["<|im_end|>", "</s>"]);
    assert_eq!(ends(&["< /", "</ s", "</s >"], &["<|im_end|>"], &[]), ["<|im_end|>"]);
    assert_eq!(ends(&[], &["<end_of_turn>"], &["</s>"]), ["<end_of_turn>"]);
    assert_eq!(ends(&[], &["<|end|>", "<|calls|>", "<|flush|>"], &[]), ["<|calls|>", "<|flush|>"]);
    assert_eq!(ends(&[], &["<|user|>", "<|observation|>"], &[]), ["<|user|>", "<|observation|>"]);
}

#[test]
fn ollamas_list_of_end_tokens_and_the_keys_for_code_count() {
    let mut metadata = byte_level(&[], &["<a>", "<b>", "<c>"], &[]);
    metadata.insert(keys::EOS_LIST, vec![256, -1, 999]);
    metadata.insert(keys::FIM_ENDS[2], 258_u32);
    assert_eq!(spelled_ends(&metadata), ["<a>", "<c>"]);
}

#[test]
fn gemma_4_has_one_bos_whatever_its_file_says() {
    for key in ["general.architecture", keys::MODEL, keys::PRE] {
        let mut metadata = sentencepiece(&["a"]);
        metadata.insert(keys::ADD_BOS, false);
        metadata.insert(keys::ADD_SPACE_PREFIX, false);
        assert_eq!(build(&metadata).encode_prompt("a"), [258]);
        metadata.insert(key, "gemma4");
        assert_eq!(build(&metadata).encode_prompt("a"), [256, 258]);
        assert_eq!(build(&metadata).encode_prompt("<s>a"), [256, 258]);
    }
}

#[test]
fn ollamas_gemma_4_has_no_space_prefix_and_falls_back_to_bytes_typed_as_text() {
    let mut metadata = sentencepiece(&["▁", "a"]);
    metadata.insert(keys::PRE, "gemma4");
    metadata.remove(keys::TYPES);
    let tokenizer = build(&metadata);
    assert_eq!(tokenizer.encode_text("aé"), [259, 0xC3, 0xA9]);
    assert_eq!(tokenizer.decode(&[0xC3, 0xA9]), "é");
}

/// The metadata of a file of this architecture, once it has been opened.
fn opened(architecture: &str, mut metadata: Metadata) -> Metadata {
    metadata.insert("general.architecture", architecture);
    Header::join(vec![Header { metadata, tensors: Vec::new() }]).unwrap().metadata
}

#[test]
fn a_file_without_a_pre_tokenizer_is_refused_unless_its_family_tells() {
    let without = |control| {
        let mut metadata = byte_level(&["1 2", "12 3"], control, &[]);
        metadata.remove(keys::PRE);
        metadata
    };
    let llama3 = opened("llama", without(&["<|start_header_id|>", "<|eot_id|>"]));
    assert_eq!(build(&llama3).encode_text("123"), [257]);
    assert_eq!(build(&opened("qwen2", without(&[]))).encode_text("123").len(), 3);
    let error = Tokenizer::check(&opened("llama", without(&[]))).unwrap_err();
    assert!(error.to_string().contains("does not name its pre-tokenizer"));
}

#[test]
fn ollamas_gemma_3_gets_gemmas_template_and_no_space_prefix() {
    let metadata = opened("gemma3", sentencepiece(&["▁", "a"]));
    assert_eq!(build(&metadata).encode_text("a"), [259]);
    let messages = [("system", "Rhyme."), ("user", "Hi"), ("assistant", "Sky"), ("user", "Go")];
    let messages = messages.map(|(role, text)| serde_json::json!({"role": role, "content": text}));
    let request = crate::ChatRequest::from_json(&serde_json::json!({"messages": messages}));
    let template = crate::ChatTemplate::from_metadata(&metadata).unwrap();
    assert_eq!(
        template.render(&request.unwrap(), &crate::ZonedDateTime::now()).unwrap(),
        "<s><start_of_turn>user\nRhyme.\n\nHi<end_of_turn>\n<start_of_turn>model\nSky<end_of_turn>\n\
         <start_of_turn>user\nGo<end_of_turn>\n<start_of_turn>model\n"
    );
}

#[test]
fn pre_tokenizers_cut_numbers_as_their_makers_do() {
    let merges = ["1 2", "3 4", "5 6", "12 3", "2 34", "4 56", "56 7"];
    let cut = |name: &str| {
        let mut metadata = byte_level(&merges, &[], &[]);
        metadata.insert(keys::PRE, name);
        let tokenizer = build(&metadata);
        pieces(&tokenizer, &tokenizer.encode_text("x1234567")).join(" ")
    };
    assert_eq!(cut("falcon3"), "x 123 456 7");
    assert_eq!(cut("pixtral"), "x 1 2 3 4 5 6 7");
    for name in ["tekken-num3", "superbpe", "tiny_aya", "afmoe"] {
        assert_eq!(cut(name), "x 1 234 567", "{name}");
    }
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
