//! How a prompt's output is read, and what is demanded of it.

use std::sync::Arc;

use covey_proto::{
    Failure, FailureKind,
    peer::{Guidance, Submit},
};
use covey_text::{
    Demand, Grammar, GrammarError, Guide, GuideError, Markup, OutputParser, OutputStart, Rules,
};
use tokio::sync::Semaphore;

use crate::{
    error::{ApiError, clip},
    limits::{MAX_PREPARING, MAX_SCHEMA_BYTES},
    models::{ModelText, Models},
    request::{Prompt, Request},
};

/// More tokens than any marker has.
const PROMPT_END_TOKENS: usize = 48;

/// The parser of a prompt's output, and the guidance that the scheduler needs for it, if any.
pub(crate) fn guide(
    request: &Request,
    prompt: &Prompt,
    tokens: &[u32],
    text: &ModelText,
) -> Result<(OutputParser, Option<Guidance>), ApiError> {
    let end = text.tokenizer.decode(&tokens[tokens.len().saturating_sub(PROMPT_END_TOKENS)..]);
    let (markup, tools, start) = match (prompt, &text.template) {
        (Prompt::Chat(chat), Ok(template)) => {
            (template.markup(chat.has_tools()), chat.tools(), template.output_start(chat, &end))
        }
        _ => (Markup::default(), Vec::new(), OutputStart::default()),
    };
    let demands = &request.demands;
    let demand = Demand {
        schema: demands.schema.as_ref().map(|(_, schema)| schema),
        tools: &tools,
        call: &demands.call,
        one_call: demands.one_call,
        markup,
        prompt_end: &end,
    };
    let grammar = grammar(request, demand, text)?;
    let in_reasoning = start.in_reasoning;
    let guidance = (grammar.is_some() || markup.reasoning_format().is_some()).then(|| Guidance {
        tool_format: markup.tool_format().unwrap_or_default().into(),
        reasoning_format: markup.reasoning_format().unwrap_or_default().into(),
        tools: tools.iter().map(|tool| tool.name.clone()).collect(),
        in_reasoning,
        reasoning_budget: demands.reasoning_budget,
        is_whole: grammar.as_ref().is_some_and(|grammar| grammar.is_whole),
        grammar: grammar.map(|grammar| grammar.lark.into()).unwrap_or_default(),
    });
    Ok((
        OutputParser::new(markup, tools.into(), in_reasoning).continuing(&start.continued),
        guidance,
    ))
}

fn grammar(
    request: &Request,
    demand: Demand,
    text: &ModelText,
) -> Result<Option<Grammar>, ApiError> {
    let field = request.demands.schema.as_ref().map_or("tools", |(field, _)| field);
    let bytes: usize = demand.schemas().map(|schema| schema.to_string().len()).sum();
    let bytes = bytes * request.prompts.len() * request.choices_per_prompt;
    if bytes > MAX_SCHEMA_BYTES {
        let problem = format_args!(
            "the schemas to enforce have {bytes} bytes over all choices, and the limit is \
             {MAX_SCHEMA_BYTES}"
        );
        return Err(ApiError::invalid(field, problem));
    }
    demand.grammar(&text.lexicon).map_err(|GrammarError { tool, problem }| {
        let path = tool.and_then(|index| request.demands.tool_paths.get(index));
        let problem = format_args!("the schema cannot be enforced: {}", clip(problem));
        ApiError::unsupported(path.map_or(field, String::as_str), problem)
    })
}

/// Makes guides for this node's scheduler, from the vocabularies that its gateway holds.
#[derive(Clone)]
pub struct Guides {
    models: Arc<Models>,
    compiling: Arc<Semaphore>,
}

impl Guides {
    pub(crate) fn new(models: Arc<Models>) -> Self {
        Self { models, compiling: Arc::new(Semaphore::new(MAX_PREPARING)) }
    }

    /// The guide of a request, which has been given the request's output so far.
    pub fn make(&self, submit: &Submit) -> impl Future<Output = Result<Guide, Failure>> + use<> {
        let unavailable = |cause: ApiError| Failure::new(FailureKind::Unavailable, cause);
        let text = self.models.find(Some(&submit.model)).map(|model| self.models.text(&model));
        let (rules, output) =
            (rules(submit.guidance.clone().unwrap_or_default()), submit.output.clone());
        let compiling = self.compiling.clone();
        async move {
            let lexicon = text.map_err(unavailable)?.await.map_err(unavailable)?.lexicon.clone();
            let _permit = match rules.grammar {
                Some(_) => Some(compiling.acquire_owned().await),
                None => None,
            };
            let made = tokio::task::spawn_blocking(move || {
                let mut guide = Guide::new(lexicon, rules)?;
                output.into_iter().try_for_each(|token| guide.push(token))?;
                Ok::<_, GuideError>(guide)
            });
            let made = made.await.map_err(|cause| Failure::new(FailureKind::Internal, cause))?;
            made.map_err(|cause| Failure::new(FailureKind::Invalid, cause))
        }
    }
}

fn rules(guidance: Guidance) -> Rules {
    let lark = String::from_utf8_lossy(&guidance.grammar).into_owned();
    Rules {
        markup: Markup::named(&guidance.tool_format, &guidance.reasoning_format),
        tools: guidance.tools,
        in_reasoning: guidance.in_reasoning,
        reasoning_budget: guidance.reasoning_budget,
        grammar: (!lark.is_empty()).then_some(Grammar { lark, is_whole: guidance.is_whole }),
    }
}
