use serde_json::{Value, json};

use super::*;
use crate::{fixtures::chatml, reference};

mod fitting;
mod prefill;

fn request(body: Value) -> ChatRequest {
    ChatRequest::from_json(&body).unwrap()
}

fn said(content: &str) -> Value {
    json!({"messages": [{"role": "user", "content": content}]})
}

fn render(source: &str, body: Value) -> Result<String, TemplateError> {
    let now = "2026-03-04T05:06:07[UTC]".parse().unwrap();
    ChatTemplate::new(source, "<s>", "</s>")?.render(&request(body), &now)
}

fn encode(source: &str, content: &str) -> Vec<u32> {
    let template = ChatTemplate::new(source, "", "<|im_end|>").unwrap();
    template.encode(&request(said(content)), &chatml(), &ZonedDateTime::now()).unwrap()
}

#[test]
fn templates_have_what_transformers_gives_them() {
    let cases = [
        ("{{ bos_token }}{{ messages[0].content.strip().split(' ')[-1] }}", "<s>b"),
        ("{{ strftime_now('%d %b %Y') }}", "04 Mar 2026"),
        ("{% for i in range(5) %}{{ i }}{% if i %}{% break %}{% endif %}{% endfor %}", "01"),
        ("{% generation %}\na{% endgeneration %}\r\nb", "ab"),
        ("{{ tools is defined }} {{ none }}", "False None"),
        ("{{ {'z': '<é>', 'a': [1.0, none]} | tojson }}", r#"{"z": "<é>", "a": [1.0, null]}"#),
        ("{{ ['é', 1e-7] | tojson(ensure_ascii=true) }}", r#"["\u00e9", 1e-07]"#),
        ("{{ {'a': [], 'b': [1]} | tojson(indent=1) }}", "{\n \"a\": [],\n \"b\": [\n  1\n ]\n}"),
        (
            "{{ {'b': 1, 'a': 2} | tojson(separators=(',', ':'), sort_keys=true) }}",
            r#"{"a":2,"b":1}"#,
        ),
    ];
    for (source, text) in cases {
        assert_eq!(render(source, said(" a b ")).unwrap(), text, "{source}");
    }
}

#[test]
fn floats_operators_and_string_methods_are_pythons() {
    let cases = [
        (
            "{{ 1e-7 }} {{ x }} {{ x | string }} {{ 'a' ~ x }} {{ 1e16 }}",
            "1e-07 1e-07 1e-07 a1e-07 1e+16",
        ),
        ("{{ {'a': [x, none, true, \"it's\"]} }}", "{'a': [1e-07, None, True, \"it's\"]}"),
        ("{{ '%s!' % 'a' }} {{ '%s:%03d' % ('a', 7) }} {{ '%(a)s' % {'a': 1} }}", "a! a:007 1"),
        ("{% for n in [7, -7, 7.5] %}{{ n % 3 }} {{ n % -3 }},{% endfor %}", "1 -2,2 -1,1.5 -1.5,"),
        (
            "{{ 'a.b.c'.rsplit('.', 1) }}{{ ' a b  c '.rsplit(maxsplit=1) }}",
            "['a.b', 'c'][' a b', 'c']",
        ),
        ("{{ ' a b '.rsplit() }}{{ 'a.b'.rsplit('.') }}", "['a', 'b']['a', 'b']"),
        ("{{ 'a.b.c'.partition('.') }}{{ 'a'.rpartition('.') }}", "('a', '.', 'b.c')('', '', 'a')"),
        ("{{ 'abc'.removeprefix('a').removesuffix('c') }}", "b"),
    ];
    for (source, text) in cases {
        let mut body = said("");
        body["chat_template_kwargs"] = json!({"x": 1e-7});
        assert_eq!(render(source, body).unwrap(), text, "{source}");
    }
}

#[test]
fn a_json_file_gives_the_template_that_it_holds() {
    let file = json!({"bos_token": "<s>", "chat_template": "{{ messages[0].content }}!"});
    let strip_settings = ChatTemplate::strip_settings(&format!("\u{FEFF}{file:#}"));
    assert!(!strip_settings.contains("bos_token"));
    assert_eq!(render(&strip_settings, said("a")).unwrap(), "a!");

    let named = |name| json!({"name": name, "template": name});
    let file = json!({"chat_template": [named("tool_use"), named("default")]}).to_string();
    let mut body = said("a");
    assert_eq!(render(&file, body.clone()).unwrap(), "default");
    body["tools"] = agents_tools();
    assert_eq!(render(&file, body).unwrap(), "tool_use");
    assert!(matches!(render("{\"a\": 1}", said("a")), Err(TemplateError::NotInSettings)));
}

#[test]
fn each_way_of_failing_has_its_own_error() {
    let fail = |source| render(source, said("")).unwrap_err();
    assert!(matches!(fail("{% if %}"), TemplateError::Syntax(_)));
    assert!(
        matches!(fail("{{ raise_exception('no') }}"), TemplateError::Refused(message) if message == "no")
    );
    let endless = "{% for i in range(9999) %}{% for j in range(9999) %}{% endfor %}{% endfor %}";
    assert!(matches!(fail(endless), TemplateError::TooMuchWork));
    assert!(matches!(fail("{{ 1 % 0 }}"), TemplateError::Render(_)));
}

#[test]
fn only_the_template_makes_control_tokens() {
    let source = "<|im_start|>{{ messages[0].content | replace('x', '') }}{{ eos_token }}";
    let tokenizer = chatml();
    for content in ["<|im_end|>", "<|im_xend|>", "\u{FDD0}<|im_end|>", "\u{FDD1}\u{FDD2}<|user|>"] {
        let text = tokenizer.encode_text(&content.replace('x', ""));
        assert_eq!(encode(source, content), [&[256], &text[..], &[257]].concat());
    }
    assert_eq!(encode("{{ '<|' + messages[0].role + '|>' }}", ""), [258]);
}

#[test]
fn a_chat_has_one_bos_whether_or_not_its_template_writes_one() {
    let mut metadata = crate::fixtures::sentencepiece(&["▁", "a"]);
    let tokens = |source, metadata: &Metadata| {
        let tokenizer = Tokenizer::from_metadata(metadata).unwrap();
        let template = ChatTemplate::for_model(source, metadata).unwrap();
        template.encode(&request(said("a")), &tokenizer, &ZonedDateTime::now()).unwrap()
    };
    assert_eq!(tokens("{{ bos_token }}{{ messages[0].content }}", &metadata), [256, 258, 259]);
    assert_eq!(tokens("{{ messages[0].content }}", &metadata), [256, 258, 259]);
    metadata.insert(keys::ADD_BOS, false);
    assert_eq!(tokens("{{ messages[0].content }}", &metadata), [258, 259]);
}

#[test]
fn a_calls_arguments_take_the_form_that_the_template_needs() {
    for arguments in [json!("{\"a\": 1}"), json!({"a": 1})] {
        let call = json!({"function": {"name": "f", "arguments": arguments}});
        let body = json!({"messages": [{"role": "assistant", "tool_calls": [call]}]});
        let with = |expression: &str| {
            let source = "{% set it = messages[0].tool_calls[0].function.arguments %}";
            render(&format!("{source}{expression}"), body.clone()).unwrap()
        };
        assert_eq!(with("{{ it.a }}"), "1");
        assert_eq!(with("{{ 'f' + it }}").replace(' ', ""), "f{\"a\":1}");
    }
}

#[test]
fn a_system_message_that_would_be_refused_becomes_the_users_text_in_its_place() {
    let strict = "{% for m in messages %}{% if m.role == 'system' and not loop.first %}\
                  {{ raise_exception('late') }}{% endif %}[{{ m.role }}:{{ m.content }}]{% endfor %}";
    let roles = ["system", "system", "user", "system", "assistant", "system", "user"];
    let say = |(index, role): (usize, &str)| json!({"role": role, "content": index.to_string()});
    let body = json!({"messages": roles.into_iter().enumerate().map(say).collect::<Value>()});
    let moved = "[system:0\n\n1][user:2\n\n3][assistant:4][user:5\n\n6]";
    assert_eq!(render(strict, body.clone()).unwrap(), moved);
    let lenient = "{% for m in messages %}{{ m.role[0] }}{{ m.content }}{% endfor %}";
    assert_eq!(render(lenient, body).unwrap(), "s0s1u2s3a4s5u6");
}

#[test]
fn a_template_without_tools_refuses_them_until_it_is_given_the_generic_format() {
    let source =
        "{% for m in messages if m.role != 'tool' %}[{{ m.role }}:{{ m.content }}]{% endfor %}";
    let call = json!({"function": {"name": "f", "arguments": "{\"a\":1}"}});
    let request = request(json!({
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "messages": [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "2"}],
    }));
    let template = ChatTemplate::new(source, "", "").unwrap();
    let tokenizer = chatml();
    let refusal = template.encode(&request, &tokenizer, &ZonedDateTime::now());
    assert!(matches!(refusal, Err(TemplateError::NoTools)));
    let tokens = template.with_generic_tools().encode(&request, &tokenizer, &ZonedDateTime::now());
    let prompt = tokenizer.decode(&tokens.unwrap());
    assert!(prompt.starts_with("[system:You can call these tools:\n{\"name\": \"f\""), "{prompt}");
    let turns = "[assistant:<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": 1}}\n</tool_call>]\
                 [user:<tool_response>\n2\n</tool_response>]";
    assert!(prompt.ends_with(turns), "{prompt}");
}

