//! Each family's markers, with the white space that its template writes around them. Readers
//! take that white space as optional.

use serde_json::Value;

use crate::json::dumps::dumps;
use crate::json::literal::GEMMA_QUOTE;

/// The markers before and after something. Either may be empty.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Delimiters {
    pub open: &'static str,
    pub close: &'static str,
}

/// A tool call to write out.
pub(crate) struct ToolCall<'a> {
    pub name: &'a str,
    /// The arguments are an object, or its JSON text.
    pub arguments: &'a Value,
}

/// How one family of models writes tool calls.
#[derive(Debug)]
pub(crate) struct ToolFormat {
    pub name: &'static str,
    /// A template whose source contains all of these uses the format. The first format that fits
    /// wins.
    pub template_hints: &'static [&'static str],
    /// The markers around a section of calls.
    pub section: Delimiters,
    /// Whether one section holds all calls. Otherwise each call has a section of its own.
    pub grouped: bool,
    /// The markers around each call.
    pub call: Delimiters,
    pub body: Body,
}

/// What is between a call's markers.
#[derive(Debug)]
pub(crate) enum Body {
    /// A JSON object with `name`, and the arguments under `key`. Grouped calls are a JSON list.
    Object { key: &'static str },
    /// A name, then the arguments as one object.
    Named { name: Delimiters, suffix: NameSuffix },
    /// A name, then each argument between tags: a string as it is, and any other value as JSON.
    Tagged(Tags),
}

/// What a model may add to a name. Covey makes its own call ids.
#[derive(Debug, Clone, Copy)]
pub(crate) enum NameSuffix {
    Nothing,
    /// An index follows the name, as in `:0`.
    Index,
    /// [`CALL_ID`] follows the name, and then an id such as `a1B2c3D4e`.
    Id,
}

/// The markers of a format that writes each argument between tags.
#[derive(Debug)]
pub(crate) struct Tags {
    /// What ends the tool's name.
    pub after_name: &'static str,
    pub key: Delimiters,
    pub value: Delimiters,
    /// Whether `string="true"` or `string="false"` follows the key.
    pub typed: bool,
}

/// How one family of models marks its reasoning.
#[derive(Debug)]
pub(crate) struct ReasoningFormat {
    pub name: &'static str,
    /// A template whose source contains this uses the format.
    pub template_hint: &'static str,
    pub open: &'static str,
    pub close: &'static str,
    /// What the model writes between each marker and the reasoning.
    pub padding: &'static str,
    /// What the model writes between the closing marker and the answer.
    pub gap: &'static str,
}

/// The most that a call's name and the markers around it may take. Past this, the text was not a
/// call.
pub(super) const MAX_HEAD_BYTES: usize = 512;

/// Llama 3 may put this before a bare call. It is usually a control token, which has no text.
pub(crate) const PYTHON_TAG: &str = "<|python_tag|>";

pub(crate) const CALL_ID: &str = "[CALL_ID]";

/// Harmony's output is a series of messages, each with a header that says what it is.
pub(crate) mod harmony {
    pub const NAME: &str = "harmony";
    pub const START: &str = "<|start|>assistant";
    pub const MESSAGE: &str = "<|message|>";
    pub const FINAL: &str = "<|channel|>final<|message|>";
}

const NONE: Delimiters = around("", "");

const fn around(open: &'static str, close: &'static str) -> Delimiters {
    Delimiters { open, close }
}

const fn named(before: &'static str, after: &'static str, suffix: NameSuffix) -> Body {
    Body::Named { name: around(before, after), suffix }
}

pub(crate) const HERMES: ToolFormat = ToolFormat {
    name: "hermes",
    template_hints: &["<tool_call>"],
    section: around("<tool_call>\n", "\n</tool_call>"),
    grouped: false,
    call: NONE,
    body: Body::Object { key: "arguments" },
};

pub(crate) const TOOL_FORMATS: &[ToolFormat] = &[
    ToolFormat {
        name: harmony::NAME,
        template_hints: &["<|channel|>", "<|call|>"],
        section: NONE,
        grouped: false,
        call: around("<|channel|>commentary to=functions.", ""),
        body: named("", " <|constrain|>json<|message|>", NameSuffix::Nothing),
    },
    ToolFormat {
        name: "gemma4",
        template_hints: &["<|tool_call>call:"],
        section: NONE,
        grouped: true,
        call: around("<|tool_call>", "<tool_call|>"),
        body: named("call:", "", NameSuffix::Nothing),
    },
    ToolFormat {
        name: "kimi",
        template_hints: &["<|tool_calls_section_begin|>"],
        section: around("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        grouped: true,
        call: around("<|tool_call_begin|>", "<|tool_call_end|>"),
        body: named("functions.", "<|tool_call_argument_begin|>", NameSuffix::Index),
    },
    ToolFormat {
        name: "deepseek-v3.2",
        template_hints: &["｜DSML｜", "function_calls>"],
        section: around("<｜DSML｜function_calls>\n", "</｜DSML｜function_calls>"),
        grouped: true,
        call: around("<｜DSML｜invoke name=\"", "</｜DSML｜invoke>\n"),
        body: Body::Tagged(Tags {
            after_name: "\">\n",
            key: around("<｜DSML｜parameter name=\"", "\""),
            value: around(">", "</｜DSML｜parameter>\n"),
            typed: true,
        }),
    },
    ToolFormat {
        name: "deepseek-v3",
        template_hints: &["<｜tool▁calls▁begin｜>", "```json"],
        section: around("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
        grouped: true,
        call: around("\n<｜tool▁call▁begin｜>", "\n```<｜tool▁call▁end｜>"),
        body: named("function<｜tool▁sep｜>", "\n```json\n", NameSuffix::Nothing),
    },
    ToolFormat {
        name: "deepseek-v3.1",
        template_hints: &["<｜tool▁calls▁begin｜>"],
        section: around("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
        grouped: true,
        call: around("<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"),
        body: named("", "<｜tool▁sep｜>", NameSuffix::Nothing),
    },
    ToolFormat {
        name: "minimax",
        template_hints: &["<minimax:tool_call>"],
        section: around("<minimax:tool_call>\n", "</minimax:tool_call>"),
        grouped: true,
        call: around("<invoke name=\"", "</invoke>\n"),
        body: Body::Tagged(Tags {
            after_name: "\">\n",
            key: around("<parameter name=\"", "\">"),
            value: around("", "</parameter>\n"),
            typed: false,
        }),
    },
    ToolFormat {
        name: "glm",
        template_hints: &["<tool_call>", "<arg_key>"],
        section: NONE,
        grouped: false,
        call: around("<tool_call>", "</tool_call>"),
        body: Body::Tagged(Tags {
            after_name: "\n",
            key: around("<arg_key>", "</arg_key>\n"),
            value: around("<arg_value>", "</arg_value>\n"),
            typed: false,
        }),
    },
    ToolFormat {
        name: "qwen-xml",
        template_hints: &["<tool_call>", "<function=", "<parameter="],
        call: around("<function=", "</function>"),
        body: Body::Tagged(Tags {
            after_name: ">\n",
            key: around("<parameter=", ">"),
            value: around("\n", "\n</parameter>\n"),
            typed: false,
        }),
        ..HERMES
    },
    ToolFormat {
        name: "hermes-list",
        template_hints: &["<tool_call>["],
        section: around("<tool_call>", "</tool_call>"),
        grouped: true,
        ..HERMES
    },
    HERMES,
    ToolFormat {
        name: "granite",
        template_hints: &["<|start_of_role|>", "tools"],
        section: around("<|tool_call|>", ""),
        grouped: true,
        ..HERMES
    },
    ToolFormat {
        name: "mistral",
        template_hints: &["[TOOL_CALLS]", "[ARGS]"],
        section: NONE,
        grouped: true,
        call: around("[TOOL_CALLS]", ""),
        body: named("", "[ARGS]", NameSuffix::Id),
    },
    ToolFormat {
        name: "mistral-list",
        template_hints: &["[TOOL_CALLS]"],
        section: around("[TOOL_CALLS]", ""),
        grouped: true,
        ..HERMES
    },
    ToolFormat {
        name: "llama",
        template_hints: &["ipython", "\"parameters\""],
        section: NONE,
        body: Body::Object { key: "parameters" },
        ..HERMES
    },
];

pub(crate) const REASONING_FORMATS: &[ReasoningFormat] = &[
    ReasoningFormat {
        name: harmony::NAME,
        template_hint: "<|channel|>analysis",
        open: "<|channel|>analysis<|message|>",
        close: "<|end|>",
        gap: harmony::START,
        padding: "",
    },
    ReasoningFormat {
        name: "gemma4",
        template_hint: "<|channel>thought",
        open: "<|channel>thought",
        close: "<channel|>",
        gap: "",
        padding: "\n",
    },
    ReasoningFormat {
        name: "mistral",
        template_hint: "[/THINK]",
        open: "[THINK]",
        close: "[/THINK]",
        padding: "",
        gap: "",
    },
    ReasoningFormat {
        name: "think",
        template_hint: "think>",
        open: "<think>",
        close: "</think>",
        padding: "\n",
        gap: "\n\n",
    },
];

impl ToolFormat {
    pub fn is_harmony(&self) -> bool {
        self.name == harmony::NAME
    }

    /// Whether a call has no markers, and is recognised only by being the whole answer.
    pub fn is_bare(&self) -> bool {
        self.section == NONE && self.call == NONE
    }

    pub fn has_gemma_strings(&self) -> bool {
        self.name == "gemma4"
    }

    /// Another spelling of the section's opening marker, or an empty string. Granite 3.1 writes
    /// this one, though its template asks for the other.
    pub fn other_opening(&self) -> &'static str {
        if self.name == "granite" { "<tool_call>" } else { "" }
    }

    /// Every marker that a call can have.
    pub fn markers(&self) -> Vec<&'static str> {
        let mut markers = vec![
            self.section.open,
            self.section.close,
            self.call.open,
            self.call.close,
            self.other_opening(),
        ];
        match &self.body {
            Body::Object { .. } => {}
            Body::Named { name, suffix } => {
                markers.extend([name.open, name.close]);
                markers.extend(matches!(suffix, NameSuffix::Id).then_some(CALL_ID));
            }
            Body::Tagged(tags) => {
                markers.extend([tags.key.open, tags.key.close, tags.value.open, tags.value.close]);
            }
        }
        markers.extend(self.has_gemma_strings().then_some(GEMMA_QUOTE));
        markers.extend(self.is_harmony().then_some(harmony::START));
        markers
    }

    /// Gives the text that stands before the arguments of a first call, as a grammar has it.
    pub fn opening(&self, name: &str) -> String {
        let head = match &self.body {
            Body::Object { key } => {
                let list = if self.grouped { "[" } else { "" };
                format!("{list}{{\"name\": \"{name}\", \"{key}\": ")
            }
            Body::Named { name: Delimiters { open: before, close: after }, suffix } => {
                let index = if matches!(suffix, NameSuffix::Index) { ":0" } else { "" };
                format!("{before}{name}{index}{after}")
            }
            Body::Tagged(_) => name.to_owned(),
        };
        [self.section.open, self.call.open.trim_start(), &head].concat()
    }

    /// Writes calls as the model would. The format's own text passes through `trusted`.
    pub fn write(&self, calls: &[ToolCall], trusted: &dyn Fn(&str) -> String) -> String {
        let text = |value: &Value| value.as_str().map_or_else(|| dumps(value), str::to_owned);
        let open = trusted(self.call.open.trim_start());
        let close = trusted(self.call.close);
        let write = |&ToolCall { name, arguments }: &ToolCall| match &self.body {
            Body::Named { name: Delimiters { open: before, close: after }, .. } => {
                [&open, &trusted(before), name, &trusted(after), &text(arguments), &close].concat()
            }
            Body::Object { key } => {
                format!("{{\"name\": \"{name}\", \"{key}\": {}}}", text(arguments))
            }
            Body::Tagged(tags) => {
                let mut call = [&open, name, tags.after_name].concat();
                for (key, value) in arguments.as_object().into_iter().flatten() {
                    call.extend([&trusted(tags.key.open), key.as_str(), &trusted(tags.key.close)]);
                    call.extend(tags.typed.then(|| format!(" string=\"{}\"", value.is_string())));
                    call.extend([trusted(tags.value.open), text(value), trusted(tags.value.close)]);
                }
                call + &close
            }
        };
        let calls = calls.iter().map(write);
        let section =
            |calls: String| trusted(self.section.open) + &calls + &trusted(self.section.close);
        match (self.grouped, &self.body) {
            (false, _) => calls.map(section).collect::<Vec<_>>().join("\n"),
            (true, Body::Object { .. }) => {
                section(format!("[{}]", calls.collect::<Vec<_>>().join(", ")))
            }
            (true, _) => section(calls.collect()),
        }
    }
}

/// Whether a text can be the name of a tool in a call of any format.
pub(crate) fn is_name(text: &str) -> bool {
    !text.is_empty() && !text.contains(['\n', '<', '>', '"'])
}
