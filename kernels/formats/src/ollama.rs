//! The headers of Ollama's own files, translated to llama.cpp's conventions.
//!
//! Ollama's converter has its own names for some architectures, keys and tensors, and leaves out keys
//! whose values its engine knew. A header is translated once, as its file is opened, so nothing else
//! knows of this. No tensor moves, and a header that has none of these marks stays as it is.

use std::collections::HashSet;

use crate::vocabulary::keys;
use crate::{Array, Header, Metadata, Strings, Value};

/// The key, after the architecture's prefix, whose value must be added to each gain of the MTP
/// block's norms. Ollama stores those gains as the checkpoint has them, and all others with 1
/// already added.
pub const MTP_GAIN_OFFSET: &str = "nextn.gain_offset";

const ARCHITECTURE: &str = "general.architecture";

/// Gemma 3's chat template, which puts the system prompt before the user's first message. Ollama's
/// GGUF has none, because Ollama keeps a Go template in another file.
const GEMMA3_TEMPLATE: &str = "\
{{ bos_token }}\
{% set has_system = messages[0].role == 'system' %}\
{% for message in (messages[1:] if has_system else messages) %}\
{% if message.role != ['user', 'assistant'][loop.index0 % 2] %}\
{{ raise_exception('The user and the assistant must take turns') }}\
{% endif %}\
{{ '<start_of_turn>' + ['user', 'model'][loop.index0 % 2] + '\\n' }}\
{% if has_system and loop.first %}{{ messages[0].content + '\\n\\n' }}{% endif %}\
{{ message.content | trim }}{{ '<end_of_turn>\\n' }}\
{% endfor %}\
{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}";

pub(crate) fn translate(header: &mut Header) {
    let architecture = text(&header.metadata, ARCHITECTURE).to_owned();
    match architecture.as_str() {
        "llama" => llama(&mut header.metadata),
        "qwen2" if text(&header.metadata, keys::PRE).is_empty() => {
            header.metadata.insert(keys::PRE, "qwen2");
        }
        "gemma3" => gemma3(header),
        "gemma4" => gemma4(header),
        "gptoss" => gpt_oss(header),
        "glm4moelite" => glm4_moe_lite(&mut header.metadata),
        "qwen35" | "qwen35moe" => qwen3_5(header, &architecture),
        _ => {}
    }
}

/// Early files of Llama 3 do not name its pre-tokenizer.
fn llama(metadata: &mut Metadata) {
    let is_llama3 = |tokens: &Strings| {
        ["<|start_header_id|>", "<|eot_id|>"]
            .iter()
            .all(|own| tokens.iter().any(|text| text == *own))
    };
    if matches!(text(metadata, keys::PRE), "" | "default")
        && text(metadata, keys::MODEL) == "gpt2"
        && metadata.required(keys::TOKENS).is_ok_and(is_llama3)
    {
        metadata.insert(keys::PRE, "llama-bpe");
    }
}

