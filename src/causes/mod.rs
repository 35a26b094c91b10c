//! Masks personal data and groups errors into causes.
//!
//! A cause is a pure function of one error: `trace` finds the root exception and the application's
//! frame, `mask` hides what is personal, `template` drops what varies, and `signature` hashes the rest.

mod chars;
mod config;
mod lexicon;
mod mask;
mod nature;
mod signature;
mod template;
mod trace;

use std::borrow::Cow;
use std::sync::Arc;

use foldhash::HashMap;
use siphasher::sip::SipHasher13;

pub use self::config::{Config, RuleConfig, RuleError};
use self::config::{Override, Rules};
use self::signature::Signature;
use self::template::{Site, Templater};
use self::trace::{Exception, Trace};
use crate::model::{Cause, Failure, clip};

/// Raise it with any change of code that gives some error another cause id.
const METHOD_VERSION: u32 = 1;
const MAX_ERROR_BYTES: usize = 1024;
/// How much of a masked message grouping reads.
const MAX_READ_BYTES: usize = 4096;
const MAX_CLASS_BYTES: usize = 200;
const MAX_STACK_BYTES: usize = 16 << 10;
const MAX_CACHE_BYTES: usize = 1 << 20;
/// Roughly what a cached cause takes besides its key.
const CAUSE_BYTES: usize = 400;
const MAX_WRAPPERS: usize = 8;

/// A clone shares the compiled rules and has caches of its own. Caches never change a result.
#[derive(Clone)]
pub struct Classifier {
    rules: Arc<Rules>,
    method: Arc<str>,
    templater: Templater,
    template: String,
    key: Vec<u8>,
    causes: HashMap<Box<[u8]>, Arc<Cause>>,
    cached_bytes: usize,
}

pub struct Classified {
    pub cause: Arc<Cause>,
    /// The masked message, of bounded length.
    pub error: String,
}

impl Classifier {
    pub fn new(config: &Config) -> Result<Self, RuleError> {
        Ok(Self {
            rules: Arc::new(Rules::new(config)?),
            method: method(config).into(),
            templater: Templater::default(),
            template: String::new(),
            key: Vec::new(),
            causes: HashMap::default(),
            cached_bytes: 0,
        })
    }

    /// Changes whenever the same error could get another cause id.
    pub fn method(&self) -> String {
        self.method.to_string()
    }

    /// A failure with nothing in it gets one fixed cause.
    pub fn classify(&mut self, failure: &Failure<'_>) -> Classified {
        let Rules { masker, ownership, .. } = &*self.rules;
        let message = failure.message.map(str::trim_ascii).filter(|message| !message.is_empty());
        let stack = failure.stack.filter(|stack| !stack.trim_ascii().is_empty());
        // Some producers have one field, and put the whole trace in it.
        let is_trace = message.is_some_and(trace::has_frames);
        let trace =
            stack.or(message.filter(|_| is_trace)).map(|stack| Trace::read(stack, ownership)).unwrap_or_default();

        let class = failure.class.map(trace::short_class).filter(|class| (1..=MAX_CLASS_BYTES).contains(&class.len()));
        let printed = Exception::from_header(trace.headers.first().unwrap_or(&""));
        let outer = Exception {
            class: class.unwrap_or(printed.class),
            message: message.filter(|_| !is_trace).unwrap_or(printed.message),
        };

        let mut root =
            if trace.is_chain() { Exception::from_header(trace.headers.last().unwrap_or(&"")) } else { outer };
        let between =
            trace.headers.iter().map(|header| Exception::from_header(header).class).filter(|_| trace.is_chain());
        let mut declared = [outer.class].into_iter().chain(between.clone()).find_map(nature::declared);
        for _ in 0..MAX_WRAPPERS {
            let Some(inner) = root.wrapped() else { break };
            declared = declared.or_else(|| nature::declared(inner.class));
            root = Exception {
                class: if inner.class == "Error" && !root.class.is_empty() { root.class } else { inner.class },
                ..inner
            };
        }

        let shown = message.unwrap_or(outer.message);
        let masked_root = masker.mask(root.message, MAX_READ_BYTES);
        let masked_shown = if std::ptr::eq(shown, root.message) {
            Cow::from(&*masked_root)
        } else {
            masker.mask(shown, MAX_READ_BYTES)
        };
        let Override { title, nature } = if self.rules.has_overrides() {
            let classes: Vec<_> = [outer.class, root.class].into_iter().chain(between).collect();
            let function = || trace.frame.map(|frame| frame.name()).unwrap_or_default();
            self.rules.overrides(&classes, [&masked_root, &masked_shown], function)
        } else {
            Override::default()
        };
        let error = clip(&masked_shown, MAX_ERROR_BYTES).to_owned();

        self.template.clear();
        self.templater.write(
            &masked_root,
            Site { has_frame: trace.frame.is_some(), source: trace.source },
            &mut self.template,
        );
        let signature = Signature {
            class: root.class,
            template: &self.template,
            frame: trace.frame,
            declared,
            title: title.as_deref(),
            nature,
        };
        signature.write_key(&mut self.key);
        if let Some(cause) = self.causes.get(&self.key[..]) {
            return Classified { cause: cause.clone(), error };
        }
        if self.cached_bytes > MAX_CACHE_BYTES {
            self.causes.clear();
            self.cached_bytes = 0;
        }
        let cause = Arc::new(signature.cause(masker));
        self.cached_bytes += self.key.len() + CAUSE_BYTES;
        self.causes.insert(self.key[..].into(), cause.clone());
        Classified { cause, error }
    }

    /// Masks personal data and secrets in an id, job type, version or kept field, and leaves the rest.
    pub fn mask<'a>(&self, text: &'a str) -> Cow<'a, str> {
        self.rules.masker.mask(text, usize::MAX)
    }

    /// Masks a stack trace and bounds its length, keeping the root exception.
    pub fn mask_stack(&self, stack: &str) -> String {
        let masked = self.mask(stack);
        if masked.len() <= MAX_STACK_BYTES {
            return masked.into_owned();
        }
        // The start, the end, and the root's frames, which Python prints before its message and the others after.
        let (root, part) = (Trace::read(&masked, &self.rules.ownership).root_offset(&masked), MAX_STACK_BYTES / 4 - 8);
        let (mut kept, mut copied) = (String::new(), 0);
        for (start, end) in [(0, part), (root.saturating_sub(part), root + part), (masked.len() - part, masked.len())] {
            let (start, end) = (masked.ceil_char_boundary(start.max(copied)), masked.floor_char_boundary(end));
            if start < end {
                kept.extend([if start > copied { "\n…\n" } else { "" }, &masked[start..end]]);
                copied = end;
            }
        }
        kept
    }
}

/// A rule that only sets a nature regroups nothing.
fn method(config: &Config) -> String {
    let grouping = config.rules.iter().filter(|rule| rule.title.is_some());
    let rules: Vec<_> = grouping.map(|rule| (&rule.class, &rule.message, &rule.function, &rule.title)).collect();
    let inputs =
        (lexicon::WORDS, &config.mask, &config.keep, &config.application_frames, &config.library_frames, rules);
    let bytes = serde_json::to_vec(&inputs).unwrap_or_default();
    format!("{METHOD_VERSION}-{:08x}", SipHasher13::new().hash(&bytes) >> 32)
}
