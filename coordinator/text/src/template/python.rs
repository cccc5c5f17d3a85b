//! Python's behaviour for text and numbers, where minijinja differs or has none.

use minijinja::value::{Kwargs, Tuple, ValueKind, from_args};
use minijinja::{Error, ErrorKind, State, Value};

use super::json;
use crate::json::dumps::python_float;

/// Converts a value as Python's `str` does.
pub(super) fn string(state: &State, value: &Value) -> Result<Value, Error> {
    match value.kind() {
        ValueKind::Number if !value.is_integer() => {
            Ok(python_float(value.clone().try_into()?).into())
        }
        ValueKind::Seq | ValueKind::Map if !value.is_tuple() => {
            json::repr(state, value).map(Value::from)
        }
        _ => minijinja::filters::string(state, value),
    }
}

/// The `~` operator.
pub(super) fn concat(state: &State, left: &Value, right: &Value) -> Result<String, Error> {
    let left = string(state, left)?;
    let right = string(state, right)?;
    Ok([&left, &right].map(|part| part.as_str().unwrap_or_default()).concat())
}

/// The `%` operator: a string's formatting, or a remainder with the sign of the divisor.
pub(super) fn percent(state: &mut State, left: &Value, right: &Value) -> Result<Value, Error> {
    if left.kind() == ValueKind::String {
        let mut arguments = vec![left.clone()];
        if right.is_tuple() {
            arguments.extend(right.try_iter()?)
        } else {
            arguments.push(right.clone())
        }
        return state.apply_filter("format", &arguments);
    }
    let remainder = if left.is_integer() && right.is_integer() {
        let divisor = i128::try_from(right.clone())?;
        let remainder = i128::try_from(left.clone())?.checked_rem_euclid(divisor);
        remainder
            .map(|rest| Value::from(if divisor < 0 && rest > 0 { rest + divisor } else { rest }))
    } else {
        let divisor = f64::try_from(right.clone())?;
        let rest = f64::try_from(left.clone())?.rem_euclid(divisor);
        (divisor != 0.0)
            .then(|| Value::from(if divisor < 0.0 && rest > 0.0 { rest + divisor } else { rest }))
    };
    remainder.ok_or_else(|| Error::new(ErrorKind::InvalidOperation, "the divisor of % is zero"))
}

/// Python's methods, beyond those that minijinja's `pycompat` has.
pub(super) fn method(
    state: &mut State,
    value: &Value,
    name: &str,
    arguments: &[Value],
) -> Result<Value, Error> {
    match (value.as_str(), name) {
        (Some(text), "partition" | "rpartition") => {
            let (separator,): (&str,) = from_args(arguments)?;
            let (halves, unsplit) = match name {
                "partition" => (text.split_once(separator), [text, "", ""]),
                _ => (text.rsplit_once(separator), ["", "", text]),
            };
            let parts = halves.map_or(unsplit, |(before, after)| [before, separator, after]);
            Ok(Value::from(Tuple::from(parts.map(Value::from))))
        }
        (Some(text), "rsplit") => {
            let (separator, limit, named): (Option<&str>, Option<i64>, Kwargs) =
                from_args(arguments)?;
            let separator = separator.or(named.get("sep")?);
            let limit =
                limit.or(named.get("maxsplit")?).and_then(|limit| usize::try_from(limit).ok());
            let parts = rsplit(text, separator, limit.unwrap_or(usize::MAX));
            state.consume_fuel(parts.len() as u64)?;
            Ok(parts.into_iter().rev().map(Value::from).collect::<Vec<_>>().into())
        }
        (Some(text), "removeprefix") => {
            let (prefix,): (&str,) = from_args(arguments)?;
            Ok(text.strip_prefix(prefix).unwrap_or(text).into())
        }
        (Some(text), "removesuffix") => {
            let (suffix,): (&str,) = from_args(arguments)?;
            Ok(text.strip_suffix(suffix).unwrap_or(text).into())
        }
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, name, arguments),
    }
}

/// Splits as `str.rsplit` does, but gives the last part first.
fn rsplit<'a>(text: &'a str, separator: Option<&str>, limit: usize) -> Vec<&'a str> {
    if let Some(separator) = separator {
        return text.rsplitn(limit.saturating_add(1), separator).collect();
    }
    let mut parts = Vec::new();
    let mut rest = text.trim_end();
    while parts.len() < limit
        && let Some((before, word)) = rest.rsplit_once(char::is_whitespace)
    {
        parts.push(word);
        rest = before.trim_end();
    }
    parts.extend(Some(rest).filter(|rest| !rest.is_empty()));
    parts
}
