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

/// One sequence, and a clock.
struct Scene {
    flights: Flights,
    now: Duration,
    model: ModelState,
    /// Of the latest `Submit`.
    request: u64,
}

impl Scene {
    fn submitted() -> Self {
        let mut scene = Self {
            flights: Flights::default(),
            now: Duration::ZERO,
            model: ModelState::Ready,
            request: ID.0,
        };
        scene.flights.handle_upstream(Some(upstream(1)), scene.now);
        let submit =
            Submit { request: ID.0, prompt: PROMPT.into(), max_tokens: 4, ..Submit::default() };
        scene.flights.submit(submit, scene.now);
        assert_eq!(scene.actions(), ["submit []"]);
        scene
    }

    fn running() -> Self {
        let mut scene = Self::submitted();
        assert_eq!(scene.hear(accepted(b"f16", 100)), ["accepted"]);
        scene.hear(Event::Started(Started {}));
        scene
    }

    fn hear(&mut self, event: Event) -> Vec<String> {
        let generated = Generated { request: self.request, event: Some(event) };
        self.flights.handle_generated(upstream(1).coordinator, generated, self.now);
        self.actions()
    }

    fn wait(&mut self, time: Duration) -> Vec<String> {
        self.now += time;
        self.flights.handle_time(self.now, |_| Some(self.model));
        self.actions()
    }

    fn actions(&mut self) -> Vec<String> {
        let describe = |action| match action {
            Action::Send(_, Body::Submit(submit)) => {
                self.request = submit.request;
                format!("submit {:?}", submit.output)
            }
            Action::Send(..) => "cancel".to_owned(),
            Action::Tell(_, Update::Accepted) => "accepted".to_owned(),
            Action::Tell(_, Update::Tokens(tokens)) => {
                format!("{:?}", tokens.iter().map(|token| token.id).collect::<Vec<_>>())
            }
            Action::Tell(_, Update::Finished(_)) => "finished".to_owned(),
            Action::Tell(_, Update::Failed(error)) => format!("{:?}", error.kind),
        };
        std::iter::from_fn(|| self.flights.poll()).map(describe).collect()
    }
}

#[test]
fn each_position_is_told_once_and_nothing_follows_the_end() {
    let mut scene = Scene::running();
    assert_eq!(scene.hear(tokens(3, &[7, 8])), ["[7, 8]"]);
    assert!(scene.hear(tokens(3, &[7])).is_empty());
    assert_eq!(scene.hear(tokens(4, &[8, 9])), ["[9]"]);
    assert_eq!(scene.hear(finished(Reason::EndToken)), ["finished"]);
    assert!(scene.hear(Event::Failed(Failure::new(FailureKind::Internal, ""))).is_empty());
}

#[test]
fn a_coordinator_that_breaks_the_protocol_causes_an_error_and_no_finish() {
    for event in [tokens(4, &[7]), tokens(3, &[7; 5]), finished(Reason::Cancelled)] {
        assert_eq!(Scene::running().hear(event), ["cancel", "Internal"]);
    }
    assert_eq!(Scene::submitted().hear(tokens(3, &[7])), ["cancel", "Internal"]);
}

#[test]
fn only_the_coordinator_is_heard() {
    let mut scene = Scene::running();
    let generated = Generated { request: ID.0, event: Some(tokens(3, &[7])) };
    scene.flights.handle_generated(upstream(2).coordinator, generated, scene.now);
    assert!(scene.actions().is_empty());
}

#[test]
fn a_submit_or_a_stop_must_be_answered_but_a_prefill_may_take_any_time() {
    assert_eq!(Scene::submitted().wait(ANSWER_TIMEOUT), ["cancel", "Unavailable"]);
    let mut scene = Scene::running();
    assert!(scene.wait(1000 * ANSWER_TIMEOUT).is_empty());
    scene.flights.stop(ID, scene.now);
    assert_eq!(scene.actions(), ["cancel"]);
    assert_eq!(scene.wait(ANSWER_TIMEOUT), ["cancel", "Unavailable"]);
}

fn lost() -> Event {
    Event::Failed(Failure::new(FailureKind::Unavailable, "a node was lost"))
}

#[test]
fn another_coordinator_term_or_connection_gets_the_sequence_with_its_output() {
    let first = upstream(1);
    for other in [upstream(2), Upstream { term: 2, ..first }, Upstream { link: Some(2), ..first }] {
        let mut scene = Scene::running();
        scene.hear(tokens(3, &[7, 8]));
        scene.flights.handle_upstream(Some(other), scene.now);
        assert_eq!(scene.wait(Duration::ZERO), ["cancel", "submit [7, 8]"]);
    }
}