fn gemma3(header: &mut Header) {
    const EPSILON: &str = "gemma3.attention.layer_norm_rms_epsilon";
    const MARKS: [&str; 5] = [
        "gemma3.mm.tokens_per_image",
        "gemma3.rope.global.freq_base",
        "gemma3.rope.local.freq_base",
        "tokenizer.ggml.add_padding_token",
        "tokenizer.ggml.add_unknown_token",
    ];
    /// The sizes from 4B up have this context, and scale their global RoPE by 8 to reach it.
    const SCALED_CONTEXT: u64 = 1 << 17;
    const LAYERS_OF_1B: u64 = 26;

    let rows = header.tensor("token_embd.weight").map(|table| table.rows() as usize);
    let Header { metadata, tensors } = header;
    let is_ollamas = metadata.get(EPSILON).is_none()
        || MARKS.iter().any(|key| metadata.get(key).is_some())
        || tensors.iter().any(|tensor| tensor.is_outside_text_model());
    if !is_ollamas {
        return;
    }
    for (theirs, ours) in [
        ("global.freq_base", "freq_base"),
        ("local.freq_base", "freq_base_swa"),
        ("scaling.beta_fast", "scaling.yarn_beta_fast"),
        ("scaling.beta_slow", "scaling.yarn_beta_slow"),
    ] {
        if let Some(value) = metadata.remove(&format!("gemma3.rope.{theirs}")) {
            set_default(metadata, &format!("gemma3.rope.{ours}"), value);
        }
    }
    set_default(metadata, EPSILON, 1e-6_f32);
    set_default(metadata, "gemma3.rope.freq_base", 1e6_f32);
    if count(metadata, "gemma3.context_length") >= Some(SCALED_CONTEXT) {
        set_default(metadata, "gemma3.rope.scaling.type", "linear");
        set_default(metadata, "gemma3.rope.scaling.factor", 8_f32);
    }
    // The published 1B has Gemma 2's cap on logits, which the model was not trained with.
    if count(metadata, "gemma3.block_count") == Some(LAYERS_OF_1B) {
        metadata.remove("gemma3.final_logit_softcapping");
    }
    set_default(metadata, keys::ADD_SPACE_PREFIX, false);
    set_default(metadata, keys::CHAT_TEMPLATE, GEMMA3_TEMPLATE);
    if let Some(rows) = rows {
        truncate_vocabulary(metadata, rows);
    }
}

/// Drops the tokens, such as an image's, for which the embedding has no row.
fn truncate_vocabulary(metadata: &mut Metadata, rows: usize) {
    for (key, value) in &mut metadata.entries {
        match (key.as_str(), value) {
            (keys::TOKENS, Value::Array(Array::String(tokens))) => {
                *tokens = tokens.iter().take(rows).collect();
            }
            (keys::SCORES, Value::Array(Array::F32(scores))) => scores.truncate(rows),
            (keys::TYPES, Value::Array(Array::I32(types))) => types.truncate(rows),
            _ => {}
        }
    }
}

fn gemma4(header: &mut Header) {
    if text(&header.metadata, keys::MODEL) == "llama" {
        set_default(&mut header.metadata, keys::ADD_SPACE_PREFIX, false);
    }
    rename_in_layers(header, &[("ffn_gate_inp.per_expert_scale", "ffn_down_exps.scale")]);
}

fn gpt_oss(header: &mut Header) {
    rename_architecture(&mut header.metadata, "gptoss", "gpt-oss");
    set_default(&mut header.metadata, "gpt-oss.rope.scaling.type", "yarn");
    header.metadata.insert(keys::PRE, "gpt-4o");
    let experts = header.tensor("blk.0.ffn_down_exps.weight").map(|down| down.row_len() as u32);
    if let Some(size) = experts {
        set_default(&mut header.metadata, "gpt-oss.expert_feed_forward_length", size);
    }
    let names = [
        ("attn_out.weight", "attn_output.weight"),
        ("attn_out.bias", "attn_output.bias"),
        ("attn_sinks", "attn_sinks.weight"),
        ("ffn_norm.weight", "post_attention_norm.weight"),
        // In llama.cpp, the tensor of this name has all of the gate's rows first. In Ollama, the
        // rows of the gate and of the up projection alternate.
        ("ffn_gate_up_exps.weight", "ffn_interleaved_exps.weight"),
        ("ffn_gate_up_exps.bias", "ffn_interleaved_exps.bias"),
    ];
    rename_in_layers(header, &names);
}

/// Ollama gives a head's own sizes where llama.cpp gives the latent's, and the other way round.
fn glm4_moe_lite(metadata: &mut Metadata) {
    rename_architecture(metadata, "glm4moelite", "deepseek2");
    let key = |name: &str| format!("deepseek2.attention.{name}");
    let rank = count(metadata, &key("kv_lora_rank"));
    let rope_size = count(metadata, "deepseek2.rope.dimension_count");
    let cached_key = rank.zip(rope_size).map(|(rank, rope_size)| rank.saturating_add(rope_size));
    for (name, cached) in [("key_length", cached_key), ("value_length", rank)] {
        if let Some((own, cached)) = count(metadata, &key(name)).zip(cached) {
            metadata.insert(key(&format!("{name}_mla")), own);
            metadata.insert(key(name), cached);
        }
    }
    metadata.insert(key("head_count_kv"), 1_u32);
    set_default(metadata, "deepseek2.expert_group_count", 1_u32);
    metadata.insert(keys::PRE, "glm4");
}

