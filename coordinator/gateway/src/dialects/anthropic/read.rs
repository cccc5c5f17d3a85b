//! Turns a Messages body into a request.

use covey_text::ToolChoice;
use serde_json::json;

use super::ReplyOptions;
use crate::{
    dialects::common::{
        content::Content,
        conversation::Conversation,
        options::{read_draft_depth, read_max_tokens, read_sampling, read_stops},
        thinking::Thinking,
    },
    error::ApiError,
    http::{field::Field, fields::Fields},
    service::request::{Request, ResponseSchema},
};

/// Claude Code puts a line with this prefix in its system prompt. The line differs in every
/// request, and would keep the whole prompt out of the prefix cache.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

/// Reads the request, and the options for its reply.
pub(super) fn request(mut fields: Fields) -> Result<(Request, ReplyOptions), ApiError> {
    let mut chat = Conversation::default();
    add_system(&mut chat, &fields.field("system"))?;
    for message in fields.field("messages").items()? {
        add_message(&mut chat, &message)?;
    }
    if fields.field("messages").items()?.next().is_none() {
        return Err(fields.field("messages").expected("at least one message"));
    }
    read_tools(&mut chat, &fields)?;
    read_output(&mut chat, &fields)?;
    let (prompt, requirements) = chat.finish(&fields)?;
    let request = Request {
        max_tokens: read_max_tokens(&mut fields, &["max_tokens"], false)?,
        sampling: read_sampling(&mut fields)?,
        stops: read_stops(&mut fields, "stop_sequences")?,
        ignore_eos: fields.take_flag("ignore_eos")?,
        draft_depth: read_draft_depth(&mut fields)?,
        requirements,
        ..Request::new(fields.take("model")?, "messages", vec![prompt])
    };
    Ok((request, ReplyOptions { stream: fields.take_flag("stream")? }))
}

fn add_system(chat: &mut Conversation, content: &Field) -> Result<(), ApiError> {
    let content = Content::read(content)?;
    if let Some(error) = content.unsupported {
        return Err(error);
    }
    let text = content.text();
    let lines = text.split_inclusive('\n').filter(|line| !line.starts_with(BILLING_LINE));
    let text: String = lines.collect();
    if !text.is_empty() {
        chat.add_text("system", text);
    }
    Ok(())
}

fn add_message(chat: &mut Conversation, message: &Field) -> Result<(), ApiError> {
    let content = message.get("content");
    match (message.get("role").text()?, content.value.as_str()) {
        _ if content.is_absent() => return Err(content.expected("a string or an array of blocks")),
        ("system", _) => add_system(chat, &content)?,
        ("user", Some(text)) => chat.add_text("user", text.into()),
        ("user", None) => add_user_blocks(chat, &content)?,
        ("assistant", Some(text)) => chat.append_to_assistant("content", text),
        ("assistant", None) => {
            content.items()?.try_for_each(|block| add_assistant_block(chat, &block))?;
        }
        _ => return Err(message.get("role").expected("user, assistant or system")),
    }
    Ok(())
}

/// Adds a user's message. Its tool results come first, since they must follow their calls.
fn add_user_blocks(chat: &mut Conversation, content: &Field) -> Result<(), ApiError> {
    let mut parts = Content::default();
    let mut has_results = false;
    for block in content.items()? {
        match block.get("type").text()? {
            "tool_result" => {
                let mut text = Content::read(&block.get("content"))?.text();
                if block.get("is_error").flag()? == Some(true) {
                    text.insert_str(0, "Error: ");
                }
                chat.add_tool_result(block.get("tool_use_id").text()?, text);
                has_results = true;
            }
            _ => parts.add(&block)?,
        }
    }
    if !parts.is_empty() || !has_results {
        chat.add(json!({"role": "user"}), parts)?;
    }
    Ok(())
}

fn add_assistant_block(chat: &mut Conversation, block: &Field) -> Result<(), ApiError> {
    match block.get("type").text()? {
        "thinking" => chat.append_to_assistant("reasoning_content", block.get("thinking").text()?),
        "tool_use" => {
            let id = block.get("id").text()?;
            let name = block.get("name").text()?;
            chat.add_tool_call(id, name, block.get("input").value);
        }
        "compaction" => chat.append_to_assistant("content", block.get("content").text_or_empty()?),
        "redacted_thinking" => {}
        // A conversation that began on Anthropic's servers has the calls and results of their own
        // tools.
        kind if kind.ends_with("_tool_use") || kind.ends_with("_tool_result") => {}
        _ => {
            let mut parts = Content::default();
            parts.add(block)?;
            chat.append_to_assistant("content", &parts.text());
        }
    }
    Ok(())
}

fn read_tools(chat: &mut Conversation, fields: &Fields) -> Result<(), ApiError> {
    for tool in fields.field("tools").items()? {
        // A tool of any other type is defined, and mostly run, by Anthropic's servers.
        if tool.get("type").optional_text()?.is_none_or(|kind| kind == "custom") {
            chat.add_tool(
                tool.get("name").name()?,
                tool.get("description").text_or_empty()?,
                &tool.get("input_schema").object()?,
                tool.get("strict").flag()? == Some(true),
            );
        }
    }
    // Claude Code searches the web with such a request, and would take a made-up answer for
    // results.
    if chat.tools.is_empty()
        && let Some(tool) = fields.field("tools").items()?.next()
    {
        let problem = "only Anthropic's models know this tool, and no other is on offer";
        return Err(ApiError::unsupported(&tool.path, problem));
    }
    let choice = fields.field("tool_choice").object()?;
    chat.requirements.single_call = choice.get("disable_parallel_tool_use").flag()? == Some(true);
    chat.requirements.tool_choice = match choice.get("type").optional_text()? {
        None | Some("auto") => ToolChoice::Auto,
        Some("none") => ToolChoice::None,
        Some("any") => ToolChoice::Required,
        Some("tool") => ToolChoice::Named(choice.get("name").text()?.into()),
        Some(_) => return Err(choice.get("type").expected("auto, none, any or tool")),
    };
    Ok(())
}

fn read_output(chat: &mut Conversation, fields: &Fields) -> Result<(), ApiError> {
    let config = fields.field("output_config").object()?;
    let formats = [
        ("output_format", fields.field("output_format")),
        ("output_config.format", config.get("format")),
    ];
    for (name, format) in formats.into_iter().filter(|(_, format)| !format.is_absent()) {
        if format.value["type"] != "json_schema" || !format.value["schema"].is_object() {
            return Err(format.expected(r#"{"type": "json_schema", "schema": {...}}"#));
        }
        chat.requirements.schema =
            Some(ResponseSchema { field: name, schema: format.value["schema"].clone() });
    }

    chat.thinking = Thinking::read(fields)?;
    // In this API a model reasons only when asked to.
    chat.thinking.switch.get_or_insert(false);
    Ok(())
}
