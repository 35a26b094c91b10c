//! What a topic's name says about it.

use crate::sources::SourceConfig;

const SEPARATORS: [char; 3] = ['.', '-', '_'];
const MAX_TOPIC_BYTES: usize = 249;

pub fn is_watched(source: &SourceConfig, topic: &str) -> bool {
    let patterns = &source.kafka.topics;
    let matches = if patterns.is_empty() { looks_dead(topic) } else { patterns.matches(topic) };
    let in_passing = retry(topic).is_some() || topic.starts_with("__");
    matches && source.watches(topic) && (!in_passing || patterns.patterns().any(|pattern| pattern == topic))
}

fn looks_dead(topic: &str) -> bool {
    let name = topic.to_ascii_lowercase();
    let words: Vec<_> = name.split(SEPARATORS).collect();
    let of_streams = matches!(words.last(), Some(&("changelog" | "repartition")));
    let marked = words.iter().any(|word| matches!(*word, "dlt" | "dlq") || word.contains("deadletter"))
        || words.windows(2).any(|pair| matches!(pair, ["dead", "letter" | "letters" | "messages"]))
        || ["DLT", "DLQ", "Dlt", "Dlq"].iter().any(|suffix| topic.ends_with(suffix))
        || (topic.starts_with("error.") && topic.matches('.').count() >= 2);
    marked && !of_streams
}

/// For `orders-retry`, `orders-retry-0` and `orders-retry-1000-1`: `orders`, and the first number.
pub fn retry(topic: &str) -> Option<(&str, Option<i64>)> {
    let stem = topic.trim_end_matches(|c: char| c.is_ascii_digit() || SEPARATORS.contains(&c));
    let origin = stem.strip_suffix("retry")?.strip_suffix(SEPARATORS)?;
    Some((origin, topic[stem.len()..].split(SEPARATORS).find_map(|number| number.parse().ok())))
}

/// The topic that a dead letter topic is named after.
pub fn named_origin(topic: &str) -> Option<&str> {
    if let Some(rest) = topic.strip_prefix("error.") {
        return rest.rsplit_once('.').map(|(origin, _)| origin);
    }
    let marks = |word: &str| word.eq_ignore_ascii_case("dlt") || word.eq_ignore_ascii_case("dlq");
    let before = topic.rsplit_once(SEPARATORS).filter(|(_, word)| marks(word)).map(|(origin, _)| origin);
    before.or_else(|| topic.split_once(SEPARATORS).filter(|(word, _)| marks(word)).map(|(_, origin)| origin))
}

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
        let topics = ["a.b.DLT", "error.a.b.billing", "dlq-a.b", "failed"];
        assert_eq!(topics.map(named_origin), [Some("a.b"), Some("a.b"), Some("a.b"), None]);
    }
}
