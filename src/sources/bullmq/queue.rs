//! A BullMQ queue's name, its keys in Redis, and whether it holds failed jobs or envelopes.
//!
//! A queue has two names. Its base, `prefix:name`, starts each of its keys. Its label is what users see: the base
//! without the default prefix `bull`.

use super::config::EnvelopeConfig;
use crate::model::Name;

const DEFAULT_PREFIX: &str = "bull";
/// A queue whose name starts or ends with one of these words holds envelopes, unless the config says otherwise.
const ENVELOPE_WORDS: [&str; 8] = [
    "dlq",
    "dead-letter",
    "dead-letters",
    "dead-letter-queue",
    "dead_letter",
    "dead_letters",
    "deadletter",
    "deadletters",
];
const SEPARATORS: [char; 3] = ['-', '_', '.'];

#[derive(Clone, Debug, PartialEq)]
pub struct BullQueue {
    /// The start of each of its keys: `prefix:name`. Either part may hold colons.
    pub base: Name,
    pub label: Name,
    /// True when its waiting jobs are copies of jobs that died in other queues.
    pub holds_envelopes: bool,
    /// The bases of the queues that its envelopes come from, as far as its name or the config tells.
    pub sources: Vec<Name>,
}

impl BullQueue {
    /// Describes the queue with this label or base. The queue need not exist.
    pub fn named(name: &str, config: &EnvelopeConfig) -> Self {
        let base = with_prefix(DEFAULT_PREFIX, name);
        let label = label_of(&base);
        let (prefix, bare_name) = base.rsplit_once(':').unwrap_or_default();
        let source_in_name = source_in_name(bare_name);
        let configured_sources = config.sources.get(label).or_else(|| config.sources.get(&*base));
        let matches_name = config.queues.as_ref().map_or(source_in_name.is_some(), |globs| globs.matches(label));
        let holds_envelopes = configured_sources.is_some() || matches_name;
        let sources = match (configured_sources, source_in_name) {
            (Some(names), _) => names.iter().map(|name| with_prefix(prefix, name)).collect(),
            (None, Some(name)) if holds_envelopes && !name.is_empty() => vec![with_prefix(prefix, &name)],
            (None, _) => Vec::new(),
        };
        Self { label: label.into(), holds_envelopes, sources, base }
    }

    /// The base of the queue that an envelope in this queue calls `name`. It has the same prefix, unless it gives one.
    pub fn base_of_sibling(&self, name: &str) -> Name {
        let (prefix, _) = self.base.rsplit_once(':').unwrap_or_default();
        with_prefix(prefix, name)
    }

    /// The field of a job's hash that says when the job became a dead letter of this queue.
    ///
    /// Its value is called the job's stamp. A job can die more than once, and the stamp tells those deaths apart.
    pub fn stamp_field(&self) -> &'static str {
        if self.holds_envelopes { "timestamp" } else { "finishedOn" }
    }

    pub fn key(&self, suffix: &str) -> String {
        format!("{}:{suffix}", self.base)
    }

    pub fn job_key(&self, id: &[u8]) -> Vec<u8> {
        [self.base.as_bytes(), b":", id].concat()
    }
}

pub fn label_of(base: &str) -> &str {
    match base.rsplit_once(':') {
        Some((DEFAULT_PREFIX, name)) => name,
        _ => base,
    }
}

/// Turns a name into a base. A name with a colon is a base already.
fn with_prefix(prefix: &str, name: &str) -> Name {
    if name.contains(':') { name.into() } else { format!("{prefix}:{name}").into() }
}

/// The queue that an envelope queue is named after: `jobs` for `jobs-dlq`, and empty for a plain `dlq`.
/// Returns `None` for the name of an ordinary queue.
fn source_in_name(name: &str) -> Option<String> {
    // On a cluster the whole name may be a hash tag, as in `{jobs-dlq}`. Its source is then `{jobs}`.
    if let Some(tag) = name.strip_prefix('{').and_then(|name| name.strip_suffix('}')) {
        let source = source_in_name(tag.trim_matches(['{', '}']))?;
        return Some(if source.is_empty() { source } else { format!("{{{source}}}") });
    }
    let lowercase = name.to_ascii_lowercase();
    let source = if let Some(rest) = ENVELOPE_WORDS.iter().find_map(|word| lowercase.strip_suffix(word)) {
        &name[..rest.len()]
    } else {
        // In reverse, so that `dead-letter-queue` is tried before `dead-letter`.
        let mut words = ENVELOPE_WORDS.iter().rev();
        let rest = words.find_map(|word| lowercase.strip_prefix(word)?.strip_prefix(SEPARATORS))?;
        &name[name.len() - rest.len()..]
    };
    Some(source.trim_end_matches(SEPARATORS).to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_drops_only_the_default_prefix_and_leads_back_to_its_queue() {
        for (base, label) in [("bull:a", "a"), ("app:a", "app:a"), ("bull:eu:a", "bull:eu:a"), ("{bull}:a", "{bull}:a")]
        {
            let queue = BullQueue::named(base, &EnvelopeConfig::default());
            assert_eq!(queue.label, label);
            assert_eq!(BullQueue::named(label, &EnvelopeConfig::default()), queue);
        }
    }

    #[test]
    fn a_name_tells_an_envelope_queue_and_its_source() {
        for (name, source) in [
            ("jobs-dlq", Some("bull:jobs")),
            ("app:ordersDLQ", Some("app:orders")),
            ("dlq_mail", Some("bull:mail")),
            ("{jobs-dlq}", Some("bull:{jobs}")),
            ("{jobs}.dead-letter", Some("bull:{jobs}")),
            ("dead-letter-queue", None),
        ] {
            let queue = BullQueue::named(name, &EnvelopeConfig::default());
            assert!(queue.holds_envelopes, "{name}");
            assert_eq!(queue.sources.first().map(|base| &**base), source);
        }
        assert!(!BullQueue::named("letters", &EnvelopeConfig::default()).holds_envelopes);
    }
}
