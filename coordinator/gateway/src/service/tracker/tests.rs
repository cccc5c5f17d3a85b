use covey_proto::{
    Failure,
    peer::{Accepted, Started, Tokens, finished::Reason},
};

use super::*;

const ID: SequenceId = SequenceId(40 << 16);
const PROMPT: [u32; 3] = [1, 2, 3];

fn upstream(key: u8) -> Upstream {
    Upstream { coordinator: NodeId::from_key([key; 32]), term: 1, link: Some(1) }
}

fn accepted(settings: &'static [u8], context: u32) -> Event {
    Event::Accepted(Accepted { settings_digest: settings.into(), context })
}

fn tokens(position: u32, ids: &[u32]) -> Event {
    let tokens = ids.iter().map(|&id| Token { id, ..Token::default() }).collect();
    Event::Tokens(Tokens { position, tokens })
}

fn finished(reason: Reason) -> Event {
    Event::Finished(Finished { reason: reason.into(), ..Finished::default() })
}

/// A tracker with one sequence, and a clock.
struct Fixture {
    tracker: SequenceTracker,
    now: Duration,
    model: ModelState,
    /// The `request` of the latest `Submit`.
    request: u64,
}

impl Fixture {
    fn submitted() -> Self {
        let mut fixture = Self {
            tracker: SequenceTracker::default(),
            now: Duration::ZERO,
            model: ModelState::Ready,
            request: ID.0,
        };
        fixture.tracker.handle_upstream(Some(upstream(1)), fixture.now);
        let submit =
            Submit { request: ID.0, prompt: PROMPT.into(), max_tokens: 4, ..Submit::default() };
        fixture.tracker.submit(submit, fixture.now);
        assert_eq!(fixture.actions(), ["submit []"]);
        fixture
    }

    fn running() -> Self {
        let mut fixture = Self::submitted();
        assert_eq!(fixture.receive(accepted(b"f16", 100)), ["accepted"]);
        fixture.receive(Event::Started(Started {}));
        fixture
    }

    fn receive(&mut self, event: Event) -> Vec<String> {
        let generated = Generated { request: self.request, event: Some(event) };
        self.tracker.handle_generated(upstream(1).coordinator, generated, self.now);
        self.actions()
    }

    fn wait(&mut self, time: Duration) -> Vec<String> {
        self.now += time;
        self.tracker.handle_time(self.now, |_| Some(self.model));
        self.actions()
    }

    fn actions(&mut self) -> Vec<String> {
        let describe = |action| match action {
            Action::Send(_, Body::Submit(submit)) => {
                self.request = submit.request;
                format!("submit {:?}", submit.output)
            }
            Action::Send(..) => "cancel".to_owned(),
            Action::Notify(_, Update::Accepted) => "accepted".to_owned(),
            Action::Notify(_, Update::Tokens(tokens)) => {
                format!("{:?}", tokens.iter().map(|token| token.id).collect::<Vec<_>>())
            }
            Action::Notify(_, Update::Finished(_)) => "finished".to_owned(),
            Action::Notify(_, Update::Failed(error)) => format!("{:?}", error.kind),
        };
        std::iter::from_fn(|| self.tracker.poll()).map(describe).collect()
    }
}

#[test]
fn each_position_is_told_once_and_nothing_follows_the_end() {
    let mut fixture = Fixture::running();
    assert_eq!(fixture.receive(tokens(3, &[7, 8])), ["[7, 8]"]);
    assert!(fixture.receive(tokens(3, &[7])).is_empty());
    assert_eq!(fixture.receive(tokens(4, &[8, 9])), ["[9]"]);
    assert_eq!(fixture.receive(finished(Reason::EndToken)), ["finished"]);
    assert!(fixture.receive(Event::Failed(Failure::new(FailureKind::Internal, ""))).is_empty());
}

#[test]
fn a_coordinator_that_breaks_the_protocol_causes_an_error_and_no_finish() {
    for event in [tokens(4, &[7]), tokens(3, &[7; 5]), finished(Reason::Cancelled)] {
        assert_eq!(Fixture::running().receive(event), ["cancel", "Internal"]);
    }
    assert_eq!(Fixture::submitted().receive(tokens(3, &[7])), ["cancel", "Internal"]);
}

#[test]
fn only_the_coordinator_is_heard() {
    let mut fixture = Fixture::running();
    let generated = Generated { request: ID.0, event: Some(tokens(3, &[7])) };
    fixture.tracker.handle_generated(upstream(2).coordinator, generated, fixture.now);
    assert!(fixture.actions().is_empty());
}

#[test]
fn a_submit_or_a_stop_must_be_answered_but_a_prefill_may_take_any_time() {
    assert_eq!(Fixture::submitted().wait(ANSWER_TIMEOUT), ["cancel", "Unavailable"]);
    let mut fixture = Fixture::running();
    assert!(fixture.wait(1000 * ANSWER_TIMEOUT).is_empty());
    fixture.tracker.stop(ID, fixture.now);
    assert_eq!(fixture.actions(), ["cancel"]);
    assert_eq!(fixture.wait(ANSWER_TIMEOUT), ["cancel", "Unavailable"]);
}

fn lost() -> Event {
    Event::Failed(Failure::new(FailureKind::Unavailable, "a node was lost"))
}

