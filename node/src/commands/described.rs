//! `covey plan --cluster`, which makes a plan for machines that are only described.

use std::{path::Path, sync::Arc};

use anyhow::{Result, ensure};
use covey_actors::{ModelDescription, SourceResolver, estimate_profile};
use covey_core::planning::{self, PlanInput, ProfiledNode};
use covey_cpu::Cpu;
use covey_device::CpuDevice;
use covey_formats::{BlockType, GgufFile, Header};
use covey_model::spec::layer_of;
use covey_proto::{
    NodeId,
    admin::Model,
    peer::{ModelSource, model_source::Place},
};

use super::model_arg;
use crate::{
    cli::Load,
    settings::{Description, Settings},
    terminal,
};

const NOTE: &str = "the speeds are estimates from the description, and nothing was measured";

pub async fn plan(settings: &Settings, path: &Path, mut load: Load) -> Result<Model> {
    let Description { nodes, link } = Description::read(path)?;
    // Covey cannot write Q4_K_M, but it can tell how large llama.cpp's file would be.
    let is_q4_k_m = |quant: &str| quant.eq_ignore_ascii_case("q4_k_m");
    let mut as_q4_k_m = load.flags.quant.take_if(|quant| is_q4_k_m(quant)).is_some();
    let request = model_arg::full_request(settings, &load.model, &load.flags).await?;
    let mut source = request.source.unwrap_or_default();
    let mut described = describe(settings, source.clone()).await;
    if described.is_err() && is_q4_k_m(&source.quant) {
        source.quant = String::new();
        as_q4_k_m = true;
        described = describe(settings, source).await;
    }
    let mut described = described?;
    if as_q4_k_m {
        retype_as_q4_k_m(Arc::make_mut(&mut described.header));
    }

    let cpu = CpuDevice::new(Cpu::new(1, settings.isa)?);
    let options = request.options.unwrap_or_default();
    ensure!(
        options.drafting.as_ref().is_none_or(|drafting| drafting.model.is_none()),
        "a described cluster cannot be planned with a draft model; leave out --draft"
    );
    let mut candidates = Vec::new();
    for (index, node) in (1..).zip(nodes) {
        let mut profile = estimate_profile(&cpu, &described, &options.kv_type, node.limits)?;
        profile.disk_bytes_per_second = node.disk_bytes_per_second;
        let id = NodeId::from_key([index; 32]);
        candidates.push(ProfiledNode { id, name: node.name, free_bytes: node.free_bytes, profile });
    }
    let pairs = candidates.iter().flat_map(|from| candidates.iter().map(|to| (from.id, to.id)));
    let input = PlanInput {
        name: request.name,
        options,
        links: pairs.map(|pair| (pair, link.clone())).collect(),
        coordinator: candidates[0].id,
        candidates,
        left_out: Vec::new(),
        previous: None,
        stored_context: None,
        others_wide_bytes: Default::default(),
        model_revision: Default::default(),
        bystanders: Vec::new(),
    };
    let mut model = planning::plan(&input)?.summary;
    model.notes.push(NOTE.into());
    Ok(model)
}

/// Reads a model's header. A local GGUF file is not hashed, since nothing will be loaded from it.
async fn describe(settings: &Settings, source: ModelSource) -> Result<ModelDescription> {
    if let Some(Place::Path(path)) = &source.place
        && Path::new(path).is_file()
    {
        return Ok(ModelDescription {
            header: GgufFile::read_header(path)?,
            source,
            digest: Default::default(),
            inventory: Default::default(),
        });
    }
    Ok(SourceResolver::new(settings.weights.clone())
        .read_header(&source, terminal::local_progress())
        .await?)
}

/// Gives a header's tensors the types of llama.cpp's Q4_K_M. That is Q4_K, with Q6_K for the head and,
/// in half of the layers, for the values and the down projection. Rows that are not whole blocks of
/// those types take Q5_0 and Q8_0.
fn retype_as_q4_k_m(header: &mut Header) {
    let layers = header.tensors.iter().filter_map(layer_of).max().map_or(0, |last| last + 1);
    let head = if header.tensor("output.weight").is_some() {
        "output.weight"
    } else {
        "token_embd.weight"
    };
    for tensor in &mut header.tensors {
        let is_sensitive = tensor.name.contains("attn_v.") || tensor.name.contains("ffn_down");
        let has_more_bits = layer_of(tensor).map_or(tensor.name == head, |layer| {
            is_sensitive
                && (layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2)
        });
        let types = if has_more_bits {
            [BlockType::Q6K, BlockType::Q8_0]
        } else {
            [BlockType::Q4K, BlockType::Q5_0]
        };
        let fitting = types.into_iter().find(|ty| ty.bytes_for(tensor.row_len()).is_some());
        if !matches!(tensor.ty, BlockType::F32 | BlockType::Mxfp4) {
            tensor.ty = fitting.unwrap_or(tensor.ty);
        }
    }
}
