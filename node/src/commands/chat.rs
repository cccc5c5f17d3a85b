//! A conversation with a model: one answer, or a chat on a terminal.

use std::{
    fs,
    io::{self, IsTerminal},
    path::Path,
    time::Instant,
};

use anyhow::Result;
use console::style;
use futures::TryStreamExt;
use rustyline::{Config, DefaultEditor, error::ReadlineError};
use serde_json::{Value, json};
use tokio::{signal, task::spawn_blocking};

use crate::{
    client::Api,
    terminal::{self, text},
};

const HISTORY_LINES: usize = 1000;

const HELP: &str = "\
Ctrl-C   stops an answer
Ctrl-D   ends the chat, as /exit does
Up       recalls earlier lines, and Ctrl-R searches them. One that begins with a space is not kept
\\        at the end of a line goes on to the next
/clear   forgets the conversation";

pub struct Conversation {
    api: Api,
    /// The request's fields other than its messages.
    request: Value,
    messages: Vec<Value>,
}

impl Conversation {
    pub fn new(api: Api, request: Value, system: Option<&str>) -> Self {
        let messages = system.iter().map(|text| message("system", text)).collect();
        Self { api, request, messages }
    }

    /// Prints one answer.
    pub async fn ask(&self, prompt: &str) -> Result<()> {
        self.answer(prompt, &mut String::new()).await.map(drop)
    }

    /// Chats until the user ends the chat. The user's lines are kept in `data_dir`, if it can be
    /// written.
    pub async fn chat(&mut self, data_dir: &Path) -> Result<()> {
        terminal::note("Ctrl-C stops an answer, Ctrl-D ends the chat, and /help tells more.");
        let opening = self.messages.len();
        let history = data_dir.join("history");
        let config = Config::builder().max_history_size(HISTORY_LINES)?.history_ignore_space(true);
        let mut editor = DefaultEditor::with_config(config.build())?;
        fs::create_dir_all(data_dir).ok();
        editor.load_history(&history).ok();
        loop {
            // The actors of an embedded node share this thread.
            let input;
            (input, editor) = spawn_blocking(move || (read(&mut editor), editor)).await?;
            let input = match input {
                Err(ReadlineError::Eof) => return Ok(()),
                Err(ReadlineError::Interrupted) => continue,
                input => input?,
            };
            editor.add_history_entry(&input)?;
            editor.append_history(&history).ok();
            match input.trim() {
                "" => {}
                "/exit" | "/bye" => return Ok(()),
                "/help" | "/?" => terminal::note(HELP),
                "/clear" => self.messages.truncate(opening),
                word if is_command(word) => terminal::note("No such command; /help lists them."),
                _ => self.take_turn(&input).await?,
            }
        }
    }

    /// Answers one message. A turn that fails, or is stopped before its answer begins, is left out
    /// of the conversation.
    async fn take_turn(&mut self, prompt: &str) -> Result<()> {
        let mut reply = String::new();
        let outcome = tokio::select! {
            outcome = self.answer(prompt, &mut reply) => outcome,
            Ok(()) = signal::ctrl_c() => terminal::print("\n").map(|()| "Stopped.".into()),
        };
        match outcome {
            Ok(remark) => {
                print_dim(&format!("{remark}\n\n"));
                let turn = [message("user", prompt), message("assistant", &reply)];
                if !reply.is_empty() {
                    self.messages.extend(turn);
                }
            }
            Err(error) if error.is::<terminal::ClosedPipe>() => return Err(error),
            Err(error) => terminal::fail(&error),
        }
        Ok(())
    }

    /// Prints the answer as it comes, and keeps it in `reply`. Returns a remark on its speed.
    async fn answer(&self, prompt: &str, reply: &mut String) -> Result<String> {
        let mut request = self.request.clone();
        request["messages"] =
            self.messages.iter().cloned().chain([message("user", prompt)]).collect();
        let mut chunks = self.api.stream("chat/completions", request).await?;
        let mut was_cut = false;
        let mut has_reasoned = false;
        let mut first = None;
        let mut tokens = 0;
        while let Some(chunk) = chunks.try_next().await? {
            if chunk.has_output() {
                first.get_or_insert_with(Instant::now);
            }
            print_dim(&chunk.reasoning);
            has_reasoned |= !chunk.reasoning.is_empty();
            if has_reasoned && reply.is_empty() && !chunk.text.is_empty() {
                print_dim("\n\n");
            }
            terminal::print_model_text(&chunk.text)?;
            reply.push_str(&chunk.text);
            was_cut |= chunk.finish_reason.is_some_and(|reason| reason == "length");
            tokens = chunk.usage.map_or(tokens, |usage| usage.completion_tokens);
        }
        terminal::print("\n")?;
        if was_cut {
            terminal::note("The answer reached --max-tokens or the end of the context.");
        }
        Ok(match first {
            Some(first) if tokens > 1 => {
                let speed = text::figure(f64::from(tokens - 1) / first.elapsed().as_secs_f64());
                format!("{tokens} tokens, {speed} a second")
            }
            _ => String::new(),
        })
    }
}

/// Reads one message, which may have several lines.
fn read(editor: &mut DefaultEditor) -> Result<String, ReadlineError> {
    let mut input = editor.readline("> ")?;
    while input.ends_with('\\') {
        input.pop();
        input = format!("{input}\n{}", editor.readline(". ")?);
    }
    Ok(input)
}

/// Whether the input is a lone `/word`. A path or a sentence that begins with a slash is for the
/// model.
fn is_command(input: &str) -> bool {
    input
        .strip_prefix('/')
        .is_some_and(|word| word.chars().all(|letter| letter.is_ascii_alphabetic()))
}

/// Prints a remark that is only for a person who watches. It is dim, and reaches no pipe or file.
fn print_dim(remark: &str) {
    if !remark.is_empty() && io::stderr().is_terminal() {
        terminal::write_stderr(&style(text::paragraphs(remark)).for_stderr().dim().to_string());
    }
}

fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}
