//! Everything that decides a cause, and the cause that it makes.

use std::hash::Hasher;

use siphasher::sip::SipHasher13;

use super::mask::Masker;
use super::nature;
use super::template::{GAP, MAX_TEMPLATE_BYTES};
use super::trace::Frame;
use crate::model::{Cause, Nature, clip};

const MAX_TITLE_CHARS: usize = 200;
const MAX_NAME_BYTES: usize = 120;

/// `cause` reads nothing else, which is why a cache keyed by it cannot change a result.
#[derive(Default)]
pub struct Signature<'a> {
    pub class: &'a str,
    pub template: &'a str,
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
        for part in [self.class, self.template, function, file, self.title.unwrap_or_default()] {
            key.extend_from_slice(part.as_bytes());
            // No UTF-8 text has this byte.
            key.push(0xff);
        }
    }

    pub fn cause(&self, masker: &Masker) -> Cause {
        let nature = self.nature.or(self.declared).unwrap_or_else(|| nature::infer(self.class, self.template));
        if let Some(title) = self.title {
            return Cause {
                id: id(["rule", title]).into(),
                title: shortened(title),
                nature,
                class: None,
                function: None,
            };
        }
        let masked = |text: &str| masker.mask(text, MAX_NAME_BYTES).into_owned();
        let class = masked(self.class);
        let (name, place) = self.frame.map(|frame| (masked(&frame.name()), masked(&frame.place()))).unwrap_or_default();
        // Every Node error is an Error, whether or not its source says so.
        let telling_class = if class == "Error" { "" } else { &class };
        let clauses = clauses(self.template);
        let declared = self.declared.map_or("", Nature::as_str);
        let id = id([telling_class, &name, &place, declared]
            .into_iter()
            .chain(clauses.iter().map(|(words, _)| words.as_str())));
        let function = [name, place].into_iter().find(|name| !name.is_empty());
        let message =
            clauses.iter().map(|(_, text)| *text).collect::<String>().split_whitespace().collect::<Vec<_>>().join(" ");
        let message = message.trim_start_matches(['[', '{', ' ']).trim_end_matches([',', ';', ' ']);
        let message = if self.template.starts_with('[') && !self.template.starts_with("[{") {
            &format!("[{message}")
        } else {
            message
        };
        let title = match (telling_class, message) {
            ("", "") if class.is_empty() && self.template.is_empty() => "No error recorded".into(),
            ("", "") if class.is_empty() => "An error that is only a value".into(),
            (_, "") => class.clone(),
            ("", _) => shortened(message),
            _ => shortened(&format!("{class}: {message}")),
        };
        let title = function.iter().fold(title, |title, function| format!("{title} in {function}"));
        Cause { id: id.into(), title, nature, class: Some(class).filter(|class| !class.is_empty()), function }
    }
}

/// The words and the text of each clause, without repeats: three faulty lines of an order are the
/// cause that one is. Gaps and punctuation do not count, since an empty or odd value changes them.
fn clauses(template: &str) -> Vec<(String, &str)> {
    let mut all: Vec<_> = template.split_inclusive([',', ';', '\n', '{', '}']).collect();
    if template.len() >= MAX_TEMPLATE_BYTES && all.len() > 1 {
        all.pop();
    }
    let mut distinct: Vec<(String, &str)> = Vec::new();
    for clause in all {
        let mut words = String::new();
        for (at, part) in clause.split(GAP).enumerate() {
            let counted = part.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
            // "1 error" and "2 errors" are the same words.
            words.extend(counted.enumerate().flat_map(|(place, word)| {
                [if at > 0 && place < 2 { word.strip_suffix('s').unwrap_or(word) } else { word }, " "]
            }));
        }
        if !words.is_empty() && distinct.iter().all(|(seen, _)| *seen != words) {
            distinct.push((words, clause));
        }
    }
    distinct
}

fn id<'a>(parts: impl IntoIterator<Item = &'a str>) -> String {
    let mut hasher = SipHasher13::new();
    for (at, part) in parts.into_iter().enumerate() {
        hasher.write(part.as_bytes());
        // The clauses run together, so that a comma more or less is no other cause.
        hasher.write(if at < 4 { b"\xff" } else { b"" });
    }
    format!("{:012x}", hasher.finish() >> 16)
}

fn shortened(title: &str) -> String {
    let title = title.replace(char::is_control, " ");
    match title.char_indices().nth(MAX_TITLE_CHARS) {
        Some((end, _)) => format!("{}{GAP}", clip(&title, end).trim_end()),
        None => title,
    }
}
