//! An engine with stages that answer every step at once.

use covey_cache::CacheLayout;
use covey_proto::peer::{Sampling, SpanResult, Step, Token};

use super::*;
use crate::scheduler::{DraftConfig, SchedulerConfig};

const NOW: Duration = Duration::ZERO;
const GATEWAY: NodeId = NodeId { word0: 1, word1: 0, word2: 0, word3: 0 };
const STAGE: NodeId = NodeId { word0: 2, word1: 0, word2: 0, word3: 0 };
const SERVING: Epoch = Epoch { term: 1, coordinator: None, counter: 1 };
const DRAFTING: Epoch = Epoch { term: 1, coordinator: None, counter: 2 };

#[derive(Default)]
struct Harness {
    engine: ModelEngine,
    steps: VecDeque<Step>,
    replies: Vec<generated::Event>,
    events: Vec<Event>,
}

impl Harness {
    fn serving(drafts: DraftConfig) -> Self {
        let mut harness = Self::default();
        harness.start(PipelineId::serving("m"), SERVING, drafts);
        harness
    }

    fn start(&mut self, pipeline: PipelineId, epoch: Epoch, drafts: DraftConfig) {
        let scheduler = Box::new(Scheduler::new(SchedulerConfig {
            epoch,
            stages: 1,
            groups: 0,
            concurrent_steps: 1,
            full_rows: None,
            context: 1024,
            cache: CacheLayout::plan([], 16, 4),
            parallel: 4,
            vocabulary_size: 1000,
            prefix_cache: true,
            drafts,
            settings_digest: Bytes::new(),
            key_root: Default::default(),
        }));
        let start =
            CommandKind::Start { scheduler, first_nodes: vec![STAGE], header_digest: Bytes::new() };
        self.command(pipeline.clone(), epoch, start);
        self.command(pipeline, epoch, CommandKind::Run);
    }

    fn command(&mut self, pipeline: PipelineId, epoch: Epoch, kind: CommandKind) {
        self.engine.handle_command(Command { pipeline, epoch, kind }, NOW);
        self.collect();
    }

    fn submit(&mut self, max_tokens: u32) {
        let sampling = Some(Sampling { top_p: 1.0, repeat_penalty: 1.0, ..Sampling::default() });
        let submit =
            Submit { prompt: (0..10).collect(), max_tokens, sampling, ..Submit::default() };
        self.engine.handle_message(GATEWAY, submit.into(), NOW);
        self.collect();
    }

    /// Answers the oldest step as a model would that always counts on by one, and returns its epoch.
    fn answer_step(&mut self) -> Option<Epoch> {
        let step = self.steps.pop_front()?;
        let token = |id| Token { id, ..Token::default() };
        let spans = step.spans.iter().map(|span| {
            let num_drafts = span.sample().map_or(0, |sample| sample.num_drafts as usize);
            let drafts = &span.tokens[span.tokens.len() - num_drafts..];
            SpanResult {
                accepted: drafts.iter().copied().map(token).collect(),
                sampled: span.sample().and(span.tokens.last()).map(|last| token(last + 1)),
                ..SpanResult::default()
            }
        });
        let spans = spans.collect();
        let result = StepResult { epoch: step.epoch, id: step.id, spans, ..StepResult::default() };
        self.engine.handle_message(STAGE, result.into(), NOW);
        self.collect();
        step.epoch
    }

    /// Answers steps until there are none, and returns their epochs.
    fn run(&mut self) -> Vec<Epoch> {
        std::iter::from_fn(|| self.answer_step()).take(1000).collect()
    }

    fn collect(&mut self) {
        while let Some(output) = self.engine.poll_output() {
            match output {
                Output::Send { to: STAGE, body: Body::Step(step) } => self.steps.push_back(step),
                Output::Send { to: GATEWAY, body: Body::Generated(reply) } => {
                    self.replies.extend(reply.event);
                }
                Output::Event(event) => self.events.push(event),
                other => {
                    panic!("an engine talks only to stages, gateways and the leader: {other:?}")
                }
            }
        }
    }

