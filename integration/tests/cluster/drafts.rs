//! Drafts and packed KV, on every family. A scheduler and a stage worker are driven in this process,
//! so that a test can be the draft model.

use std::time::Duration;

use actix::{Actor, Context, Handler};
use covey_actors::{Envelope, Mesh, Network, Secret, parse_source};
use covey_core::{
    planning::{PlanInput, ProfiledNode, plan},
    scheduler::{DraftCall, DraftReply, DraftRequest, Scheduler},
};
use covey_integration::start_worker;
use covey_model::Synthetic;
use covey_proto::{
    Body, Destination, Epoch, NodeId,
    peer::{generated::Event, *},
};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tokio::sync::{mpsc, watch};

use crate::support::ModelFile;

const ME: NodeId = NodeId { word0: 1, word1: 1, word2: 1, word3: 1 };
const PROMPT: usize = 330;
const TOKENS: u32 = 90;

struct Harness {
    network: Network,
    inbox: mpsc::UnboundedReceiver<Body>,
    reports: watch::Receiver<Vec<StageReport>>,
    counter: u64,
    penalty_window: Option<u32>,
    _folder: tempfile::TempDir,
}

/// An actor that passes its messages to a test.
pub struct Inbox(pub mpsc::UnboundedSender<Body>);

impl Actor for Inbox {
    type Context = Context<Self>;
}

impl Handler<Envelope> for Inbox {
    type Result = ();

    fn handle(&mut self, envelope: Envelope, _: &mut Context<Self>) {
        self.0.send(envelope.body).ok();
    }
}

impl Harness {
    fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let network = Network::alone(ME, Secret::generate());
        let mesh = network.mesh().clone();
        let (sender, inbox) = mpsc::unbounded_channel();
        mesh.register(Destination::Coordinator, Inbox(sender).start().recipient());
        let (_, reports) = start_worker(&mesh, folder.path(), 1 << 30, Vec::new()).unwrap();
        Self { network, inbox, reports, counter: 0, penalty_window: None, _folder: folder }
    }

    fn mesh(&self) -> &Mesh {
        self.network.mesh()
    }

    async fn load(
        &mut self,
        model: &ModelFile,
        kv_type: &str,
        drafting: Drafting,
    ) -> Result<Scheduler, String> {
        let model_revision = ModelRevision {
            source: parse_source(&model.path, None).ok(),
            ..ModelRevision::default()
        };
        self.mesh()
            .send(
                ME,
                ProfileRequest {
                    id: 0,
                    model_revision: Some(model_revision.clone()),
                    kv_type: kv_type.into(),
                    measures_interruptions: false,
                },
            )
            .unwrap();
        let costs = loop {
            match self.inbox.recv().await.unwrap() {
                Body::ProfileReply(ProfileReply {
                    outcome: Some(profile_reply::Outcome::Profile(profile)),
                    ..
                }) => break profile,
                Body::ProfileReply(ProfileReply {
                    outcome: Some(profile_reply::Outcome::Working(_)),
                    ..
                }) => {}
                Body::ProfileReply(failed) => return Err(format!("{failed:?}")),
                _ => {}
            }
        };
        let input = PlanInput {
            name: "m".into(),
            options: LoadOptions {
                kv_type: kv_type.into(),
                drafting: Some(drafting),
                ..Default::default()
            },
            model_revision: ModelRevision {
                header_digest: costs.header_digest.clone(),
                ..model_revision
            },
            candidates: vec![ProfiledNode {
                id: ME,
                name: "a".into(),
                free_bytes: 1 << 30,
                profile: costs,
            }],
            bystanders: Vec::new(),
            left_out: Vec::new(),
            links: Default::default(),
            coordinator: ME,
            previous: None,
            stored_context: None,
            others_wide_bytes: Default::default(),
        };
        self.counter += 1;
        let planned = plan(&input).unwrap();
        let epoch = Epoch { term: 1, coordinator: Some(ME), counter: self.counter };
        let assign = Assign {
            pipeline: Some(covey_proto::PipelineId::serving("m")),
            step_limits: None,
            epoch: Some(epoch),
            plan: Some(planned.plan.clone()),
            kv_migration: None,
        };
        self.mesh().send(ME, assign).unwrap();
        let is_over = |report: &StageReport| {
            report.epoch == Some(epoch)
                && !matches!(report.state, Some(stage_report::State::Loading(_)))
        };
        self.reports.wait_for(|all| all.iter().any(is_over)).await.unwrap();
        Ok(Scheduler::new(covey_core::scheduler_config(epoch, &planned, true)))
    }

    /// Samples with penalties. The draft model knows `truth`, and is wrong at one place in eight.
    async fn generate(
        &mut self,
        scheduler: &mut Scheduler,
        truth: &[Token],
    ) -> (Vec<Token>, Finished) {
        let mut rng = StdRng::seed_from_u64(0);
        let mut tokens = Vec::new();
        let now = Duration::ZERO;
        let sampling = Sampling {
            temperature: 0.8,
            top_p: 1.0,
            repeat_penalty: 1.1,
            frequency_penalty: 0.1,
            penalty_window: self.penalty_window,
            top_logprobs: Some(2),
            ..Sampling::default()
        };
        let prompt = (0..PROMPT).map(|_| rng.random_range(0..256)).collect();
        scheduler.submit(
            ME,
            Submit { prompt, max_tokens: TOKENS, sampling: Some(sampling), ..Default::default() },
            now,
        );
        loop {
            while let Some(step) = scheduler.poll_step(now) {
                self.mesh().send(ME, step).unwrap();
            }
            while let Some((_, Generated { event, .. })) = scheduler.poll_event() {
                match event.unwrap() {
                    Event::Tokens(more) => tokens.extend(more.tokens),
                    Event::Finished(finished) => return (tokens, finished),
                    other => assert!(
                        matches!(other, Event::Accepted(_) | Event::Started(_)),
                        "{other:?}"
                    ),
                }
            }
            match scheduler.poll_draft_call() {
                Some(DraftCall::Start(DraftRequest { id, text, count, .. })) => {
                    let position = text.len();
                    let draft =
                        |token: &Token| (token.id + u32::from(rng.random_bool(0.125))) % 256;
                    let tokens = truth[position - PROMPT..][..count].iter().map(draft).collect();
                    scheduler.handle_draft_reply(DraftReply::Tokens { id, position, tokens }, now);
                    scheduler.handle_draft_reply(DraftReply::Ended { id, text }, now);
                }
                Some(_) => {}
                None => {
                    let Some(Body::StepResult(result)) = self.inbox.recv().await else {
                        unreachable!()
                    };
                    scheduler.handle_result(result, now).unwrap();
                }
            }
        }
    }
}

