use covey_proto::{
    Failure, FailureKind,
    peer::{Accepted, generated::Event},
};

use super::*;

const ID: SequenceId = SequenceId(40 << 16);
const PROMPT: [u32; 3] = [1, 2, 3];

fn upstream(key: u8) -> Upstream {
    Upstream { coordinator: NodeId::from_key([key; 32]), term: 1, link: Some(1) }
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
        assert_eq!(scene.hear(Event::Accepted(Accepted {})), ["accepted"]);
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
    assert!(scene.hear(Event::Accepted(Accepted {})).is_empty());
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
        scene.hear(Event::Accepted(Accepted {}));
    }
    assert_eq!(scene.hear(lost()), ["cancel", "Unavailable"]);
}
