//! Where in a checkpoint each GGUF tensor comes from, as data for the converter.

use super::{Settings, split_layer};

/// Where one GGUF tensor comes from. Names without a final `.weight` or `.bias` stand for both.
/// Where several rules give the same tensor, the first whose source exists applies.
#[derive(Clone, Copy, Debug)]
pub struct Rule {
    /// The tensor's name in the checkpoint. If it contains [`EXPERT`], each matrix of the stack is
    /// a separate tensor there.
    pub checkpoint: &'static str,
    /// The GGUF name.
    pub gguf: &'static str,
    /// Whether each layer has such a tensor, whose names then follow `model.layers.N.` and
    /// `blk.N.`.
    pub in_layer: bool,
    /// Which of the source's rows each matrix takes. For a bias, this picks its elements.
    pub rows: Option<Picker>,
    /// Which of the source's columns each matrix takes.
    pub columns: Option<Picker>,
    /// Whether the source's matrices are transposed before anything is picked.
    pub transposed: bool,
    /// A function to apply to each value.
    pub map: Option<fn(f32) -> f32>,
}

/// The placeholder for an expert's index in [`Rule::checkpoint`].
pub const EXPERT: &str = "{expert}";

/// A function that picks the source index of each position along an axis, given the axis's length
/// in GGUF.
pub type Picker = fn(&Settings, usize) -> Pick;

/// Indices along one axis of a source tensor, in the order in which they are wanted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pick {
    /// The source's length along the axis.
    pub source_len: usize,
    /// The indices, each of which is below `source_len`.
    pub indices: Vec<usize>,
}

impl Pick {
    /// Picks `len` indices out of `source_len`, of which the one at `i` is `index(i)`.
    pub fn new(len: usize, source_len: usize, index: impl Fn(usize) -> usize) -> Self {
        Self { source_len, indices: (0..len).map(index).collect() }
    }
}

impl Rule {
    pub(super) const fn model(checkpoint: &'static str, gguf: &'static str) -> Self {
        let rows = None;
        let columns = None;
        let map = None;
        Self { checkpoint, gguf, in_layer: false, rows, columns, transposed: false, map }
    }

    pub(super) const fn layer(checkpoint: &'static str, gguf: &'static str) -> Self {
        Self { in_layer: true, ..Self::model(checkpoint, gguf) }
    }

    pub(super) const fn rows(self, rows: Picker) -> Self {
        Self { rows: Some(rows), ..self }
    }

    pub(super) const fn columns(self, columns: Picker) -> Self {
        Self { columns: Some(columns), ..self }
    }

    pub(super) const fn transposed(self) -> Self {
        Self { transposed: true, ..self }
    }

    pub(super) const fn map(self, map: fn(f32) -> f32) -> Self {
        Self { map: Some(map), ..self }
    }

    /// Returns the checkpoint's name for a GGUF tensor, if this rule is about that tensor.
    pub fn source_of(&self, name: &str) -> Option<String> {
        let (prefix, part) = match (self.in_layer, split_layer(name, "blk.")) {
            (true, Some((layer, part))) => (format!("model.layers.{layer}."), part),
            (false, None) => (String::new(), name),
            _ => return None,
        };
        let suffix = part.strip_prefix(self.gguf)?;
        matches!(suffix, "" | ".weight" | ".bias").then(|| prefix + self.checkpoint + suffix)
    }
}

pub(super) fn first_half(_: &Settings, len: usize) -> Pick {
    Pick::new(len, 2 * len, |i| i)
}

pub(super) fn second_half(_: &Settings, len: usize) -> Pick {
    Pick::new(len, 2 * len, |i| len + i)
}

/// Makes the rules add 1 to each value, for a family whose checkpoints store each norm's gain minus
/// 1.
pub(super) const fn plus_one<const N: usize>(mut rules: [Rule; N]) -> [Rule; N] {
    let mut index = 0;
    while index < N {
        rules[index].map = Some(|gain| gain + 1.0);
        index += 1;
    }
    rules
}

pub(super) const FINAL_NORM: Rule = Rule::model("model.norm", "output_norm");
pub(super) const INPUT_NORM: Rule = Rule::layer("input_layernorm", "attn_norm");
pub(super) const POST_ATTENTION_NORM: Rule =
    Rule::layer("post_attention_layernorm", "post_attention_norm");
