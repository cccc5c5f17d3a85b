//! A model's header, in which a byte's token id is the byte itself.

use covey_formats::{Header, Metadata};

pub const END: u32 = 257;

/// Tokens that only the model writes: no merge leads to them.
pub const A_RE: u32 = 258;
pub const D_H: u32 = 259;
pub const AT_ON: u32 = 260;

pub const VOCABULARY_SIZE: u32 = 262;

const TEMPLATE: &str = "\
    {% for message in messages %}\
    <|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\
    {% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}{{ ending }}";

/// A template that has Hermes tool calls and reasoning, and shows every variable that requests set.
pub const AGENT_TEMPLATE: &str = "\
    {% for tool in tools %}[{{ tool.function.name }}]{% endfor %}\
    {% for message in messages %}<|im_start|>{{ message.role }}:\
    {% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}\
    {{ message.content }}\
    {% for call in message.tool_calls %}\
    <tool_call>{{ call.function.name }}{{ call.function.arguments | tojson }}\
    {% endfor %}<|im_end|>{% endfor %}\
    {{ enable_thinking }}{{ reasoning_effort }}{{ thinking_budget }}";

/// A turn with reasoning, some text and two calls of the tool `f`.
pub const BUSY_TURN: &str = r#"<think>Hm.</think>Wait.
<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>
<tool_call>{"name": "f", "arguments": {"a": 2}}</tool_call>"#;

/// The prompt that has `BUSY_TURN` as history, with the results of its calls.
pub const BUSY_HISTORY: &str = r#"<assistant:<think>Hm.</think>Wait.<tool_call>f{"a": 1}<tool_call>f{"a": 2}><tool:one><tool:two>"#;

pub fn header() -> Header {
    let words = ["<|im_start|>", "<|im_end|>", "aĠre", "dĠh", "atĠon", "~~"].map(String::from);
    let tokens: Vec<String> = byte_spellings().chain(words).collect();
    let types: Vec<i32> =
        tokens.iter().map(|token| if token.starts_with("<|") { 3 } else { 1 }).collect();
    let mut metadata = Metadata::new();
    metadata.insert("general.architecture", "llama");
    metadata.insert("tokenizer.ggml.model", "gpt2");
    metadata.insert("tokenizer.ggml.pre", "smollm");
    metadata.insert("tokenizer.ggml.tokens", tokens);
    metadata.insert("tokenizer.ggml.token_type", types);
    metadata.insert("tokenizer.ggml.merges", vec!["~ ~".to_owned()]);
    metadata.insert("tokenizer.ggml.eos_token_id", END);
    metadata.insert("tokenizer.ggml.add_bos_token", false);
    metadata.insert("tokenizer.chat_template", TEMPLATE);
    Header::new(metadata, Vec::new()).unwrap()
}

/// GPT-2's alphabet: a printable byte is itself, and the rest count up from U+0100.
fn byte_spellings() -> impl Iterator<Item = String> {
    let mut spare = '\u{100}'..;
    (0..=255_u8).map(move |byte| match byte {
        b'!'..=b'~' | 0xA1..=0xAC | 0xAE.. => char::from(byte).to_string(),
        _ => spare.next().unwrap().to_string(),
    })
}

pub fn ids(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

/// The tokens of a model that says `text`, and ends its turn.
pub fn says(text: &str) -> Vec<u32> {
    [ids(text), vec![END]].concat()
}

/// A prompt's text, with `<` and `>` for the tokens that begin and end a turn.
pub fn spell(tokens: &[u32]) -> String {
    let byte = |&token: &u32| match token {
        256 => b'<',
        END => b'>',
        _ => u8::try_from(token).unwrap(),
    };
    String::from_utf8(tokens.iter().map(byte).collect()).unwrap()
}
