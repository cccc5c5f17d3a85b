//! `covey run`: finds or embeds a node, and loads the model.

use std::io::{self, IsTerminal};

use anyhow::{Result, ensure};
use serde_json::json;

use super::{chat::Conversation, connect, model_arg};
use crate::{
    cli::Run,
    client::Admin,
    runtime,
    settings::{LoadFlags, Settings},
    terminal,
};

pub async fn run(settings: &Settings, run: Run) -> Result<()> {
    let prompt = match run.prompt {
        None if !io::stdin().is_terminal() => Some(terminal::read_stdin()?),
        prompt => prompt,
    };
    ensure!(
        prompt.as_ref().is_none_or(|prompt| !prompt.trim().is_empty()),
        "the prompt is empty; give one after the model, or on standard input"
    );
    let (mut admin, api, _usage) = match connect::node_if_any(settings, &run.machine).await? {
        Some(mut admin) => {
            let api = admin.api(settings.admin).await?;
            (admin, api, None)
        }
        None => runtime::embed(settings).map(|(admin, api, usage)| (admin, api, Some(usage)))?,
    };
    let request = json!({
        "model": make_ready(settings, &mut admin, &run.model, &run.flags).await?,
        "max_tokens": run.max_tokens,
        "temperature": run.temperature,
        "seed": run.seed,
    });
    let mut conversation = Conversation::new(api, request, run.system.as_deref());
    match prompt {
        Some(prompt) => conversation.ask(&prompt).await,
        None => conversation.chat(&settings.data_dir).await,
    }
}

/// Loads the model, and returns the name that it is served under. A model that is already loaded is
/// left as it is, unless load flags are given.
async fn make_ready(
    settings: &Settings,
    admin: &mut Admin,
    model: &str,
    flags: &LoadFlags,
) -> Result<String> {
    let request = model_arg::full_request(settings, model, flags).await;
    if *flags == LoadFlags::default() {
        let wanted = request.as_ref().ok().and_then(|request| request.source.as_ref());
        let wanted = wanted.map(ToString::to_string);
        let loaded = admin.status().await?.models.into_iter().find(|loaded| {
            loaded.name == model || loaded.source.as_ref().map(ToString::to_string) == wanted
        });
        if let Some(loaded) = loaded {
            return Ok(loaded.name);
        }
    }
    let model = admin.load(request?, terminal::load_progress()).await?;
    for note in &model.notes {
        terminal::note(format_args!("Note: {note}"));
    }
    Ok(model.name)
}
