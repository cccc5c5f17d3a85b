//! A request that the scheduler has accepted, as one stream of events.

use std::collections::VecDeque;

use actix::Addr;
use covey_memory::{Lease, Priority, WorkerPool};
use covey_proto::peer::{Finished, Sampling};
use covey_text::{Ending, Parsed};
use futures::{
    FutureExt, Stream,
    future::{self, BoxFuture},
    stream,
};
use tokio::sync::OwnedSemaphorePermit;

use super::{
    actor::{ChoiceUpdate, SequenceActor},
    choice::{Choice, Delta},
    event::{Event, FinishReason, ScoredToken, Totals},
    prepare::Job,
    sequences::Sequences,
    tracker::Update,
    validation::Unchecked,
};
use crate::{
    error::{ApiError, ErrorKind},
    limits::MAX_HELD_LOGPROBS,
};

/// A byte of a reply that is held whole is copied as a dialect writes it, and may be escaped.
const BYTES_PER_HELD_BYTE: usize = 8;

/// A log-probability as it is held, and what it adds while its choice is being written out.
const BYTES_PER_HELD_LOGPROB: usize = 96;
const BYTES_PER_WRITTEN_LOGPROB: usize = 320;

/// What a dialect writes around a call, with its name and its id.
const MAX_CALL_FRAME_BYTES: usize = 256;

/// A held reply's lease grows by this much at a time.
const LEASE_STEP_BYTES: usize = 32 << 10;

/// Dropping it cancels whatever still runs, which is how a client's hang-up frees its work.
pub(crate) struct Reply {
    model: String,
    prompt_tokens: usize,
    sampling: Sampling,
    sequences: Sequences,
    choices: Vec<Choice>,
    unaccepted: usize,
    unfinished: usize,
    totals: Totals,
    steps: VecDeque<Step>,
    workers: WorkerPool,
    _open: OwnedSemaphorePermit,
    lease: Lease,
}

/// What a reply has ready. A check that fails ends the reply before the events behind it.
enum Step {
    Event(Event),
    Check {
        verdict: BoxFuture<'static, Result<(), ApiError>>,
        /// The choice whose open call it checks, unless it checks an answer.
        caller: Option<usize>,
    },
}

/// All of one choice.
#[derive(Default)]
pub(crate) struct WholeChoice {
    pub output: Vec<Parsed>,
    pub tokens: Vec<ScoredToken>,
    pub reason: Option<FinishReason>,
    pub transcript: Vec<u32>,
}

impl WholeChoice {
    /// A stream begins a call before it can know that the call is malformed. Here such a call is
    /// taken back.
    fn finish(&mut self, reason: FinishReason) {
        let mut call_start = 0;
        for parsed in std::mem::take(&mut self.output) {
            if matches!(parsed, Parsed::CallName(_)) {
                call_start = self.output.len();
            }
            match parsed {
                Parsed::CallEnd(Ending::Malformed) => self.output.truncate(call_start),
                parsed => self.output.push(parsed),
            }
        }
        self.reason = Some(reason);
    }
}

impl Reply {
    /// Returns once every choice is accepted, while a refusal can still be an HTTP status.
    pub async fn start(
        job: Job,
        actor: Addr<SequenceActor>,
        workers: WorkerPool,
        open: OwnedSemaphorePermit,
        lease: Lease,
    ) -> Result<Self, ApiError> {
        let mut reply = Self {
            model: job.model,
            prompt_tokens: job.submits.first().map_or(0, |submit| submit.prompt.len()),
            sampling: (job.submits.first())
                .and_then(|submit| submit.sampling.clone())
                .unwrap_or_default(),
            sequences: Sequences::submit(actor, job.submits),
            unaccepted: job.choices.len(),
            unfinished: job.choices.len(),
            choices: job.choices,
            totals: Totals::default(),
            steps: VecDeque::new(),
            workers,
            _open: open,
            lease,
        };
        while reply.unaccepted > 0 {
            reply.advance().await?;
        }
        Ok(reply)
    }

    pub fn model(&self) -> &str {
        &self.model
    }

    /// The length of the first prompt.
    pub fn prompt_tokens(&self) -> usize {
        self.prompt_tokens
    }

    /// The settings that tokens are drawn with, once the defaults are filled in.
    pub fn sampling(&self) -> &Sampling {
        &self.sampling
    }

    pub fn choice_count(&self) -> usize {
        self.choices.len()
    }

    /// Ends after the last choice's finish, or after an error.
    pub fn into_stream(self) -> impl Stream<Item = Result<Event, ApiError>> + Send {
        stream::try_unfold(self, |mut reply| async move {
            Ok(reply.next().await?.map(|event| (event, reply)))
        })
    }

