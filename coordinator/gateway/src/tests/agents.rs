//! An agent's loop on published templates: each reply is sent back as it came, with its results.

#[path = "../../../text/src/markup/samples.rs"]
mod samples;

use std::fs;

use covey_proto::peer::Manners;
use covey_text::{ChatTemplate, Markup};
use serde_json::{Value, json};

use super::{
    fixture::{self, says},
    harness::{Answer, CHAT, Cluster, merge, post},
};

/// One API, as an agent uses it.
struct Dialect {
    route: &'static str,
    /// The field that holds the conversation.
    history: &'static str,
    /// A first request, for a tool with these parameters.
    request: fn(Value) -> Value,
    /// What a reply adds to the conversation.
    turn: fn(&Value) -> Vec<Value>,
    /// The calls in a reply.
    calls: fn(&Value) -> Vec<Value>,
    /// Where a call has its arguments.
    arguments: &'static str,
    /// Makes the message that gives a call its result.
    result: fn(&Value, &str) -> Value,
}

fn items(list: &Value) -> Vec<Value> {
    list.as_array().cloned().unwrap_or_default()
}

fn of_type(list: &Value, kind: &str) -> Vec<Value> {
    items(list).into_iter().filter(|item| item["type"] == kind).collect()
}

fn user(text: &str) -> Value {
    json!({"role": "user", "content": text})
}

fn chat_request(parameters: Value) -> Value {
    let function = json!({"name": "f", "description": "Finds.", "parameters": parameters});
    json!({"messages": [{"role": "system", "content": "@rules"}, user("@task")], "stream": false,
        "tools": [{"type": "function", "function": function}]})
}

const DIALECTS: [Dialect; 4] = [
    Dialect {
        route: CHAT,
        history: "messages",
        request: chat_request,
        turn: |reply| vec![reply["choices"][0]["message"].clone()],
        calls: |reply| items(&reply["choices"][0]["message"]["tool_calls"]),
        arguments: "/function/arguments",
        result: |call, text| json!({"role": "tool", "tool_call_id": call["id"], "content": text}),
    },
    Dialect {
        route: "/api/chat",
        history: "messages",
        request: chat_request,
        turn: |reply| vec![reply["message"].clone()],
        calls: |reply| items(&reply["message"]["tool_calls"]),
        arguments: "/function/arguments",
        result: |_, text| json!({"role": "tool", "tool_name": "f", "content": text}),
    },
    Dialect {
        route: "/v1/messages",
        history: "messages",
        request: |schema| {
            json!({"system": "@rules", "messages": [user("@task")], "max_tokens": 4000,
                "thinking": {"type": "enabled", "budget_tokens": 2000},
                "output_config": {"effort": "high"}, "tools": [{"name": "f", "input_schema": schema}]})
        },
        turn: |reply| vec![json!({"role": "assistant", "content": reply["content"]})],
        calls: |reply| of_type(&reply["content"], "tool_use"),
        arguments: "/input",
        result: |call, text| {
            let block = json!({"type": "tool_result", "tool_use_id": call["id"], "content": text});
            json!({"role": "user", "content": [block]})
        },
    },
    Dialect {
        route: "/v1/responses",
        history: "input",
        request: |schema| {
            json!({"instructions": "@rules", "input": [user("@task")], "reasoning": {"effort": "xhigh"},
                "tools": [{"type": "function", "name": "f", "parameters": schema}]})
        },
        turn: |reply| items(&reply["output"]),
        calls: |reply| of_type(&reply["output"], "function_call"),
        arguments: "/arguments",
        result: |call, text| json!({"type": "function_call_output", "call_id": call["call_id"], "output": text}),
    },
];

/// What the model says in one turn, beside its reasoning.
struct Turn {
    text: &'static str,
    calls: usize,
}

const TURNS: [Turn; 4] = [
    Turn { text: "", calls: 1 },
    Turn { text: "@aside", calls: 2 },
    Turn { text: "@answer", calls: 0 },
    Turn { text: "@again", calls: 1 },
];

impl Turn {
    /// The part of the turn that a format can express.
    fn within(&self, format: &str) -> Self {
        let is_single = ["harmony", "llama"].contains(&format);
        let text = if format == "llama" && self.calls > 0 { "" } else { self.text };
        Self { text, calls: if is_single { self.calls.min(1) } else { self.calls } }
    }

    fn spell(&self, markup: Markup, in_reasoning: bool) -> String {
        let [open, close] = match markup.reasoning_format() {
            None => ["", ""],
            Some("think") => ["<think>\n", "\n</think>\n\n"],
            Some("mistral") => ["[THINK]", "[/THINK]"],
            Some("gemma4") => ["<|channel>thought\n", "\n<channel|>"],
            Some(_) => ["<|channel|>analysis<|message|>", "<|end|><|start|>assistant"],
        };
        let thought = if close.is_empty() { "" } else { "@thought" };
        let format = markup.tool_format().unwrap();
        let text = match (format, self.calls) {
            ("harmony", 0) => format!("<|channel|>final<|message|>{}", self.text),
            ("harmony", _) if !self.text.is_empty() => {
                format!("<|channel|>commentary<|message|>{}{close}", self.text)
            }
            _ => self.text.to_owned(),
        };
        let (_, call) = samples::CALLS.into_iter().find(|(name, _)| *name == format).unwrap();
        let calls = vec![call; self.calls].join("\n");
        [if in_reasoning { "" } else { open }, thought, close, &text, &calls].concat()
    }
}

