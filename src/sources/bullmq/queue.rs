//! A queue's keys and label, and which of the two patterns it follows.

use super::config::EnvelopeConfig;
use crate::model::Name;

const DEFAULT_PREFIX: &str = "bull";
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
pub struct Queue {
    /// What each of its keys starts with: `prefix:name`. Either part may hold colons.
    pub base: Name,
    pub label: Name,
    /// Its dead letters are its waiting jobs, and not its failed set.
    pub holds_envelopes: bool,
    /// The bases of the queues that its envelopes come from, going by its name or the config.
    pub sources: Vec<Name>,
}

impl Queue {
    /// `name` is a label or a base.
    pub fn named(name: &str, config: &EnvelopeConfig) -> Self {
        let base = qualified(DEFAULT_PREFIX, name);
        let label = label_of(&base);
        let (prefix, bare) = base.rsplit_once(':').unwrap_or_default();
        let stem = envelope_stem(bare);
        let configured = config.sources.get(label).or_else(|| config.sources.get(&*base));
        let holds_envelopes =
            configured.is_some() || config.queues.as_ref().map_or(stem.is_some(), |globs| globs.matches(label));
        let sources = match configured {
            Some(names) => names.iter().map(|name| qualified(prefix, name)).collect(),
            None => {
                stem.filter(|stem| holds_envelopes && !stem.is_empty()).iter().map(|s| qualified(prefix, s)).collect()
            }
        };
        Self { label: label.into(), holds_envelopes, sources, base }
    }

    /// The base of the queue that an envelope means by `name`.
    pub fn neighbour(&self, name: &str) -> Name {
        qualified(self.base.rsplit_once(':').unwrap_or_default().0, name)
    }

    /// The field of a job's hash that says when it became a dead letter here.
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

fn qualified(prefix: &str, name: &str) -> Name {
    if name.contains(':') { name.into() } else { format!("{prefix}:{name}").into() }
}

/// `jobs` for `jobs-dlq`, empty for a plain `dlq`, and `None` for an ordinary queue.
fn envelope_stem(name: &str) -> Option<String> {
    if let Some(tag) = name.strip_prefix('{').and_then(|name| name.strip_suffix('}')) {
        return envelope_stem(tag.trim_matches(['{', '}'])).map(|s| if s.is_empty() { s } else { format!("{{{s}}}") });
    }
    let lower = name.to_ascii_lowercase();
    let ending = ENVELOPE_WORDS.iter().find_map(|word| lower.strip_suffix(word)).map(|rest| &name[..rest.len()]);
    let starting = || {
        let rest = ENVELOPE_WORDS.iter().rev().find_map(|word| lower.strip_prefix(word)?.strip_prefix(SEPARATORS))?;
        Some(&name[name.len() - rest.len()..])
    };
    ending.or_else(starting).map(|stem| stem.trim_end_matches(SEPARATORS).to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_drops_only_the_default_prefix_and_leads_back_to_its_queue() {
        for (base, label) in [("bull:a", "a"), ("app:a", "app:a"), ("bull:eu:a", "bull:eu:a"), ("{bull}:a", "{bull}:a")]
        {
            let queue = Queue::named(base, &EnvelopeConfig::default());
            assert_eq!(queue.label, label);
            assert_eq!(Queue::named(label, &EnvelopeConfig::default()), queue);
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
            let queue = Queue::named(name, &EnvelopeConfig::default());
            assert!(queue.holds_envelopes, "{name}");
            assert_eq!(queue.sources.first().map(|base| &**base), source);
        }
        assert!(!Queue::named("letters", &EnvelopeConfig::default()).holds_envelopes);
    }
}
