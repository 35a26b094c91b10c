//! Collects what an error says about its nature: the listed phrases in it, its status and its SQLSTATE.
//!
//! The rules in `mod.rs` then look only at this evidence, so the text is searched once for all of them.

use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::causes::phrases::Phrases;

/// The length of the shortest phrase: "no " or one Korean syllable.
const KEY_BYTES: usize = 3;

/// The phrases of all lists, by their first bytes.
pub struct PhraseIndex(HashMap<&'static [u8], Vec<ListedPhrase>>);

struct ListedPhrase {
    list: &'static str,
    phrase: &'static str,
}

impl PhraseIndex {
    pub fn new(lists: &'static BTreeMap<String, Phrases>) -> Self {
        let mut index = HashMap::<_, Vec<_>>::default();
        for (list, phrases) in lists {
            for phrase in phrases.iter() {
                index.entry(&phrase.as_bytes()[..KEY_BYTES]).or_default().push(ListedPhrase { list, phrase });
            }
        }
        Self(index)
    }
}

pub struct NatureEvidence {
    /// The phrases that were found in the words of the class, followed by the words of the message.
    found: Vec<FoundPhrase>,
    /// Where the words of the message start.
    message_start: usize,
    /// The HTTP or SMTP status.
    pub status: Option<u16>,
    /// The standard code of an SQL error, such as `40P01`.
    pub sqlstate: Option<String>,
}

struct FoundPhrase {
    list: &'static str,
    position: usize,
}

impl NatureEvidence {
    pub fn new(class: &str, template: &str, index: &PhraseIndex) -> Self {
        let message = without_quoted_names(template);
        let class_words = words(class);
        let text = format!("{class_words}{}", words(&message));
        let mut found = Vec::new();
        for (position, letter) in text.char_indices() {
            // Korean, Chinese and Japanese join words, so there a phrase may start anywhere.
            if letter.len_utf8() < 3 && !text[..position].ends_with(' ') {
                continue;
            }
            let candidates = text.as_bytes().get(position..position + KEY_BYTES).and_then(|key| index.0.get(key));
            let matching = candidates.into_iter().flatten().filter(|it| text[position..].starts_with(it.phrase));
            found.extend(matching.map(|it| FoundPhrase { list: it.list, position }));
        }
        let status = status(&message).or_else(|| status_in_class(class));
        Self { found, message_start: class_words.len(), status, sqlstate: sqlstate(&message).map(String::from) }
    }

    /// Returns the position of each phrase of this list that was found.
    pub fn positions(&self, list: &str) -> impl Iterator<Item = usize> {
        self.found.iter().filter(move |found| found.list == list).map(|found| found.position)
    }

    pub fn is_in_class(&self, position: usize) -> bool {
        position < self.message_start
    }
}

/// Removes the quoted names from a template. A column that is called 'timeout' says nothing about the error.
fn without_quoted_names(template: &str) -> String {
    let mut parts = template.split(" '");
    let first = parts.next().unwrap_or_default();
    let after_names = parts.map(|part| part.split_once('\'').map_or(part, |(_, rest)| rest));
    [first].into_iter().chain(after_names).collect()
}

/// Returns the status in a class such as `Http503Error`.
fn status_in_class(class: &str) -> Option<u16> {
    class.split(|letter: char| !letter.is_ascii_digit()).find(|digits| digits.len() == 3)?.parse().ok()
}

/// Returns the code after the word SQLSTATE, or the one that starts the message, as in "23505: duplicate key".
fn sqlstate(template: &str) -> Option<&str> {
    let code = match template.split_once("SQLSTATE") {
        Some((_, rest)) => rest.trim_start_matches([' ', '[', ':', '=']).get(..5)?,
        None => template.split_once(": ")?.0,
    };
    (code.len() == 5 && code.bytes().all(|byte| byte.is_ascii_digit() || byte.is_ascii_uppercase())).then_some(code)
}

/// Returns the HTTP or SMTP status. A template keeps few numbers, so any from 300 to 599 that is not a port is one.
fn status(template: &str) -> Option<u16> {
    let is_port = |before: &str| {
        before.ends_with("…:") || before.ends_with("]:") || before.trim_end_matches([' ', '=', ':']).ends_with("ort")
    };
    template.match_indices(['3', '4', '5']).find_map(|(at, _)| {
        let (before, rest) = template.split_at(at);
        let is_whole = !before.ends_with(|last: char| last.is_ascii_alphanumeric() || last == '-')
            && !rest.get(3..)?.starts_with(|next: char| next.is_ascii_alphanumeric());
        if is_whole && !is_port(before) { rest.get(..3)?.parse().ok() } else { None }
    })
}

/// Returns the words in lower case, with a space around each. `SocketTimeout: Read` becomes " socket timeout read ".
pub fn words(text: &str) -> String {
    let mut words = String::from(" ");
    let mut previous = ' ';
    let mut letters = text.chars().peekable();
    while let Some(letter) = letters.next() {
        let is_hump = letter.is_uppercase()
            && (previous.is_lowercase()
                || previous.is_uppercase() && letters.peek().is_some_and(|next| next.is_lowercase()));
        if (is_hump || !letter.is_alphanumeric()) && !words.ends_with(' ') {
            words.push(' ');
        }
        words.extend(letter.to_lowercase().filter(|letter| letter.is_alphanumeric()));
        previous = letter;
    }
    words + " "
}
