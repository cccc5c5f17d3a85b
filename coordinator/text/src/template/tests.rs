use serde_json::{Value, json};

use super::*;
use crate::fixtures::chatml;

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
fn each_way_of_failing_has_its_own_error() {
    let fail = |source| render(source, said("")).unwrap_err();
    assert!(matches!(fail("{% if %}"), TemplateError::Syntax(_)));
    assert!(
        matches!(fail("{{ raise_exception('no') }}"), TemplateError::Refused(it) if it == "no")
    );
    let endless = "{% for i in range(9999) %}{% for j in range(9999) %}{% endfor %}{% endfor %}";
    assert!(matches!(fail(endless), TemplateError::Render(_)));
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
fn a_chat_has_one_bos_though_the_tokenizer_would_add_another() {
    let metadata = crate::fixtures::sentencepiece(&["▁", "a"]);
    let tokenizer = Tokenizer::from_metadata(&metadata).unwrap();
    let template = ChatTemplate::for_model("{{ bos_token }}{{ messages[0].content }}", &metadata);
    let tokens = template.unwrap().encode(&request(said("a")), &tokenizer, &ZonedDateTime::now());
    assert_eq!((tokenizer.added_bos(), tokens.unwrap()), (Some(256), vec![256, 258, 259]));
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
    let (template, tokenizer) = (ChatTemplate::new(source, "", "").unwrap(), chatml());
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
