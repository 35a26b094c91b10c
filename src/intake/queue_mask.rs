//! Masks personal data in the names of queues, such as the address in `mail-ann@example.com`.
//!
//! Unlike other masked text, two queues must stay apart, and a replay must find its queue on the broker again. So a
//! masked name ends in a keyed hash, as in `<email>~kqzvxmfa`, and the real name is remembered in memory.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::HashKey;
use super::masked_value::{letters, mask_value};
use crate::causes::Classifier;
use crate::model::{Name, printable};

const HASH_SEPARATOR: char = '~';
/// Among 1,000 queues whose names mask alike, eight letters give two the same hash in one ledger out of 400,000.
/// The hash has no digits, so that no rule for numbers masks it a second time.
const HASH_LETTERS: usize = 8;
/// The most real names that are remembered. A queue beyond these is still masked, but cannot be replayed.
const MAX_REAL_NAMES: usize = 20_000;

/// Masks queue names, and finds the real name behind a masked one. Clones share what they remember.
#[derive(Clone)]
pub struct QueueMask {
    classifier: Classifier,
    pub(super) key: HashKey,
    /// The key for the hashes of masked ids and kept values.
    pub(super) value_key: HashKey,
    /// By masked name. Names that needed no masking are not in it.
    real_names: Arc<Mutex<BTreeMap<Name, RealName>>>,
}

struct RealName {
    whole: String,
    /// The part that masking has replaced. A source may store it alone, such as a queue's name without its vhost.
    hidden_part: String,
}

impl QueueMask {
    pub fn new(classifier: Classifier, key: HashKey) -> Self {
        Self { classifier, key, value_key: key, real_names: Arc::default() }
    }

    pub fn with_value_key(self, value_key: HashKey) -> Self {
        Self { value_key, ..self }
    }

    /// An id or a kept value as the rows have it. See the `masked_value` module.
    pub fn value(&self, real_value: &str) -> String {
        mask_value(&self.classifier, self.value_key, real_value)
    }

    /// Applies the masking rules of a new config.
    pub fn set_classifier(&mut self, classifier: Classifier) {
        self.classifier = classifier;
    }

    /// The name under which dlqd stores and shows a queue. It is the real name, unless that has something to mask.
    /// A name that is already masked stays as it is, so people may give either form.
    pub fn name(&self, real_name: &str) -> Name {
        let Some((name, masked)) = self.mask_name(real_name) else { return real_name.into() };
        let mut real_names = self.real_names();
        if real_names.len() < MAX_REAL_NAMES {
            let hidden_part = differing_part(real_name, &masked).to_owned();
            real_names.insert(name.clone(), RealName { whole: real_name.to_owned(), hidden_part });
        }
        name
    }

    /// Like `name`, for a name that someone searches for. It is not remembered, so searches cannot fill the memory.
    pub fn searched_name(&self, name: &str) -> Name {
        self.mask_name(name).map_or_else(|| name.into(), |(name, _)| name)
    }

    /// The reverse of `name`. It returns `None` for a masked name that has not been seen since dlqd started.
    pub fn real_name(&self, name: &str) -> Option<String> {
        let remembered = self.real_names().get(name).map(|real_name| real_name.whole.clone());
        remembered.or_else(|| (!looks_masked(name)).then(|| name.to_owned()))
    }

    /// Masks a message from a source, which may name queues anywhere in it.
    pub fn message(&self, message: &str) -> String {
        let mut message = message.to_owned();
        let real_names = self.real_names();
        let mut pairs: Vec<_> = real_names.iter().map(|(name, real_name)| (name, &real_name.whole)).collect();
        // One name may be the start of another.
        pairs.sort_by_key(|(_, real_name)| std::cmp::Reverse(real_name.len()));
        for (name, real_name) in pairs {
            // Advice may spell a name as a pattern or inside a URL.
            let in_url = utf8_percent_encode(real_name, NON_ALPHANUMERIC).to_string();
            for spelling in [real_name, &regex::escape(real_name), &in_url] {
                if message.contains(spelling) {
                    message = message.replace(spelling, name);
                }
            }
        }
        // This catches names that have not been seen. It takes one word at a time, because on the whole message the
        // masker would take the word after "password" for a secret.
        let words: Vec<_> = message.split(' ').map(|word| self.classifier.mask(word)).collect();
        printable(&words.join(" ")).into()
    }

