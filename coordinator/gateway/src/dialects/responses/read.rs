//! A Responses body becomes a request.

use covey_text::CallChoice;
use serde_json::json;

use super::{Asked, OfferedTool, settings};
use crate::{
    dialects::{
        common::{
            content::Content,
            conversation::Conversation,
            options::{
                Refusal, read_draft_depth, read_max_tokens, read_sampling, read_stops, refuse,
            },
            thinking::Thinking,
        },
        openai::read_format,
    },
    error::ApiError,
    http::{field::Part, fields::Fields},
    service::request::Request,
};

const STATELESS: &str = "nothing is stored; send the whole conversation as `input`";

const REFUSALS: &[Refusal] = &[
    Refusal {
        fields: &["previous_response_id", "conversation", "prompt", "background"],
        is_harmless: |value| value == false,
        reason: STATELESS,
    },
    Refusal {
        fields: &["top_logprobs"],
        is_harmless: |value| value == 0,
        reason: "ask /v1/chat/completions for log-probabilities",
    },
];

pub(super) fn request(mut fields: Fields) -> Result<(Request, Asked), ApiError> {
    refuse(&mut fields, REFUSALS)?;
    let mut chat = Conversation::default();
    if let Some(instructions) = fields.part("instructions").optional_text()? {
        chat.say("system", instructions.into());
    }
    let input = fields.part("input");
    match input.value.as_str() {
        Some(text) => chat.say("user", text.into()),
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
    chat.demands.call = read_choice(&mut chat, &fields.part("tool_choice"))?;
    chat.demands.one_call = fields.part("parallel_tool_calls").flag()? == Some(false);
    let format = fields.part("text").object()?.get("format");
    chat.demands.schema = read_format(&format, &format)?.map(|schema| ("text.format", schema));
    chat.thinking = Thinking::read(&fields)?;

    let max_tokens = read_max_tokens(&mut fields, &["max_output_tokens"], false)?;
    let settings = settings::of_request(&fields, chat.thinking.effort, max_tokens);
    let (prompt, demands) = chat.finish(&fields)?;
    let request = Request {
        max_tokens,
        sampling: read_sampling(&mut fields)?,
        stops: read_stops(&mut fields, "stop")?,
        ignore_eos: fields.take_flag("ignore_eos")?,
        draft_depth: read_draft_depth(&mut fields)?,
        demands,
        ..Request::new(fields.take("model")?, "input", vec![prompt])
    };
    Ok((request, Asked { stream: fields.take_flag("stream")?, tools, settings }))
}

/// Those of the field, and then those that the input's items add.
fn offered_tools(fields: &Fields) -> Result<Vec<Part<'_>>, ApiError> {
    let mut tools: Vec<_> = fields.part("tools").items()?.collect();
    let input = fields.part("input");
    if input.value.is_array() {
        for item in input.items()?.filter(|item| item.value["type"] == "additional_tools") {
            tools.extend(item.get("tools").items()?);
        }
    }
    Ok(tools)
}

fn add_item(chat: &mut Conversation, item: &Part) -> Result<(), ApiError> {
    let call_id = || item.get("call_id").text();
    let content = |key| Content::read(&item.get(key));
    match item.get("type").optional_text()?.unwrap_or("message") {
        "message" => match item.get("role").text()? {
            "assistant" => chat.assistant_says("content", &content("content")?.text()),
            role @ ("user" | "system" | "developer") => {
                chat.add(json!({"role": role}), content("content")?)?;
            }
            _ => return Err(item.get("role").expected("user, assistant, system or developer")),
        },
        "reasoning" => {
            // Some clients keep only the summary, which in Covey's own items is the whole.
            let texts = [content("content")?.text(), content("summary")?.text()];
            if let Some(text) = texts.iter().find(|text| !text.is_empty()) {
                chat.assistant_says("reasoning_content", text);
            }
        }
        "function_call" => {
            chat.assistant_calls(call_id()?, &called(item)?, item.get("arguments").value);
        }
        "custom_tool_call" => {
            let arguments = json!({"input": item.get("input").text()?});
            chat.assistant_calls(call_id()?, &called(item)?, &arguments);
        }
        "function_call_output" | "custom_tool_call_output" => {
            chat.tool_answers(call_id()?, content("output")?.text());
        }
        // A conversation that began on another server has what that server's own tools did.
        kind if kind.starts_with("mcp_")
            || kind.ends_with("_call")
            || kind.ends_with("_output") => {}
        "additional_tools" => {}
        "item_reference" => return Err(ApiError::unsupported(&item.path, STATELESS)),
        _ => return Err(item.get("type").expected("a message, reasoning, a call or its output")),
    }
    Ok(())
}

fn called(item: &Part) -> Result<String, ApiError> {
    Ok(function_name(item.get("namespace").optional_text()?, item.get("name").text()?))
}

fn function_name(namespace: Option<&str>, name: &str) -> String {
    namespace
        .map_or(name.into(), |namespace| format!("{}__{name}", namespace.trim_end_matches('_')))
}

/// A hosted tool, such as `web_search`, is passed over: the client would not run it.
fn offer(
    chat: &mut Conversation,
    tool: &Part,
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
        chat.offer(&function, description, &Part::new(&tool.path, &parameters), false);
    } else {
        let strict = tool.get("strict").flag()? == Some(true);
        chat.offer(&function, description, &tool.get("parameters").object()?, strict);
    }
    let namespace = namespace.map(str::to_owned);
    Ok(Some(OfferedTool { function, name: name.into(), namespace, is_custom }))
}

fn read_choice(chat: &mut Conversation, choice: &Part) -> Result<CallChoice, ApiError> {
    Ok(match (choice.value.as_str(), choice.value["type"].as_str()) {
        _ if choice.is_absent() => CallChoice::Auto,
        (Some("auto"), _) => CallChoice::Auto,
        (Some("none"), _) => CallChoice::None,
        (Some("required"), _) => CallChoice::Required,
        (_, Some("function" | "custom")) => CallChoice::Named(called(choice)?),
        (_, Some("allowed_tools")) => chat.allow_only(choice, called)?,
        _ => return Err(choice.expected("auto, none, required, a function or a custom tool")),
    })
}
