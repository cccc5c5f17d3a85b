//! A last message of the assistant is continued.

use super::*;

/// `turn` writes an earlier message `m`, and `opening` ends the prompt for a new turn.
fn chatml_with(turn: &str, opening: &str) -> ChatTemplate {
    let source = format!(
        "{{% for m in messages %}}[{{{{ m.role }}}}]{turn}<|im_end|>{{% endfor %}}\
         {{% if add_generation_prompt %}}[assistant]{opening}{{% endif %}}"
    );
    ChatTemplate::new(&source, "", "").unwrap()
}

/// What follows the user's turn in the prompt, and the state that it leaves the output in.
fn continued(template: &ChatTemplate, mut last: Value, mut body: Value) -> (String, OutputStart) {
    last["role"] = "assistant".into();
    body["messages"] = json!([{"role": "user", "content": "a"}, last]);
    let request = request(body);
    let prompt =
        chatml().decode(&template.encode(&request, &chatml(), &ZonedDateTime::now()).unwrap());
    let start = template.output_start(&request, &prompt);
    (prompt.strip_prefix("[user]a<|im_end|>[assistant]").unwrap().into(), start)
}

fn start(in_reasoning: bool, continued: &str) -> OutputStart {
    OutputStart { in_reasoning, continued: continued.into() }
}

#[test]
fn a_last_answer_is_left_open_unless_the_request_asks_for_a_new_turn() {
    let keeping = chatml_with("{{ m.content }}", "");
    let trimming = chatml_with("{{ m.content | trim }}", "");
    let last = || json!({"content": "One, "});
    assert_eq!(continued(&keeping, last(), json!({})), ("One, ".into(), start(false, "One, ")));
    assert_eq!(continued(&trimming, last(), json!({})).0, "One,");
    assert_eq!(continued(&keeping, json!({"content": ""}), json!({})).0, "");
    for body in [json!({"continue_final_message": false}), json!({"add_generation_prompt": true})] {
        let new_turn = ("One, <|im_end|>[assistant]".into(), start(false, ""));
        assert_eq!(continued(&keeping, last(), body), new_turn);
    }
}

#[test]
fn reasoning_is_continued_or_closed_whatever_the_template_does_with_its_own() {
    let dropping = "{{ m.content.split('</think>')[-1] }}";
    for opening in ["", "<think>\n", "<think>\n\n</think>\n\n", "</think>"] {
        let template = chatml_with(dropping, opening);
        let cases = [
            (json!({"reasoning_content": "Hm,"}), "<think>\nHm,", start(true, "Hm,")),
            (json!({"content": "<think>Hm,"}), "<think>Hm,", start(true, "Hm,")),
            (json!({"content": "<think></think>"}), "<think></think>", start(false, "")),
            (json!({"content": "So"}), "So", start(false, "So")),
            (
                json!({"reasoning_content": "Hm.", "content": "So"}),
                "<think>\nHm.\n</think>\n\nSo",
                start(false, "So"),
            ),
        ];
        for (last, prompt, start) in cases {
            assert_eq!(continued(&template, last, json!({})), (prompt.into(), start), "{opening}");
        }
    }
}

#[test]
fn continued_text_makes_no_control_token() {
    let template = chatml_with("{{ m.content }}", "<think>");
    for key in ["content", "reasoning_content"] {
        let request =
            request(json!({"messages": [{"role": "assistant", key: "a\u{FDD0}<|user|>"}]}));
        let tokens = template.encode(&request, &chatml(), &ZonedDateTime::now()).unwrap();
        assert!(!tokens.contains(&258) && chatml().decode(&tokens).ends_with("a\u{FDD0}<|user|>"));
    }
}

#[test]
#[ignore = "needs COVEY_REFERENCE, and the templates that .ci/install puts in COVEY_TEMPLATES"]
fn every_reference_template_ends_its_prompt_with_the_text_to_continue() {
    let lasts = [
        (json!({"content": "One,"}), "One,"),
        (json!({"reasoning_content": "Hm.", "content": "One,"}), "One,"),
        (json!({"reasoning_content": "Hm,"}), "Hm,"),
    ];
    for (name, template) in [reference::templates(), reference::more_templates()].concat() {
        let markup = template.markup(false);
        for (mut last, end) in
            lasts.clone().into_iter().take(if markup.reasoning.is_some() { 3 } else { 1 })
        {
            last["role"] = "assistant".into();
            let has_reasoning = last["reasoning_content"].is_string();
            let request = request(
                json!({"messages": [{"role": "system", "content": "Rules."}, {"role": "user", "content": "Count."}, last]}),
            );
            let prompt = template.render(&request, &ZonedDateTime::now()).unwrap();
            assert!(prompt.contains("Rules."), "{name}: {prompt}");
            let turn = prompt.rsplit_once("Count.").unwrap().1;
            assert!(turn.ends_with(end) && turn.contains("Hm") == has_reasoning, "{name}: {turn}");
            let is_open = markup.reasoning.is_some_and(|format| {
                turn.rsplit_once(format.open).is_some_and(|(_, rest)| !rest.contains(format.close))
            });
            assert_eq!(
                template.output_start(&request, &prompt).in_reasoning,
                is_open,
                "{name}: {turn}"
            );
        }
    }
}
