use serde_json::json;

use super::*;
use crate::fixtures::byte_level;
use crate::markup::samples::CALLS;
use crate::markup::tests::{markup, tool};
use crate::{GrammarRequest, OutputStart, Parsed, Tokenizer, ToolChoice};

pub const END: u32 = 256;

/// The tokens that real vocabularies have for markers.
const MARKERS: &str = "<think> </think> <tool_call> </tool_call> <|tool_call|> [TOOL_CALLS] [ARGS] \
    [CALL_ID] [THINK] [/THINK] <|tool_call> <tool_call|> <|\"|> <|channel> <channel|> <|channel|> \
    <|constrain|> <|message|> <|start|> <|end|> <|return|> <|tool_calls_section_begin|> \
    <|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_end|> <|tool_call_argument_begin|> \
    <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜> \
    ｜DSML｜ <minimax:tool_call> </minimax:tool_call> <arg_key> </arg_key> <arg_value> </arg_value>";

/// How a vocabulary tokenizes markers.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Markers {
    Control,
    UserDefined,
    Spelled,
}

pub fn vocabulary(kind: Markers) -> Arc<GrammarVocabulary> {
    let markers = |wanted| MARKERS.split(' ').filter(move |_| kind == wanted);
    let control: Vec<_> = ["<|im_end|>"].into_iter().chain(markers(Markers::Control)).collect();
    let user_defined: Vec<_> = markers(Markers::UserDefined).collect();
    let tokenizer = Tokenizer::from_metadata(&byte_level(&[], &control, &user_defined)).unwrap();
    Arc::new(GrammarVocabulary::new(Arc::new(tokenizer)))
}

pub fn grammar_request<'a>(
    format: &str,
    tools: &'a [Tool],
    call: &'a ToolChoice,
) -> GrammarRequest<'a> {
    static START: OutputStart = OutputStart { in_reasoning: false, continued: String::new() };
    let markup = markup(format);
    GrammarRequest {
        schema: None,
        tools,
        tool_choice: call,
        single_call: false,
        markup,
        prompt_end: "",
        start: &START,
    }
}

/// A constraint, and the output that it has let through.
pub struct Run {
    vocabulary: Arc<GrammarVocabulary>,
    spec: ConstraintSpec,
    constraint: OutputConstraint,
    parser: OutputParser,
    pub tokens: Vec<u32>,
}

impl Run {
    pub fn new(
        vocabulary: &Arc<GrammarVocabulary>,
        grammar_request: GrammarRequest,
        reasoning_budget: Option<u32>,
    ) -> Self {
        let markup = grammar_request.markup;
        let tools = grammar_request.tools;
        let enforcement = grammar_request.enforce(vocabulary, &|_| true);
        let enforcement = enforcement.unwrap_or_else(|error| panic!("{markup:?}: {error}"));
        let spec = ConstraintSpec {
            markup,
            tools: tools.iter().map(|tool| tool.name.clone()).collect(),
            in_reasoning: markup.opens_reasoning(grammar_request.prompt_end),
            continued: grammar_request.start.continued.clone(),
            reasoning_budget,
            grammar: enforcement.map(|enforcement| enforcement.grammar),
        };
        let constraint = OutputConstraint::new(Arc::clone(vocabulary), spec.clone()).unwrap();
        let parser = OutputParser::new(markup, tools.into(), spec.in_reasoning);
        Self { vocabulary: Arc::clone(vocabulary), spec, constraint, parser, tokens: Vec::new() }
    }

    pub fn allowed(&mut self) -> Vec<u32> {
        let all = 0..self.vocabulary.tokenizer().vocabulary_size() as u32;
        match self.constraint.token_mask().unwrap().allowed {
            Allowed::All => all.collect(),
            Allowed::Listed(tokens) => tokens,
            Allowed::Bits(bits) => {
                all.filter(|id| bits[*id as usize / 8] >> (id % 8) & 1 == 1).collect()
            }
        }
    }

    pub fn push(&mut self, token: u32) {
        self.constraint.push(token).unwrap();
        self.tokens.push(token);
    }

