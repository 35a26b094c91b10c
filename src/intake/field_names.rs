//! Lists the names of a payload's fields, so that the user can see what there is to keep. It never returns a value.

use serde_json::Value;

/// Larger payloads are not read. Parsing one takes several times its size in memory.
const MAX_PAYLOAD_BYTES: usize = 256 << 10;
/// More names would not fit on the page.
const MAX_NAMES: usize = 40;
/// This reaches the fields of an Active Job's first argument, such as `args.0.arguments.0.order`.
const MAX_DEPTH: usize = 5;
/// A list may be a job's arguments, so its first items are named by position. More would fill the page with the
/// same fields of each item.
const MAX_LIST_ITEMS: usize = 3;
const MAX_KEY_BYTES: usize = 40;

/// The lookups, such as `customer.id`, of the values in a JSON payload. Those nearest to the top come first.
pub(super) fn field_names(payload: &[u8]) -> Vec<String> {
    if payload.len() > MAX_PAYLOAD_BYTES {
        return Vec::new();
    }
    let Ok(top) = serde_json::from_slice(payload) else { return Vec::new() };
    let mut names = Vec::new();
    let mut containers = vec![(String::new(), top)];
    for _ in 0..MAX_DEPTH {
        for (prefix, container) in std::mem::take(&mut containers) {
            for (key, value) in members(container) {
                match value {
                    Value::Object(_) | Value::Array(_) => containers.push((format!("{prefix}{key}."), value)),
                    Value::Null => {}
                    _ => names.push(format!("{prefix}{key}")),
                }
            }
        }
    }
    names.truncate(MAX_NAMES);
    names
}

/// The members of an object or a list that are worth naming, each with its key or position.
fn members(container: Value) -> Vec<(String, Value)> {
    match container {
        Value::Object(fields) => fields.into_iter().filter(|(key, _)| is_field_name(key)).collect(),
        Value::Array(items) => {
            items.into_iter().take(MAX_LIST_ITEMS).enumerate().map(|(index, item)| (index.to_string(), item)).collect()
        }
        _ => Vec::new(),
    }
}

/// Whether a key looks as if a programmer wrote it. The keys of a map can be data, such as addresses or ids.
fn is_field_name(key: &str) -> bool {
    let is_plain = key.chars().all(|letter| letter.is_alphanumeric() || matches!(letter, '_' | '-'));
    let digits = key.chars().filter(|letter| letter.is_numeric()).count();
    is_plain && digits <= 3 && key.len() <= MAX_KEY_BYTES && key.contains(char::is_alphabetic)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_keys_that_are_names_are_listed() {
        let payload =
            br#"{"order": {"id": 7, "lines": [1]}, "seen": {"ann@example.com": 1, "4111111111": 2}, "to": "x"}"#;
        assert_eq!(field_names(payload), ["to", "order.id", "order.lines.0"]);
        assert!(field_names(b"1").is_empty() && field_names(b"\xff").is_empty());
    }

    #[test]
    fn the_arguments_of_a_job_are_listed_by_position() {
        assert_eq!(field_names(br#"{"args": [7, {"order": 1}, "x", "y"]}"#), ["args.0", "args.2", "args.1.order"]);
        assert_eq!(field_names(br#"{"args": [{"arguments": [{"order": 1}]}]}"#), ["args.0.arguments.0.order"]);
    }
}