fn off() -> Drafting {
    Drafting { is_off: true, ..Drafting::default() }
}

fn fixed(depth: u32, windows: u32, model: bool) -> Drafting {
    let model = model.then(ModelSource::default);
    Drafting { depth: Some(depth), windows: Some(windows), model, ..Drafting::default() }
}

/// Widens the attention heads so that their KV can be packed, unless the family's example fits only
/// its own head size.
fn widened(recipe: Synthetic) -> Synthetic {
    let wide = Synthetic { hidden_size: 128, ..recipe.clone() };
    if wide.header().is_ok() { wide } else { recipe }
}

#[actix::test]
async fn every_family_gives_the_bits_of_no_drafts_with_plain_and_packed_kv() {
    let mut harness = Harness::start();
    let mut packed = 0;
    let mut with_head = 0;
    for recipe in Synthetic::every_family().map(widened) {
        let family = recipe.family.model_type;
        let model = ModelFile::synthetic(recipe.clone());
        for kv_type in ["f16", "kvarn4/q8_0"] {
            let mut scheduler = match harness.load(&model, kv_type, off()).await {
                Ok(scheduler) => scheduler,
                Err(why) => {
                    assert!(why.contains("no layer of this model can use"), "{family}: {why}");
                    continue;
                }
            };
            packed += usize::from(kv_type != "f16");
            let (truth, _) = harness.generate(&mut scheduler, &[]).await;
            let mut scheduler = harness.load(&model, kv_type, fixed(3, 3, true)).await.unwrap();
            for cached_tokens in [0, 256] {
                let (tokens, finished) = harness.generate(&mut scheduler, &truth).await;
                assert!(tokens == truth, "{family}, {kv_type}");
                assert!(
                    (30..finished.drafted).contains(&finished.accepted),
                    "{family}: {finished:?}"
                );
                assert!(finished.cached_tokens >= cached_tokens, "{family}: {finished:?}");
            }
            if recipe.header().unwrap().tensors.iter().any(|tensor| tensor.name.contains("nextn")) {
                let mut scheduler =
                    harness.load(&model, kv_type, fixed(2, 2, false)).await.unwrap();
                let (tokens, finished) = harness.generate(&mut scheduler, &[]).await;
                assert!(tokens == truth && finished.drafted > TOKENS, "{family}: {finished:?}");
                with_head += 1;
            }
        }
    }
    assert!(packed >= 12 && with_head >= 4, "{packed}, {with_head}");
}

#[actix::test]
async fn a_penalty_window_changes_the_answer_and_drafts_do_not() {
    let mut harness = Harness::start();
    let model = ModelFile::synthetic(Synthetic::every_family().next().unwrap());
    let mut answers = Vec::new();
    for window in [None, Some(0), Some(2), Some(40)] {
        harness.penalty_window = window;
        let mut scheduler = harness.load(&model, "f16", off()).await.unwrap();
        let (truth, _) = harness.generate(&mut scheduler, &[]).await;
        let mut scheduler = harness.load(&model, "f16", fixed(3, 3, true)).await.unwrap();
        let (tokens, finished) = harness.generate(&mut scheduler, &truth).await;
        assert!(tokens == truth && finished.accepted > 30, "{window:?}: {finished:?}");
        answers.push(truth);
    }
    assert!(answers[0] != answers[3] && answers[1] != answers[3]);
}