macro_rules! require {
    ($condition:expr, $($problem:tt)*) => {
        if !$condition {
            return Err(format!($($problem)*));
        }
    };
}

async fn run_agent(cluster: &mut Cluster, dialect: &Dialect, markup: Markup) -> Result<(), String> {
    let properties = json!({
        "id": {"type": "string", "description": "Which."},
        "n": {"type": "integer", "enum": [1, 2], "default": 1},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": null},
    });
    let schema = json!({"type": "object", "properties": properties, "required": ["id"]});
    let mut body = merge(json!({"model": "m"}), (dialect.request)(schema));
    let mut shown = vec!["@rules".to_owned(), "@task".to_owned()];
    let mut calls_made = 0;
    for (index, turn) in TURNS.iter().enumerate() {
        let turn = turn.within(markup.tool_format().unwrap());
        let mut answer = Box::pin(Answer::of(cluster.begin(post(dialect.route, &body))));
        let submit = tokio::select! {
            refusal = &mut answer => return Err(format!("turn {index}: {}", refusal.text)),
            submit = cluster.submitted() => submit,
        };
        let prompt = fixture::spell(&submit.prompt);
        let lost = shown.iter().find(|text| !prompt.contains(*text));
        require!(lost.is_none(), "turn {index}: the prompt lacks {lost:?}");
        let calls_shown = prompt.matches("00731").count();
        require!(calls_shown == calls_made, "turn {index}: the prompt has {calls_shown} calls");

        let in_reasoning = submit.constraint.as_ref().is_some_and(|spec| spec.in_reasoning);
        cluster.play(&submit, &says(&turn.spell(markup, in_reasoning)));
        let reply = answer.await.json(200);
        let said = (dialect.turn)(&reply);
        let text = json!(said).to_string();
        let has_thought = text.contains("\"@thought\"") == markup.reasoning_format().is_some();
        let has_text = turn.text.is_empty() || text.contains(&format!("\"{}\"", turn.text));
        let calls = (dialect.calls)(&reply);
        require!(has_thought && has_text && calls.len() == turn.calls, "turn {index}: {text}");

        let history = body[dialect.history].as_array_mut().unwrap();
        history.extend(said);
        for call in calls {
            let arguments = match call.pointer(dialect.arguments).unwrap() {
                Value::String(text) => text.clone(),
                object => object.to_string(),
            };
            require!(arguments == r#"{"id":"00731","n":2}"#, "turn {index}: {call}");
            calls_made += 1;
            let result = format!("@result{calls_made}");
            history.push((dialect.result)(&call, &result));
            shown.push(result);
        }
        if turn.calls == 0 {
            history.push(user("@more"));
            shown.extend([turn.text.into(), "@more".into()]);
        }
    }
    Ok(())
}

/// A template that has no tool format of its own is given the generic one.
async fn faults_of(source: &str) -> Vec<String> {
    let markup = match ChatTemplate::new(source, "", "") {
        Ok(template) => template.with_generic_tools().markup(true),
        Err(error) => return vec![error.to_string()],
    };
    let mut cluster = Cluster::start();
    cluster.view.send_modify(|view| view.models[0].context = 32_768);
    cluster.set_manners(Manners {
        chat_template: source.into(),
        generic_tools: true,
        ..Manners::default()
    });
    let mut faults = Vec::new();
    for dialect in &DIALECTS {
        let outcome = run_agent(&mut cluster, dialect, markup).await;
        faults.extend(outcome.err().map(|fault| format!("{}: {fault}", dialect.route)));
    }
    faults
}

#[actix::test]
async fn an_agent_goes_on_from_our_own_replies_in_every_dialect() {
    // This prefix asks whether content is none, and then fails on it, as Qwen3's template does.
    let check = "{% for m in messages if m.content is none or '</think>' in m.content + '' %}\
                 {{ m.content.strip() }}{% endfor %}";
    assert_eq!(faults_of(&[check, fixture::AGENT_TEMPLATE].concat()).await, [""; 0]);
}

#[actix::test]
#[ignore = "needs the templates that .ci/install puts in COVEY_TEMPLATES"]
async fn an_agent_goes_on_from_our_own_replies_on_every_published_template() {
    let folder = std::env::var_os("COVEY_TEMPLATES").expect("COVEY_TEMPLATES is set");
    let paths: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(paths.len() >= 97, "only {} templates are installed", paths.len());
    let mut faults = Vec::new();
    for path in &paths {
        let found = faults_of(&fs::read_to_string(path).unwrap()).await;
        faults.extend(found.iter().map(|fault| format!("{}: {fault}", path.display())));
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    println!("{} templates", paths.len());
}
