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
    event::{Event, FinishReason, ScoredToken, Usage},
    prepare::PreparedRequest,
    sequences::Sequences,
    tracker::Update,
    validation::UncheckedValue,
};
use crate::{
    error::{ApiError, ErrorKind},
    limits::MAX_HELD_LOGPROBS,
};

/// The memory for each byte of a reply that is not streamed. A dialect copies the byte as it writes
/// it, and may escape it.
const BYTES_PER_HELD_BYTE: usize = 8;

/// The memory of one log-probability while it is held, and what it adds while its choice is being
/// serialized.
const BYTES_PER_HELD_LOGPROB: usize = 96;
const BYTES_PER_WRITTEN_LOGPROB: usize = 320;

/// The most that a dialect writes around a tool call, with its name and its id.
const MAX_CALL_FRAME_BYTES: usize = 256;

/// A held reply's lease grows by this much at a time.
const LEASE_STEP_BYTES: usize = 32 << 10;

/// The reply to a request. Dropping it cancels whatever still runs, which is how a client's hang-up
/// frees its work.
pub(crate) struct Reply {
    model: String,
    prompt_tokens: usize,
    sampling: Sampling,
    sequences: Sequences,
    choices: Vec<Choice>,
    unaccepted: usize,
    unfinished: usize,
    usage: Usage,
    queue: VecDeque<Queued>,
    workers: WorkerPool,
    _open: OwnedSemaphorePermit,
    lease: Lease,
}

/// An entry in a reply's queue. A check that fails ends the reply before the events behind it are
/// sent.
enum Queued {
    Event(Event),
    Check {
        outcome: BoxFuture<'static, Result<(), ApiError>>,
        /// The choice whose open tool call is being checked. It is `None` for the check of an
        /// answer.
        calling_choice: Option<usize>,
    },
}

/// Everything that one choice produced, for a reply that is not streamed.
#[derive(Default)]
pub(crate) struct CompleteChoice {
    pub output: Vec<Parsed>,
    pub tokens: Vec<ScoredToken>,
    pub reason: Option<FinishReason>,
    pub transcript: Vec<u32>,
}

impl CompleteChoice {
    /// Ends the choice, and removes its malformed tool calls. A stream cannot do that, since it
    /// begins a call before it knows how the call ends.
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
    /// Submits the request, and returns once every choice is accepted. Until then an error can
    /// still be an HTTP status.
    pub async fn start(
        prepared: PreparedRequest,
        actor: Addr<SequenceActor>,
        workers: WorkerPool,
        open: OwnedSemaphorePermit,
        lease: Lease,
    ) -> Result<Self, ApiError> {
        let mut reply = Self {
            model: prepared.model,
            prompt_tokens: prepared.submits.first().map_or(0, |submit| submit.prompt.len()),
            sampling: (prepared.submits.first())
                .and_then(|submit| submit.sampling.clone())
                .unwrap_or_default(),
            sequences: Sequences::submit(actor, prepared.submits),
            unaccepted: prepared.choices.len(),
            unfinished: prepared.choices.len(),
            choices: prepared.choices,
            usage: Usage::default(),
            queue: VecDeque::new(),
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

    /// The sampling settings, with the defaults filled in.
    pub fn sampling(&self) -> &Sampling {
        &self.sampling
    }

    pub fn choice_count(&self) -> usize {
        self.choices.len()
    }

    /// Gives the events as a stream, which ends after the last choice's finish or after an error.
    pub fn into_stream(self) -> impl Stream<Item = Result<Event, ApiError>> + Send {
        stream::try_unfold(self, |mut reply| async move {
            Ok(reply.next().await?.map(|event| (event, reply)))
        })
    }

    /// Joins the events of each choice. They are the same events that a stream gets, so streamed
    /// text always equals unstreamed text.
    pub async fn collect(mut self) -> Result<(Vec<CompleteChoice>, Usage), ApiError> {
        let empty = |_| CompleteChoice::default();
        let mut choices: Vec<_> = (0..self.choice_count()).map(empty).collect();
        let mut logprobs = 0;
        let mut max_choice_logprobs = 0;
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
                    max_choice_logprobs = max_choice_logprobs.max(tokens.len() * width);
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
            let bytes = bytes + max_choice_logprobs * BYTES_PER_WRITTEN_LOGPROB;
            if bytes > self.lease.bytes() {
                self.lease.grow_to(bytes + LEASE_STEP_BYTES, Priority::of_size(bytes)).await?;
            }
        }
        Ok((choices, self.usage))
    }

    /// Waits for the next event. This is cancel safe: dropping the future loses no event.
    pub async fn next(&mut self) -> Result<Option<Event>, ApiError> {
        loop {
            match self.queue.front_mut() {
                Some(Queued::Check { outcome, calling_choice }) => {
                    if let Err(error) = (&mut *outcome).await {
                        // The call ends as a malformed one does, so that no client runs it.
                        let Some(choice) = calling_choice.take() else { return Err(error) };
                        *outcome = future::err(error).boxed();
                        let parsed = Parsed::CallEnd(Ending::Malformed);
                        return Ok(Some(Event::Output { choice, parsed, tokens: Vec::new() }));
                    }
                }
                Some(Queued::Event(_)) => {}
                None if self.unfinished == 0 => return Ok(None),
                None => {
                    self.advance().await?;
                    continue;
                }
            }
            if let Some(Queued::Event(event)) = self.queue.pop_front() {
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
                    self.queue.push_back(Queued::Event(Event::Output {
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
            // The choice's text is complete, and only its counts and times are lost.
            Update::Failed(_) if choice.is_stopped() => self.finish(index, Finished::default()),
            Update::Failed(error) => return Err(error),
        }
        Ok(())
    }

    fn finish(&mut self, choice: usize, finished: Finished) {
        let (delta, reason) = self.choices[choice].finish(finished, &mut self.usage);
        self.emit(choice, delta);
        if reason == FinishReason::EndToken
            && let Some(answer) = self.choices[choice].collector.answer()
        {
            self.queue.push_back(self.check(answer, None));
        }
        self.unfinished -= 1;
        let usage = (self.unfinished == 0).then_some(self.usage);
        let transcript = self.choices[choice].transcript.take().unwrap_or_default();
        self.queue.push_back(Queued::Event(Event::Finish { choice, reason, usage, transcript }));
    }

    fn emit(&mut self, choice: usize, Delta { mut output, mut tokens }: Delta) {
        if output.is_empty() && !tokens.is_empty() {
            output.push(Parsed::Text(String::new()));
        }
        for parsed in output {
            let tokens = std::mem::take(&mut tokens);
            // The closing brace that makes a call's arguments valid JSON waits behind their check.
            if let Some(arguments) = self.choices[choice].collector.push(&parsed) {
                self.queue.insert(
                    self.queue.len().saturating_sub(1),
                    self.check(arguments, Some(choice)),
                );
            }
            self.queue.push_back(Queued::Event(Event::Output { choice, parsed, tokens }));
        }
    }

    fn check(&self, value: UncheckedValue, calling_choice: Option<usize>) -> Queued {
        let outcome = value.verify(self.workers.clone(), self.lease.clone()).boxed();
        Queued::Check { outcome, calling_choice }
    }
}

fn text_len(parsed: &Parsed) -> usize {
    match parsed {
        Parsed::Text(text) | Parsed::Reasoning(text) | Parsed::CallArguments(text) => text.len(),
        _ => MAX_CALL_FRAME_BYTES,
    }
}
