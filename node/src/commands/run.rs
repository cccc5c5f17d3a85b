//! `covey run`: one answer, or a chat.

use std::io::{self, IsTerminal};

use anyhow::{Result, ensure};
use futures::TryStreamExt;
use rustyline::{DefaultEditor, error::ReadlineError};
use serde_json::{Value, json};
use tokio::{signal, task::spawn_blocking};

use super::reach;
use crate::{
    cli::Run,
    client::{Admin, Api},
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
    let (mut admin, api, _usage) = match reach::node_if_any(settings, &run.machine).await? {
        Some(mut admin) => {
            let api = admin.api(settings.admin).await?;
            (admin, api, None)
        }
        None => runtime::embed(settings).map(|(admin, api, usage)| (admin, api, Some(usage)))?,
    };
    let request = json!({
        "model": make_ready(&mut admin, &run.model, &run.flags).await?,
        "max_tokens": run.max_tokens,
        "temperature": run.temperature,
        "seed": run.seed,
    });
    let messages = run.system.iter().map(|text| message("system", text)).collect();
    let mut conversation = Conversation { api, request, messages };
    match prompt {
        Some(prompt) => conversation.answer(&prompt, &mut String::new()).await,
        None => conversation.chat().await,
    }
}

/// Returns the name that the model is served under. One that is already loaded is left as it is,
/// unless load flags are given.
async fn make_ready(admin: &mut Admin, model: &str, flags: &LoadFlags) -> Result<String> {
    let request = flags.request(model);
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
    let model = admin.load(request?, terminal::load_meter()).await?;
    model.notes.iter().for_each(|note| terminal::note(format_args!("Note: {note}")));
    Ok(model.name)
}

struct Conversation {
    api: Api,
    /// All of a request but its messages.
    request: Value,
    messages: Vec<Value>,
}

impl Conversation {
    async fn chat(&mut self) -> Result<()> {
        terminal::note("Ctrl-C stops an answer, /clear starts over, and Ctrl-D ends the chat.");
        let opening = self.messages.len();
        let mut editor = DefaultEditor::new()?;
        loop {
            // The actors of an embedded node share this thread.
            let line;
            (line, editor) = spawn_blocking(move || (editor.readline("> "), editor)).await?;
            let line = match line {
                Err(ReadlineError::Eof) => return Ok(()),
                Err(ReadlineError::Interrupted) => continue,
                line => line?,
            };
            editor.add_history_entry(&line)?;
            match line.trim() {
                "" => {}
                "/clear" => self.messages.truncate(opening),
                _ => self.take_turn(&line).await?,
            }
        }
    }

    /// A turn that fails is left out of the history, and the chat goes on.
    async fn take_turn(&mut self, prompt: &str) -> Result<()> {
        let mut said = String::new();
        let outcome = tokio::select! {
            outcome = self.answer(prompt, &mut said) => outcome,
            Ok(()) = signal::ctrl_c() => terminal::print("\n"),
        };
        match outcome {
            Ok(()) => self.messages.extend([message("user", prompt), message("assistant", &said)]),
            Err(error) if error.is::<terminal::ClosedPipe>() => return Err(error),
            Err(error) => terminal::note(format_args!("error: {}", terminal::describe(&error))),
        }
        Ok(())
    }

    /// Prints the answer as it comes, and keeps it in `said`.
    async fn answer(&self, prompt: &str, said: &mut String) -> Result<()> {
        let mut request = self.request.clone();
        request["messages"] =
            self.messages.iter().cloned().chain([message("user", prompt)]).collect();
        let mut pieces = self.api.stream("chat/completions", request).await?;
        let mut was_cut = false;
        while let Some(piece) = pieces.try_next().await? {
            terminal::print_model_text(&piece.text)?;
            said.push_str(&piece.text);
            was_cut |= piece.finish_reason.is_some_and(|reason| reason == "length");
        }
        terminal::print("\n")?;
        if was_cut {
            terminal::note("The answer reached --max-tokens or the end of the context.");
        }
        Ok(())
    }
}

fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}
