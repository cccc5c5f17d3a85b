//! A byte-level vocabulary in which token `n` is byte `n`, with a few merges and ChatML's markers.

use covey_formats::vocabulary::spell_bytes;
use covey_formats::{Metadata, Strings};

const MERGES: [&str; 4] = ["Ġ t", "h e", "Ġt he", "i n"];
const CONTROLS: [&str; 3] = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"];
const TEMPLATE: &str = "{% for message in messages %}\
    {{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}\
    {% endfor %}\
    {% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}";

/// The number of tokens in a synthetic model's vocabulary.
pub const VOCABULARY_SIZE: u32 = (256 + MERGES.len() + CONTROLS.len()) as u32;

/// The id of `<|im_end|>`, which ends an answer.
pub const END_TOKEN: u32 = VOCABULARY_SIZE - 1;

/// Writes a vocabulary of `size` tokens, of which those beyond [`VOCABULARY_SIZE`] are filler.
pub fn write(metadata: &mut Metadata, size: u32) {
    const NORMAL: i32 = 1;
    const CONTROL: i32 = 3;
    let mut tokens = Strings::default();
    let mut merges = Strings::default();
    for byte in 0..=u8::MAX {
        tokens.push(&spell_bytes(&[byte]));
    }
    for merge in MERGES {
        tokens.push(&merge.replace(' ', ""));
        merges.push(merge);
    }
    let mut types = vec![NORMAL; tokens.len()];
    let first_control = tokens.len() as u32;
    for control in CONTROLS {
        tokens.push(control);
        types.push(CONTROL);
    }
    for id in VOCABULARY_SIZE..size {
        tokens.push(&format!("filler{id}"));
        types.push(NORMAL);
    }
    metadata.insert("tokenizer.ggml.model", "gpt2");
    metadata.insert("tokenizer.ggml.pre", "gpt-2");
    metadata.insert("tokenizer.ggml.tokens", tokens);
    metadata.insert("tokenizer.ggml.token_type", types);
    metadata.insert("tokenizer.ggml.merges", merges);
    metadata.insert("tokenizer.ggml.bos_token_id", first_control);
    metadata.insert("tokenizer.ggml.eos_token_id", END_TOKEN);
    metadata.insert("tokenizer.ggml.add_bos_token", false);
    metadata.insert("tokenizer.chat_template", TEMPLATE);
}
