//! Everything that decides a cause, and the cause that it makes.

use siphasher::sip::SipHasher13;

use super::mask::{Field, Masker};
use super::nature;
use super::template::{GAP, MAX_TEMPLATE_BYTES};
use super::trace::Frame;
use crate::model::{Cause, Nature, clip};

const MAX_TITLE_CHARS: usize = 200;
const MAX_NAME_BYTES: usize = 120;

/// Parsers whose messages only say how this one input was wrong. Given the caller, the fix is the same.
#[rustfmt::skip]
const PARSER_CLASSES: [&str; 7] = [
    "NumberFormatException", "DateTimeParseException", "URISyntaxException", "SAXParseException", "XMLSyntaxError",
    "ScannerError", "ScannerException",
];

/// How parsers begin when JSON ends early, depending on where.
#[rustfmt::skip]
const CUT_SHORT: [&str; 9] = [
    "Unterminated ", "Expected … or … after", "Unexpected end", "End of input", "Expected … after",
    "Expected double-quoted", "Expected property name", "Expecting … delimiter", "Expecting property name",
];

/// `cause` reads nothing else, which is why a cache keyed by it cannot change a result.
#[derive(Clone, Copy)]
pub struct Signature<'a> {
    pub class: &'a str,
    /// For `cause`, the message's template.
    pub text: &'a str,
    pub frame: Option<Frame<'a>>,
    /// From the class of an exception in the chain.
    pub declared: Option<Nature>,
    /// From the user's rules.
    pub title: Option<&'a str>,
    pub nature: Option<Nature>,
}

impl Signature<'_> {
    pub fn write_key(&self, key: &mut Vec<u8>) {
        let code = |nature: Option<Nature>| nature.map_or(0, |nature| nature as u8 + 1);
        let (function, file) = self.frame.map_or(("", ""), |frame| (frame.function, frame.file));
        key.clear();
        key.extend([code(self.declared), code(self.nature), self.frame.is_some().into(), self.title.is_some().into()]);
        for part in [self.class, self.text, function, file, self.title.unwrap_or_default()] {
            key.extend_from_slice(part.as_bytes());
            // No UTF-8 text has this byte.
            key.push(0xff);
        }
    }

    pub fn cause(&self, masker: &Masker) -> Cause {
        let template = self.summary().unwrap_or(self.text);
        let nature = self.nature.or(self.declared).unwrap_or_else(|| nature::infer(self.class, template));
        if let Some(title) = self.title {
            return Cause {
                id: id(&["rule", title]).into(),
                title: shortened(title),
                nature,
                class: None,
                function: None,
            };
        }
        let masked = |text: &str| masker.mask(text, Field::Error, usize::MAX).replace(char::is_control, " ");
        let short = |name: String| clip(&name, MAX_NAME_BYTES).to_owned();
        let class = short(masked(self.class));
        // Masked whole, since a part of a secret no longer looks like one.
        let (function, file) = self.frame.map(|frame| (masked(frame.function), masked(frame.file))).unwrap_or_default();
        let frame = Frame { function: &function, file: &file };
        let name = short(frame.name());
        let place = short(frame.place());
        // Every Node error is an Error, whether or not its source says so.
        let telling_class = if class == "Error" { "" } else { &class };
        let (words, message) = distinct_clauses(template);
        let id = id(&[telling_class, &name, &place, self.declared.map_or("", Nature::as_str), &words]);
        let title = match (telling_class, message.as_str()) {
            ("", "") if class.is_empty() && template.is_empty() => "No error recorded".into(),
            ("", "") if class.is_empty() => "An error that is only a value".into(),
            (_, "") => class.clone(),
            ("", _) => shortened(&message),
            _ => shortened(&format!("{class}: {message}")),
        };
        let function = [name, place].into_iter().find(|name| !name.is_empty());
        let title = function.iter().fold(title, |title, function| format!("{title} in {function}"));
        Cause { id: id.into(), title, nature, class: Some(class).filter(|class| !class.is_empty()), function }
    }

    /// Stands for a message whose wording depends on where the input went wrong.
    fn summary(&self) -> Option<&'static str> {
        let is_json = self.class.starts_with("Json") || self.class.starts_with("JSON") || self.text.contains("JSON");
        match self.class {
            "UnicodeDecodeError" => Some("cannot decode the bytes as text"),
            "UnicodeEncodeError" => Some("cannot encode a character"),
            _ if is_json && CUT_SHORT.iter().any(|start| self.text.starts_with(start)) => {
                Some("the JSON is cut short or broken")
            }
            _ if self.frame.is_none() => None,
            class => PARSER_CLASSES.contains(&class).then_some("malformed input"),
        }
    }
}

/// The words and the readable text of the clauses, without repeats: three faulty lines of an order are
/// the cause that one is. Gaps and punctuation are no words, since an empty or odd value changes them.
fn distinct_clauses(template: &str) -> (String, String) {
    let is_json = template.contains('{') && template.contains(':');
    let is_cut = template.len() >= MAX_TEMPLATE_BYTES;
    let template = template.replace("{…}", GAP);
    let mut clauses: Vec<_> = template.split_inclusive([',', ';', '\n', '{', '}']).collect();
    if is_cut && clauses.len() > 1 {
        clauses.pop();
    }
    let mut seen = Vec::new();
    let mut text = String::new();
    for clause in clauses {
        let words = words(clause);
        if !words.is_empty() && !seen.contains(&words) {
            seen.push(words);
            text.extend([clause, " "]);
        }
    }
    let text = text.replace(|c| c == '{' || c == '}' || is_json && (c == '[' || c == ']'), " ");
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
    (seen.concat(), text.trim_end_matches([',', ';', ' ']).into())
}

fn words(clause: &str) -> String {
    let mut words = String::new();
    for (gaps, part) in clause.split(GAP).enumerate() {
        for (place, word) in part.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).enumerate() {
            // "1 error" and "2 errors" are the same words.
            let is_counted = gaps > 0 && place < 2;
            words.extend([word.strip_suffix('s').filter(|_| is_counted).unwrap_or(word), " "]);
        }
    }
    words
}

fn id(parts: &[&str]) -> String {
    format!("{:012x}", SipHasher13::new().hash(parts.join("\n").as_bytes()) >> 16)
}

fn shortened(title: &str) -> String {
    let title = title.replace(char::is_control, " ");
    match title.char_indices().nth(MAX_TITLE_CHARS) {
        Some((end, _)) => format!("{}{GAP}", title[..end].trim_end()),
        None => title,
    }
}
