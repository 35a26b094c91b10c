//! What a topic's name says about it. The rule for dead letter names is the format layer's, and this file adds Kafka's
//! cases.

use crate::sources::SourceConfig;
use crate::sources::format::queue_names::{self, NameVerdict};

const SEPARATORS: [char; 3] = ['.', '-', '_'];
const MAX_TOPIC_BYTES: usize = 249;

/// Whether the source watches the topic, going by its name. `Doubtful` leaves the decision to its records.
pub fn judge(source: &SourceConfig, topic: &str) -> NameVerdict {
    let patterns = &source.kafka.topics;
    // Retry topics and Kafka's own topics are watched only when the config has their exact name.
    let needs_exact_name = retry(topic).is_some() || topic.starts_with("__");
    if !source.watches(topic) || (needs_exact_name && !patterns.patterns().any(|pattern| pattern == topic)) {
        return NameVerdict::Ordinary;
    }
    if !patterns.is_empty() {
        return if patterns.matches(topic) { NameVerdict::DeadLetters } else { NameVerdict::Ordinary };
    }
    let belongs_to_streams = matches!(topic.rsplit(SEPARATORS).next(), Some("changelog" | "repartition"));
    if belongs_to_streams { NameVerdict::Ordinary } else { queue_names::judge(topic) }
}

/// Whether the name alone makes the source watch the topic.
pub fn is_watched(source: &SourceConfig, topic: &str) -> bool {
    judge(source, topic) == NameVerdict::DeadLetters
}

/// The original topic of a retry topic, and the first number in its name: `orders` and 1000 for `orders-retry-1000-1`.
pub fn retry(topic: &str) -> Option<(&str, Option<i64>)> {
    let stem = topic.trim_end_matches(|c: char| c.is_ascii_digit() || SEPARATORS.contains(&c));
    let origin = stem.strip_suffix("retry")?.strip_suffix(SEPARATORS)?;
    Some((origin, topic[stem.len()..].split(SEPARATORS).find_map(|number| number.parse().ok())))
}

/// Whether Kafka allows the text as the name of a topic.
pub fn is_legal(topic: &str) -> bool {
    (1..=MAX_TOPIC_BYTES).contains(&topic.len())
        && topic.bytes().all(|byte| byte.is_ascii_alphanumeric() || SEPARATORS.contains(&char::from(byte)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Globs;

    #[test]
    fn the_usual_names_are_found() {
        let source = SourceConfig::default();
        for topic in [
            "orders.DLT",
            "orders-dlt",
            "orders-timeout-dlt",
            "dlq-sink",
            "orders_dlq",
            "ordersDLQ",
            "error.orders.billing",
            "dead-letter-topic-prices",
            "orders.deadletter",
            "dead_messages",
            "retry-orders-dlt",
        ] {
            assert!(is_watched(&source, topic), "{topic}");
        }
        for topic in
            ["orders", "orders-retry", "orders-dlq-retry-1000-1", "error.log", "dlq-app-counts-changelog", "__dlq"]
        {
            assert!(!is_watched(&source, topic), "{topic}");
        }
    }

    #[test]
    fn a_pattern_replaces_the_usual_names_and_takes_a_retry_topic_only_by_name() {
        let mut source = SourceConfig { exclude: Globs::new(["*-old"]), ..SourceConfig::default() };
        source.kafka.topics = Globs::new(["failed*", "parked-retry"]);
        let topics = ["failed", "failed-retry-0", "failed-old", "orders-dlt", "parked-retry"];
        assert_eq!(topics.map(|topic| is_watched(&source, topic)), [true, false, false, false, true]);
    }

    #[test]
    fn a_name_gives_away_the_origin() {
        assert_eq!(retry("orders-retry-1000-1"), Some(("orders", Some(1000))));
        assert_eq!(retry("orders-retry"), Some(("orders", None)));
    }
}