    /// Writes as much of a text as is allowed, and says whether that was all.
    pub fn writes(&mut self, text: &str) -> bool {
        self.vocabulary
            .encode_markup(text)
            .into_iter()
            .all(|token| self.allowed().contains(&token).then(|| self.push(token)).is_some())
    }

    pub fn text(&self) -> String {
        self.vocabulary.tokenizer().decode(&self.tokens)
    }

    pub fn parsed(&self) -> Vec<Parsed> {
        let mut parser = self.parser.clone();
        let mut parsed = [parser.push(&self.text()), parser.finish(false)].concat();
        Parsed::join(&mut parsed);
        parsed
    }

    /// Checks that a new constraint that is given the same tokens, as after a failover, gives the
    /// same mask.
    pub fn assert_resumes(&mut self) {
        let mut resumed =
            OutputConstraint::new(Arc::clone(&self.vocabulary), self.spec.clone()).unwrap();
        self.tokens.iter().for_each(|&token| resumed.push(token).unwrap());
        assert_eq!(resumed.token_mask(), self.constraint.token_mask(), "{}", self.text());
    }

    fn write_forced(&mut self) {
        while let [token] = self.allowed()[..]
            && token != END
        {
            self.push(token);
        }
    }
}

fn reasoning(format: &str, kind: Markers, budget: Option<u32>) -> Run {
    let mut run =
        Run::new(&vocabulary(kind), grammar_request(format, &[], &ToolChoice::Auto), budget);
    assert!(run.writes(markup(format).reasoning.unwrap().open));
    run
}

#[test]
fn a_budget_closes_the_reasoning_once_and_then_stops_the_output() {
    for kind in [Markers::Control, Markers::UserDefined, Markers::Spelled] {
        let mut run = reasoning("hermes", kind, Some(3));
        assert!(!run.writes("Hmmmm"));
        run.assert_resumes();
        run.write_forced();
        assert_eq!(run.text(), "<think>Hmm</think>");
        assert!(
            !run.constraint.is_stopped() && run.writes("<think>") && run.constraint.is_stopped()
        );
    }
}

#[test]
fn a_spent_budget_takes_harmony_to_its_final_channel() {
    let mut run = reasoning("harmony", Markers::Control, Some(0));
    run.write_forced();
    assert!(run.writes("Yes."));
    assert_eq!(run.parsed(), [Parsed::Text("Yes.".into())]);
}

#[test]
fn a_loop_closes_the_reasoning_once_and_leaves_an_answer_alone() {
    let circles = "Wait, no. ".repeat(200);
    let mut run = reasoning("hermes", Markers::Control, None);
    assert!(!run.writes(&circles));
    assert_eq!(run.tokens.len(), 1 + 1024);
    run.write_forced();
    assert!(run.writes("<think>") && !run.constraint.is_stopped());
    assert!(!run.writes(&circles) && run.constraint.is_stopped());

    let mut run = reasoning("hermes", Markers::Control, None);
    assert!(run.writes(&format!("Hm.</think>{circles}")));
}

#[test]
fn an_end_token_inside_the_reasoning_closes_it() {
    let mut run = reasoning("hermes", Markers::UserDefined, None);
    let close = run.constraint.token_mask().unwrap().in_place_of_end.unwrap();
    run.push(close);
    assert_eq!(run.text(), "<think></think>");
    assert_eq!(run.constraint.token_mask().unwrap(), TokenMask::default());
}

#[test]
fn a_schema_leaves_the_reasoning_free_and_holds_after_it() {
    let schema = json!({"const": [1]});
    let harmony =
        "<|channel|>analysis<|message|>{Hm}<|end|><|start|>assistant<|channel|>final<|message|>";
    let cases = [
        ("hermes", Markers::UserDefined, "", "<think>{Hm}</think>\n\n"),
        ("hermes", Markers::Spelled, "<think>\n", "{Hm}</think>"),
        ("mistral", Markers::Control, "[THINK]", "{Hm}[/THINK]"),
        ("gemma4", Markers::Control, "", "<|channel>thought\n{Hm}<channel|>"),
        ("harmony", Markers::Control, "", harmony),
    ];
    for (format, kind, prompt_end, lead) in cases {
        let grammar_request = GrammarRequest {
            schema: Some(&schema),
            prompt_end,
            ..grammar_request(format, &[], &ToolChoice::Auto)
        };
        let mut run = Run::new(&vocabulary(kind), grammar_request, None);
        assert!(run.writes(lead) && !run.writes("Well") && run.writes("[1]"), "{}", run.text());
        run.assert_resumes();
        assert!(run.allowed().contains(&END));
        assert_eq!(run.parsed(), [Parsed::Reasoning("{Hm}".into()), Parsed::Text("[1]".into())]);
    }
}

