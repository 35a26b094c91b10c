//! Masks personal data in errors, and groups them into causes. A cause is one thing that an engineer would fix.
//!
//! `Classifier` is the entry point, and `intake` calls it for every dead letter. The steps are: `trace` finds the root
//! exception and the application's frame, `mask` hides personal data and secrets, `template` drops the values from the
//! message, `signature` hashes what is left into an id, and `nature` says whether a retry may succeed.
//!
//! A cause depends on one error alone, so every instance of dlqd gives an error the same cause.

mod chars;
mod config;
mod grouper;
mod lexicon;
mod mask;
mod nature;
mod phrases;
mod signature;
mod template;
#[cfg(test)]
mod tests;
mod trace;

use std::borrow::Cow;
use std::sync::Arc;

use icu_normalizer::ComposingNormalizerBorrowed;
use siphasher::sip::SipHasher13;

pub use self::config::{CausesConfig, RuleError};
use self::config::{CompiledRules, RuleEffects};
use self::grouper::Grouper;
use self::mask::TextKind;
use self::signature::CauseSignature;
use self::trace::{ParsedFailure, Trace};
use crate::model::{Cause, Failure, clip};

/// The version of the grouping code. Raise it with any change that gives some error another cause id.
const METHOD_VERSION: u32 = 3;
/// The length at which a stored message is cut. Every dead letter has one, so this sets the ledger's growth.
const MAX_ERROR_BYTES: usize = 1024;
/// How much of a masked message grouping reads. More would cost time, and is mostly echoed data.
const MAX_READ_BYTES: usize = 4096;
/// The length of a stored stack trace, about 150 frames. Only a few samples of each cause have one.
const MAX_STACK_BYTES: usize = 16 << 10;

/// Masks and groups errors. A clone shares the compiled rules, and has caches of its own.
#[derive(Clone)]
pub struct Classifier {
    rules: Arc<CompiledRules>,
    method: Arc<str>,
    grouper: Grouper,
}

/// The result of classifying one error.
pub struct Classified {
    pub cause: Arc<Cause>,
    /// The masked message, of bounded length.
    pub error: String,
}

impl Classifier {
    pub fn new(config: &CausesConfig) -> Result<Self, RuleError> {
        Ok(Self {
            rules: Arc::new(CompiledRules::new(config)?),
            method: method(config).into(),
            grouper: Grouper::default(),
        })
    }

    /// Returns a name for this way of grouping. It changes whenever the same error could get another cause id.
    pub fn method(&self) -> String {
        self.method.to_string()
    }

    /// Returns the cause and the masked message of a failure. All failures with no text share one cause.
    pub fn classify(&mut self, failure: &Failure<'_>) -> Classified {
        let CompiledRules { masker, frame_rules, .. } = &*self.rules;
        let message = failure.message.map(normalized);
        let stack = failure.stack.map(normalized);
        let failure = Failure { class: failure.class, message: message.as_deref(), stack: stack.as_deref() };
        let parsed = ParsedFailure::new(&failure, frame_rules);
        let message = masker.mask(parsed.message, TextKind::Error, MAX_READ_BYTES);
        let root = match parsed.message.strip_suffix(parsed.root.message) {
            Some("") => Cow::from(&*message),
            // A wrapper often repeats the message of its root. If the whole had nothing to mask, the part has nothing.
            Some(lead) if lead.ends_with(' ') && std::ptr::eq(&*message, parsed.message) => parsed.root.message.into(),
            _ => masker.mask(parsed.root.message, TextKind::Error, MAX_READ_BYTES),
        };
        let RuleEffects { title, nature } = self.rules.overrides(&parsed, [&root, &message]);
        let signature = CauseSignature {
            class: parsed.root.class,
            text: &root,
            frame: parsed.frame,
            declared: parsed.classes().find_map(nature::declared),
            title: title.as_deref(),
            nature,
        };
        let cause = self.grouper.cause(signature, parsed.source, masker);
        Classified { cause, error: clip(&message, MAX_ERROR_BYTES).to_owned() }
    }

    /// Masks personal data and secrets in an id, job type, version or kept field, and leaves the rest.
    pub fn mask<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let plain = normalized(text);
        let masked = self.rules.masker.mask(&plain, TextKind::Id, usize::MAX);
        // Throttles and rules match on names, so one with nothing to hide keeps its spelling.
        if masked == plain { text.into() } else { masked.into_owned().into() }
    }

    /// Masks a stack trace and bounds its length, keeping the root exception.
    pub fn mask_stack(&self, stack: &str) -> String {
        let stack = normalized(stack);
        let masked = self.rules.masker.mask(&stack, TextKind::Error, usize::MAX);
        if masked.len() <= MAX_STACK_BYTES {
            return masked.into_owned();
        }
        // Keep the start, the end, and both sides of the root's header: Python prints frames before it, others after.
        let root = Trace::read(&masked, &self.rules.frame_rules).root_offset(&masked);
        // Each of the four parts leaves room for the line that marks a cut.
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

/// Returns the text in one spelling, so that masking and grouping need to know only that one.
///
/// - Accents and Hangul are composed. macOS writes them in parts.
/// - Full-width letters and special spaces become ASCII. Asian keyboards and number formats produce them.
/// - Terminal colours are removed. Their codes would stick to words and secrets.
fn normalized(text: &str) -> Cow<'_, str> {
    let mut composed = Cow::from(text);
    if !text.is_ascii() {
        // NFKC would do both steps, but would also change the sentence's punctuation.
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

/// Returns the version of the code with a hash of the words and rules that affect ids. A rule with no title does not.
fn method(config: &CausesConfig) -> String {
    let grouping = config.rules.iter().filter(|rule| rule.title.is_some());
    let rules: Vec<_> = grouping.map(|rule| (&rule.class, &rule.message, &rule.function, &rule.title)).collect();
    let inputs =
        (lexicon::WORDS, &config.mask, &config.keep, &config.application_frames, &config.library_frames, rules);
    let bytes = serde_json::to_vec(&inputs).unwrap_or_default();
    format!("{METHOD_VERSION}-{:08x}", SipHasher13::new().hash(&bytes) >> 32)
}
