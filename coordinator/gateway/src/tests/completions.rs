//! OpenAI's completions.

use serde_json::json;

use super::{
    fixture::{END, VOCABULARY_SIZE, ids, says},
    harness::{COMPLETIONS, Cluster, joined},
};

#[actix::test]
async fn every_form_of_prompt_is_taken() {
    let cases = [
        (json!("a<|im_end|>"), vec![vec![97, END]]),
        (json!([11, 12]), vec![vec![11, 12]]),
        (json!([[11], [12]]), vec![vec![11], vec![12]]),
        (json!(["a", "b"]), vec![vec![97], vec![98]]),
    ];
    let mut cluster = Cluster::start();
    for (prompt, tokens) in cases {
        let answer = cluster.post(COMPLETIONS, json!({"prompt": prompt}), &says("!")).await;
        let reply = answer.json(200);
        let prompts: Vec<_> = answer.submits.iter().map(|submit| submit.prompt.clone()).collect();
        assert_eq!(prompts, tokens);
        assert_eq!(answer.submits[0].max_tokens, 16);
        assert_eq!(joined(reply["choices"].as_array().unwrap(), "/text"), "!".repeat(tokens.len()));
        assert_eq!(reply["usage"]["prompt_tokens"], tokens.concat().len());
    }
}

#[actix::test]
async fn a_bad_prompt_is_a_400_that_names_it() {
    let prompts =
        [json!(null), json!(""), json!([]), json!([[]]), json!([VOCABULARY_SIZE]), json!([1, "a"])];
    let mut cluster = Cluster::start();
    for prompt in prompts {
        let reply = cluster.post(COMPLETIONS, json!({"prompt": prompt}), &[]).await.json(400);
        assert!(reply["error"]["param"].as_str().unwrap().starts_with("prompt"), "{reply}");
    }
}

#[actix::test]
async fn echo_scores_the_prompt_and_allows_no_output() {
    let body = json!({"prompt": "abc", "echo": true, "logprobs": 1, "max_tokens": 0});
    let choice =
        &Cluster::start().post(COMPLETIONS, body, &says("z")).await.json(200)["choices"][0];
    assert_eq!(choice["text"], "abc");
    let logprobs = json!({
        "tokens": ["a", "b", "c"],
        "token_logprobs": [null, -0.5, -0.5],
        "top_logprobs": [null, {"x": -0.25, "b": -0.5}, {"x": -0.25, "c": -0.5}],
        "text_offset": [0, 1, 2],
    });
    assert_eq!(choice["logprobs"], logprobs);
    assert_eq!(choice["finish_reason"], "length");
}

#[actix::test]
async fn a_stream_echoes_the_prompt_first() {
    let body = json!({"prompt": ids("ab"), "echo": true, "stream": true});
    let answer = Cluster::start().post(COMPLETIONS, body, &says("cd")).await;
    assert!(!answer.submits[0].score_prompt);
    assert_eq!(joined(&answer.events(), "/choices/0/text"), "abcd");
    assert_eq!(joined(&answer.events(), "/choices/0/finish_reason"), "stop");
}

#[actix::test]
async fn end_tokens_can_be_ignored_and_tokens_named_by_id() {
    let body = json!({"prompt": [1], "max_tokens": 3, "ignore_eos": true, "logprobs": 0,
        "return_tokens_as_token_ids": true});
    let reply = Cluster::start().post(COMPLETIONS, body, &[97, END, 98, 99]).await.json(200);
    let choice = &reply["choices"][0];
    assert_eq!(choice["text"], "ab");
    assert_eq!(choice["logprobs"]["tokens"], json!(["token_id:97", "token_id:257", "token_id:98"]));
    assert_eq!(choice["finish_reason"], "length");
}
