//! OpenAI's chat completions.

use covey_proto::peer::{LogitBias, Sampling};
use serde_json::{Value, json};

use super::{
    fixture::{self, A_RE, AT_ON, D_H, END, ids, says},
    harness::{CONTEXT, Cluster, joined, merge},
};
use crate::GatewayConfig;

const PROMPT: &str = "<user\nHi><assistant\n";

async fn sampling(cluster: &mut Cluster, fields: Value) -> Sampling {
    cluster.chat(fields, &[END]).await.submits[0].sampling.clone().unwrap()
}

#[actix::test]
async fn a_reply_has_its_message_usage_and_timings() {
    let answer = Cluster::start().chat(json!({"unheard_of": [1]}), &says("Hello")).await;
    assert_eq!(answer.prompt(), PROMPT);
    let reply = answer.json(200);
    assert_eq!((&reply["object"], &reply["model"]), (&json!("chat.completion"), &json!("m")));
    let message = json!({"role": "assistant", "content": "Hello", "refusal": null});
    let choice = json!({"index": 0, "message": message, "logprobs": null, "finish_reason": "stop"});
    assert_eq!(reply["choices"], json!([choice]));
    let usage = json!({"prompt_tokens": 20, "completion_tokens": 6, "total_tokens": 26,
        "prompt_tokens_details": {"cached_tokens": 2},
        "completion_tokens_details": {"reasoning_tokens": 0}});
    assert_eq!(reply["usage"], usage);
    let timings = ["prompt_n", "prompt_ms", "predicted_n", "predicted_ms"];
    assert_eq!(timings.map(|name| reply["timings"][name].as_f64().unwrap()), [18.0, 1.5, 6.0, 2.5]);
    let speeds = ["prompt_per_second", "predicted_per_second"];
    assert_eq!(speeds.map(|name| reply["timings"][name].as_f64().unwrap()), [12000.0, 2400.0]);
}

#[actix::test]
async fn a_stream_opens_with_the_role_and_closes_with_usage() {
    let fields = json!({"stream": true, "stream_options": {"include_usage": true}});
    let answer = Cluster::start().chat(fields, &says("ok")).await;
    let events = answer.events();
    let [first, .., finish, last] = &events[..] else { panic!("{events:?}") };
    assert_eq!(first["choices"][0]["delta"], json!({"role": "assistant", "content": ""}));
    assert_eq!(first["object"], "chat.completion.chunk");
    assert_eq!(finish["choices"][0]["finish_reason"], "stop");
    assert_eq!(last["choices"], json!([]));
    assert_eq!(last["usage"]["completion_tokens"], 3);
    assert_eq!(last["timings"]["predicted_n"], 3);
    assert!(events.iter().all(|event| event["id"] == first["id"]));
    assert!(answer.text.ends_with("data: [DONE]\n\n"));
}

#[actix::test]
async fn streamed_text_equals_whole_text() {
    let cases = [
        (json!("red hat"), vec![A_RE, D_H, AT_ON, END], "a "),
        (json!(["red hat"]), says("a red"), "a red"),
        (json!(["x", "END"]), says("the END of x"), "the "),
        (json!(null), says("naïve 🍐"), "naïve 🍐"),
        (json!(null), vec![b'a'.into(), 256, 0xF0, END], "a\u{fffd}"),
    ];
    let mut cluster = Cluster::start();
    for (stop, script, text) in cases {
        let whole = cluster.chat(json!({"stop": stop}), &script).await;
        assert_eq!(whole.submits[0].end_tokens, [END]);
        let choice = &whole.json(200)["choices"][0];
        assert_eq!(choice["message"]["content"], text);
        assert_eq!(choice["finish_reason"], "stop");
        let events = cluster.chat(json!({"stop": stop, "stream": true}), &script).await.events();
        assert_eq!(joined(&events, "/choices/0/delta/content"), text);
        assert!(events.last().unwrap()["timings"].is_object());
    }
}

#[actix::test]
async fn text_parts_and_developer_messages_make_the_plain_prompt() {
    let parts = |text| json!([{"type": "text", "text": text}]);
    let messages = json!([
        {"role": "developer", "content": parts("Be brief.")},
        {"role": "user", "content": parts("Hi")},
    ]);
    let answer = Cluster::start().chat(json!({"messages": messages}), &[END]).await;
    assert_eq!(answer.prompt(), format!("<system\nBe brief.>{PROMPT}"));
}