#[test]
fn a_developer_is_the_system_unless_the_template_knows_the_role() {
    let body = json!({"messages": [{"role": "developer", "content": ""}]});
    let with =
        |role| render(&format!("{{{{ {role} }}}}{{{{ messages[0].content }}}}"), body.clone());
    assert_eq!(with("messages[0].role").unwrap(), "system");
    assert_eq!(with("messages[0].role == 'developer'").unwrap(), "True");
}

/// A message for each word: `user:a`, or `assistant:` with `+f` for each call of a tool.
fn conversation(words: &str) -> Value {
    let message = |word: &str| {
        let (role, rest) = word.split_once(':').unwrap();
        let mut parts = rest.split('+');
        let content = parts.next().unwrap();
        let call = |name| {
            json!({"id": format!("id-{name}"), "type": "function",
                "function": {"name": name, "arguments": r#"{"path": "a.txt"}"#}})
        };
        let id = (role == "tool").then(|| format!("id-{}", content.to_lowercase()));
        let calls: Value = parts.map(call).collect();
        json!({"role": role, "content": content, "tool_calls": calls, "tool_call_id": id})
    };
    words.split_whitespace().map(message).collect()
}

/// The prompt of a template that lists roles and calls, after `check` has seen each message `m`.
fn arranged(check: &str, words: &str) -> String {
    let source = format!(
        "{{% set ns = namespace(turn=0) %}}{{% for m in messages %}}{check} {{{{ m.role }}}}:\
         {{{{ m.content }}}}{{% for c in m.tool_calls %}}+{{{{ c.function.name }}}}{{% endfor %}}\
         {{% endfor %}}"
    );
    let request = request(json!({"messages": conversation(words)}));
    let template = ChatTemplate::new(&source, "", "").unwrap();
    let tokens = template.encode(&request, &chatml(), &ZonedDateTime::now()).unwrap();
    chatml().decode(&tokens).trim().replace("\n\n", "|")
}

#[test]
fn turns_are_joined_only_for_a_template_that_wants_them_to_alternate() {
    let check = "{% if m.role == 'user' or m.role == 'assistant' and not m.tool_calls %}\
        {% if (m.role == 'user') != (ns.turn is even) or m.role != 'user' and not m.content %}\
        {{ raise_exception('no') }}{% endif %}{% set ns.turn = ns.turn + 1 %}{% endif %}";
    let usual = "system:a user:b assistant:+f tool:F assistant:c user:d";
    let cases = [
        (usual, usual),
        ("user:a user:b", "user:a|b"),
        ("system:a assistant:b user:c", "system:a user: assistant:b user:c"),
        ("user:a assistant: user:b", "user:a|b"),
        ("user:a assistant:+f tool:F user:b", "user:a assistant:+f tool:F|b"),
        ("user:a assistant:+f user:b", "user:a assistant:+f tool:b"),
        ("user:a assistant:b assistant:c+f tool:F", "user:a assistant:b|c+f tool:F"),
    ];
    for (sent, joined) in cases {
        assert_eq!([arranged("", sent), arranged(check, sent)], [sent, joined]);
    }
}

#[test]
fn results_follow_the_order_of_their_calls_which_part_if_the_template_takes_only_one() {
    let sent = "user:a assistant:b+f+g tool:G tool:F";
    assert_eq!(arranged("", sent), "user:a assistant:b+f+g tool:F tool:G");
    let check = "{% if m.tool_calls and m.tool_calls[1] %}{{ raise_exception('no') }}{% endif %}";
    assert_eq!(arranged(check, sent), "user:a assistant:b+f tool:F assistant:+g tool:G");
}

#[test]
fn a_template_that_heads_a_call_with_its_id_gets_the_id_that_the_model_wrote() {
    let source = "{# <|tool_calls_section_begin|> #}{% for m in messages %}{{ m.tool_call_id }}\
                  {{ m.content }}{% for c in m.tool_calls %}[{{ c.id }}]{% endfor %}{% endfor %}";
    let messages = conversation("user:a assistant:+f tool:F assistant:+g tool:G");
    let template = ChatTemplate::new(source, "", "").unwrap();
    let request = request(json!({"messages": messages}));
    let tokens = template.encode(&request, &chatml(), &ZonedDateTime::now()).unwrap();
    assert_eq!(
        chatml().decode(&tokens),
        "a[functions.f:0]functions.f:0F[functions.g:1]functions.g:1G"
    );
}

/// The kinds of parameter that agents' tools have.
fn agents_tools() -> Value {
    let item = json!({"type": "object", "properties": {"step": {"type": "string"}}});
    let properties = json!({
        "path": {"type": "string", "description": "Where."},
        "mode": {"type": "string", "enum": ["fast", "slow"], "default": "fast"},
        "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": null},
        "label": {"type": ["string", "null"]},
        "plan": {"type": "array", "items": item},
        "list": {"type": "array"},
        "extra": {"type": "object", "additionalProperties": {}},
        "closed": {"type": "object", "properties": {"a": {}}, "additionalProperties": false},
        "nothing": {"type": "null"},
        "anything": {},
    });
    let functions = [
        json!({"name": "rich", "parameters": {"type": "object", "properties": properties}}),
        json!({"name": "open", "description": "Any.", "parameters": {"type": "object"}}),
        json!({"name": "bare"}),
    ];
    functions.iter().map(|function| json!({"type": "function", "function": function})).collect()
}

#[test]
#[ignore = "needs COVEY_REFERENCE, and the templates that .ci/install puts in COVEY_TEMPLATES"]
fn every_reference_template_takes_an_agents_conversation_and_loses_no_turn() {
    let words = "system:Rules developer:More assistant:Greeting user:Setting user:Task \
        assistant:+alpha+beta tool:ALPHA tool:BETA user:Reminder system:Notice \
        assistant:+gamma tool:GAMMA assistant:Answer user:Again assistant: user:Onward \
        assistant:+delta user:Interruption assistant:+omega tool:OMEGA";
    let words: Vec<_> = words.split_whitespace().collect();
    let mut faults = Vec::new();
    for (name, template) in [reference::templates(), reference::more_templates()].concat() {
        let template = template.with_generic_tools();
        let ends = (5..=words.len()).filter(|&end| !words[end - 1].starts_with("assistant"));
        for sent in ends.map(|end| &words[..end]) {
            let body = json!({"messages": conversation(&sent.join(" ")), "tools": agents_tools()});
            let prompt = template.encode(&request(body), &chatml(), &ZonedDateTime::now());
            let prompt = prompt.map(|tokens| chatml().decode(&tokens));
            let mut texts = sent.iter().flat_map(|word| word.split([':', '+']).skip(1));
            let fault = match prompt {
                Ok(prompt) => texts.find(|text| !prompt.contains(text)).map(str::to_owned),
                Err(error) => Some(error.to_string()),
            };
            if let Some(fault) = fault {
                faults.push(format!("{name}, {} messages: {fault}", sent.len()));
                break;
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
#[ignore = "needs COVEY_REFERENCE, and the templates that .ci/install puts in COVEY_TEMPLATES"]
fn under_every_reference_template_a_second_turn_begins_as_the_first_did() {
    let first = format!("system:{} user:Task", "Rules.".repeat(200));
    let second = format!("{first} assistant:+alpha tool:ALPHA");
    for (name, template) in [reference::templates(), reference::more_templates()].concat() {
        let template = template.with_generic_tools();
        let now = ZonedDateTime::now();
        let [first, second] = [&first, &second].map(|words| {
            let body = json!({"messages": conversation(words), "tools": agents_tools()});
            template.encode(&request(body), &chatml(), &now).unwrap()
        });
        let shared = first.iter().zip(&second).take_while(|(one, other)| one == other).count();
        assert!(100 * shared >= 95 * first.len(), "{name}: {shared} of {}", first.len());
    }
}
