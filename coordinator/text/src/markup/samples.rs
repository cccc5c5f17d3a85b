//! One call in each format, as its family writes it, for the tests and the fuzzer.

pub(crate) const CALLS: [(&str, &str); 15] = [
    (
        "hermes",
        "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"id\": \"00731\", \"n\": 2}}\n</tool_call>",
    ),
    (
        "hermes-list",
        r#"<tool_call>[{"name": "f", "arguments": {"id": "00731", "n": 2}}]</tool_call>"#,
    ),
    ("granite", r#"<|tool_call|>[{"name": "f", "arguments": {"id": "00731", "n": 2}}]"#),
    ("llama", r#"{"name": "f", "parameters": {"id": "00731", "n": 2}}"#),
    ("mistral-list", r#"[TOOL_CALLS][{"name": "f", "arguments": {"id": "00731", "n": 2}}]"#),
    ("mistral", r#"[TOOL_CALLS]f[CALL_ID]a1B2c3D4e[ARGS]{"id": "00731", "n": 2}"#),
    ("gemma4", r#"<|tool_call>call:f{id:<|"|>00731<|"|>,n:2}<tool_call|>"#),
    (
        "harmony",
        r#"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"id": "00731", "n": 2}"#,
    ),
    (
        "kimi",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>\
         {\"id\": \"00731\", \"n\": 2}<|tool_call_end|><|tool_calls_section_end|>",
    ),
    (
        "deepseek-v3",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n\
         {\"id\": \"00731\", \"n\": 2}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "deepseek-v3.1",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{\"id\": \"00731\", \"n\": 2}\
         <｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "deepseek-v3.2",
        "<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"f\">\n\
         <｜DSML｜parameter name=\"id\" string=\"true\">00731</｜DSML｜parameter>\n\
         <｜DSML｜parameter name=\"n\" string=\"false\">2</｜DSML｜parameter>\n\
         </｜DSML｜invoke>\n</｜DSML｜function_calls>",
    ),
    (
        "minimax",
        "<minimax:tool_call>\n<invoke name=\"f\">\n<parameter name=\"id\">00731</parameter>\n\
         <parameter name=\"n\">2</parameter>\n</invoke>\n</minimax:tool_call>",
    ),
    (
        "glm",
        "<tool_call>f<arg_key>id</arg_key><arg_value>00731</arg_value>\
         <arg_key>n</arg_key><arg_value>2</arg_value></tool_call>",
    ),
    (
        "qwen-xml",
        "<tool_call>\n<function=f>\n<parameter=id>\n00731\n</parameter>\n\
         <parameter=n>\n2\n</parameter>\n</function>\n</tool_call>",
    ),
];
