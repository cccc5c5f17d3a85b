//! Derives the load of a draft model, which runs as a second pipeline of its model's deployment.

use covey_proto::peer::{Drafting, LoadOptions, WantedModel};

/// A draft model's KV pool takes memory from its model, so it has no more tokens than this.
const MAX_KV_TOKENS: u32 = 8192;

/// Returns what is wanted of a model's draft model, if it has one.
pub fn wanted_for(model: &WantedModel) -> Option<WantedModel> {
    let own = model.options.as_ref()?;
    let tokens = own.kv_tokens.or(own.context.map(|context| context.saturating_mul(2)));
    let options = LoadOptions {
        kv_tokens: Some(tokens.unwrap_or(u32::MAX).clamp(1, MAX_KV_TOKENS)),
        parallel: own.parallel,
        drafting: Some(Drafting { is_off: true, ..Drafting::default() }),
        no_protect: true,
        ..LoadOptions::default()
    };
    let source = Some(own.drafting.as_ref()?.model.clone()?);
    Some(WantedModel { source, options: Some(options), ..WantedModel::default() })
}
