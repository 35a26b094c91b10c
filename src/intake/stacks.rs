//! Masks the stack trace of every dead letter, without masking the same trace twice.
//!
//! Masking a trace is slow, and storing one for each death would be most of the ledger. But the traces of one cause
//! differ only in the error's message. So the message is taken out, and what is left is masked and stored only once.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::quality::RandomState;
use memchr::memmem;
use siphasher::sip::SipHasher13;

use crate::causes::Classifier;
use crate::model::{Failure, SharedStack, Span, Time, printable_lines};

/// Stands for the error's message in a stored trace.
const MESSAGE_MARK: &str = "\u{fffc}";
/// When the remembered traces reach this size, all are dropped. More would mask less often, and take more memory.
const MAX_CACHED_BYTES: usize = 512 << 10;
/// Traces that differ beyond their message are masked one by one, and each costs `NEW_TRACE_COST` of a credit. Every
/// death adds one, and every millisecond between deaths one more. So only a flood of different traces, of more than
/// about 30 a second, runs out. Then one in 32 is kept. More credit would keep more, and would slow down a flood.
const NEW_TRACE_COST: i64 = 32;
const MAX_CREDIT: i64 = 500 * NEW_TRACE_COST;

/// The masked traces that were seen lately.
#[derive(Clone, Default)]
pub(super) struct StackCache {
    /// By a hash of the raw trace without its message.
    stacks: HashMap<u64, Arc<SharedStack>>,
    hasher: RandomState,
    bytes: usize,
    /// The raw trace without its message. The buffer is reused.
    outline: String,
    /// How much of the credit is used up.
    debt: i64,
    last_death_at: Time,
}

impl StackCache {
    /// The masked trace of a failure. `None` if it has none, or if too many different ones are coming.
    pub fn mask(&mut self, classifier: &Classifier, failure: &Failure<'_>, at: Time) -> Option<Arc<SharedStack>> {
        let stack = failure.stack.filter(|stack| !stack.is_empty())?;
        let pause = if at > self.last_death_at { at - self.last_death_at } else { Span::ZERO };
        self.last_death_at = self.last_death_at.max(at);
        self.debt = (self.debt - 1 - pause.millis()).max(0);

        self.write_outline(stack, failure.message.unwrap_or_default());
        let hash = self.hasher.hash_one(&self.outline);
        if let Some(known) = self.stacks.get(&hash) {
            return Some(known.clone());
        }
        if self.debt + NEW_TRACE_COST > MAX_CREDIT {
            return None;
        }
        self.debt += NEW_TRACE_COST;
        if self.bytes > MAX_CACHED_BYTES {
            self.stacks.clear();
            self.bytes = 0;
        }
        let text = printable_lines(&classifier.mask_stack(&self.outline)).into_owned();
        self.bytes += text.len() + size_of::<SharedStack>();
        // The id is never zero, which stands for no trace.
        let masked = Arc::new(SharedStack { id: SipHasher13::new().hash(text.as_bytes()) as i64 | 1, text });
        self.stacks.insert(hash, masked.clone());
        Some(masked)
    }

    /// Replaces the message where it ends a line and follows a class or starts the line. Anywhere else it may be a part
    /// of a secret, and the masker would not recognise the rest.
    fn write_outline(&mut self, stack: &str, message: &str) {
        self.outline.clear();
        let mut copied = 0;
        if !message.is_empty() {
            for start in memmem::find_iter(stack.as_bytes(), message) {
                let before = &stack[..start];
                let after = &stack[start + message.len()..];
                let starts_text = before.is_empty() || before.ends_with('\n') || before.ends_with(": ");
                if starts_text && (after.is_empty() || after.starts_with(['\r', '\n'])) {
                    self.outline.extend([&stack[copied..start], MESSAGE_MARK]);
                    copied = start + message.len();
                }
            }
        }
        self.outline.push_str(&stack[copied..]);
    }
}

/// Puts a dead letter's masked message back into its shared trace.
pub fn restore_message(stack: &str, message: &str) -> String {
    stack.replace(MESSAGE_MARK, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mask(cache: &mut StackCache, classifier: &Classifier, message: &str, stack: &str) -> Option<Arc<SharedStack>> {
        cache.mask(classifier, &Failure { class: None, message: Some(message), stack: Some(stack) }, Time::EPOCH)
    }

    #[test]
    fn traces_that_differ_in_their_message_are_one_and_no_secret_is_split() {
        let classifier = Classifier::new(&Default::default()).unwrap();
        let cache = &mut StackCache::default();
        let first = mask(cache, &classifier, "no order 1", "Error: no order 1\n at f (a.js:1:1)").unwrap();
        let second = mask(cache, &classifier, "no order 2", "Error: no order 2\n at f (a.js:1:1)").unwrap();
        assert!(Arc::ptr_eq(&first, &second));
        assert_eq!(restore_message(&second.text, "no order 2"), "Error: no order 2\n at f (a.js:1:1)");

        let split = mask(cache, &classifier, "example.com", "Error: example.com\nsent to ann@example.com").unwrap();
        assert_eq!(restore_message(&split.text, "example.com"), "Error: example.com\nsent to <email>");
    }

    #[test]
    fn a_flood_of_different_traces_is_thinned_out() {
        let classifier = Classifier::new(&Default::default()).unwrap();
        let cache = &mut StackCache::default();
        let kept = (0..3700).filter(|number| mask(cache, &classifier, "x", &format!("at f{number}")).is_some()).count();
        assert!((600..640).contains(&kept), "{kept}");
    }
}
