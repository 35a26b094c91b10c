//! Masks personal data and groups errors into causes.
//!
//! A cause is a pure function of one error: `trace` finds the root exception and the application's
//! frame, `mask` hides what is personal, `template` drops what varies, and `signature` hashes the rest.

mod chars;
mod config;
mod grouper;
mod lexicon;
mod mask;
mod nature;
mod signature;
mod template;
#[cfg(test)]
mod tests;
mod trace;

use std::borrow::Cow;
use std::sync::Arc;

use icu_normalizer::ComposingNormalizerBorrowed;
use siphasher::sip::SipHasher13;

pub use self::config::{CausesConfig, RuleConfig, RuleError};
use self::config::{Override, Rules};
use self::grouper::Grouper;
use self::mask::Field;
use self::signature::Signature;
use self::trace::{Reading, Trace};
use crate::model::{Cause, Failure, clip};

/// Raise it with any change of code that gives some error another cause id.
const METHOD_VERSION: u32 = 2;
const MAX_ERROR_BYTES: usize = 1024;
/// How much of a masked message grouping reads.
const MAX_READ_BYTES: usize = 4096;
const MAX_STACK_BYTES: usize = 16 << 10;

/// A clone shares the compiled rules and has caches of its own. Caches never change a result.
#[derive(Clone)]
pub struct Classifier {
    rules: Arc<Rules>,
    method: Arc<str>,
    grouper: Grouper,
}

pub struct Classified {
    pub cause: Arc<Cause>,
    /// The masked message, of bounded length.
    pub error: String,
}

impl Classifier {
    pub fn new(config: &CausesConfig) -> Result<Self, RuleError> {
        Ok(Self { rules: Arc::new(Rules::new(config)?), method: method(config).into(), grouper: Grouper::default() })
    }

    /// Changes whenever the same error could get another cause id.
    pub fn method(&self) -> String {
        self.method.to_string()
    }

    /// A failure with nothing in it gets one fixed cause.
    pub fn classify(&mut self, failure: &Failure<'_>) -> Classified {
        let Rules { masker, ownership, .. } = &*self.rules;
        let message = failure.message.map(normalized);
        let stack = failure.stack.map(normalized);
        let failure = Failure { class: failure.class, message: message.as_deref(), stack: stack.as_deref() };
        let reading = Reading::new(&failure, ownership);
        let message = masker.mask(reading.message, Field::Error, MAX_READ_BYTES);
        let root = match reading.message.strip_suffix(reading.root.message) {
            Some("") => Cow::from(&*message),
            // A wrapper often repeats its cause's message, which is then known to be clean.
            Some(lead) if lead.ends_with(' ') && std::ptr::eq(&*message, reading.message) => {
                reading.root.message.into()
            }
            _ => masker.mask(reading.root.message, Field::Error, MAX_READ_BYTES),
        };
        let Override { title, nature } = self.rules.overrides(&reading, [&root, &message]);
        let signature = Signature {
            class: reading.root.class,
            text: &root,
            frame: reading.frame,
            declared: reading.classes().find_map(nature::declared),
            title: title.as_deref(),
            nature,
        };
        let cause = self.grouper.cause(signature, reading.source, masker);
        Classified { cause, error: clip(&message, MAX_ERROR_BYTES).to_owned() }
    }

    /// Masks personal data and secrets in an id, job type, version or kept field, and leaves the rest.
    pub fn mask<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let plain = normalized(text);
        let masked = self.rules.masker.mask(&plain, Field::Id, usize::MAX);
        // Throttles and rules match on names, so one with nothing to hide keeps its spelling.
        if masked == plain { text.into() } else { masked.into_owned().into() }
    }

    /// Masks a stack trace and bounds its length, keeping the root exception.
    pub fn mask_stack(&self, stack: &str) -> String {
        let stack = normalized(stack);
        let masked = self.rules.masker.mask(&stack, Field::Error, usize::MAX);
        if masked.len() <= MAX_STACK_BYTES {
            return masked.into_owned();
        }
        // The start, the end, and the root's frames, which Python prints before its message and the others after.
        let root = Trace::read(&masked, &self.rules.ownership).root_offset(&masked);
        let part = MAX_STACK_BYTES / 4 - 8;
        let mut kept = String::new();
        let mut copied = 0;
        for (start, end) in [(0, part), (root.saturating_sub(part), root + part), (masked.len() - part, masked.len())] {
            let start = masked.ceil_char_boundary(start.max(copied));
            let end = masked.floor_char_boundary(end);
            if start < end {
                kept.extend([if start > copied { "\n…\n" } else { "" }, &masked[start..end]]);
                copied = end;
            }
        }
        kept
    }
}

/// Some libraries colour their errors when they see a terminal, and the codes would stick to words and secrets.
/// macOS spells accents and Hangul in parts, and Asian keyboards type addresses and numbers in full width.
/// Web pages and number formats use spaces of many widths.
fn normalized(text: &str) -> Cow<'_, str> {
    let mut composed = Cow::from(text);
    if !text.is_ascii() {
        // NFKC would also respell the sentence's punctuation.
        composed = ComposingNormalizerBorrowed::new_nfc().normalize(text);
        if composed.chars().any(|letter| ascii_form(letter) != letter) {
            composed = composed.chars().map(ascii_form).collect();
        }
    }
    match memchr::memchr(0x1b, composed.as_bytes()) {
        Some(_) => anstream::adapter::strip_str(&composed).collect::<String>().into(),
        None => composed,
    }
}

/// Returns the ASCII form of a full-width letter, digit or sign, or of a special space. Other characters stay.
fn ascii_form(letter: char) -> char {
    match letter {
        '０'..='９' | '＠'..='Ｚ' | 'ａ'..='ｚ' | '＋' | '－' | '．' | '＿' => {
            char::from((u32::from(letter) - 0xfee0) as u8)
        }
        '\u{a0}' | '\u{2000}'..='\u{200b}' | '\u{202f}' | '\u{205f}' | '\u{3000}' => ' ',
        _ => letter,
    }
}

/// A rule that only sets a nature regroups nothing.
fn method(config: &CausesConfig) -> String {
    let grouping = config.rules.iter().filter(|rule| rule.title.is_some());
    let rules: Vec<_> = grouping.map(|rule| (&rule.class, &rule.message, &rule.function, &rule.title)).collect();
    let inputs =
        (lexicon::WORDS, &config.mask, &config.keep, &config.application_frames, &config.library_frames, rules);
    let bytes = serde_json::to_vec(&inputs).unwrap_or_default();
    format!("{METHOD_VERSION}-{:08x}", SipHasher13::new().hash(&bytes) >> 32)
}
