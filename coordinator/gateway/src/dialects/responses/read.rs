//! Turns a Responses body into a request.

use covey_text::ToolChoice;
use serde_json::json;

use super::{OfferedTool, ReplyOptions, settings};
use crate::{
    dialects::{
        common::{
            content::Content,
            conversation::Conversation,
            options::{
                Unsupported, read_draft_depth, read_max_tokens, read_sampling, read_stops,
                reject_unsupported,
            },
            thinking::Thinking,
        },
        openai::read_format,
    },
    error::ApiError,
    http::{field::Field, fields::Fields},
    service::request::{Request, ResponseSchema},
};

const STATELESS: &str = "nothing is stored; send the whole conversation as `input`";

const UNSUPPORTED: &[Unsupported] = &[
    Unsupported {
        fields: &["previous_response_id", "conversation", "prompt", "background"],
        is_harmless: |value| value == false,
        reason: STATELESS,
    },
    Unsupported {
        fields: &["top_logprobs"],
        is_harmless: |value| value == 0,
        reason: "ask /v1/chat/completions for log-probabilities",
    },
];

pub(super) fn request(mut fields: Fields) -> Result<(Request, ReplyOptions), ApiError> {
    reject_unsupported(&mut fields, UNSUPPORTED)?;
    let mut chat = Conversation::default();
    if let Some(instructions) = fields.field("instructions").optional_text()? {
        chat.add_text("system", instructions.into());
    }
    let input = fields.field("input");
    match input.value.as_str() {
        Some(text) => chat.add_text("user", text.into()),
        None => input.items()?.try_for_each(|item| add_item(&mut chat, &item))?,
    }
    if chat.messages.is_empty() {
        return Err(input.expected("a string or an array of items"));
    }
    let mut tools = Vec::new();
    for tool in offered_tools(&fields)? {
        if tool.value["type"] == "namespace" {
            let namespace = Some(tool.get("name").text()?);
            for inner in tool.get("tools").items()? {
                tools.extend(offer(&mut chat, &inner, namespace)?);
            }
        } else {
            tools.extend(offer(&mut chat, &tool, None)?);
        }
    }
    chat.requirements.tool_choice = read_choice(&mut chat, &fields.field("tool_choice"))?;
    chat.requirements.single_call = fields.field("parallel_tool_calls").flag()? == Some(false);
    let format = fields.field("text").object()?.get("format");
    chat.requirements.schema = read_format(&format, &format)?
        .map(|schema| ResponseSchema { field: "text.format", schema });
    chat.thinking = Thinking::read(&fields)?;

    let max_tokens = read_max_tokens(&mut fields, &["max_output_tokens"], false)?;
    let settings = settings::of_request(&fields, chat.thinking.effort, max_tokens);
    let (prompt, requirements) = chat.finish(&fields)?;
    let request = Request {
        max_tokens,
        sampling: read_sampling(&mut fields)?,
        stops: read_stops(&mut fields, "stop")?,
        ignore_eos: fields.take_flag("ignore_eos")?,
        draft_depth: read_draft_depth(&mut fields)?,
        requirements,
        ..Request::new(fields.take("model")?, "input", vec![prompt])
    };
    Ok((request, ReplyOptions { stream: fields.take_flag("stream")?, tools, settings }))
}

/// Lists the tools of the `tools` field, and then those that the input's items add.
fn offered_tools(fields: &Fields) -> Result<Vec<Field<'_>>, ApiError> {
    let mut tools: Vec<_> = fields.field("tools").items()?.collect();
    let input = fields.field("input");
    if input.value.is_array() {
        for item in input.items()?.filter(|item| item.value["type"] == "additional_tools") {
            tools.extend(item.get("tools").items()?);
        }
    }
    Ok(tools)
}