    /// The tokens that the gateway got, and how many of them were accepted drafts.
    fn answer(&self) -> (Vec<u32>, u32) {
        let Some(generated::Event::Finished(finished)) = self.replies.last() else {
            panic!("the request did not finish: {:?}", self.replies.last())
        };
        let runs = self.replies.iter().filter_map(|reply| match reply {
            generated::Event::Tokens(run) => Some(&run.tokens),
            _ => None,
        });
        (runs.flatten().map(|token| token.id).collect(), finished.accepted)
    }

    fn hand_over(&mut self) -> bool {
        self.command(PipelineId::serving("m"), SERVING, CommandKind::HandOver(Failure::default()));
        match self.events.last() {
            Some(Event { kind: EventKind::HandedOver(cache), .. }) => cache.is_some(),
            other => panic!("expected the prefix cache, found {other:?}"),
        }
    }
}

fn no_drafts() -> DraftConfig {
    DraftConfig { depth: Some(0), ..DraftConfig::default() }
}

fn with_draft_model() -> DraftConfig {
    DraftConfig { depth: Some(3), model_token_us: Some(0.0), ..DraftConfig::default() }
}

#[test]
fn the_leader_hears_as_little_of_a_long_answer_as_of_a_short_one_and_is_never_woken() {
    let events = [5, 200].map(|max_tokens| {
        let mut harness = Harness::serving(no_drafts());
        harness.submit(max_tokens);
        assert_eq!(harness.run().len(), max_tokens as usize);
        assert!(!harness.events.iter().any(Event::is_urgent));
        harness.events.len()
    });
    assert_eq!(events[0], events[1]);
}

#[test]
fn the_draft_pipeline_drafts_for_the_serving_one() {
    let mut harness = Harness::serving(with_draft_model());
    harness.start(PipelineId::drafting("m"), DRAFTING, no_drafts());
    harness.submit(41);
    let epochs = harness.run();
    assert_eq!(harness.answer(), ((10..51).collect(), 30));
    assert_eq!(epochs.iter().filter(|&&epoch| epoch == SERVING).count(), 11);
}

#[test]
fn a_stream_goes_on_at_once_when_its_draft_pipeline_stops_in_the_middle_of_a_call() {
    let mut harness = Harness::serving(with_draft_model());
    harness.start(PipelineId::drafting("m"), DRAFTING, no_drafts());
    harness.submit(80);
    assert_eq!([harness.answer_step(), harness.answer_step()], [Some(SERVING), Some(DRAFTING)]);
    harness.command(PipelineId::drafting("m"), DRAFTING, CommandKind::Stop(Failure::default()));
    harness.run();
    assert_eq!(harness.answer().0, (10..90).collect::<Vec<_>>());
}

#[test]
fn only_a_scheduler_with_no_work_hands_over_its_prefix_cache() {
    let mut idle = Harness::serving(no_drafts());
    idle.submit(2);
    idle.run();
    assert!(idle.hand_over());

    let mut busy = Harness::serving(no_drafts());
    busy.submit(2);
    assert!(!busy.hand_over());
    assert!(matches!(busy.replies.last(), Some(generated::Event::Failed(_))));
}

#[test]
fn a_request_ends_with_the_link_that_it_came_on_and_can_be_sent_again_on_the_next() {
    let mut harness = Harness::serving(no_drafts());
    for serial in [1, 2] {
        harness.engine.handle_links(&BTreeMap::from([(GATEWAY, serial)]), NOW);
        harness.submit(3);
    }
    harness.run();
    assert_eq!(harness.answer().0, [10, 11, 12]);
}

#[test]
fn the_events_for_a_leader_that_is_held_up_do_not_pile_up() {
    let mut harness = Harness::serving(no_drafts());
    for _ in 0..50 {
        harness.submit(2);
        harness.run();
    }
    let mut queue = EventQueue::default();
    for event in harness.events {
        queue.push(event);
    }
    let kinds: Vec<_> = std::iter::from_fn(|| queue.pop()).map(|event| event.kind).collect();
    let [EventKind::Report(report), EventKind::Answered] = &kinds[..] else { panic!("{kinds:?}") };
    assert_eq!(report.work.output_tokens, 100);
}
