//! A Messages body becomes a request.

use covey_text::CallChoice;
use serde_json::json;

use crate::{
    dialects::common::{
        content::Content,
        conversation::Conversation,
        options::{read_draft_depth, read_max_tokens, read_sampling, read_stops},
        thinking::Thinking,
    },
    error::ApiError,
    http::{field::Part, fields::Fields},
    service::request::Request,
};

/// Claude Code puts a line that begins so in its system prompt. It differs in every request, and
/// would keep the whole prompt from the prefix cache.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

/// Also says whether the reply is streamed.
pub(super) fn request(mut fields: Fields) -> Result<(Request, bool), ApiError> {
    let mut chat = Conversation::default();
    add_system(&mut chat, &fields.part("system"))?;
    for message in fields.part("messages").items()? {
        add_message(&mut chat, &message)?;
    }
    if fields.part("messages").items()?.next().is_none() {
        return Err(fields.part("messages").expected("at least one message"));
    }
    read_tools(&mut chat, &fields)?;
    read_output(&mut chat, &fields)?;
    let (prompt, demands) = chat.finish(&fields)?;
    let request = Request {
        max_tokens: read_max_tokens(&mut fields, &["max_tokens"], false)?,
        sampling: read_sampling(&mut fields)?,
        stops: read_stops(&mut fields, "stop_sequences")?,
        ignore_eos: fields.take_flag("ignore_eos")?,
        draft_depth: read_draft_depth(&mut fields)?,
        demands,
        ..Request::new(fields.take("model")?, "messages", vec![prompt])
    };
    Ok((request, fields.take_flag("stream")?))
}

fn add_system(chat: &mut Conversation, content: &Part) -> Result<(), ApiError> {
    let content = Content::read(content)?;
    if let Some(refusal) = content.refusal {
        return Err(refusal);
    }
    let text = content.text();
    let lines = text.split_inclusive('\n').filter(|line| !line.starts_with(BILLING_LINE));
    let text: String = lines.collect();
    if !text.is_empty() {
        chat.say("system", text);
    }
    Ok(())
}

fn add_message(chat: &mut Conversation, message: &Part) -> Result<(), ApiError> {
    let content = message.get("content");
    match (message.get("role").text()?, content.value.as_str()) {
        _ if content.is_absent() => return Err(content.expected("a string or an array of blocks")),
        ("system", _) => add_system(chat, &content)?,
        ("user", Some(text)) => chat.say("user", text.into()),
        ("user", None) => add_user_blocks(chat, &content)?,
        ("assistant", Some(text)) => chat.assistant_says("content", text),
        ("assistant", None) => {
            content.items()?.try_for_each(|block| add_assistant_block(chat, &block))?;
        }
        _ => return Err(message.get("role").expected("user, assistant or system")),
    }
    Ok(())
}

/// Results come first, since they must follow their calls.
fn add_user_blocks(chat: &mut Conversation, content: &Part) -> Result<(), ApiError> {
    let mut said = Content::default();
    let mut has_results = false;
    for block in content.items()? {
        match block.get("type").text()? {
            "tool_result" => {
                let mut text = Content::read(&block.get("content"))?.text();
                if block.get("is_error").flag()? == Some(true) {
                    text.insert_str(0, "Error: ");
                }
                chat.tool_answers(block.get("tool_use_id").text()?, text);
                has_results = true;
            }
            _ => said.add(&block)?,
        }
    }
    if !said.is_empty() || !has_results {
        chat.add(json!({"role": "user"}), said)?;
    }
    Ok(())
}

fn add_assistant_block(chat: &mut Conversation, block: &Part) -> Result<(), ApiError> {
    match block.get("type").text()? {
        "thinking" => chat.assistant_says("reasoning_content", block.get("thinking").text()?),
        "tool_use" => {
            let id = block.get("id").text()?;
            let name = block.get("name").text()?;
            chat.assistant_calls(id, name, block.get("input").value);
        }
        "compaction" => chat.assistant_says("content", block.get("content").text_or_empty()?),
        "redacted_thinking" => {}
        // A conversation that began on Anthropic's servers has what their own tools did.
        kind if kind.ends_with("_tool_use") || kind.ends_with("_tool_result") => {}
        _ => {
            let mut said = Content::default();
            said.add(block)?;
            chat.assistant_says("content", &said.text());
        }
    }
    Ok(())
}

fn read_tools(chat: &mut Conversation, fields: &Fields) -> Result<(), ApiError> {
    for tool in fields.part("tools").items()? {
        // A tool of any other type is defined, and mostly run, by Anthropic's servers.
        if tool.get("type").optional_text()?.is_none_or(|kind| kind == "custom") {
            chat.offer(
                tool.get("name").name()?,
                tool.get("description").text_or_empty()?,
                &tool.get("input_schema").object()?,
                tool.get("strict").flag()? == Some(true),
            );
        }
    }
    // Claude Code searches the web with such a request, and would take a made-up answer for results.
    if chat.tools.is_empty()
        && let Some(tool) = fields.part("tools").items()?.next()
    {
        let problem = "only Anthropic's models know this tool, and no other is on offer";
        return Err(ApiError::unsupported(&tool.path, problem));
    }
    let choice = fields.part("tool_choice").object()?;
    chat.demands.one_call = choice.get("disable_parallel_tool_use").flag()? == Some(true);
    chat.demands.call = match choice.get("type").optional_text()? {
        None | Some("auto") => CallChoice::Auto,
        Some("none") => CallChoice::None,
        Some("any") => CallChoice::Required,
        Some("tool") => CallChoice::Named(choice.get("name").text()?.into()),
        Some(_) => return Err(choice.get("type").expected("auto, none, any or tool")),
    };
    Ok(())
}

fn read_output(chat: &mut Conversation, fields: &Fields) -> Result<(), ApiError> {
    let config = fields.part("output_config").object()?;
    let formats = [
        ("output_format", fields.part("output_format")),
        ("output_config.format", config.get("format")),
    ];
    for (name, format) in formats.into_iter().filter(|(_, format)| !format.is_absent()) {
        if format.value["type"] != "json_schema" || !format.value["schema"].is_object() {
            return Err(format.expected(r#"{"type": "json_schema", "schema": {...}}"#));
        }
        chat.demands.schema = Some((name, format.value["schema"].clone()));
    }

    chat.thinking = Thinking::read(fields)?;
    // In this API a model reasons only when asked to.
    chat.thinking.switch.get_or_insert(false);
    Ok(())
}
