//! A set of queues that is given by patterns, such as the queues that a team may see.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Globs, RETRYING};

/// A set of queues. A queue belongs to it if any one entry matches. The default holds every queue.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct QueuePatterns(Vec<QueuePattern>);

/// The queues that match both lists. An empty list matches everything.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct QueuePattern {
    pub source: Globs,
    pub queue: Globs,
}

impl QueuePattern {
    pub fn on_any_source(queue: &Globs) -> Self {
        Self { source: Globs::default(), queue: queue.clone() }
    }

    /// The pattern that matches this one queue.
    pub fn exactly(source: &str, queue: &str) -> Self {
        Self { source: Globs::literal([source]), queue: Globs::literal([without_retrying(queue)]) }
    }
}

impl QueuePatterns {
    pub fn all() -> Self {
        QueuePattern::default().into()
    }

    /// Exactly these queues. Each is given as its source and its name.
    pub fn exactly<S: AsRef<str>>(queues: impl IntoIterator<Item = (S, S)>) -> Self {
        queues.into_iter().map(|(source, queue)| QueuePattern::exactly(source.as_ref(), queue.as_ref())).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether it holds every queue of every source.
    pub fn is_all(&self) -> bool {
        self.0.iter().any(|pattern| pattern.source.admits_all() && pattern.queue.admits_all())
    }

    pub fn has_queue(&self, source: &str, queue: &str) -> bool {
        let queue = without_retrying(queue);
        self.0.iter().any(|pattern| pattern.source.admits(source) && pattern.queue.admits(queue))
    }

    /// Whether a queue of this source could belong to it.
    pub fn reaches_source(&self, source: &str) -> bool {
        self.0.iter().any(|pattern| pattern.source.admits(source))
    }

    /// Whether every queue of this source belongs to it.
    pub fn has_whole_source(&self, source: &str) -> bool {
        self.0.iter().any(|pattern| pattern.source.admits(source) && pattern.queue.admits_all())
    }

    /// Whether every queue of `other` is certain to belong to it, including queues that do not exist yet.
    pub fn contains(&self, other: &Self) -> bool {
        other.0.iter().all(|wanted| wanted.queue.each().all(|queue| self.has_pattern(Some(&wanted.source), &queue)))
    }

    /// Whether every queue name that `queues` matches belongs to it, on at least one source.
    pub fn contains_names(&self, queues: &Globs) -> bool {
        queues.each().all(|queue| self.has_pattern(None, &queue))
    }

    fn has_pattern(&self, source: Option<&Globs>, queue: &Globs) -> bool {
        self.0.iter().any(|own| source.is_none_or(|source| own.source.contains(source)) && own.queue.contains(queue))
    }
}

/// The first failures of a queue's jobs are counted under a name of their own, but they belong to the queue.
pub fn without_retrying(queue: &str) -> &str {
    queue.strip_suffix(RETRYING).unwrap_or(queue)
}

impl Default for QueuePatterns {
    fn default() -> Self {
        Self::all()
    }
}

impl From<QueuePattern> for QueuePatterns {
    fn from(pattern: QueuePattern) -> Self {
        Self(vec![pattern])
    }
}

impl FromIterator<QueuePattern> for QueuePatterns {
    /// A pattern that is repeated is kept once.
    fn from_iter<I: IntoIterator<Item = QueuePattern>>(patterns: I) -> Self {
        let mut different = Vec::new();
        for pattern in patterns {
            if !different.contains(&pattern) {
                different.push(pattern);
            }
        }
        Self(different)
    }
}

impl fmt::Display for QueuePatterns {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_all() {
            return out.write_str("all queues");
        }
        let describe = |pattern: &QueuePattern| match (pattern.queue.admits_all(), pattern.source.admits_all()) {
            (true, _) => format!("all queues on {}", pattern.source),
            (false, true) => pattern.queue.to_string(),
            (false, false) => format!("{} on {}", pattern.queue, pattern.source),
        };
        out.write_str(&self.0.iter().map(describe).collect::<Vec<_>>().join("; "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pattern(source: &[&str], queue: &[&str]) -> QueuePattern {
        QueuePattern { source: Globs::new(source), queue: Globs::new(queue) }
    }

    #[test]
    fn a_queue_must_match_the_source_and_the_name_of_one_entry() {
        let queues = QueuePatterns::from_iter([pattern(&["eu"], &["billing"]), pattern(&["us"], &["mail"])]);
        assert!(queues.has_queue("eu", "billing") && queues.has_queue("us", "mail (retrying)"));
        assert!(!queues.has_queue("us", "billing") && !queues.is_all() && !queues.has_whole_source("eu"));
        assert!(QueuePatterns::from(pattern(&[], &["*"])).is_all());
        assert!(!QueuePatterns::from_iter([]).has_queue("eu", "billing"));
    }

    /// Tries every pair of patterns of up to three characters against every name of up to four.
    #[test]
    fn a_pattern_that_is_contained_matches_no_name_outside() {
        let texts = |letters: &str, length: usize| {
            let mut all = vec![String::new()];
            for _ in 0..length {
                let longer = all.iter().flat_map(|text| letters.chars().map(move |last| format!("{text}{last}")));
                all = longer.chain([String::new()]).collect();
            }
            all
        };
        let names = texts("ab", 4);
        let sets: Vec<QueuePatterns> = texts("ab*?", 3).iter().map(|text| pattern(&[], &[text]).into()).collect();
        for own in &sets {
            assert!(own.contains(own), "{own}");
            for other in sets.iter().filter(|other| own.contains(other)) {
                let outside = names.iter().find(|name| other.has_queue("s", name) && !own.has_queue("s", name));
                assert_eq!(outside, None, "{own} was said to contain {other}");
            }
        }
        let team = QueuePatterns::from(pattern(&[], &["billing*"]));
        assert!(team.contains(&pattern(&["eu"], &["billing-*", "billing"]).into()));
        assert!(!team.contains(&pattern(&["eu"], &[]).into()));
    }
}