fn qwen3_5(header: &mut Header, architecture: &str) {
    rename_in_layers(header, &[("ssm_dt", "ssm_dt.bias")]);
    let key = |name: &str| format!("{architecture}.{name}");
    // The list has 0 for the Gated DeltaNet layers, and no entry for the MTP block.
    let kv_heads = header.metadata.required::<Vec<u32>>(&key("attention.head_count_kv"));
    if let Some(max_heads) = kv_heads.ok().and_then(|heads| heads.into_iter().max()) {
        header.metadata.insert(key("attention.head_count_kv"), max_heads);
    }

    let is_native = header.tensors.iter().any(|tensor| tensor.name.contains(".nextn."));
    let layers = header.tensors.iter().filter_map(|tensor| split_layer_name(&tensor.name));
    let block = layers.filter_map(|(layer, _)| layer.parse::<u16>().ok()).max();
    let Some(block) = block.map(|last| u32::from(last) + 1) else { return };
    if is_native || header.tensor("mtp.fc.weight").is_none() {
        return;
    }
    rename(header, |name| {
        let part = match name.strip_prefix("mtp.")? {
            "fc.weight" => "nextn.eh_proj.weight",
            "pre_fc_norm_embedding.weight" => "nextn.enorm.weight",
            "pre_fc_norm_hidden.weight" => "nextn.hnorm.weight",
            "norm.weight" | "shared_head.norm.weight" => "nextn.shared_head_norm.weight",
            other => other.strip_prefix("layers.0.")?,
        };
        Some(format!("blk.{block}.{part}"))
    });
    header.metadata.insert(key("block_count"), block + 1);
    header.metadata.insert(key("nextn_predict_layers"), 1_u32);
    header.metadata.insert(key(MTP_GAIN_OFFSET), 1_f32);
}

/// Returns a key's string, or an empty one. The code that needs the key reports what is wrong with
/// it.
fn text<'a>(metadata: &'a Metadata, key: &str) -> &'a str {
    metadata.required(key).unwrap_or_default()
}

fn count(metadata: &Metadata, key: &str) -> Option<u64> {
    metadata.required(key).ok()
}

/// Sets a key that the file lacks.
fn set_default(metadata: &mut Metadata, key: &str, value: impl Into<Value>) {
    if metadata.get(key).is_none() {
        metadata.insert(key, value);
    }
}

fn rename_architecture(metadata: &mut Metadata, theirs: &str, ours: &str) {
    metadata.insert(ARCHITECTURE, ours);
    let taken: HashSet<String> = metadata.iter().map(|(key, _)| key.to_owned()).collect();
    for (key, _) in &mut metadata.entries {
        let renamed = key.strip_prefix(theirs).map(|rest| format!("{ours}{rest}"));
        if let Some(renamed) = renamed.filter(|renamed| !taken.contains(renamed)) {
            *key = renamed;
        }
    }
}

/// Splits a name of the form `blk.N.part` into `N` and `part`.
fn split_layer_name(name: &str) -> Option<(&str, &str)> {
    name.strip_prefix("blk.")?.split_once('.')
}

fn rename_in_layers(header: &mut Header, parts: &[(&str, &str)]) {
    rename(header, |name| {
        let (layer, part) = split_layer_name(name)?;
        let (_, ours) = parts.iter().find(|(theirs, _)| *theirs == part)?;
        Some(format!("blk.{layer}.{ours}"))
    });
}

/// Gives tensors new names, but never one that is taken.
fn rename(header: &mut Header, new_name: impl Fn(&str) -> Option<String>) {
    let mut taken: HashSet<String> =
        header.tensors.iter().map(|tensor| tensor.name.clone()).collect();
    for tensor in &mut header.tensors {
        if let Some(name) = new_name(&tensor.name).filter(|name| taken.insert(name.clone())) {
            tensor.name = name;
        }
    }
}
