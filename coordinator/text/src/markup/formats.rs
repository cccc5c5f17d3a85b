//! Each family's markers, with the white space that its template writes around them. Readers
//! take that white space as optional.

use serde_json::Value;

use crate::json::dumps::dumps;
use crate::json::literal::GEMMA_QUOTE;

/// What stands before and after something.
pub(crate) type Around = [&'static str; 2];

#[derive(Debug)]
pub(crate) struct ToolFormat {
    pub name: &'static str,
    /// A template that has all of these uses the format. The first format that fits wins.
    pub signs: &'static [&'static str],
    pub section: Around,
    /// Whether one section holds all calls, where otherwise each has its own.
    pub grouped: bool,
    pub call: Around,
    pub body: Body,
}

/// What is between a call's markers.
#[derive(Debug)]
pub(crate) enum Body {
    /// A JSON object with `name`, and the arguments under `key`. Grouped calls are a JSON list.
    Object { key: &'static str },
    /// A name, then the arguments as one object.
    Named { name: Around, suffix: NameSuffix },
    /// A name, then each argument between tags: a string as it is, and any other value as JSON.
    Tagged(Tags),
}

/// What a model may add to a name. Covey makes its own call ids.
#[derive(Debug, Clone, Copy)]
pub(crate) enum NameSuffix {
    Nothing,
    /// `:0`
    Index,
    /// [`CALL_ID`], and then an id such as `a1B2c3D4e`.
    Id,
}

#[derive(Debug)]
pub(crate) struct Tags {
    /// What ends the tool's name.
    pub after_name: &'static str,
    pub key: Around,
    pub value: Around,
    /// Whether `string="true"` or `string="false"` follows the key.
    pub typed: bool,
}

#[derive(Debug)]
pub(crate) struct ReasoningFormat {
    pub name: &'static str,
    pub sign: &'static str,
    pub open: &'static str,
    pub close: &'static str,
    /// What the model writes between each marker and the reasoning.
    pub padding: &'static str,
    /// What it writes between the closing marker and the answer.
    pub gap: &'static str,
}

/// A name with what stands around it. Past this, the text was not a call.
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

const NONE: Around = ["", ""];

const fn named(before: &'static str, after: &'static str, suffix: NameSuffix) -> Body {
    Body::Named { name: [before, after], suffix }
}

pub(crate) const HERMES: ToolFormat = ToolFormat {
    name: "hermes",
    signs: &["<tool_call>"],
    section: ["<tool_call>\n", "\n</tool_call>"],
    grouped: false,
    call: NONE,
    body: Body::Object { key: "arguments" },
};

pub(crate) const TOOL_FORMATS: &[ToolFormat] = &[
    ToolFormat {
        name: harmony::NAME,
        signs: &["<|channel|>", "<|call|>"],
        section: NONE,
        grouped: false,
        call: ["<|channel|>commentary to=functions.", ""],
        body: named("", " <|constrain|>json<|message|>", NameSuffix::Nothing),
    },
    ToolFormat {
        name: "gemma4",
        signs: &["<|tool_call>call:"],
        section: NONE,
        grouped: true,
        call: ["<|tool_call>", "<tool_call|>"],
        body: named("call:", "", NameSuffix::Nothing),
    },
    ToolFormat {
        name: "kimi",
        signs: &["<|tool_calls_section_begin|>"],
        section: ["<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"],
        grouped: true,
        call: ["<|tool_call_begin|>", "<|tool_call_end|>"],
        body: named("functions.", "<|tool_call_argument_begin|>", NameSuffix::Index),
    },
    ToolFormat {
        name: "deepseek-v3.2",
        signs: &["｜DSML｜", "function_calls>"],
        section: ["<｜DSML｜function_calls>\n", "</｜DSML｜function_calls>"],
        grouped: true,
        call: ["<｜DSML｜invoke name=\"", "</｜DSML｜invoke>\n"],
        body: Body::Tagged(Tags {
            after_name: "\">\n",
            key: ["<｜DSML｜parameter name=\"", "\""],
            value: [">", "</｜DSML｜parameter>\n"],
            typed: true,
        }),
    },
    ToolFormat {
        name: "deepseek-v3",
        signs: &["<｜tool▁calls▁begin｜>", "```json"],
        section: ["<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"],
        grouped: true,
        call: ["\n<｜tool▁call▁begin｜>", "\n```<｜tool▁call▁end｜>"],
        body: named("function<｜tool▁sep｜>", "\n```json\n", NameSuffix::Nothing),
    },
    ToolFormat {
        name: "deepseek-v3.1",
        signs: &["<｜tool▁calls▁begin｜>"],
        section: ["<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"],
        grouped: true,
        call: ["<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"],
        body: named("", "<｜tool▁sep｜>", NameSuffix::Nothing),
    },
    ToolFormat {
        name: "minimax",
        signs: &["<minimax:tool_call>"],
        section: ["<minimax:tool_call>\n", "</minimax:tool_call>"],
        grouped: true,
        call: ["<invoke name=\"", "</invoke>\n"],
        body: Body::Tagged(Tags {
            after_name: "\">\n",
            key: ["<parameter name=\"", "\">"],
            value: ["", "</parameter>\n"],
            typed: false,
        }),
    },
    ToolFormat {
        name: "glm",
        signs: &["<tool_call>", "<arg_key>"],
        section: NONE,
        grouped: false,
        call: ["<tool_call>", "</tool_call>"],
        body: Body::Tagged(Tags {
            after_name: "\n",
            key: ["<arg_key>", "</arg_key>\n"],
            value: ["<arg_value>", "</arg_value>\n"],
            typed: false,
        }),
    },
    ToolFormat {
        name: "qwen-xml",
        signs: &["<tool_call>", "<function=", "<parameter="],
        call: ["<function=", "</function>"],
        body: Body::Tagged(Tags {
            after_name: ">\n",
            key: ["<parameter=", ">"],
            value: ["\n", "\n</parameter>\n"],
            typed: false,
        }),
        ..HERMES
    },
    ToolFormat {
        name: "hermes-list",
        signs: &["<tool_call>["],
        section: ["<tool_call>", "</tool_call>"],
        grouped: true,
        ..HERMES
    },
    HERMES,
    ToolFormat {
        name: "granite",
        signs: &["<|start_of_role|>", "tools"],
        section: ["<|tool_call|>", ""],
        grouped: true,
        ..HERMES
    },
    ToolFormat {
        name: "mistral",
        signs: &["[TOOL_CALLS]", "[ARGS]"],
        section: NONE,
        grouped: true,
        call: ["[TOOL_CALLS]", ""],
        body: named("", "[ARGS]", NameSuffix::Id),
    },
    ToolFormat {
        name: "mistral-list",
        signs: &["[TOOL_CALLS]"],
        section: ["[TOOL_CALLS]", ""],
        grouped: true,
        ..HERMES
    },
    ToolFormat {
        name: "llama",
        signs: &["ipython", "\"parameters\""],
        section: NONE,
        body: Body::Object { key: "parameters" },
        ..HERMES
    },
];

pub(crate) const REASONING_FORMATS: &[ReasoningFormat] = &[
    ReasoningFormat {
        name: harmony::NAME,
        sign: "<|channel|>analysis",
        open: "<|channel|>analysis<|message|>",
        close: "<|end|>",
        gap: harmony::START,
        padding: "",
    },
    ReasoningFormat {
        name: "gemma4",
        sign: "<|channel>thought",
        open: "<|channel>thought",
        close: "<channel|>",
        gap: "",
        padding: "\n",
    },
    ReasoningFormat {
        name: "mistral",
        sign: "[/THINK]",
        open: "[THINK]",
        close: "[/THINK]",
        padding: "",
        gap: "",
    },
    ReasoningFormat {
        name: "think",
        sign: "think>",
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

    /// Whether nothing marks a call but that the whole answer is one.
    pub fn is_bare(&self) -> bool {
        self.section == NONE && self.call == NONE
    }

    pub fn has_gemma_strings(&self) -> bool {
        self.name == "gemma4"
    }

    /// Another spelling of the section's opening, or none. Granite 3.1 writes this one, though
    /// its template asks for the other.
    pub fn other_opening(&self) -> &'static str {
        if self.name == "granite" { "<tool_call>" } else { "" }
    }

    /// Every marker that a call can have.
    pub fn markers(&self) -> Vec<&'static str> {
        let mut markers = [&self.section[..], &self.call, &[self.other_opening()]].concat();
        match &self.body {
            Body::Object { .. } => {}
            Body::Named { name, suffix } => {
                markers.extend(name);
                markers.extend(matches!(suffix, NameSuffix::Id).then_some(CALL_ID));
            }
            Body::Tagged(tags) => markers.extend([tags.key, tags.value].concat()),
        }
        markers.extend(self.has_gemma_strings().then_some(GEMMA_QUOTE));
        markers.extend(self.is_harmony().then_some(harmony::START));
        markers
    }

