//! Lists the names of a payload's fields, so that the user can see what there is to keep. It never returns a value.

use serde_json::Value;

/// Larger payloads are not read. Parsing one takes several times its size in memory.
const MAX_PAYLOAD_BYTES: usize = 256 << 10;
/// More names, or deeper ones, would not fit on the page.
const MAX_NAMES: usize = 40;
const MAX_DEPTH: usize = 3;
const MAX_KEY_BYTES: usize = 40;

/// The lookups, such as `customer.id`, of the values in a JSON object. Those nearest to the top come first.
pub(super) fn field_names(payload: &[u8]) -> Vec<String> {
    if payload.len() > MAX_PAYLOAD_BYTES {
        return Vec::new();
    }
    let Ok(Value::Object(top)) = serde_json::from_slice(payload) else { return Vec::new() };
    let mut names = Vec::new();
    let mut objects = vec![(String::new(), top)];
    for _ in 0..MAX_DEPTH {
        for (prefix, object) in std::mem::take(&mut objects) {
            for (key, value) in object.into_iter().filter(|(key, _)| is_field_name(key)) {
                match value {
                    Value::Object(inner) => objects.push((format!("{prefix}{key}."), inner)),
                    Value::Array(_) | Value::Null => {}
                    _ => names.push(format!("{prefix}{key}")),
                }
            }
        }
    }
    names.truncate(MAX_NAMES);
    names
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
        assert_eq!(field_names(payload), ["to", "order.id"]);
        assert!(field_names(b"[1]").is_empty() && field_names(b"\xff").is_empty());
    }
}