pub(super) const QUERY_NORM: Rule = Rule::layer("self_attn.q_norm", "attn_q_norm");
pub(super) const KEY_NORM: Rule = Rule::layer("self_attn.k_norm", "attn_k_norm");

/// Interleaves the two halves of each head's rotated rows, as llama.cpp's converter does in
/// `permute`. This changes NeoX-style RoPE into the interleaved style.
fn interleave_halves(settings: &Settings, len: usize) -> Pick {
    let head = settings.size("attention.key_length");
    let rope_size = settings.size("rope.dimension_count");
    Pick::new(len, len, |i| match i % head {
        within if within < rope_size => i - within + within / 2 + within % 2 * (rope_size / 2),
        _ => i,
    })
}

pub(super) const EMBEDDING_AND_HEAD: &[Rule] = &[
    Rule::model("model.embed_tokens", "token_embd"),
    FINAL_NORM,
    Rule::model("lm_head", "output"),
];

pub(super) const NORMS: &[Rule] = &[
    INPUT_NORM,
    Rule::layer("post_attention_layernorm", "ffn_norm"),
    POST_ATTENTION_NORM,
    QUERY_NORM,
    KEY_NORM,
];

pub(super) const MTP_NORMS: [Rule; 3] = [
    Rule::layer("enorm", "nextn.enorm"),
    Rule::layer("hnorm", "nextn.hnorm"),
    Rule::layer("shared_head.norm", "nextn.shared_head_norm"),
];

pub(super) const MTP_EH_PROJ: &[Rule] = &[Rule::layer("eh_proj", "nextn.eh_proj")];

/// These rules must come before [`ATTENTION`], whose rules they override.
pub(super) const INTERLEAVED_ROPE: &[Rule] = &[
    Rule::layer("self_attn.q_proj", "attn_q").rows(interleave_halves),
    Rule::layer("self_attn.k_proj", "attn_k").rows(interleave_halves),
];

pub(super) const ATTENTION: &[Rule] = &[
    Rule::layer("self_attn.q_proj", "attn_q"),
    Rule::layer("self_attn.k_proj", "attn_k"),
    Rule::layer("self_attn.v_proj", "attn_v"),
    Rule::layer("self_attn.o_proj", "attn_output"),
];

pub(super) const DENSE: &[Rule] = &[
    Rule::layer("mlp.gate_proj", "ffn_gate"),
    Rule::layer("mlp.up_proj", "ffn_up"),
    Rule::layer("mlp.down_proj", "ffn_down"),
];

/// Checkpoints store experts either stacked, or as separate tensors under one of two naming
/// schemes.
pub(super) const EXPERTS: &[Rule] = &[
    Rule::layer("mlp.gate", "ffn_gate_inp"),
    Rule::layer("mlp.gate.e_score_correction_bias", "exp_probs_b.bias"),
    Rule::layer("mlp.e_score_correction_bias", "exp_probs_b.bias"),
    Rule::layer("mlp.experts.{expert}.gate_proj", "ffn_gate_exps"),
    Rule::layer("mlp.experts.{expert}.up_proj", "ffn_up_exps"),
    Rule::layer("mlp.experts.{expert}.down_proj", "ffn_down_exps"),
    Rule::layer("mlp.experts.gate_up_proj", "ffn_gate_exps.weight").rows(first_half),
    Rule::layer("mlp.experts.gate_up_proj", "ffn_up_exps.weight").rows(second_half),
    Rule::layer("mlp.experts.down_proj", "ffn_down_exps.weight"),
    Rule::layer("block_sparse_moe.gate", "ffn_gate_inp"),
    Rule::layer("block_sparse_moe.e_score_correction_bias", "exp_probs_b.bias"),
    Rule::layer("block_sparse_moe.experts.{expert}.w1", "ffn_gate_exps"),
    Rule::layer("block_sparse_moe.experts.{expert}.w3", "ffn_up_exps"),
    Rule::layer("block_sparse_moe.experts.{expert}.w2", "ffn_down_exps"),
    Rule::layer("mlp.shared_experts.gate_proj", "ffn_gate_shexp"),
    Rule::layer("mlp.shared_experts.up_proj", "ffn_up_shexp"),
    Rule::layer("mlp.shared_experts.down_proj", "ffn_down_shexp"),
];
