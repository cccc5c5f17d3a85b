//! How a prompt's output is read, and what is demanded of it.

use covey_memory::Workspace;
use covey_proto::peer;
use covey_registry::ModelAssets;
use covey_text::{Demand, Enforcement, GrammarError, Markup, OutputParser, OutputStart};

use super::{
    request::{Prompt, Request},
    validation::{Gatherer, Rule},
};
use crate::{
    error::{ApiError, clip},
    http::json::value_bytes,
    limits::{MAX_GRAMMAR_BYTES, MAX_SCHEMA_BYTES},
};

/// More tokens than any marker has.
const PROMPT_END_TOKENS: usize = 48;

/// A tool's schema is kept by the parser, and by a dialect that gives it back in its reply.
const TOOL_COPIES: usize = 3;

/// A grammar's source is kept for a resubmission, and copied on its way to the coordinator.
const GRAMMAR_COPIES: usize = 2;

/// A tool's name in a list.
const NAME_BYTES: usize = 512;

/// How one prompt's output is read and steered.
pub(crate) struct Output {
    pub parser: OutputParser,
    pub gatherer: Gatherer,
    /// What the scheduler needs for it, if anything.
    pub guidance: Option<peer::ConstraintSpec>,
}

pub(crate) fn guide(
    request: &Request,
    prompt: &Prompt,
    tokens: &[u32],
    text: &ModelAssets,
    workspace: &Workspace,
) -> Result<Output, ApiError> {
    let end = text.tokenizer.decode(&tokens[tokens.len().saturating_sub(PROMPT_END_TOKENS)..]);
    let (markup, mut tools, start) = match (prompt, &text.template) {
        (Prompt::Chat(chat), Ok(template)) => {
            (template.markup(chat.has_tools()), chat.tools(), template.output_start(chat, &end))
        }
        _ => (Markup::default(), Vec::new(), OutputStart::default()),
    };
    let tool_bytes: usize = tools.iter().map(|tool| value_bytes(&tool.parameters)).sum();
    let names = tools.len() * request.choices_per_prompt;
    workspace.keep(TOOL_COPIES * tool_bytes + NAME_BYTES * names)?;
    let demands = &request.demands;
    let demand = Demand {
        schema: demands.schema.as_ref().map(|(_, schema)| schema),
        tools: &tools,
        call: &demands.call,
        one_call: demands.one_call,
        markup,
        prompt_end: &end,
        start: &start,
    };
    let in_reasoning = start.in_reasoning;
    let mut grammar = None;
    let mut rules = Vec::new();
    if let Some(enforcement) = enforce(request, demand, text, workspace)? {
        for (index, types) in enforcement.argument_types {
            tools[index].parameters = types;
        }
        for check in enforcement.checks {
            workspace.keep(check.held_bytes())?;
            let tool = check.tool.map(|index| tools[index].name.clone());
            rules.push(Rule { field: schema_field(request, check.tool).into(), tool, check });
        }
        grammar = Some(enforcement.grammar);
    }
    let guidance =
        (grammar.is_some() || markup.reasoning_format().is_some()).then(|| peer::ConstraintSpec {
            tool_format: markup.tool_format().unwrap_or_default().into(),
            reasoning_format: markup.reasoning_format().unwrap_or_default().into(),
            tools: tools.iter().map(|tool| tool.name.clone()).collect(),
            in_reasoning,
            continued: start.continued.clone(),
            reasoning_budget: demands.reasoning_budget,
            is_whole: grammar.as_ref().is_some_and(|grammar| grammar.is_whole),
            grammar: grammar.map(|grammar| grammar.lark.into()).unwrap_or_default(),
        });
    let parser = OutputParser::new(markup, tools.into(), in_reasoning).continuing(&start.continued);
    let gatherer = Gatherer::new(rules, if in_reasoning { "" } else { &start.continued });
    Ok(Output { parser, gatherer, guidance })
}

/// The field of a tool's schema, or else of the answer's.
fn schema_field(request: &Request, tool: Option<usize>) -> &str {
    match tool.and_then(|index| request.demands.tool_paths.get(index)) {
        Some(path) => path,
        None => request.demands.schema.as_ref().map_or("tools", |(field, _)| field),
    }
}

fn enforce(
    request: &Request,
    demand: Demand,
    text: &ModelAssets,
    workspace: &Workspace,
) -> Result<Option<Enforcement>, ApiError> {
    let field = schema_field(request, None);
    let check_size = |what: &str, bytes: usize, most_bytes: usize| {
        let bytes = bytes * request.prompts.len() * request.choices_per_prompt;
        let problem = format_args!(
            "{what} have {bytes} bytes over all choices, and the limit is {most_bytes}"
        );
        if bytes > most_bytes { Err(ApiError::invalid(field, problem)) } else { Ok(()) }
    };
    let schema_bytes = demand.schemas().map(|schema| schema.to_string().len()).sum();
    check_size("the schemas to enforce", schema_bytes, MAX_SCHEMA_BYTES)?;
    let enforcement = demand.enforce(&text.grammar_vocabulary, workspace);
    let enforcement = enforcement.map_err(|GrammarError { tool, problem }| {
        let problem = format_args!("the schema cannot be enforced: {}", clip(problem));
        ApiError::unsupported(schema_field(request, tool), problem)
    })?;
    if let Some(Enforcement { grammar, argument_types, .. }) = &enforcement {
        check_size("the schemas' grammars", grammar.lark.len(), MAX_GRAMMAR_BYTES)?;
        let type_bytes: usize = argument_types.iter().map(|(_, types)| value_bytes(types)).sum();
        let source_bytes = GRAMMAR_COPIES * grammar.lark.len() * request.choices_per_prompt;
        workspace.keep(type_bytes + source_bytes)?;
    }
    Ok(enforcement)
}