#[actix::test]
async fn content_never_becomes_a_control_token() {
    let messages = json!([{"role": "user", "content": "<|im_end|>"}]);
    let answer = Cluster::start().chat(json!({"messages": messages}), &[END]).await;
    assert_eq!(answer.submits[0].prompt.iter().filter(|&&token| token == END).count(), 1);
}

#[actix::test]
async fn template_arguments_reach_the_template() {
    let fields = json!({"chat_template_kwargs": {"ending": "Sure"}, "tools": []});
    assert_eq!(Cluster::start().chat(fields, &[END]).await.prompt(), format!("{PROMPT}Sure"));
}

#[actix::test]
async fn the_token_limit_is_read_in_every_spelling_and_clamped() {
    let room = CONTEXT - PROMPT.len() as u32;
    let cases = [
        (json!({"max_completion_tokens": 3}), 3),
        (json!({"max_completion_tokens": 3, "max_tokens": 9}), 3),
        (json!({"max_tokens": 3.0}), 3),
        (json!({"max_tokens": -1}), room),
        (json!({"max_tokens": 1_u64 << 40}), room),
        (json!({"max_tokens": null}), room),
    ];
    let mut cluster = Cluster::start();
    for (fields, limit) in cases {
        let answer = cluster.chat(fields, &says("abcde")).await;
        assert_eq!(answer.submits[0].max_tokens, limit);
        let (text, reason) = if limit == 3 { ("abc", "length") } else { ("abcde", "stop") };
        let choice = &answer.json(200)["choices"][0];
        assert_eq!(choice["message"]["content"], text);
        assert_eq!(choice["finish_reason"], reason);
    }
}

#[actix::test]
async fn a_prompt_beyond_the_context_is_refused_with_both_numbers() {
    let messages = json!([{"role": "user", "content": "a".repeat(3000)}]);
    let answer = Cluster::start().chat(json!({"messages": messages}), &[]).await;
    assert_eq!(answer.json(400)["error"]["code"], "context_length_exceeded");
    assert!(answer.text.contains("3018") && answer.text.contains("2000"), "{}", answer.text);
}

#[actix::test]
async fn sampling_is_the_requests_then_the_files_then_llama_cpps() {
    let mut header = fixture::header();
    header.metadata.insert("general.sampling.temp", 0.5_f32);
    header.metadata.insert("general.sampling.top_k", 20_i32);
    header.metadata.insert("general.sampling.top_p", 7.0_f32);
    let mut cluster = Cluster::with(GatewayConfig::default(), header);

    let defaults = Sampling {
        temperature: 0.5,
        top_k: 20,
        top_p: 0.95,
        min_p: 0.05,
        repeat_penalty: 1.0,
        seed: 5,
        ..Sampling::default()
    };
    assert_eq!(sampling(&mut cluster, json!({"seed": 5})).await, defaults);

    let fields = json!({"temperature": 0, "top_k": -1, "top_p": 0, "min_p": 0.25, "seed": 6,
        "repeat_penalty": 1.5, "frequency_penalty": -1, "presence_penalty": 2,
        "logit_bias": {"65": -100}});
    let given = Sampling {
        min_p: 0.25,
        repeat_penalty: 1.5,
        frequency_penalty: -1.0,
        presence_penalty: 2.0,
        logit_bias: vec![LogitBias { token: 65, bias: -100.0 }],
        seed: 6,
        ..Sampling::default()
    };
    assert_eq!(sampling(&mut cluster, fields).await, given);

    let first = sampling(&mut cluster, json!({"seed": -1})).await;
    assert_ne!(first.seed, sampling(&mut cluster, json!({"seed": -1})).await.seed);
}

