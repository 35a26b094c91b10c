//! Masks the payload of one dead letter, for an admin who asks to see it. The result is shown, and never stored.
//!
//! The masking of errors hides a whole payload wherever it meets one. So JSON is taken apart here, and only its plain
//! values are masked, each beside its name.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

use super::Intake;
use crate::causes::Classifier;
use crate::model::{clip, printable_lines};

/// The largest payload that is masked. A larger one would take long, and nobody reads it on a page.
const MAX_READ_BYTES: usize = 1 << 20;
/// The most text that is shown. More would make the page slow.
const MAX_SHOWN_BYTES: usize = 128 << 10;
/// How many levels of JSON are shown. Each level is parsed once more, and takes room on the stack.
const MAX_DEPTH: usize = 16;
/// How many lines of plain values are masked together. Masking needs neighbours to recognise a pair such as
/// `"name": "password", "value": …`, and it shortens a long text.
const LINES_AT_ONCE: usize = 50;
/// Names that in an error introduce a copy of the payload. In a payload, what they hold is what the admin came to see.
const PAYLOAD_NAMES: [&str; 3] = ["payload", "args", "kwargs"];
const HIDDEN: &str = "<data>";

impl Intake {
    /// The payload as masked text. JSON is indented, with the members of each object in the order of their names.
    pub fn masked_payload(&self, payload: &[u8]) -> String {
        let size = payload.len();
        let masked = match str::from_utf8(payload) {
            _ if size > MAX_READ_BYTES => return format!("({size} bytes, which is too large to show)"),
            Ok(text) if !text.contains('\0') => self.masked_text(text),
            // Personal data cannot be recognised in an unknown encoding.
            _ => return format!("({size} bytes that are not text)"),
        };
        let shown = printable_lines(clip(&masked, MAX_SHOWN_BYTES));
        if masked.len() > MAX_SHOWN_BYTES { format!("{shown}\n…") } else { shown.into() }
    }

    fn masked_text(&self, text: &str) -> String {
        let Ok(json) = serde_json::from_str::<&RawValue>(text) else { return self.classifier.mask_stack(text) };
        let mut writer = JsonMasker { classifier: &self.classifier, masked: Vec::new(), unmasked: Vec::new() };
        writer.write(None, json, 0, "");
        writer.flush();
        writer.masked.join("\n")
    }
}

/// Writes JSON as indented lines, and masks them.
struct JsonMasker<'a> {
    classifier: &'a Classifier,
    masked: Vec<String>,
    /// The latest lines, which wait to be masked together.
    unmasked: Vec<String>,
}

impl JsonMasker<'_> {
    /// Writes one value. `name` is its name in an object, and `comma` is what follows it.
    fn write(&mut self, name: Option<&str>, value: &RawValue, depth: usize, comma: &str) {
        let indent = "  ".repeat(depth);
        let label = name.map(|name| format!("{}: ", serde_json::Value::from(name))).unwrap_or_default();
        let Some((brackets, children)) = children_of(value) else {
            return self.push(format!("{indent}{label}{value}{comma}"));
        };
        // The name of an object may be personal data itself, such as an address that is used as a key.
        let shown_label = self.classifier.mask(&label).into_owned();
        self.flush();
        if depth == MAX_DEPTH || name.is_some_and(|name| self.is_private(name)) {
            return self.masked.push(format!("{indent}{shown_label}{HIDDEN}{comma}"));
        }
        self.masked.push(format!("{indent}{shown_label}{}", &brackets[..1]));
        for (index, (name, child)) in children.iter().enumerate() {
            self.write(name.as_deref(), child, depth + 1, if index + 1 < children.len() { "," } else { "" });
        }
        self.flush();
        self.masked.push(format!("{indent}{}{comma}", &brackets[1..]));
    }

    /// Whether the name marks whatever it holds as personal or secret, as `address` and `credentials` do.
    fn is_private(&self, name: &str) -> bool {
        let example = "\"Jqz Vxk\"";
        let masked = self.classifier.mask_stack(&format!("{}: {example}", serde_json::Value::from(name)));
        !masked.ends_with(example) && !PAYLOAD_NAMES.iter().any(|it| name.to_lowercase().ends_with(it))
    }

    fn push(&mut self, line: String) {
        if self.unmasked.len() == LINES_AT_ONCE {
            self.flush();
        }
        self.unmasked.push(line);
    }

    fn flush(&mut self) {
        if !self.unmasked.is_empty() {
            self.masked.push(self.classifier.mask_stack(&self.unmasked.join("\n")));
            self.unmasked.clear();
        }
    }
}

/// A value inside an object or a list. Only one in an object has a name.
type JsonChild<'a> = (Option<String>, &'a RawValue);

/// The two brackets and the children of an object or a list. Returns `None` for a plain value.
fn children_of(value: &RawValue) -> Option<(&'static str, Vec<JsonChild<'_>>)> {
    if let Ok(members) = serde_json::from_str::<BTreeMap<String, &RawValue>>(value.get()) {
        return Some(("{}", members.into_iter().map(|(name, child)| (Some(name), child)).collect()));
    }
    let items: Vec<&RawValue> = serde_json::from_str(value.get()).ok()?;
    Some(("[]", items.into_iter().map(|child| (None, child)).collect()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn masked(payload: &[u8]) -> String {
        Intake::new(Classifier::new(&Default::default()).unwrap()).masked_payload(payload)
    }

    #[test]
    fn personal_data_is_hidden_at_any_depth_and_the_rest_stays() {
        let payload = json!({"payload": {
            "order": "ORD-1150",
            "total": 12900,
            "customer": {"email": "ann@example.com", "name": "Ann Lee", "phone": 4155550151_u64},
            "address": {"line1": "12 Elm Street"},
            "credentials": ["hunter2"],
            "settings": [{"name": "password", "value": "opensesame"}],
            "cc": {"bob@example.com": {"notify": true}},
            "note": "{\"password\":\"swordfish\"}",
        }});
        let shown = masked(payload.to_string().as_bytes());
        for private in ["ann@", "Ann Lee", "4155550151", "Elm", "hunter2", "opensesame", "bob@", "swordfish"] {
            assert!(!shown.contains(private), "{private} in {shown}");
        }
        for kept in ["\n    \"order\": \"ORD-1150\",\n", "\"total\": 12900", "\"notify\": true"] {
            assert!(shown.contains(kept), "no {kept} in {shown}");
        }
    }

    #[test]
    fn what_is_not_json_is_masked_as_text_or_not_shown() {
        assert_eq!(masked(b"to=ann@example.com\x07"), format!("to=<email>{}", printable_lines("\x07")));
        assert_eq!(masked(b"\x00\x03ann@example.com"), "(17 bytes that are not text)");
        assert!(masked(&[b"[".repeat(100), b"]".repeat(100)].concat()).contains(HIDDEN));
    }
}
