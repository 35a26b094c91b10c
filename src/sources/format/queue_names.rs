//! The rule that tells from a name whether a queue or topic holds dead letters. It is the same on every broker.

use std::ops::Range;

use super::vocabulary::starts_word;

/// Words that only dead letter queues have in their names. A pair of words counts too, as `dead-letter` does.
const CERTAIN_WORDS: [&str; 11] = [
    "dlq",
    "dlqs",
    "dlt",
    "dlx",
    "deadletter",
    "deadletters",
    "deadlettered",
    "deadletterqueue",
    "deadmessages",
    "parkinglot",
    "poison",
];
/// Words that are certain at the end of a name only. `XQ` is Dramatiq's.
const CERTAIN_ENDINGS: [&str; 2] = ["dead", "xq"];
/// Words that business events have too, as in `payment.failed`. They count at either end of a name.
const DOUBTFUL_WORDS: [&str; 9] =
    ["failed", "failure", "failures", "error", "errors", "skipped", "dead", "parked", "quarantine"];
/// Words that may follow the telling one, as in `orders.failed.queue`.
const TRAILING_WORDS: [&str; 5] = ["queue", "topic", "q", "jobs", "messages"];

/// What a name says about its queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NameVerdict {
    DeadLetters,
    /// It needs other evidence, such as `Reading::is_surely_dead_letter` for its messages, or having no consumer.
    Doubtful,
    Ordinary,
}

/// Judges the name of a queue or a topic.
pub fn judge(name: &str) -> NameVerdict {
    telling_part(name).map_or(NameVerdict::Ordinary, |(verdict, _)| verdict)
}

/// The name of the queue that a dead letter queue is named after: `orders` for `orders.dlq` and for `dlq-orders`.
pub fn named_origin(name: &str) -> Option<&str> {
    if let Some(destination) = cloud_stream_destination(name) {
        return Some(destination);
    }
    let (verdict, telling) = telling_part(name)?;
    let rest = if telling.start > 0 { &name[..telling.start] } else { &name[telling.end..] };
    let origin = rest.trim_matches(['.', '-', '_', ':', ' ']);
    // `jobs` is a common name for a queue, so `jobs-dlq` and `dlq-jobs` point to it. `failed_jobs` points to none.
    let fillers = if verdict == NameVerdict::Doubtful { &TRAILING_WORDS[..] } else { &["queue", "topic", "q"] };
    let is_filler = telling.start == 0 && is_one_of(origin, fillers);
    (!origin.is_empty() && !is_filler).then_some(origin)
}

/// Spring Cloud Stream names a dead letter topic `error.DESTINATION.GROUP`.
fn cloud_stream_destination(name: &str) -> Option<&str> {
    name.strip_prefix("error.")?.rsplit_once('.').map(|(destination, _)| destination)
}

/// The verdict, and the part of the name that led to it.
fn telling_part(name: &str) -> Option<(NameVerdict, Range<usize>)> {
    let mut words = words(name);
    let text = |word: &Range<usize>| &name[word.clone()];
    for (index, word) in words.iter().enumerate().rev() {
        if let Some(before) = index.checked_sub(1).map(|before| &words[before])
            && is_one_of(&[text(before), text(word)].concat(), &CERTAIN_WORDS)
        {
            return Some((NameVerdict::DeadLetters, before.start..word.end));
        }
        let without_number = text(word).trim_end_matches(|c: char| c.is_ascii_digit());
        if is_one_of(without_number, &CERTAIN_WORDS) || text(word).to_ascii_lowercase().contains("deadletter") {
            return Some((NameVerdict::DeadLetters, word.clone()));
        }
    }
    if cloud_stream_destination(name).is_some() || name == "EasyNetQ_Default_Error_Queue" {
        return Some((NameVerdict::DeadLetters, 0..name.len()));
    }
    if let Some(rest) = name.to_ascii_lowercase().strip_suffix("dlq") {
        return Some((NameVerdict::DeadLetters, rest.len()..name.len()));
    }
    let is_version = |word: &str| word.trim_start_matches(['v', 'V']).bytes().all(|byte| byte.is_ascii_digit());
    while words.len() > 1 && words.last().is_some_and(|it| is_one_of(text(it), &TRAILING_WORDS) || is_version(text(it)))
    {
        words.pop();
    }
    let last = words.last()?;
    if words.len() > 1 && is_one_of(text(last), &CERTAIN_ENDINGS) {
        return Some((NameVerdict::DeadLetters, last.clone()));
    }
    let doubtful = [last, words.first()?].into_iter().find(|word| is_one_of(text(word), &DOUBTFUL_WORDS))?;
    Some((NameVerdict::Doubtful, doubtful.clone()))
}

fn is_one_of(word: &str, list: &[&str]) -> bool {
    list.iter().any(|listed| word.eq_ignore_ascii_case(listed))
}

/// Where each word of the name is.
pub fn words(name: &str) -> Vec<Range<usize>> {
    let mut words: Vec<Range<usize>> = Vec::new();
    for (index, _) in name.bytes().enumerate().filter(|(_, byte)| byte.is_ascii_alphanumeric()) {
        match words.last_mut() {
            Some(word) if !starts_word(name.as_bytes(), index) => word.end = index + 1,
            _ => words.push(index..index + 1),
        }
    }
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_certain_doubtful_or_ordinary() {
        let certain = "orders.dlq2 dlq1 \
            orders.DLT ordersdlq dlq-sink ordersDLQ ordersDlq supplychain.dlq.v1 orders.dead-letter.queue orders.dead \
            orders.parking-lot poison_queue dead_messages error.orders.billing OrdersDeadLetter default.XQ {mail-dlq}";
        let doubtful = "orders.failed orders-error orders_error failed failed_jobs payment.failed.v2 error error.log";
        let ordinary = "orders deadline-reminders terror-alerts orders-retry user.failed.logins.daily queue zamówienia";
        for (names, verdict) in
            [(certain, NameVerdict::DeadLetters), (doubtful, NameVerdict::Doubtful), (ordinary, NameVerdict::Ordinary)]
        {
            for name in names.split_whitespace() {
                assert_eq!(judge(name), verdict, "{name}");
            }
        }
    }

    #[test]
    fn a_name_gives_away_the_origin() {
        for name in ["a.b.DLT", "error.a.b.billing", "dlq-a.b", "a.b.dead-letter.queue", "a.b_error", "a.b.dlq.v1"] {
            assert_eq!(named_origin(name), Some("a.b"), "{name}");
        }
        assert_eq!(["jobs-dlq", "dlq-jobs", "jobs.failed"].map(named_origin), [Some("jobs"); 3]);
        assert_eq!(["failed", "failed_jobs", "dead-letter-queue", "orders"].map(named_origin), [None; 4]);
    }
}