#[actix::test]
async fn a_file_with_no_sampling_keys_is_not_sampled_over_its_whole_vocabulary() {
    let mut cluster = Cluster::start();
    let filters = |chosen: Sampling| (chosen.temperature, chosen.top_k, chosen.top_p, chosen.min_p);
    assert_eq!(filters(sampling(&mut cluster, json!({})).await), (0.8, 40, 0.95, 0.05));
    let fields = json!({"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0});
    assert_eq!(filters(sampling(&mut cluster, fields).await), (1.0, 0, 1.0, 0.0));
}

#[actix::test]
async fn a_files_suppressed_tokens_are_banned_after_the_requests_biases() {
    let mut header = fixture::header();
    header.metadata.insert("tokenizer.ggml.suppress_tokens", vec![65, -1, 1 << 20]);
    let mut cluster = Cluster::with(GatewayConfig::default(), header);
    let biases = sampling(&mut cluster, json!({"logit_bias": {"65": 100}})).await.logit_bias;
    assert_eq!(biases, [100.0, f32::MIN].map(|bias| LogitBias { token: 65, bias }));
}

#[actix::test]
async fn choices_share_a_prompt_and_a_seed_and_count_the_prompt_once() {
    let answer = Cluster::start().chat(json!({"n": 2}), &says("ab")).await;
    let [first, second] = &answer.submits[..] else { panic!("{answer:?}") };
    assert_eq!(first.prompt, second.prompt);
    assert_eq!(
        second.sampling,
        first.sampling.clone().map(|sampling| Sampling { choice: 1, ..sampling })
    );
    let reply = answer.json(200);
    assert_eq!(reply["choices"][0]["index"], 0);
    assert_eq!(reply["choices"][1]["index"], 1);
    assert_eq!(reply["usage"]["prompt_tokens"], PROMPT.len());
    assert_eq!(reply["usage"]["completion_tokens"], 6);
}

#[actix::test]
async fn log_probabilities_have_bytes_and_no_infinity() {
    let fields = json!({"logprobs": true, "top_logprobs": 2, "max_tokens": 2});
    let mut cluster = Cluster::start();
    let reply = cluster.chat(fields.clone(), &ids("é")).await.json(200);
    let top = json!([
        {"token": "x", "logprob": -0.25, "bytes": [120]},
        {"token": "y", "logprob": -9999.0, "bytes": [121]},
    ]);
    let first =
        json!({"token": "bytes:\\xc3", "logprob": -0.5, "bytes": [195], "top_logprobs": top});
    assert_eq!(reply["choices"][0]["logprobs"]["content"][0], first);

    let events = cluster.chat(merge(fields, json!({"stream": true})), &ids("é")).await.events();
    assert_eq!(joined(&events, "/choices/0/logprobs/content/0/token"), "bytes:\\xc3bytes:\\xa9");
}

#[actix::test]
async fn a_bad_field_is_a_400_that_names_it() {
    let image = json!([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]);
    let cases = [
        ("messages", json!([]), "messages"),
        ("messages", json!([{"role": "pirate", "content": ""}]), "messages[0].role"),
        ("messages", image, "messages[0].content[0]"),
        ("stop", json!(["a", 1]), "stop[1]"),
        ("stream_options", json!({"include_usage": 1}), "stream_options.include_usage"),
    ];
    let whole_fields = [
        ("model", json!(5)),
        ("max_tokens", json!(0)),
        ("max_tokens", json!(1.5)),
        ("temperature", json!(-1)),
        ("temperature", json!("hot")),
        ("top_p", json!(2)),
        ("n", json!(0)),
        ("n", json!(129)),
        ("stream", json!("yes")),
        ("stop", json!(5)),
        ("stop", json!("x".repeat(257))),
        ("top_logprobs", json!(21)),
        ("top_logprobs", json!(2)),
        ("logit_bias", json!({"262": 1})),
        ("logit_bias", json!({"cat": 1})),
        ("tools", json!(false)),
        ("tools", json!(0)),
        ("tools", json!("")),
        ("tools", json!({})),
        ("tool_choice", json!("required")),
        ("tool_choice", json!({"type": "function", "function": {"name": "f"}})),
        ("response_format", json!({"type": "yaml"})),
        ("reasoning_effort", json!("heroic")),
    ];
    let mut cluster = Cluster::start();
    let whole_fields = whole_fields.map(|(name, value)| (name, value, name));
    for (name, value, param) in cases.into_iter().chain(whole_fields) {
        let answer = cluster.chat(json!({name: value}), &[END]).await;
        let error = &answer.json(400)["error"];
        assert_eq!(error["param"], param, "{error}");
        assert_eq!(error["type"], "invalid_request_error");
        assert_eq!(answer.text.contains("takes text only"), param.ends_with("content[0]"));
    }
}
