//! Fuzzes the trace parsers and masking. An input is an error's message, stack trace and class, with `SEPARATOR`
//! between them.

use std::hint::black_box;
use std::sync::LazyLock;

use crate::SEPARATOR;
use crate::causes::{CausesConfig, Classifier};
use crate::model::Failure;

static CLASSIFIER: LazyLock<Classifier> = LazyLock::new(|| Classifier::new(&CausesConfig::default()).unwrap());

pub fn check(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let mut parts = text.splitn(3, char::from(SEPARATOR));
    let [message, stack, class] = std::array::from_fn(|_| parts.next().filter(|part| !part.is_empty()));
    let failure = Failure { class, message, stack };

    // A clone has empty caches, so a finding depends on one input alone.
    let mut classifier = CLASSIFIER.clone();
    let first = classifier.classify(&failure);
    let cached = classifier.classify(&failure);
    assert_eq!((&first.cause, &first.error), (&cached.cause, &cached.error), "the cache changed the result");

    let title = &first.cause.title;
    assert!(!title.is_empty() && !title.contains(char::is_control), "the title is not one line of text: {title:?}");
    assert!(title.chars().count() <= 330, "the title is too long: {title:?}");
    assert!(first.error.len() <= 1024, "the message is too long");
    assert!(classifier.mask_stack(stack.unwrap_or_default()).len() <= 16 << 10, "the stack trace is too long");
    black_box(classifier.mask(message.unwrap_or_default()));
}
