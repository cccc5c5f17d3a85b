//! Chat requests on real text, whose decode is timed by the replies' own `timings`.
//!
//! They are sent with `curl` from beside the node, since a client cannot reach into a namespace.

use anyhow::{Context, Result};
use covey_integration::{Node, stdout_of};
use serde_json::{Value, json};

const FILE: &str = r#"def parse_line(line):
    """Split a line of the ledger into its date, payee and amount."""
    date, rest = line.strip().split(" ", 1)
    payee, amount = rest.rsplit(" ", 1)
    return {"date": date, "payee": payee, "amount": float(amount)}


def monthly_totals(entries):
    totals = {}
    for entry in entries:
        month = entry["date"][:7]
        totals[month] = totals.get(month, 0.0) + entry["amount"]
    return totals


def largest_payees(entries, count=5):
    spent = {}
    for entry in entries:
        spent[entry["payee"]] = spent.get(entry["payee"], 0.0) + entry["amount"]
    ranked = sorted(spent.items(), key=lambda pair: pair[1], reverse=True)
    return ranked[:count]


def report(path):
    with open(path, encoding="utf-8") as ledger:
        entries = [parse_line(line) for line in ledger if line.strip()]
    for month, total in sorted(monthly_totals(entries).items()):
        print(f"{month}: {total:10.2f}")
    for payee, total in largest_payees(entries):
        print(f"{payee:<24} {total:10.2f}")
"#;

/// Some chat requests, whose tokens and times are summed.
pub struct Task {
    pub name: &'static str,
    prompts: Vec<String>,
    max_tokens: u32,
    temperature: f64,
}

impl Task {
    pub fn of_file(name: &'static str, order: &str) -> Self {
        let prompts = vec![format!("```python\n{FILE}```\n\n{order}")];
        Self { name, prompts, max_tokens: 300, temperature: 0.0 }
    }

    pub fn fresh(name: &'static str, prompts: &[&str], max_tokens: u32, temperature: f64) -> Self {
        Self {
            name,
            prompts: prompts.iter().map(ToString::to_string).collect(),
            max_tokens,
            temperature,
        }
    }

    /// Two greedy questions in prose, and two requests for new code.
    pub fn chat_and_code(max_tokens: u32) -> [Self; 2] {
        let chat = ["Why is the sky blue?", "Give me three tips for a job interview."];
        let code = [
            "Write a Python function that merges two sorted lists.",
            "Write a C function that reverses a string in place.",
        ];
        [
            Self::fresh("chat", &chat, max_tokens, 0.0),
            Self::fresh("new code", &code, max_tokens, 0.0),
        ]
    }

    /// Runs the requests, and returns the tokens per second and the text.
    pub fn run(&self, node: &Node) -> Result<(f64, String)> {
        let mut tokens = 0.0;
        let mut ms = 0.0;
        let mut text = String::new();
        for prompt in &self.prompts {
            let request = json!({
                "model": "m", "messages": [{"role": "user", "content": prompt}], "seed": 7,
                "max_tokens": self.max_tokens, "temperature": self.temperature,
                "top_k": 0, "top_p": 1, "min_p": 0,
            });
            let url = format!("{}/v1/chat/completions", node.api().url());
            let mut curl = node.beside("curl");
            curl.args(["-sS", "--noproxy", "*", &url, "--json", &request.to_string()]);
            let reply: Value = serde_json::from_str(&stdout_of(&mut curl)?)?;
            let timing = |name| reply["timings"][name].as_f64().with_context(|| reply.to_string());
            tokens = tokens + timing("predicted_n")? - 1.0;
            ms += timing("predicted_ms")?;
            text += reply["choices"][0]["message"]["content"].as_str().unwrap_or_default();
        }
        Ok((1e3 * tokens / ms, text))
    }
}
