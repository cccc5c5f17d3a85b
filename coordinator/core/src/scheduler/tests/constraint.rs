//! Requests with a grammar.

use std::sync::Arc;

use covey_formats::{
    Metadata,
    vocabulary::{BYTE_LETTERS, keys},
};
use covey_proto::{
    Failure, FailureKind,
    peer::{self, Submit, finished::Reason},
};
use covey_text::{ConstraintSpec, Grammar, GrammarVocabulary, Markup, OutputConstraint, Tokenizer};

use super::rig::{Rig, config, drafts, gateway, pages, request, text};
use crate::scheduler::SchedulerConfig;

const END: u32 = 256;

fn constrained(output: &[u32]) -> Submit {
    let constraint = Some(peer::ConstraintSpec::default());
    let output = output.to_vec();
    Submit { constraint, output, end_tokens: vec![END], ..request(text(0, 100), 900) }
}

/// Gives a request its constraint, over a vocabulary of bytes.
fn give(rig: &mut Rig, id: usize, rules: ConstraintSpec, output: &[u32]) {
    let mut metadata = Metadata::new();
    let tokens = BYTE_LETTERS.iter().map(char::to_string).chain(["end".into()]);
    metadata.insert(keys::MODEL, "gpt2");
    metadata.insert(keys::PRE, "qwen2");
    metadata.insert(keys::TOKENS, tokens.collect::<Vec<_>>());
    metadata.insert(keys::MERGES, Vec::<String>::new());
    metadata.insert(keys::EOS, END);
    let lexicon = GrammarVocabulary::new(Arc::new(Tokenizer::from_metadata(&metadata).unwrap()));
    let mut constraint = OutputConstraint::new(Arc::new(lexicon), rules).unwrap();
    output.iter().for_each(|&token| constraint.push(token).unwrap());
    rig.scheduler.set_constraint(gateway(), id as u64, Ok(constraint), rig.now);
    rig.drain();
}

fn letters() -> ConstraintSpec {
    let lark = r#"start: "<" /[a-z]{400}/ ">""#.into();
    ConstraintSpec { grammar: Some(Grammar { lark, is_whole: true }), ..ConstraintSpec::default() }
}

#[test]
fn a_grammar_holds_through_preemption_and_a_new_scheduler() {
    let mut rig = Rig::new(SchedulerConfig { context: 640, cache: pages(5), ..config(2) });
    let _ = rig.submit(request(text(1, 100), 400));
    let id = rig.submit(constrained(&[]));
    give(&mut rig, id, letters(), &[]);
    rig.run();
    let output = rig.output(id);
    assert!(rig.preempted);
    assert_eq!([output[0], output[401], output[402]], [b'<'.into(), b'>'.into(), END]);
    assert!(output[1..401].iter().all(|id| (97..=122).contains(id)));

    let mut next = Rig::new(config(1));
    let id = next.submit(constrained(&output[..77]));
    give(&mut next, id, letters(), &output[..77]);
    next.run();
    assert_eq!(next.output(id), output[77..]);
}

#[test]
fn drafts_change_nothing_under_a_grammar() {
    let output = |drafts, temperature| {
        let mut rig = Rig::new(SchedulerConfig { drafts, ..config(2) });
        let mut submit = constrained(&[]);
        rig.drafter.0 = 1.0;
        submit.sampling.as_mut().unwrap().temperature = temperature;
        let id = rig.submit(submit);
        let lark = r#"start: "<" /(.|\n){150}/ ">""#.into();
        give(
            &mut rig,
            id,
            ConstraintSpec {
                grammar: Some(Grammar { lark, is_whole: true }),
                ..ConstraintSpec::default()
            },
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
fn a_request_waits_for_its_constraint_without_holding_up_others_and_fails_alone() {
    let mut rig = Rig::new(SchedulerConfig { parallel: 1, ..config(1) });
    let [failing, cancelled] = [(); 2].map(|()| rig.submit(constrained(&[])));
    let free = rig.submit(request(text(1, 10), 5));
    rig.run_until(|rig| rig.clients[free].end.is_some());
    let failure = Failure::new(FailureKind::Unavailable, "no header");
    rig.scheduler.set_constraint(gateway(), failing as u64, Err(failure.clone()), rig.now);
    rig.cancel(cancelled);
    give(&mut rig, cancelled, letters(), &[]);
    rig.run();
    assert_eq!(rig.clients[failing].end, Some(Err(failure)));
    assert_eq!(rig.pipeline.rows, 10 + 4);
}

#[test]
fn reasoning_that_overruns_twice_ends_the_sequence() {
    let rules = ConstraintSpec {
        markup: Markup::named("", "think"),
        in_reasoning: true,
        reasoning_budget: Some(0),
        ..ConstraintSpec::default()
    };
    let ids = |text: &str| text.bytes().map(u32::from).collect::<Vec<_>>();
    let mut rig = Rig::new(config(2));
    let first = rig.submit(constrained(&[]));
    give(&mut rig, first, rules.clone(), &[]);
    let second = rig.submit(constrained(&ids("</think><think>")));
    give(&mut rig, second, rules, &ids("</think><think>"));
    rig.run();
    assert!(rig.output(first).starts_with(&ids("</think>")) && rig.output(second).is_empty());
    assert_eq!(rig.clients[second].end.clone().unwrap().unwrap().reason(), Reason::Length);
}