    /// Whether `text` holds something that has been masked in a queue's name.
    pub fn is_revealed_by(&self, text: &str) -> bool {
        self.real_names().values().any(|real_name| text.contains(&real_name.hidden_part))
    }

    /// Whether `text` holds personal data, such as the name of a queue that has not been seen yet.
    pub fn finds_personal_data(&self, text: &str) -> bool {
        self.classifier.mask(text) != text
    }

    /// The masked name with and without its hash. `None` if there is nothing to mask, or it is masked already.
    fn mask_name(&self, real_name: &str) -> Option<(Name, String)> {
        let masked = self.classifier.mask(real_name);
        let masked = printable(&masked);
        if masked == real_name || self.real_names().contains_key(real_name) {
            return None;
        }
        Some((format!("{masked}{HASH_SEPARATOR}{}", self.hash_letters(real_name)).into(), masked.into_owned()))
    }

    fn hash_letters(&self, real_name: &str) -> String {
        letters(self.key.identity(("queue", real_name)).0, HASH_LETTERS)
    }

    fn real_names(&self) -> MutexGuard<'_, BTreeMap<Name, RealName>> {
        self.real_names.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What is left of `real` without the start and the end that it shares with `masked`. If nothing is, all of it.
fn differing_part<'a>(real: &'a str, masked: &str) -> &'a str {
    let is_same = |(ours, theirs): &(u8, u8)| ours == theirs;
    let start = real.bytes().zip(masked.bytes()).take_while(is_same).count();
    let end = real.len() - real.bytes().rev().zip(masked.bytes().rev()).take_while(is_same).count();
    if start < end { &real[real.floor_char_boundary(start)..real.ceil_char_boundary(end)] } else { real }
}

/// A queue's name as every instance of dlqd spells it. The hash that ends a masked name differs between ledgers.
pub fn without_ledger_hash(name: &str) -> &str {
    if looks_masked(name) { &name[..name.len() - HASH_LETTERS - HASH_SEPARATOR.len_utf8()] } else { name }
}

/// Whether a name has a placeholder such as `<email>`, and ends in a hash.
fn looks_masked(name: &str) -> bool {
    let Some((start, hash)) = name.rsplit_once(HASH_SEPARATOR) else { return false };
    let is_hash = hash.len() == HASH_LETTERS && hash.bytes().all(|byte| byte.is_ascii_lowercase());
    is_hash && start.contains(['<', char::REPLACEMENT_CHARACTER])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::causes::CausesConfig;

    fn queue_mask() -> QueueMask {
        QueueMask::new(Classifier::new(&CausesConfig::default()).unwrap(), HashKey([7; 16]))
    }

    #[test]
    fn masked_queues_stay_apart_and_can_be_found_again() {
        let mask = queue_mask();
        for real_names in [["mail/ann@example.com", "mail/bob@example.com"], ["a\u{1b}b", "a\u{7}b"]] {
            let [first, second] = real_names.map(|name| mask.name(name));
            assert!(first != second && !first.contains(['@', '\u{1b}']), "{first}");
            assert_eq!(mask.real_name(&first).as_deref(), Some(real_names[0]));
            assert_eq!(mask.name(&first), first);
            assert_eq!(queue_mask().name(&first), first, "an exported name is not masked again");
            assert_eq!(queue_mask().real_name(&first), None);
        }
    }

    #[test]
    fn the_masked_part_of_a_name_is_recognised_on_its_own() {
        let mask = queue_mask();
        mask.name("shop/ann@example.com/dead");
        assert!(mask.is_revealed_by("target=ann@example.com") && !mask.is_revealed_by("shop/orders/dead"));
    }

    #[test]
    fn ordinary_names_are_left_alone() {
        let mask = queue_mask();
        let names =
            ["password-reset.dlq", "token:refresh", "orders-2027-01-02", "amq.gen-JzTY20BRgKO-HjmUJj0wLg", "결제/#1"];
        for name in names {
            assert_eq!(mask.name(name), name);
            assert_eq!(mask.real_name(name).as_deref(), Some(name));
        }
    }

    #[test]
    fn a_message_names_a_masked_queue_as_everything_else_does() {
        let mask = queue_mask();
        let name = mask.name("ann@example.com");
        let message =
            mask.message(r"wrong password for ann@example.com: match ^ann@example\.com$, not bob@example.com");
        assert_eq!(message, format!("wrong password for {name}: match ^{name}$, not <email>"));
    }
}
