//! Requests with a grammar.

use std::sync::Arc;

use covey_formats::{
    Metadata,
    vocabulary::{BYTE_LETTERS, keys},
};
use covey_proto::{
    Failure, FailureKind,
    peer::{Guidance, Submit, finished::Reason},
};
use covey_text::{Grammar, Guide, Lexicon, Markup, Rules, Tokenizer};

use super::rig::{Rig, config, drafts, gateway, request, text};
use crate::scheduler::SchedulerConfig;

const END: u32 = 256;

fn guided(output: &[u32]) -> Submit {
    let guidance = Some(Guidance::default());
    let output = output.to_vec();
    Submit { guidance, output, end_tokens: vec![END], ..request(text(0, 100), 900) }
}

/// Gives a request its guide, over a vocabulary of bytes.
fn give(rig: &mut Rig, id: usize, rules: Rules, output: &[u32]) {
    let mut metadata = Metadata::new();
    let tokens = BYTE_LETTERS.iter().map(char::to_string).chain(["end".into()]);
    metadata.insert(keys::MODEL, "gpt2");
    metadata.insert(keys::PRE, "qwen2");
    metadata.insert(keys::TOKENS, tokens.collect::<Vec<_>>());
    metadata.insert(keys::MERGES, Vec::<String>::new());
    metadata.insert(keys::EOS, END);
    let lexicon = Lexicon::new(Arc::new(Tokenizer::from_metadata(&metadata).unwrap()));
    let mut guide = Guide::new(Arc::new(lexicon), rules).unwrap();
    output.iter().for_each(|&token| guide.push(token).unwrap());
    rig.scheduler.guide(gateway(), id as u64, Ok(guide), rig.now);
    rig.drain();
}

fn letters() -> Rules {
    let lark = r#"start: "<" /[a-z]{400}/ ">""#.into();
    Rules { grammar: Some(Grammar { lark, is_whole: true }), ..Rules::default() }
}

#[test]
fn a_grammar_holds_through_pre_emption_and_a_new_scheduler() {
    let mut rig = Rig::new(SchedulerConfig { context: 640, kv_pages: 5, ..config(2) });
    let _ = rig.submit(request(text(1, 100), 400));
    let id = rig.submit(guided(&[]));
    give(&mut rig, id, letters(), &[]);
    rig.run();
    let output = rig.output(id);
    assert!(rig.pre_empted);
    assert_eq!([output[0], output[401], output[402]], [b'<'.into(), b'>'.into(), END]);
    assert!(output[1..401].iter().all(|id| (97..=122).contains(id)));

    let mut next = Rig::new(config(1));
    let id = next.submit(guided(&output[..77]));
    give(&mut next, id, letters(), &output[..77]);
    next.run();
    assert_eq!(next.output(id), output[77..]);
}

#[test]
fn drafts_change_nothing_under_a_grammar() {
    let output = |drafts, temperature| {
        let mut rig = Rig::new(SchedulerConfig { drafts, ..config(2) });
        let mut submit = guided(&[]);
        rig.drafter.0 = 1.0;
        submit.sampling.as_mut().unwrap().temperature = temperature;
        let id = rig.submit(submit);
        let lark = r#"start: "<" /(.|\n){150}/ ">""#.into();
        give(
            &mut rig,
            id,
            Rules { grammar: Some(Grammar { lark, is_whole: true }), ..Rules::default() },
            &[],
        );
        rig.run();
        (rig.output(id), rig.clients[id].end.clone().unwrap().unwrap().accepted)
    };
    for temperature in [0.0, 1.0] {
        let (drafted, accepted) = output(drafts(Some(3), Some(3)), temperature);
        assert_eq!(drafted, output(drafts(Some(0), None), temperature).0);
        assert_eq!(accepted > 0, temperature == 0.0);
    }
}

#[test]
fn a_request_waits_for_its_guide_without_holding_up_others_and_fails_alone() {
    let mut rig = Rig::new(SchedulerConfig { parallel: 1, ..config(1) });
    let [failing, cancelled] = [(); 2].map(|()| rig.submit(guided(&[])));
    let free = rig.submit(request(text(1, 10), 5));
    rig.run_until(|rig| rig.clients[free].end.is_some());
    let failure = Failure::new(FailureKind::Unavailable, "no header");
    rig.scheduler.guide(gateway(), failing as u64, Err(failure.clone()), rig.now);
    rig.cancel(cancelled);
    give(&mut rig, cancelled, letters(), &[]);
    rig.run();
    assert_eq!(rig.clients[failing].end, Some(Err(failure)));
    assert_eq!(rig.pipeline.rows, 10 + 4);
}

#[test]
fn reasoning_that_overruns_twice_ends_the_sequence() {
    let rules = Rules {
        markup: Markup::named("", "think"),
        in_reasoning: true,
        reasoning_budget: Some(0),
        ..Rules::default()
    };
    let ids = |text: &str| text.bytes().map(u32::from).collect::<Vec<_>>();
    let mut rig = Rig::new(config(2));
    let first = rig.submit(guided(&[]));
    give(&mut rig, first, rules.clone(), &[]);
    let second = rig.submit(guided(&ids("</think><think>")));
    give(&mut rig, second, rules, &ids("</think><think>"));
    rig.run();
    assert!(rig.output(first).starts_with(&ids("</think>")) && rig.output(second).is_empty());
    assert_eq!(rig.clients[second].end.clone().unwrap().unwrap().reason(), Reason::Length);
}
