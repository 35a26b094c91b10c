//! Finds the cause of an error, and caches it so that a repeat is cheap.
//!
//! Templating a message is the slow step, and most dead letters differ from an earlier one only in an id. So the first
//! cache is keyed by the message's outline, in which each long number, UUID and random word is replaced by a fixed
//! stand-in. The second cache is keyed by the template.

use std::sync::Arc;

use foldhash::HashMap;

use super::chars::{self, DIGIT};
use super::mask::Masker;
use super::signature::CauseSignature;
use super::template::{FailureSite, Templater};
use crate::model::Cause;

/// The size of each cache. It holds about a thousand messages, and each reader of a source has its own.
const MAX_CACHE_BYTES: usize = 512 << 10;
/// About how much memory an entry takes, apart from its key.
const ENTRY_BYTES: usize = 200;
/// What every stand-in contains. A number with fewer digits may be a status, so it is never replaced.
const STAND_IN: &str = "1111";
const STAND_IN_NUMBER: &str = "11111111";
const STAND_IN_WORD: &str = "1111a1111a111";

/// The two caches, and buffers that are reused from one error to the next.
#[derive(Clone, Default)]
pub struct Grouper {
    templater: Templater,
    outline: String,
    key: Vec<u8>,
    /// The cause for each outline. It is `None` where a long number is an error code, so the outline is not enough.
    by_outline: BoundedCache<Option<Arc<Cause>>>,
    by_template: BoundedCache<Arc<Cause>>,
}

impl Grouper {
    /// Returns the cause of an error. The signature's text is the masked message, and `source` is the failing line of
    /// code. The outline is always templated first, whether or not it is cached, so a cache never changes the result.
    pub fn cause(&mut self, signature: CauseSignature<'_>, source: Option<&str>, masker: &Masker) -> Arc<Cause> {
        write_outline(signature.text, &mut self.outline);
        CauseSignature { text: &self.outline, ..signature }.write_key(&mut self.key);
        self.key.extend_from_slice(source.unwrap_or_default().as_bytes());
        let known = self.by_outline.entries.get(&self.key[..]).cloned();
        if let Some(Some(cause)) = known {
            return cause;
        }
        let site = FailureSite { has_frame: signature.frame.is_some(), source };
        let outline_key = known.is_none().then(|| Box::from(&self.key[..]));
        // A template that still holds a stand-in has kept a long number, so the real message must be templated.
        let is_settled = known.is_none() && !self.templater.template(&self.outline, site).contains(STAND_IN);
        let text = if is_settled { self.templater.last() } else { self.templater.template(signature.text, site) };
        let signature = CauseSignature { text, ..signature };
        signature.write_key(&mut self.key);
        let cause = self.by_template.entries.get(&self.key[..]).cloned().unwrap_or_else(|| {
            let cause = Arc::new(signature.cause(masker));
            self.by_template.insert(self.key[..].into(), cause.clone());
            cause
        });
        if let Some(key) = outline_key {
            self.by_outline.insert(key, is_settled.then(|| cause.clone()));
        }
        cause
    }

    #[cfg(test)]
    pub fn cached(&self) -> usize {
        self.by_outline.entries.len() + self.by_template.entries.len()
    }
}

/// Replaces `outline` with the message, with a stand-in for each long number, UUID and random word.
fn write_outline(message: &str, outline: &mut String) {
    let bytes = message.as_bytes();
    let mut copied = 0;
    let mut at = 0;
    outline.clear();
    while let Some(offset) = bytes[at..].iter().position(u8::is_ascii_digit) {
        let digit = at + offset;
        let start = chars::skip_back(bytes, digit, offset, |byte| byte.is_ascii_alphabetic());
        let (end, classes) = chars::run(bytes, start);
        let digits_end = chars::skip(bytes, digit, |byte| byte.is_ascii_digit());
        let (replaced, stand_in) = if chars::is_uuid(&bytes[start..]) {
            (start..start + chars::UUID_LEN, STAND_IN_WORD)
        } else if classes != DIGIT && end - start >= 12 && chars::looks_random(&bytes[start..end]) {
            (start..end, STAND_IN_WORD)
        } else if digits_end - digit >= STAND_IN.len() {
            (digit..digits_end, &STAND_IN_NUMBER[..STAND_IN_NUMBER.len().min(digits_end - digit)])
        } else {
            at = end;
            continue;
        };
        outline.push_str(&message[copied..replaced.start]);
        outline.push_str(stand_in);
        copied = replaced.end;
        at = replaced.end.max(end);
    }
    outline.push_str(&message[copied..]);
}

/// A map that is emptied when it is full.
#[derive(Clone)]
struct BoundedCache<V> {
    entries: HashMap<Box<[u8]>, V>,
    bytes: usize,
}

impl<V> Default for BoundedCache<V> {
    fn default() -> Self {
        Self { entries: HashMap::default(), bytes: 0 }
    }
}

impl<V> BoundedCache<V> {
    fn insert(&mut self, key: Box<[u8]>, value: V) {
        if self.bytes > MAX_CACHE_BYTES {
            self.entries.clear();
            self.bytes = 0;
        }
        self.bytes += key.len() + ENTRY_BYTES;
        self.entries.insert(key, value);
    }
}
