//! How requests start, end, give way and are refused.

use covey_proto::{
    Epoch, Failure, FailureKind, NodeId,
    peer::{LogitBias, Sampling, StepResult, Submit, finished::Reason},
};

use super::{
    pipeline::{HOP_TIME, ROW_TIME, STEP_TIME, VOCABULARY},
    rig::{Rig, config, gateway, pages, request, text},
};
use crate::scheduler::{SchedulerConfig, admission::MAX_QUEUED_REQUESTS};

#[test]
fn a_sequence_ends_at_its_limit_an_end_token_or_the_context() {
    let mut rig = Rig::new(SchedulerConfig { context: 130, ..config(2) });
    assert_eq!(rig.serve(request(text(0, 20), 10)).unwrap().reason(), Reason::Length);
    let end_tokens = vec![rig.output(0)[4]];
    let finished = rig.serve(Submit { end_tokens, ..request(text(0, 20), 10) }).unwrap();
    assert_eq!(finished.reason(), Reason::EndToken);
    assert_eq!(rig.serve(request(text(0, 20), u32::MAX)).unwrap().reason(), Reason::Length);
    assert_eq!([0, 1, 2].map(|id| rig.output(id).len()), [10, 5, 110]);
}

#[test]
fn the_statistics_split_the_time_at_the_first_token() {
    let finished = Rig::new(config(1)).serve(request(text(0, 20), 11)).unwrap();
    let step_us = |rows: u32| (STEP_TIME + ROW_TIME * rows + HOP_TIME).as_micros() as u64;
    assert_eq!((finished.prompt_us, finished.predicted_us), (step_us(20), 10 * step_us(1)));
}

#[test]
fn a_resubmitted_request_continues_its_answer_with_the_same_penalties() {
    let mut submit = request(text(0, 200), 30);
    submit.sampling.as_mut().unwrap().presence_penalty = 0.5;
    let mut first = Rig::new(config(1));
    let mut second = Rig::new(config(3));
    first.serve(submit.clone()).unwrap();
    second.serve(Submit { output: first.output(0)[..12].to_vec(), ..submit }).unwrap();
    assert_eq!(second.output(0), first.output(0)[12..]);
}

#[test]
fn a_prompt_is_scored_in_full_even_when_it_is_cached() {
    let mut rig = Rig::new(config(2));
    rig.serve(request(text(0, 300), 1)).unwrap();
    rig.serve(Submit { score_prompt: true, ..request(text(0, 300), 0) }).unwrap();
    assert_eq!(rig.output(1), text(0, 300)[1..]);
}

#[test]
fn when_pages_run_out_the_youngest_recomputes_and_no_answer_changes() {
    for prefix_cache in [false, true] {
        let mut rig = Rig::new(SchedulerConfig { cache: pages(6), prefix_cache, ..config(2) });
        let ids = [0, 1, 2].map(|seed| rig.submit(request(text(seed, 100), 500)));
        rig.run();
        assert!(rig.preempted && rig.pipeline.rows > 3 * 599);
        assert!(ids.map(|id| rig.clients[id].arrivals[499]).is_sorted());
    }
}

#[test]
fn a_cancel_frees_the_pages_at_once_and_lets_the_next_request_start() {
    let mut rig = Rig::new(SchedulerConfig { cache: pages(8), ..config(2) });
    let [first, second, third] = [0, 1, 2].map(|seed| rig.submit(request(text(seed, 800), 100)));
    rig.step();
    rig.cancel(second);
    assert_eq!(rig.scheduler.activity().queued, 1);
    rig.cancel(first);
    assert_eq!((rig.scheduler.activity().running, rig.scheduler.activity().queued), (1, 0));
    rig.cancel(first);
    rig.run();
    assert_eq!(rig.clients[first].end.clone().unwrap().unwrap().reason(), Reason::Cancelled);
    assert_eq!([first, second, third].map(|id| rig.output(id).len()), [0, 0, 100]);
}

#[test]
fn a_lost_gateway_takes_only_its_own_requests_with_it() {
    let mut rig = Rig::new(config(2));
    let kept = rig.submit(request(text(0, 50), 20));
    let lost = NodeId::from_key([2; 32]);
    rig.scheduler.submit(lost, request(text(1, 500), 20), rig.now);
    let step = rig.scheduler.poll_step(rig.now).unwrap();
    rig.in_flight.push_back(rig.pipeline.run(&step, rig.now));
    rig.scheduler.forget_gateway(lost);
    rig.run();
    assert_eq!(rig.output(kept).len(), 20);
}

