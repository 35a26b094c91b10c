//! Makes a cause, with its id, title and nature, from the parts of an error that decide it.
//!
//! This is the last step of classifying. The id is a hash of the root exception's class, the application's frame and
//! the words of the message's template.

use siphasher::sip::SipHasher13;

use super::mask::{Masker, TextKind};
use super::nature::{self, Judgement};
use super::template::{GAP, MAX_TEMPLATE_BYTES, PHRASES};
use super::trace::StackFrame;
use crate::model::{Cause, NO_ERROR_TITLE, Nature, NatureBasis, clip};

/// The length at which a title is cut. It still fits in a Slack message and a table's row.
const MAX_TITLE_CHARS: usize = 200;
/// The length at which a class, a function or a file's name is cut.
const MAX_NAME_BYTES: usize = 120;

/// Everything that decides a cause. `cause` reads nothing else, so a cache with this key cannot change a result.
#[derive(Clone, Copy)]
pub struct CauseSignature<'a> {
    /// The class of the root exception.
    pub class: &'a str,
    /// The root's message. When `cause` is called, this is the message's template.
    pub text: &'a str,
    pub frame: Option<StackFrame<'a>>,
    /// The nature that a class in the chain declares, such as `RetryableError`.
    pub declared: Option<Nature>,
    /// The title from the user's rules.
    pub title: Option<&'a str>,
    /// The nature from the user's rules.
    pub nature: Option<Nature>,
}

impl CauseSignature<'_> {
    /// Replaces the contents of `key` with bytes that differ for any two different signatures.
    pub fn write_key(&self, key: &mut Vec<u8>) {
        let code = |nature: Option<Nature>| nature.map_or(0, |nature| nature as u8 + 1);
        let (function, file) = self.frame.map_or(("", ""), |frame| (frame.function, frame.file));
        let naming = self.frame.map_or(0, |frame| frame.naming as u8 + 1);
        key.clear();
        key.extend([code(self.declared), code(self.nature), naming, self.title.is_some().into()]);
        for part in [self.class, self.text, function, file, self.title.unwrap_or_default()] {
            key.extend_from_slice(part.as_bytes());
            // No UTF-8 text has this byte.
            key.push(0xff);
        }
    }

    pub fn cause(&self, masker: &Masker) -> Cause {
        let template = self.summary().unwrap_or(self.text);
        let Judgement { nature, basis: nature_basis } = match self.nature {
            Some(nature) => Judgement { nature, basis: Some(NatureBasis::Rule) },
            None => nature::judge(self.class, template, self.declared),
        };
        if let Some(title) = self.title {
            return Cause {
                id: id(&["rule", title]).into(),
                title: shortened(title),
                nature,
                nature_basis,
                class: None,
                function: None,
            };
        }
        let masked = |text: &str| masker.mask(text, TextKind::Error, usize::MAX).replace(char::is_control, " ");
        let short = |name: String| clip(&name, MAX_NAME_BYTES).to_owned();
        let class = short(masked(self.class));
        // The frame is masked before it is shortened, because a part of a secret no longer looks like one.
        let (function, file) = self.frame.map(|frame| (masked(frame.function), masked(frame.file))).unwrap_or_default();
        let frame = self.frame.map(|frame| StackFrame { function: &function, file: &file, ..frame });
        let name = short(frame.map(|frame| frame.name()).unwrap_or_default());
        let place = short(frame.map(|frame| frame.place()).unwrap_or_default());
        // Every error of Node is an `Error`, whether or not the broker recorded that class.
        let distinctive_class = if class == "Error" { "" } else { &class };
        let (words, message) = distinct_clauses(template);
        let id = id(&[distinctive_class, &name, &place, self.declared.map_or("", Nature::as_str), &words]);
        let mut title = match (distinctive_class, message.as_str()) {
            ("", "") if class.is_empty() && template.is_empty() => NO_ERROR_TITLE.into(),
            ("", "") if class.is_empty() => "An error that is only a value".into(),
            (_, "") => class.clone(),
            ("", _) => shortened(&message),
            _ => shortened(&format!("{class}: {message}")),
        };
        let function = [name, place].into_iter().find(|name| !name.is_empty());
        if let Some(function) = &function {
            title = format!("{title} in {function}");
        }
        Cause {
            id: id.into(),
            title,
            nature,
            nature_basis,
            class: Some(class).filter(|class| !class.is_empty()),
            function,
        }
    }

    /// Returns a fixed text for a parser's message, whose wording depends on where the input went wrong.
    fn summary(&self) -> Option<&'static str> {
        let is_json = self.class.starts_with("Json") || self.class.starts_with("JSON") || self.text.contains("JSON");
        match self.class {
            "UnicodeDecodeError" => Some("cannot decode the bytes as text"),
            "UnicodeEncodeError" => Some("cannot encode a character"),
            _ if is_json && PHRASES.broken_json.any_starts(self.text) => Some("the JSON is cut short or broken"),
            _ if self.frame.is_none() => None,
            class => PHRASES.parser_classes.has(class).then_some("malformed input"),
        }
    }
}

/// Returns the words to hash and the text to show, both without repeated clauses. So an order with three faulty lines
/// has the same cause as an order with one.
fn distinct_clauses(template: &str) -> (String, String) {
    let is_json = template.contains('{') && template.contains(':');
    let is_cut = template.len() >= MAX_TEMPLATE_BYTES;
    let template = template.replace("{…}", GAP);
    let mut clauses: Vec<_> = template.split_inclusive([',', ';', '\n', '{', '}']).collect();
    // Where the last clause was cut depends on the lengths of the values before it.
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

/// Returns the words of a clause. Gaps and punctuation are left out, because an empty or odd value changes them.
fn words(clause: &str) -> String {
    let mut words = String::new();
    for (gaps, part) in clause.split(GAP).enumerate() {
        for (place, word) in part.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).enumerate() {
            // "1 error" and "2 errors" are the same words.
            let is_counted = gaps > 0 && place < 2;
            let singular = word.strip_suffix('s').unwrap_or(word);
            words.push_str(if is_counted { singular } else { word });
            words.push(' ');
        }
    }
    words
}

/// Returns 48 bits of a hash, which is the same on every machine.
fn id(parts: &[&str]) -> String {
    format!("{:012x}", SipHasher13::new().hash(parts.join("\n").as_bytes()) >> 16)
}

/// Returns the title on one line, and no longer than the limit.
fn shortened(title: &str) -> String {
    let title = title.replace(char::is_control, " ");
    match title.char_indices().nth(MAX_TITLE_CHARS) {
        Some((end, _)) => format!("{}{GAP}", title[..end].trim_end()),
        None => title,
    }
}
