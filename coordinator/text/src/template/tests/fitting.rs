//! What a template would refuse is fitted to it.

use super::*;
use crate::Effort;

/// A template that lists its tools and messages, after `check` has seen each message `m`.
fn listing(check: &str) -> String {
    format!(
        "{{# <tool_call> #}}{{% for t in tools or [] %}}{{{{ t.function.name }}}}{{% endfor %}}\
         {{% for m in messages %}}{check}[{{{{ m.role }}}}:{{{{ m.content or '' }}}}\
         {{% for c in m.tool_calls %}}+{{{{ c.function.name }}}}\
         {{{{ c.function.arguments | tojson }}}}{{% endfor %}}]{{% endfor %}}"
    )
}

fn refusing(condition: &str) -> String {
    listing(&format!("{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"))
}

fn prompt(source: &str, body: Value) -> String {
    let template = ChatTemplate::new(source, "", "").unwrap();
    chatml().decode(&template.encode(&request(body), &chatml(), &ZonedDateTime::now()).unwrap())
}

/// The user asks, the assistant calls `f` in a turn that has `fields`, and a result follows.
fn round_trip(mut fields: Value, arguments: Value) -> Value {
    fields["role"] = "assistant".into();
    fields["tool_calls"] = json!([{"function": {"name": "f", "arguments": arguments}}]);
    json!({"messages": [{"role": "user", "content": "a"}, fields, {"role": "tool", "content": null}]})
}

#[test]
fn null_content_is_given_only_to_a_template_that_renders_it() {
    let checks = [
        "{% if m.content is none or true %}{% set n = m.content | length %}{% endif %}",
        "{% if m.content is not none or true %}{% set n = m.content.strip() %}{% endif %}",
        "{% if m.tool_calls and m.content is string %}{{ raise_exception('no') }}{% endif %}",
        "{% if m.content is none %}{{ m.content }}{% endif %}",
    ];
    for check in checks {
        for content in [Value::Null, json!("")] {
            let body = round_trip(json!({"content": content}), json!({}));
            assert_eq!(prompt(&listing(check), body), "[user:a][assistant:+f{}][tool:]", "{check}");
        }
    }
}

#[test]
fn a_template_that_reads_only_parts_gets_the_text_as_one() {
    let source = "{% for m in messages %}{% for part in m.content %}[{{ part.text }}]{% endfor %}{% endfor %}";
    assert_eq!(prompt(source, json!({"messages": conversation("system:ab user:cd")})), "[ab][cd]");
}