#[test]
fn reasoning_that_the_prompt_has_closed_is_not_opened_under_a_schema() {
    let schema = json!({"type": "object"});
    let prompt_end = "<think>\n\n</think>\n\n";
    let grammar_request = GrammarRequest {
        schema: Some(&schema),
        prompt_end,
        ..grammar_request("hermes", &[], &ToolChoice::Auto)
    };
    assert!(!Run::new(&vocabulary(Markers::UserDefined), grammar_request, None).writes("<think>"));
}

#[test]
fn an_answer_that_the_prompt_has_begun_goes_on_under_its_schema_and_a_required_call_follows_prose()
{
    let vocabulary = vocabulary(Markers::Control);
    let schema = json!({"const": {"name": "Ada"}});
    let start = |text: &str| OutputStart { in_reasoning: false, continued: text.into() };
    let [begun, prose] = [start(r#"{"name":"#), start("Let me see.")];
    for format in ["hermes", "harmony"] {
        let answer = GrammarRequest {
            schema: Some(&schema),
            ..grammar_request(format, &[], &ToolChoice::Auto)
        };
        let mut run = Run::new(&vocabulary, GrammarRequest { start: &begun, ..answer }, None);
        assert!(!run.writes("{") && run.writes(r#" "Ada"}"#) && run.allowed().contains(&END));
        run.assert_resumes();
        assert!(
            GrammarRequest { start: &prose, ..answer }.enforce(&vocabulary, &|_| true).is_err()
        );
    }
    let tools = [tool()];
    let call = GrammarRequest {
        start: &prose,
        ..grammar_request("hermes", &tools, &ToolChoice::Required)
    };
    assert!(Run::new(&vocabulary, call, None).writes("\n<tool_call>\n{"));
}

#[test]
fn a_constraint_that_outgrows_its_allowance_says_so() {
    let schema = json!({"type": "string"});
    let grammar_request = GrammarRequest {
        schema: Some(&schema),
        ..grammar_request("hermes", &[], &ToolChoice::Auto)
    };
    let mut run = Run::new(&vocabulary(Markers::Control), grammar_request, None);
    run.constraint.keep_within(Box::new(|bytes| bytes < 1 << 20)).unwrap();
    assert!(run.writes("\"a"));
    (0..2048).for_each(|_| run.push(b'a'.into()));
    assert_eq!(run.constraint.token_mask(), Err(ConstraintError::OutOfMemory));
}

#[test]
fn a_required_call_may_begin_inside_unclosed_reasoning() {
    let tools = [tool()];
    let grammar_request = grammar_request("hermes", &tools, &ToolChoice::Required);
    let mut run = Run::new(&vocabulary(Markers::UserDefined), grammar_request, None);
    assert!(run.writes("<think>Hm.<tool_call>\n{\"name\": \"") && !run.writes("g"));
}

#[test]
fn a_strict_call_that_is_sketched_in_the_reasoning_can_be_rejected() {
    let tools = [tool()];
    let vocabulary = vocabulary(Markers::UserDefined);
    for (format, call) in [CALLS[0], CALLS[14]] {
        let mut run =
            Run::new(&vocabulary, grammar_request(format, &tools, &ToolChoice::Auto), None);
        let reasoning = format!("{call} No. {call} No.");
        assert!(run.writes(&format!("<think>{reasoning}</think>")), "{}", run.text());
        assert_eq!(run.parsed(), [Parsed::Reasoning(reasoning)]);
        run.assert_resumes();
        assert!(!run.writes(&call.replace('2', "two")) && run.text().ends_with([' ', '\n']));
    }
}