fn add_item(chat: &mut Conversation, item: &Field) -> Result<(), ApiError> {
    let call_id = || item.get("call_id").text();
    let content = |key| Content::read(&item.get(key));
    match item.get("type").optional_text()?.unwrap_or("message") {
        "message" => match item.get("role").text()? {
            "assistant" => chat.append_to_assistant("content", &content("content")?.text()),
            role @ ("user" | "system" | "developer") => {
                chat.add(json!({"role": role}), content("content")?)?;
            }
            _ => return Err(item.get("role").expected("user, assistant, system or developer")),
        },
        "reasoning" => {
            // Some clients keep only the summary, which in Covey's own items is the whole
            // reasoning.
            let texts = [content("content")?.text(), content("summary")?.text()];
            if let Some(text) = texts.iter().find(|text| !text.is_empty()) {
                chat.append_to_assistant("reasoning_content", text);
            }
        }
        "function_call" => {
            chat.add_tool_call(call_id()?, &called(item)?, item.get("arguments").value);
        }
        "custom_tool_call" => {
            let arguments = json!({"input": item.get("input").text()?});
            chat.add_tool_call(call_id()?, &called(item)?, &arguments);
        }
        "function_call_output" | "custom_tool_call_output" => {
            chat.add_tool_result(call_id()?, content("output")?.text());
        }
        // A conversation that began on another server has the calls and results of that server's
        // own tools.
        kind if kind.starts_with("mcp_")
            || kind.ends_with("_call")
            || kind.ends_with("_output") => {}
        "additional_tools" => {}
        "item_reference" => return Err(ApiError::unsupported(&item.path, STATELESS)),
        _ => return Err(item.get("type").expected("a message, reasoning, a call or its output")),
    }
    Ok(())
}

fn called(item: &Field) -> Result<String, ApiError> {
    Ok(function_name(item.get("namespace").optional_text()?, item.get("name").text()?))
}

fn function_name(namespace: Option<&str>, name: &str) -> String {
    namespace
        .map_or(name.into(), |namespace| format!("{}__{name}", namespace.trim_end_matches('_')))
}

/// Adds a tool to the conversation. A hosted tool, such as `web_search`, is skipped, since the
/// client would not run it.
fn offer(
    chat: &mut Conversation,
    tool: &Field,
    namespace: Option<&str>,
) -> Result<Option<OfferedTool>, ApiError> {
    let is_custom = match tool.get("type").text()? {
        "function" => false,
        "custom" => true,
        _ => return Ok(None),
    };
    let name = tool.get("name").name()?;
    let description = tool.get("description").text_or_empty()?;
    let function = function_name(namespace, name);
    if is_custom {
        let about = match tool.value["format"]["definition"].as_str() {
            Some(grammar) => format!("The tool's input, in this grammar:\n{grammar}"),
            None => "The tool's input".into(),
        };
        let properties = json!({"input": {"type": "string", "description": about}});
        let parameters = json!({"type": "object", "properties": properties, "required": ["input"]});
        chat.add_tool(&function, description, &Field::new(&tool.path, &parameters), false);
    } else {
        let strict = tool.get("strict").flag()? == Some(true);
        chat.add_tool(&function, description, &tool.get("parameters").object()?, strict);
    }
    let namespace = namespace.map(str::to_owned);
    Ok(Some(OfferedTool { function, name: name.into(), namespace, is_custom }))
}

fn read_choice(chat: &mut Conversation, choice: &Field) -> Result<ToolChoice, ApiError> {
    Ok(match (choice.value.as_str(), choice.value["type"].as_str()) {
        _ if choice.is_absent() => ToolChoice::Auto,
        (Some("auto"), _) => ToolChoice::Auto,
        (Some("none"), _) => ToolChoice::None,
        (Some("required"), _) => ToolChoice::Required,
        (_, Some("function" | "custom")) => ToolChoice::Named(called(choice)?),
        (_, Some("allowed_tools")) => chat.allow_only(choice, called)?,
        _ => return Err(choice.expected("auto, none, required, a function or a custom tool")),
    })
}