#[test]
fn a_resumed_sequence_is_accepted_once_and_deaf_to_its_earlier_run() {
    let mut scene = Scene::running();
    scene.hear(tokens(3, &[7]));
    assert_eq!(scene.hear(lost()), ["cancel"]);
    assert_eq!(scene.wait(Duration::ZERO), ["submit [7]"]);
    let stale = Generated { request: ID.0, event: Some(finished(Reason::Cancelled)) };
    scene.flights.handle_generated(upstream(1).coordinator, stale, scene.now);
    assert!(scene.hear(accepted(b"f16", 100)).is_empty());
    assert_eq!(scene.hear(tokens(4, &[8])), ["[8]"]);
}

#[test]
fn a_sequence_waits_longer_for_a_load_than_for_a_plan() {
    let mut scene = Scene::running();
    scene.hear(lost());
    scene.model = ModelState::Loading;
    assert!(scene.wait(2 * RECOVERY_TIMEOUT).is_empty());
    scene.model = ModelState::Unavailable;
    assert_eq!(scene.wait(RECOVERY_TIMEOUT), ["Unavailable"]);
}

#[test]
fn a_sequence_that_fails_every_run_ends() {
    let mut scene = Scene::running();
    for _ in 0..MAX_FRUITLESS_RUNS {
        scene.hear(lost());
        assert_eq!(scene.wait(RETRY_PAUSE), ["submit []"]);
        scene.hear(accepted(b"f16", 100));
        scene.hear(Event::Started(Started {}));
    }
    assert_eq!(scene.hear(lost()), ["cancel", "Unavailable"]);
}

fn moving() -> Event {
    Event::Failed(Failure::new(FailureKind::Moving, "the model is moving"))
}

#[test]
fn a_sequence_is_not_failed_for_planned_moves_or_for_losses_before_it_ran() {
    for (cause, has_run) in [(lost(), false), (moving(), true)] {
        let mut scene = Scene::running();
        for _ in 0..3 * MAX_FRUITLESS_RUNS {
            scene.wait(RECOVERY_TIMEOUT);
            assert_eq!(scene.hear(cause.clone()), ["cancel"]);
            assert_eq!(scene.wait(RETRY_PAUSE), ["submit []"]);
            scene.hear(accepted(b"f16", 100));
            if has_run {
                scene.hear(Event::Started(Started {}));
            }
        }
    }
}

#[test]
fn a_new_sequence_waits_through_a_move_but_not_for_a_model_that_is_given_up_on() {
    let mut scene = Scene::submitted();
    assert_eq!(scene.hear(moving()), ["cancel"]);
    scene.model = ModelState::Loading;
    assert!(scene.wait(2 * RECOVERY_TIMEOUT).is_empty());
    scene.model = ModelState::Unavailable;
    assert_eq!(scene.wait(Duration::ZERO), ["submit []"]);
    assert_eq!(scene.hear(lost()), ["Unavailable"]);
}

#[test]
fn sequences_are_submitted_again_in_the_order_of_arrival_and_with_their_ages() {
    let mut flights = Flights::default();
    for (second, request) in [(1, 9 << 16), (2, 3 << 16), (3, 5 << 16)] {
        flights.submit(Submit { request, ..Submit::default() }, Duration::from_secs(second));
    }
    flights.handle_upstream(Some(upstream(1)), Duration::from_secs(3));
    flights.handle_time(Duration::from_secs(4), |_| Some(ModelState::Ready));
    let age = |action| match action {
        Action::Send(_, Body::Submit(submit)) => submit.age_us,
        other => panic!("{other:?}"),
    };
    let ages: Vec<_> = std::iter::from_fn(|| flights.poll()).map(age).collect();
    assert_eq!(ages, [3_000_000, 2_000_000, 1_000_000]);
}

#[test]
fn an_answer_that_has_begun_never_goes_on_under_other_settings() {
    for (output, heard) in [(&[7][..], &["cancel", "Unavailable"][..]), (&[], &[])] {
        let mut scene = Scene::running();
        scene.hear(tokens(3, output));
        scene.hear(moving());
        scene.wait(Duration::ZERO);
        assert_eq!(scene.hear(accepted(b"q8_0", 100)), heard);
    }
}

#[test]
fn an_answer_that_a_shorter_context_cuts_ends_with_an_error() {
    let mut scene = Scene::running();
    scene.hear(moving());
    scene.wait(Duration::ZERO);
    scene.hear(accepted(b"f16", 5));
    scene.hear(tokens(3, &[7, 8]));
    assert_eq!(scene.hear(finished(Reason::Length)), ["Unavailable"]);
}