    /// All of a first call that stands before its arguments, as a grammar has it.
    pub fn opening(&self, name: &str) -> String {
        let head = match &self.body {
            Body::Object { key } => {
                let list = if self.grouped { "[" } else { "" };
                format!("{list}{{\"name\": \"{name}\", \"{key}\": ")
            }
            Body::Named { name: [before, after], suffix } => {
                let index = if matches!(suffix, NameSuffix::Index) { ":0" } else { "" };
                format!("{before}{name}{index}{after}")
            }
            Body::Tagged(_) => name.to_owned(),
        };
        [self.section[0], self.call[0].trim_start(), &head].concat()
    }

    /// Calls as the model would write them, from each one's name and arguments, which are an
    /// object or its JSON text. The format's own text passes through `own`.
    pub fn write(&self, calls: &[(&str, &Value)], own: &dyn Fn(&str) -> String) -> String {
        let text = |value: &Value| value.as_str().map_or_else(|| dumps(value), str::to_owned);
        let [open, close] = [self.call[0].trim_start(), self.call[1]].map(own);
        let write = |&(name, arguments): &(&str, &Value)| match &self.body {
            Body::Named { name: [before, after], .. } => {
                [&open, &own(before), name, &own(after), &text(arguments), &close].concat()
            }
            Body::Object { key } => {
                format!("{{\"name\": \"{name}\", \"{key}\": {}}}", text(arguments))
            }
            Body::Tagged(tags) => {
                let mut call = [&open, name, tags.after_name].concat();
                for (key, value) in arguments.as_object().into_iter().flatten() {
                    call.extend([&own(tags.key[0]), key.as_str(), &own(tags.key[1])]);
                    call.extend(tags.typed.then(|| format!(" string=\"{}\"", value.is_string())));
                    call.extend([own(tags.value[0]), text(value), own(tags.value[1])]);
                }
                call + &close
            }
        };
        let calls = calls.iter().map(write);
        let section = |calls: String| own(self.section[0]) + &calls + &own(self.section[1]);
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