#[test]
fn a_full_queue_refuses_until_there_is_room_again() {
    let mut rig = Rig::new(SchedulerConfig { parallel: 1, ..config(1) });
    for _ in 0..=MAX_QUEUED_REQUESTS {
        rig.submit(request(vec![1], 1));
    }
    assert!(rig.clients.iter().all(|client| client.end.is_none()));
    assert_eq!(rig.serve(request(vec![1], 1)).unwrap_err().kind(), FailureKind::Overloaded);
    rig.serve(request(vec![1], 1)).unwrap();
}

#[test]
fn a_bad_request_is_refused_by_name_and_reaches_no_stage() {
    let sampled = |change: fn(&mut Sampling)| {
        let mut submit = request(vec![1], 1);
        change(submit.sampling.as_mut().unwrap());
        submit
    };
    let biased =
        sampled(|sampling| sampling.logit_bias.push(LogitBias { token: VOCABULARY, bias: 1.0 }));
    let cases = [
        (request(Vec::new(), 1), FailureKind::Invalid, "empty"),
        (request(vec![VOCABULARY], 1), FailureKind::Invalid, "token id 1000"),
        (request(text(0, 4097), 0), FailureKind::ContextExceeded, "4097 tokens"),
        (request(text(0, 4096), 1), FailureKind::ContextExceeded, "no room"),
        (biased, FailureKind::Invalid, "logit_bias"),
        (sampled(|sampling| sampling.temperature = f32::NAN), FailureKind::Invalid, "temperature"),
        (sampled(|sampling| sampling.top_p = 1.5), FailureKind::Invalid, "top_p"),
        (
            sampled(|sampling| sampling.repeat_penalty = 1e-40),
            FailureKind::Invalid,
            "repeat_penalty",
        ),
        (
            sampled(|sampling| sampling.top_logprobs = Some(21)),
            FailureKind::Invalid,
            "top_logprobs",
        ),
    ];
    let mut rig = Rig::new(config(1));
    for (submit, kind, words) in cases {
        let failure = rig.serve(submit).unwrap_err();
        assert!(failure.kind() == kind && failure.message.contains(words), "{failure:?}");
    }
    assert_eq!(rig.pipeline.rows, 0);
}

#[test]
fn a_result_of_another_epoch_is_ignored() {
    let mut rig = Rig::new(config(2));
    rig.submit(request(text(0, 10), 5));
    let epoch = Some(Epoch { term: 0, coordinator: Some(gateway()), counter: 9 });
    rig.scheduler
        .handle_result(StepResult { epoch, id: 1, ..Default::default() }, rig.now)
        .unwrap();
    rig.run();
}

#[test]
fn a_failed_lost_or_mangled_step_fails_every_request_and_empties_the_cache() {
    let faults: [fn(&mut Rig); 3] = [
        |rig| rig.in_flight[0].1.failure = Some(Failure::new(FailureKind::Internal, "broken")),
        |rig| drop(rig.in_flight.pop_front()),
        |rig| rig.in_flight[0].1.spans.clear(),
    ];
    for fault in faults {
        let mut rig = Rig::new(SchedulerConfig { parallel: 1, ..config(2) });
        let ids = [0, 1].map(|seed| rig.submit(request(text(seed, 1000), 5)));
        fault(&mut rig);
        let (_, result) = rig.in_flight.pop_front().unwrap();
        let failure = rig.scheduler.handle_result(result, rig.now).unwrap_err();
        rig.scheduler.fail_all(&failure);
        rig.drain();
        assert!(ids.iter().all(|&id| rig.clients[id].end == Some(Err(failure.clone()))));
        assert_eq!(rig.serve(request(text(0, 1000), 5)).unwrap().cached_tokens, 0);
    }
}

#[test]
fn a_request_does_not_wait_for_the_many_choices_of_an_earlier_one() {
    let mut rig = Rig::new(SchedulerConfig { parallel: 4, ..config(1) });
    for choice in 0..16 {
        rig.submit(Submit { is_extra: choice > 0, ..request(text(choice, 8), 100) });
    }
    rig.run_until(|rig| rig.output(3).len() > 5);
    let plain = rig.submit(request(text(99, 8), 5));
    rig.run_until(|rig| rig.output(plain).len() == 5);
    assert!(rig.output(0).len() < 100);
    rig.run();
    assert!((0..16).all(|choice| rig.output(choice).len() == 100));
}
