//! Dense MLPs and mixtures of experts.

use covey_backend::{Activation, Gating, Router, RouterVectors};

use super::{MAX_EXPERTS, MAX_INNER_SIZE, hidden_size};
use crate::families::reader::LayerReader;
use crate::spec::{Experts, FeedForward, Mlp, SpecError};

fn dense_size(layer: LayerReader) -> Result<usize, SpecError> {
    layer.count_or("feed_forward_length", 0, MAX_INNER_SIZE)
}

fn expert_size(layer: LayerReader) -> Result<usize, SpecError> {
    let stated = layer.file.count_if_any("expert_feed_forward_length", MAX_INNER_SIZE)?;
    stated.map_or_else(|| dense_size(layer), Ok)
}

/// Reads the first of a stack of `count` MLPs, whose gate and up projections may be separate, fused
/// or interleaved.
fn mlp(layer: LayerReader, suffix: &str, count: usize, inner: usize) -> Result<Mlp, SpecError> {
    let hidden = hidden_size(layer.file)?;
    let [interleaved, fused, gate, up, down] =
        ["interleaved", "gate_up", "gate", "up", "down"].map(|part| format!("ffn_{part}{suffix}"));
    let [gate, up] = if layer.has(&interleaved) {
        layer.stack(&interleaved, count, 2 * inner, hidden)?.split(inner, [1, 1])
    } else {
        layer.fusable(&fused, [(&gate, inner), (&up, inner)], count, hidden)?
    };
    Ok(Mlp {
        gate,
        up,
        down: layer.stack(&down, count, hidden, inner)?,
        activation: Activation::Silu,
    })
}

pub fn dense(layer: LayerReader) -> Result<Mlp, SpecError> {
    mlp(layer, "", 1, dense_size(layer)?)
}

/// Reads a dense MLP whose `ffn_up` holds the gate projection too.
pub fn fused_dense(layer: LayerReader) -> Result<Mlp, SpecError> {
    let hidden = hidden_size(layer.file)?;
    let inner = dense_size(layer)?;
    let [gate, up] = layer.matrix("ffn_up", 2 * inner, hidden)?.split(1, [inner, inner]);
    Ok(Mlp {
        gate,
        up,
        down: layer.matrix("ffn_down", hidden, inner)?,
        activation: Activation::Silu,
    })
}

/// Reads experts with a softmax router. `normalised` is the default for whether the top-k weights
/// are renormalised.
pub fn experts(layer: LayerReader, normalised: bool) -> Result<Experts, SpecError> {
    let count = layer.file.count("expert_count", MAX_EXPERTS)?;
    let gating = if layer.file.optional("expert_weights_norm")?.unwrap_or(normalised) {
        Gating::SoftmaxOfTopK
    } else {
        Gating::Softmax
    };
    Ok(Experts {
        logits: layer.matrix("ffn_gate_inp", count, hidden_size(layer.file)?)?,
        count,
        router: Router::plain(layer.file.count("expert_used_count", count)?, gating),
        rows: RouterVectors::NONE,
        first: mlp(layer, "_exps", count, expert_size(layer)?)?,
        shared: None,
        shared_gate: None,
    })
}

/// Reads the shared expert, if there is one. Several shared experts are stored as one wider MLP.
pub fn shared_expert(layer: LayerReader) -> Result<Option<Mlp>, SpecError> {
    let file = layer.file;
    let count = file.count_if_any("expert_shared_count", MAX_EXPERTS)?.unwrap_or(0);
    let stated = file.count_if_any("expert_shared_feed_forward_length", MAX_INNER_SIZE)?;
    match stated.unwrap_or(count * expert_size(layer)?) {
        0 => Ok(None),
        inner => mlp(layer, "_shexp", 1, inner).map(Some),
    }
}

/// Reads DeepSeek V3's kind of feed-forward part. The leading layers have a dense MLP. The others
/// have experts with sigmoid weights, which are selected with a bias and from the best groups, and
/// perhaps a shared expert.
pub fn sigmoid_experts(layer: LayerReader, normalised: bool) -> Result<FeedForward, SpecError> {
    /// llama.cpp's `expert_gating_func` for a sigmoid.
    const SIGMOID: u32 = 2;
    let file = layer.file;
    if layer.index < file.optional("leading_dense_block_count")?.unwrap_or(0) {
        return Ok(dense(layer)?.into());
    }
    if file.optional("expert_gating_func")?.is_some_and(|kind: u32| kind != SIGMOID) {
        return Err(file.unsupported("expert_gating_func", "a router without sigmoids"));
    }
    let mut experts = experts(layer, normalised)?;
    let count = experts.count();
    let router = &mut experts.router;
    router.gating = Gating::Sigmoid { normalised: router.gating == Gating::SoftmaxOfTopK };
    router.scale = file.positive_or("expert_weights_scale", 1.0)?;
    router.groups = file.count_if_any("expert_group_count", count)?.unwrap_or(1);
    router.kept_groups =
        file.count_if_any("expert_group_used_count", router.groups)?.unwrap_or(router.groups);
    if !count.is_multiple_of(router.groups)
        || router.kept_groups * count / router.groups < router.top_k
    {
        let allowed = "a divisor of the experts that leaves enough to choose from";
        return Err(file.impossible("expert_group_count", router.groups, allowed));
    }
    experts.rows.bias = Some(file.vector(&layer.name("exp_probs_b.bias"), count)?);
    experts.shared = shared_expert(layer)?;
    Ok(experts.into())
}