    /// The same events, joined: streamed text always equals unstreamed text.
    pub async fn collect(mut self) -> Result<(Vec<WholeChoice>, Totals), ApiError> {
        let empty = |_| WholeChoice::default();
        let mut choices: Vec<_> = (0..self.choice_count()).map(empty).collect();
        let mut logprobs = 0;
        let mut most_logprobs = 0;
        let mut bytes = self.lease.bytes();
        while let Some(event) = self.next().await? {
            match event {
                Event::Output { choice, parsed, tokens } => {
                    let count: usize = tokens.iter().map(|token| 1 + token.top.len()).sum();
                    logprobs += count;
                    bytes +=
                        count * BYTES_PER_HELD_LOGPROB + text_len(&parsed) * BYTES_PER_HELD_BYTE;
                    choices[choice].output.push(parsed);
                    Parsed::join(&mut choices[choice].output);
                    choices[choice].tokens.extend(tokens);
                    let tokens = &choices[choice].tokens;
                    let width = tokens.last().map_or(0, |token| 1 + token.top.len());
                    most_logprobs = most_logprobs.max(tokens.len() * width);
                }
                Event::Finish { choice, reason, transcript, .. } => {
                    choices[choice].transcript = transcript;
                    choices[choice].finish(reason);
                }
            }
            if logprobs > MAX_HELD_LOGPROBS {
                let message = format_args!(
                    "the reply has over {MAX_HELD_LOGPROBS} log-probabilities; ask for fewer, or \
                     stream it"
                );
                return Err(ApiError::new(ErrorKind::Invalid, message).at("logprobs"));
            }
            let bytes = bytes + most_logprobs * BYTES_PER_WRITTEN_LOGPROB;
            if bytes > self.lease.bytes() {
                self.lease.grow_to(bytes + LEASE_STEP_BYTES, Priority::of_size(bytes)).await?;
            }
        }
        Ok((choices, self.totals))
    }

    /// Dropping the future loses no event.
    pub async fn next(&mut self) -> Result<Option<Event>, ApiError> {
        loop {
            match self.steps.front_mut() {
                Some(Step::Check { verdict, caller }) => {
                    if let Err(error) = (&mut *verdict).await {
                        // The call ends as a malformed one does, so that no client runs it.
                        let Some(choice) = caller.take() else { return Err(error) };
                        *verdict = future::err(error).boxed();
                        let parsed = Parsed::CallEnd(Ending::Malformed);
                        return Ok(Some(Event::Output { choice, parsed, tokens: Vec::new() }));
                    }
                }
                Some(Step::Event(_)) => {}
                None if self.unfinished == 0 => return Ok(None),
                None => {
                    self.advance().await?;
                    continue;
                }
            }
            if let Some(Step::Event(event)) = self.steps.pop_front() {
                return Ok(Some(event));
            }
        }
    }

    async fn advance(&mut self) -> Result<(), ApiError> {
        let ChoiceUpdate { choice: index, update } = self.sequences.next().await?;
        let choice = &mut self.choices[index];
        match update {
            Update::Accepted => {
                self.unaccepted -= 1;
                // An echoed prompt is no part of the answer.
                let Delta { output, tokens } = choice.begin();
                if let Some(parsed) = output.into_iter().next() {
                    self.steps.push_back(Step::Event(Event::Output {
                        choice: index,
                        parsed,
                        tokens,
                    }));
                }
            }
            Update::Tokens(tokens) => {
                let was_stopped = choice.is_stopped();
                let delta = choice.push(&tokens);
                if choice.is_stopped() && !was_stopped {
                    self.sequences.stop(index);
                }
                self.emit(index, delta);
            }
            Update::Finished(finished) => self.finish(index, finished),
            // Its text is complete, and only its accounts are lost.
            Update::Failed(_) if choice.is_stopped() => self.finish(index, Finished::default()),
            Update::Failed(error) => return Err(error),
        }
        Ok(())
    }

    fn finish(&mut self, choice: usize, finished: Finished) {
        let (delta, reason) = self.choices[choice].finish(finished, &mut self.totals);
        self.emit(choice, delta);
        if reason == FinishReason::EndToken
            && let Some(answer) = self.choices[choice].gatherer.answer()
        {
            self.steps.push_back(self.check(answer, None));
        }
        self.unfinished -= 1;
        let totals = (self.unfinished == 0).then_some(self.totals);
        let transcript = self.choices[choice].transcript.take().unwrap_or_default();
        self.steps.push_back(Step::Event(Event::Finish { choice, reason, totals, transcript }));
    }

    fn emit(&mut self, choice: usize, Delta { mut output, mut tokens }: Delta) {
        if output.is_empty() && !tokens.is_empty() {
            output.push(Parsed::Text(String::new()));
        }
        for parsed in output {
            let tokens = std::mem::take(&mut tokens);
            // The brace that would make a call's arguments valid JSON waits behind their check.
            if let Some(arguments) = self.choices[choice].gatherer.push(&parsed) {
                self.steps.insert(
                    self.steps.len().saturating_sub(1),
                    self.check(arguments, Some(choice)),
                );
            }
            self.steps.push_back(Step::Event(Event::Output { choice, parsed, tokens }));
        }
    }

    fn check(&self, value: Unchecked, caller: Option<usize>) -> Step {
        let verdict = value.verify(self.workers.clone(), self.lease.clone()).boxed();
        Step::Check { verdict, caller }
    }
}

fn text_len(parsed: &Parsed) -> usize {
    match parsed {
        Parsed::Text(text) | Parsed::Reasoning(text) | Parsed::CallArguments(text) => text.len(),
        _ => MAX_CALL_FRAME_BYTES,
    }
}