#[test]
fn any_arguments_become_an_object_that_loses_nothing() {
    let cases = [
        (json!("{\"path\": \"a"), r#"{"invalid_arguments": "{\"path\": \"a"}"#),
        (json!([1]), r#"{"invalid_arguments": [1]}"#),
        (json!(r#""{\"a\": 1}""#), r#"{"a": 1}"#),
        (
            json!(r#"{"a": [12345678901234567890123, 1e30]}"#),
            r#"{"a": [12345678901234567890123, 1e+30]}"#,
        ),
    ];
    for (arguments, shown) in cases {
        let prompt = prompt(&listing(""), round_trip(json!({}), arguments));
        assert_eq!(prompt, format!("[user:a][assistant:+f{shown}][tool:]"));
    }
}

#[test]
fn a_turn_with_text_reasoning_and_a_call_fits_a_template_with_room_for_less() {
    let check = "{% if m.tool_calls and m.content and m.thinking %}{{ raise_exception('no') }}\
                 {% endif %}{{ m.thinking }}";
    for key in ["reasoning_content", "reasoning", "thinking"] {
        let body = round_trip(json!({"content": "Wait.", key: "Hm."}), json!({}));
        assert_eq!(
            prompt(&listing(check), body.clone()),
            "[user:a][assistant:Hm.\n\nWait.+f{}][tool:]"
        );
        let no_text = refusing("m.tool_calls and m.content");
        assert_eq!(prompt(&no_text, body), "[user:a][assistant:+f{}][tool:]");
        let body = round_trip(json!({key: "Hm."}), json!({}));
        assert_eq!(prompt(&listing(check), body), "[user:a]Hm.[assistant:+f{}][tool:]");
    }
}

#[test]
fn a_history_that_has_lost_its_beginning_is_taken() {
    let needs_user = refusing("messages | selectattr('role', 'eq', 'user') | list | length == 0");
    let call = r#"[assistant:+f{"path": "a.txt"}][tool:F]"#;
    let sent = json!({"messages": conversation("system:s assistant:+f tool:F")});
    assert_eq!(prompt(&needs_user, sent), format!("[system:s][user:]{call}"));
    let needs_call = refusing("m.role == 'tool' and not (loop.previtem or {}).tool_calls");
    let sent = json!({"messages": conversation("tool:E assistant:+f tool:F")});
    assert_eq!(
        prompt(&needs_call, sent),
        format!("[user:<tool_response>\nE\n</tool_response>]{call}")
    );
}

#[test]
fn a_history_that_fails_in_an_unforeseen_way_is_written_out_as_text() {
    let source = refusing("m.tool_calls and m.tool_calls[0].function.arguments | length > 1");
    let prompt = prompt(&source, round_trip(json!({}), json!({"a": 1, "b": 2})));
    let call = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": 1, \"b\": 2}}\n</tool_call>";
    assert_eq!(
        prompt,
        format!("[user:a][assistant:{call}][user:<tool_response>\n\n</tool_response>]")
    );
}

#[test]
fn a_schema_that_a_template_fails_on_is_respelled_and_the_other_tools_stay() {
    let source = "{# <tool_call> #}{% for t in tools %}[{{ t.function.name + t.function.description }}\
        {% for name, p in t.function.parameters.properties.items() %} {{ name + ':' + p.type }}\
        {% if p.enum %}={{ '' + p.default }}{% endif %}{% endfor %}]{% endfor %}";
    let tool = |name, schema| json!({"function": {"name": name, "parameters": {"properties": {"n": schema}}}});
    let mut body = said("");
    body["tools"] = json!([
        tool("a", json!({"type": "integer", "enum": [1, 2], "default": 1})),
        tool("b", json!({"$ref": "#"})),
        tool("c", json!({"type": "string"})),
    ]);
    let described = r##"Its parameters' JSON schema: {"properties": {"n": {"$ref": "#"}}}"##;
    assert_eq!(prompt(source, body), format!("[a n:integer=1][b{described}][c n:string]"));
}

#[test]
fn an_effort_becomes_the_nearest_level_that_the_template_takes() {
    let strict = |default, levels| {
        format!(
            "{{% set e = reasoning_effort | default('{default}') %}}{{% if e not in {levels} %}}\
             {{{{ raise_exception('no') }}}}{{% endif %}}{{{{ e }}}}"
        )
    };
    let three = strict("xhigh", "['xhigh', 'medium', 'low']");
    let falling_back = "{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}";
    let cases = [
        (three.as_str(), "low low low medium xhigh xhigh xhigh"),
        (&strict("none", "['none', 'high']"), "none high high high high high high"),
        ("{{ reasoning_effort }}", "low low low medium high high high"),
        (falling_back, "low low low high high max max"),
        ("{{ 'deep' if reasoning_effort == 'max' else '-' }}", "- - - - - deep deep"),
    ];
    for (source, expected) in cases {
        let template = ChatTemplate::new(source, "", "").unwrap();
        let levels = ["none", "minimal", "low", "medium", "high", "xhigh", "max"].map(|name| {
            let mut request = request(said(""));
            request.set_effort(Effort::named(name).unwrap());
            template.render(&request, &ZonedDateTime::now()).unwrap()
        });
        assert_eq!(levels.join(" "), expected, "{source}");
    }
    let mut body = said("");
    body["chat_template_kwargs"] = json!({"reasoning_effort": "high"});
    assert_eq!(render(&three, body).unwrap(), "xhigh");
}
