//! Works out the grammar that a prompt's output must fit, and the parser that reads that output.

use covey_memory::Workspace;
use covey_proto::peer;
use covey_registry::ModelAssets;
use covey_text::{Enforcement, GrammarError, GrammarRequest, Markup, OutputParser, OutputStart};

use super::{
    request::{Prompt, Request},
    validation::{SchemaRule, ValueCollector},
};
use crate::{
    error::{ApiError, clip},
    http::json::value_bytes,
    limits::{MAX_GRAMMAR_BYTES, MAX_SCHEMA_BYTES},
};

/// How many of a prompt's last tokens are searched for a marker. No marker is longer.
const PROMPT_END_TOKENS: usize = 48;

/// How many copies of a tool's schema are kept: the parser has it, and a dialect may repeat it in
/// its reply.
const TOOL_COPIES: usize = 3;

/// How many copies of a grammar's source exist: one is kept for a resubmission, and one is on its
/// way to the coordinator.
const GRAMMAR_COPIES: usize = 2;

/// The memory of one tool's name in a list.
const NAME_BYTES: usize = 512;

/// How one prompt's output is constrained, parsed and checked.
pub(crate) struct OutputPlan {
    pub parser: OutputParser,
    pub collector: ValueCollector,
    /// What the scheduler needs to constrain the output, unless the output is free.
    pub constraint: Option<peer::ConstraintSpec>,
}

pub(crate) fn plan_output(
    request: &Request,
    prompt: &Prompt,
    tokens: &[u32],
    assets: &ModelAssets,
    workspace: &Workspace,
) -> Result<OutputPlan, ApiError> {
    let end = assets.tokenizer.decode(&tokens[tokens.len().saturating_sub(PROMPT_END_TOKENS)..]);
    let (markup, mut tools, start) = match (prompt, &assets.template) {
        (Prompt::Chat(chat), Ok(template)) => {
            (template.markup(chat.has_tools()), chat.tools(), template.output_start(chat, &end))
        }
        _ => (Markup::default(), Vec::new(), OutputStart::default()),
    };
    let tool_bytes: usize = tools.iter().map(|tool| value_bytes(&tool.parameters)).sum();
    let names = tools.len() * request.choices_per_prompt;
    workspace.keep(TOOL_COPIES * tool_bytes + NAME_BYTES * names)?;
    let requirements = &request.requirements;
    let grammar_request = GrammarRequest {
        schema: requirements.schema.as_ref().map(|response| &response.schema),
        tools: &tools,
        tool_choice: &requirements.tool_choice,
        single_call: requirements.single_call,
        markup,
        prompt_end: &end,
        start: &start,
    };
    let in_reasoning = start.in_reasoning;
    let mut grammar = None;
    let mut rules = Vec::new();
    if let Some(enforcement) = enforce(request, grammar_request, assets, workspace)? {
        for types in enforcement.argument_types {
            tools[types.tool].parameters = types.schema;
        }
        for check in enforcement.checks {
            workspace.keep(check.held_bytes())?;
            let tool = check.tool.map(|index| tools[index].name.clone());
            rules.push(SchemaRule { field: schema_field(request, check.tool).into(), tool, check });
        }
        grammar = Some(enforcement.grammar);
    }
    let constraint =
        (grammar.is_some() || markup.reasoning_format().is_some()).then(|| peer::ConstraintSpec {
            tool_format: markup.tool_format().unwrap_or_default().into(),
            reasoning_format: markup.reasoning_format().unwrap_or_default().into(),
            tools: tools.iter().map(|tool| tool.name.clone()).collect(),
            in_reasoning,
            continued: start.continued.clone(),
            reasoning_budget: requirements.reasoning_budget,
            is_whole: grammar.as_ref().is_some_and(|grammar| grammar.is_whole),
            grammar: grammar.map(|grammar| grammar.lark.into()).unwrap_or_default(),
        });
    let parser = OutputParser::new(markup, tools.into(), in_reasoning).continuing(&start.continued);
    let collector = ValueCollector::new(rules, if in_reasoning { "" } else { &start.continued });
    Ok(OutputPlan { parser, collector, constraint })
}

/// Names the request's field that holds a tool's schema, or with no `tool` the answer's schema.
fn schema_field(request: &Request, tool: Option<usize>) -> &str {
    match tool.and_then(|index| request.requirements.tool_paths.get(index)) {
        Some(path) => path,
        None => request.requirements.schema.as_ref().map_or("tools", |response| response.field),
    }
}

fn enforce(
    request: &Request,
    grammar_request: GrammarRequest,
    assets: &ModelAssets,
    workspace: &Workspace,
) -> Result<Option<Enforcement>, ApiError> {
    let field = schema_field(request, None);
    let check_size = |what: &str, bytes: usize, max_bytes: usize| {
        let bytes = bytes * request.prompts.len() * request.choices_per_prompt;
        let problem = format_args!(
            "{what} have {bytes} bytes over all choices, and the limit is {max_bytes}"
        );
        if bytes > max_bytes { Err(ApiError::invalid(field, problem)) } else { Ok(()) }
    };
    let schema_bytes = grammar_request.schemas().map(|schema| schema.to_string().len()).sum();
    check_size("the schemas to enforce", schema_bytes, MAX_SCHEMA_BYTES)?;
    let enforcement = grammar_request.enforce(&assets.grammar_vocabulary, workspace);
    let enforcement = enforcement.map_err(|GrammarError { tool, problem }| {
        let problem = format_args!("the schema cannot be enforced: {}", clip(problem));
        ApiError::unsupported(schema_field(request, tool), problem)
    })?;
    if let Some(Enforcement { grammar, argument_types, .. }) = &enforcement {
        check_size("the schemas' grammars", grammar.lark.len(), MAX_GRAMMAR_BYTES)?;
        let type_bytes: usize = argument_types.iter().map(|types| value_bytes(&types.schema)).sum();
        let source_bytes = GRAMMAR_COPIES * grammar.lark.len() * request.choices_per_prompt;
        workspace.keep(type_bytes + source_bytes)?;
    }
    Ok(enforcement)
}
