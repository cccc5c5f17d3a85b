//! The tokens that end a turn by their spelling. Many files name only one of their end tokens, and
//! some type the others as text.

use std::collections::HashSet;

use super::Vocabulary;

/// Tokens that end a turn in some family.
const END_OF_TURN: [&str; 28] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|im_end|>",
    "<|ifm|im_end|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<|observation|>",
    "<|user|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<eos>",
    "</s>",
    "<turn|>",
    "<|tool_response>",
    "<|plamo:eos|>",
    "<|EOT|>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "[EOS]",
    "[e~[",
    "<｜end▁of▁sentence｜>",
];

/// Tokens that end a code completion: after one, the model pads, names a repository or begins
/// another file.
const END_OF_FILE: [&str; 12] = [
    "<|fim_pad|>",
    "<fim-pad>",
    "<fim_pad>",
    "<PAD>",
    "[PAD]",
    "<|fim_repo|>",
    "<|repo_name|>",
    "<fim-repo>",
    "<REPO>",
    "<reponame>",
    "<|file_sep|>",
    "<|plamo:file_separator|>",
];

/// Vocabularies with one of these have `</s>` as HTML's tag: Gemma's, PLaMo's and Beam's.
const BESIDE_HTML_TAG: [&str; 5] =
    ["<end_of_turn>", "<turn|>", "<|tool_response>", "<|plamo:eos|>", "<rfl:parameter name=\""];

/// The vocabulary's known end tokens, in ascending order.
pub(super) fn known(vocabulary: &Vocabulary) -> Vec<u32> {
    let is_listed = |text: &str| END_OF_TURN.contains(&text) || END_OF_FILE.contains(&text);
    let is_telling = |text: &&str| is_listed(text) || BESIDE_HTML_TAG.contains(text);
    let present: HashSet<&str> = vocabulary.tokens.iter().filter(is_telling).collect();
    let has = |text: &str| present.contains(text);
    // Qwen learned the tag from web pages, as its merges show.
    let has_html_tag = BESIDE_HTML_TAG.into_iter().any(has)
        || vocabulary.pairs().any(|(left, right)| "</s>".strip_prefix(left) == Some(right));
    let ends_turn = |text: &str| match text {
        "</s>" => !has_html_tag,
        // In Harmony and in Solar's format, this only separates the messages of one turn.
        "<|end|>" => !has("<|return|>") && !has("<|flush|>"),
        // GLM has no closing token, and ends a turn by beginning the next.
        "<|user|>" => has("<|observation|>"),
        _ => is_listed(text),
    };
    vocabulary.entries().filter(|&(_, text, _)| ends_turn(text)).map(|(token, ..)| token).collect()
}
