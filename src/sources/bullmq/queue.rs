//! A BullMQ queue's name, its keys in Redis, and whether it holds failed jobs or envelopes.
//!
//! A queue has two names. Its base, `prefix:name`, starts each of its keys. Its label is what users see: the base
//! without the default prefix `bull`.

use std::sync::Arc;

use super::envelope::JobFormat;
use crate::model::Name;
use crate::sources::SourceConfig;
use crate::sources::format::queue_names::{self, NameVerdict};

const DEFAULT_PREFIX: &str = "bull";

#[derive(Clone, Debug)]
pub struct BullQueue {
    /// The start of each of its keys: `prefix:name`. Either part may hold colons.
    pub base: Name,
    pub label: Name,
    /// True when its waiting jobs are copies of jobs that died in other queues.
    pub holds_envelopes: bool,
    /// True for a name such as `orders-failed`. Such a queue holds envelopes only if its jobs show that it does.
    pub has_doubtful_name: bool,
    pub format: Arc<JobFormat>,
    /// The bases of the queues that its envelopes come from, as far as its name or the config tells.
    pub sources: Vec<Name>,
}

impl BullQueue {
    /// Describes the queue with this label or base. The queue need not exist.
    /// For a doubtful name, `has_shown_envelopes` is asked whether the queue with this base holds envelopes.
    pub fn named(name: &str, config: &SourceConfig, has_shown_envelopes: impl FnOnce(&str) -> bool) -> Self {
        let base = with_prefix(DEFAULT_PREFIX, name);
        let label = label_of(&base);
        let (prefix, bare_name) = base.rsplit_once(':').unwrap_or_default();
        let settings = &config.bullmq.envelope;
        let configured_sources = settings.sources.get(label).or_else(|| settings.sources.get(&*base));
        let verdict = match &settings.queues {
            _ if configured_sources.is_some() => NameVerdict::DeadLetters,
            Some(globs) if globs.matches(label) => NameVerdict::DeadLetters,
            Some(_) => NameVerdict::Ordinary,
            None => judge_name(without_hash_tag(bare_name).unwrap_or(bare_name)),
        };
        let has_doubtful_name = verdict == NameVerdict::Doubtful;
        let holds_envelopes = verdict == NameVerdict::DeadLetters || (has_doubtful_name && has_shown_envelopes(&base));
        let sources = match (configured_sources, source_in_name(bare_name)) {
            (Some(names), _) => names.iter().map(|name| with_prefix(prefix, name)).collect(),
            (None, Some(name)) if holds_envelopes => vec![with_prefix(prefix, &name)],
            (None, _) => Vec::new(),
        };
        let format = Arc::new(JobFormat::of_queue(config, label));
        Self { label: label.into(), holds_envelopes, has_doubtful_name, format, sources, base }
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

/// The common rule for dead letter queues' names, made stricter.
///
/// If a work queue such as `parking-lot-sync` were taken for an envelope queue, each of its jobs would count as a death.
/// So every name needs evidence, unless it says `dlq` or `dead letter`.
fn judge_name(name: &str) -> NameVerdict {
    let letters = name.to_ascii_lowercase().replace(|c: char| !c.is_ascii_alphabetic(), "");
    match queue_names::judge(name) {
        NameVerdict::DeadLetters if !letters.contains("dlq") && !letters.contains("deadletter") => {
            NameVerdict::Doubtful
        }
        verdict => verdict,
    }
}

/// The queue that an envelope queue is named after: `jobs` for `jobs-dlq`, and `{jobs}` for `{jobs-dlq}`.
fn source_in_name(name: &str) -> Option<String> {
    match without_hash_tag(name) {
        Some(tag) => Some(format!("{{{}}}", queue_names::named_origin(tag)?)),
        None => queue_names::named_origin(name).map(String::from),
    }
}

/// On a cluster the whole name may be a hash tag, as in `{jobs-dlq}`. Returns what is inside it.
fn without_hash_tag(name: &str) -> Option<&str> {
    name.strip_prefix('{')?.strip_suffix('}').filter(|tag| !tag.contains(['{', '}']))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named(name: &str) -> BullQueue {
        BullQueue::named(name, &SourceConfig::default(), |_| false)
    }

    #[test]
    fn a_label_drops_only_the_default_prefix_and_leads_back_to_its_queue() {
        for (base, label) in [("bull:a", "a"), ("app:a", "app:a"), ("bull:eu:a", "bull:eu:a"), ("{bull}:a", "{bull}:a")]
        {
            let queue = named(base);
            assert_eq!(queue.label, label);
            assert_eq!(named(label).base, queue.base);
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
            ("ordersdlq", Some("bull:orders")),
            ("orders.dead-letter.queue", Some("bull:orders")),
            ("supplychain.dlq.v1", Some("bull:supplychain")),
            ("dead-letter-queue", None),
        ] {
            let queue = named(name);
            assert!(queue.holds_envelopes, "{name}");
            assert_eq!(queue.sources.first().map(|base| &**base), source);
        }
        assert!(!named("letters").holds_envelopes);
    }

    #[test]
    fn a_doubtful_name_needs_evidence() {
        for name in ["orders-failed", "parking-lot-sync", "error.report.send"] {
            assert!(named(name).has_doubtful_name && !named(name).holds_envelopes, "{name}");
        }
        let proven = BullQueue::named("orders-failed", &SourceConfig::default(), |_| true);
        assert!(proven.holds_envelopes && proven.sources == ["bull:orders"]);
    }
}