#[test]
fn another_coordinator_term_or_connection_gets_the_sequence_with_its_output() {
    let first = upstream(1);
    for other in [upstream(2), Upstream { term: 2, ..first }, Upstream { link: Some(2), ..first }] {
        let mut fixture = Fixture::running();
        fixture.receive(tokens(3, &[7, 8]));
        fixture.tracker.handle_upstream(Some(other), fixture.now);
        assert_eq!(fixture.wait(Duration::ZERO), ["cancel", "submit [7, 8]"]);
    }
}

#[test]
fn a_resumed_sequence_is_accepted_once_and_deaf_to_its_earlier_run() {
    let mut fixture = Fixture::running();
    fixture.receive(tokens(3, &[7]));
    assert_eq!(fixture.receive(lost()), ["cancel"]);
    assert_eq!(fixture.wait(Duration::ZERO), ["submit [7]"]);
    let stale = Generated { request: ID.0, event: Some(finished(Reason::Cancelled)) };
    fixture.tracker.handle_generated(upstream(1).coordinator, stale, fixture.now);
    assert!(fixture.receive(accepted(b"f16", 100)).is_empty());
    assert_eq!(fixture.receive(tokens(4, &[8])), ["[8]"]);
}

#[test]
fn a_sequence_waits_longer_for_a_load_than_for_a_plan() {
    let mut fixture = Fixture::running();
    fixture.receive(lost());
    fixture.model = ModelState::Loading;
    assert!(fixture.wait(2 * RECOVERY_TIMEOUT).is_empty());
    fixture.model = ModelState::Unavailable;
    assert_eq!(fixture.wait(RECOVERY_TIMEOUT), ["Unavailable"]);
}

#[test]
fn a_sequence_that_fails_every_run_ends() {
    let mut fixture = Fixture::running();
    for _ in 0..MAX_FAILED_ATTEMPTS {
        fixture.receive(lost());
        assert_eq!(fixture.wait(RETRY_PAUSE), ["submit []"]);
        fixture.receive(accepted(b"f16", 100));
        fixture.receive(Event::Started(Started {}));
    }
    assert_eq!(fixture.receive(lost()), ["cancel", "Unavailable"]);
}

fn moving() -> Event {
    Event::Failed(Failure::new(FailureKind::Moving, "the model is moving"))
}

#[test]
fn a_sequence_is_not_failed_for_planned_moves_or_for_losses_before_it_ran() {
    for (cause, has_run) in [(lost(), false), (moving(), true)] {
        let mut fixture = Fixture::running();
        for _ in 0..3 * MAX_FAILED_ATTEMPTS {
            fixture.wait(RECOVERY_TIMEOUT);
            assert_eq!(fixture.receive(cause.clone()), ["cancel"]);
            assert_eq!(fixture.wait(RETRY_PAUSE), ["submit []"]);
            fixture.receive(accepted(b"f16", 100));
            if has_run {
                fixture.receive(Event::Started(Started {}));
            }
        }
    }
}

#[test]
fn a_new_sequence_waits_through_a_move_but_not_for_a_model_that_is_given_up_on() {
    let mut fixture = Fixture::submitted();
    assert_eq!(fixture.receive(moving()), ["cancel"]);
    fixture.model = ModelState::Loading;
    assert!(fixture.wait(2 * RECOVERY_TIMEOUT).is_empty());
    fixture.model = ModelState::Unavailable;
    assert_eq!(fixture.wait(Duration::ZERO), ["submit []"]);
    assert_eq!(fixture.receive(lost()), ["Unavailable"]);
}

#[test]
fn sequences_are_submitted_again_in_the_order_of_arrival_and_with_their_ages() {
    let mut tracker = SequenceTracker::default();
    for (second, request) in [(1, 9 << 16), (2, 3 << 16), (3, 5 << 16)] {
        tracker.submit(Submit { request, ..Submit::default() }, Duration::from_secs(second));
    }
    tracker.handle_upstream(Some(upstream(1)), Duration::from_secs(3));
    tracker.handle_time(Duration::from_secs(4), |_| Some(ModelState::Ready));
    let age = |action| match action {
        Action::Send(_, Body::Submit(submit)) => submit.age_us,
        other => panic!("{other:?}"),
    };
    let ages: Vec<_> = std::iter::from_fn(|| tracker.poll()).map(age).collect();
    assert_eq!(ages, [3_000_000, 2_000_000, 1_000_000]);
}

#[test]
fn an_answer_that_has_begun_never_goes_on_under_other_settings() {
    for (output, expected) in [(&[7][..], &["cancel", "Unavailable"][..]), (&[], &[])] {
        let mut fixture = Fixture::running();
        fixture.receive(tokens(3, output));
        fixture.receive(moving());
        fixture.wait(Duration::ZERO);
        assert_eq!(fixture.receive(accepted(b"q8_0", 100)), expected);
    }
}

#[test]
fn an_answer_that_a_shorter_context_cuts_ends_with_an_error() {
    let mut fixture = Fixture::running();
    fixture.receive(moving());
    fixture.wait(Duration::ZERO);
    fixture.receive(accepted(b"f16", 5));
    fixture.receive(tokens(3, &[7, 8]));
    assert_eq!(fixture.receive(finished(Reason::Length)), ["Unavailable"]);
}
