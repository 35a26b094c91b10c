//! Makes the id and the deduplication key of an incident.
//!
//! The two instances of a redundant pair share nothing, and still must agree on these. So they depend only on what
//! both see in the same way, and on nothing that is random or secret.

use sha2::{Digest, Sha256};

use crate::intake::without_ledger_hash;
use crate::model::{Alert, Name, Root, Span};

/// An id depends on the period in which the incident opened. A pair disagrees on the id, though not on the key, if its
/// instances open the incident in different periods. A longer period makes that rarer, but ids must be remembered for
/// longer so that none is used twice.
pub(super) const ID_PERIOD: Span = Span::from_hours(1);

/// The key of the incident that `first` opens. No two open incidents may have the same one.
pub(super) fn new_key(scope: &str, first: &Alert, is_taken: impl Fn(&str) -> bool) -> String {
    first_free(&format!("{scope:?} {}", subject(first)), |hash| format!("dlqd-{hash:016x}"), is_taken)
}

pub(super) fn new_id(key: &str, first: &Alert, is_taken: impl Fn(&str) -> bool) -> Name {
    let text = format!("{key} {}", first.at.floor(ID_PERIOD).millis());
    first_free(&text, |hash| format!("{:010x}", hash >> 24), is_taken).into()
}

/// What an incident is about, in words that do not depend on which of its alerts happened to fire first.
fn subject(first: &Alert) -> String {
    // Blame for a failing dependency may come later or be withdrawn, so its root is the safer choice.
    let is_dependency = first.root.as_ref().is_some_and(Root::is_dependency);
    match (&first.service, &first.version, &first.root) {
        (Some(service), Some(version), _) if !is_dependency => format!("deploy {service} {version}"),
        (.., Some(root)) => format!("root {}", root.as_str()),
        _ => {
            let queue = first.queue.as_deref().map(|queue| without_ledger_hash(queue).into());
            format!("alert {}", Alert { queue, ..first.clone() }.key())
        }
    }
}

/// Hashes `text` with 0, 1, 2 and so on, until the result is not taken.
fn first_free(text: &str, spell: impl Fn(u64) -> String, is_taken: impl Fn(&str) -> bool) -> String {
    let candidate = |attempt: u64| {
        let digest = Sha256::digest(format!("{attempt} {text}"));
        spell(digest.iter().take(8).fold(0, |hash, byte| hash << 8 | u64::from(*byte)))
    };
    (0..).map(candidate).find(|name| !is_taken(name)).expect("only finitely many names are taken")
}
