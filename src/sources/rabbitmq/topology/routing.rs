//! Works out where an exchange sends a message, and from that, where each queue's dead letters end.

use std::collections::BTreeSet;

use super::{Binding, Exchange, OWN_PREFIX, RabbitQueue, Vhost};

/// Where a message can go.
#[derive(Default)]
pub struct Route<'a> {
    /// The queues that it can reach, without dlqd's taps.
    pub queues: BTreeSet<&'a str>,
    /// The exchanges that it can pass on the way.
    pub exchanges: BTreeSet<&'a str>,
}

/// Whether a binding takes a message.
#[derive(Clone, Copy, PartialEq)]
enum Taken {
    Yes,
    No,
    /// It depends on something that dlqd does not know, such as the message's headers.
    Maybe,
}

impl Vhost {
    /// Returns where a message with this routing key can go. Without a key, it returns where any message can go.
    pub fn route<'a>(&'a self, exchange: &str, key: Option<&str>) -> Route<'a> {
        let mut route = Route::default();
        if exchange.is_empty() {
            route.queues.extend(key.and_then(|key| self.queues.get(key)).map(|queue| queue.name.as_str()));
            return route;
        }
        let mut ahead: Vec<_> = self.exchanges.get(exchange).into_iter().collect();
        while let Some(exchange) = ahead.pop() {
            if !route.exchanges.insert(&exchange.name) {
                continue;
            }
            let mut surely_routed = false;
            for binding in
                exchange.candidates(key).iter().filter(|binding| !binding.destination.starts_with(OWN_PREFIX))
            {
                let taken = exchange.takes(binding, key);
                surely_routed |= taken == Taken::Yes;
                if taken == Taken::No {
                    continue;
                }
                if binding.destination_type == "queue" {
                    route.queues.insert(&binding.destination);
                } else {
                    ahead.extend(self.exchanges.get(&binding.destination));
                }
            }
            if !surely_routed {
                ahead.extend(exchange.alternate.as_ref().and_then(|name| self.exchanges.get(name)));
            }
        }
        route
    }

    /// Returns the routing keys that a queue's dead letters carry. `None` stands for keys that cannot be known.
    /// Unless the queue sets a key, a dead letter keeps the key with which it was published.
    pub fn dead_letter_keys<'a>(&self, queue: &'a RabbitQueue) -> BTreeSet<Option<&'a str>> {
        let literal = |binding: &'a Binding| match self.exchanges.get(&binding.source)?.kind.as_str() {
            "direct" => Some(binding.routing_key.as_str()),
            "topic" if !binding.routing_key.contains(['*', '#']) => Some(binding.routing_key.as_str()),
            _ => None,
        };
        let bindings = || queue.bindings.iter().filter(|binding| !binding.source.starts_with(OWN_PREFIX));
        match queue.dead_letter_key() {
            Some(key) => [Some(key)].into(),
            None if bindings().next().is_none() => [Some(queue.name.as_str())].into(),
            None => bindings().map(literal).collect(),
        }
    }

    /// Sets each queue's `targets` and `feeders`.
    pub(super) fn follow_dead_letters(&mut self) {
        let mut edges = Vec::new();
        for queue in self.queues.values().filter(|queue| !queue.name.starts_with(OWN_PREFIX)) {
            let Some(exchange) = queue.dead_letter_exchange() else { continue };
            let keys = self.dead_letter_keys(queue);
            let mut targets: BTreeSet<_> = keys.into_iter().flat_map(|key| self.route(exchange, key).queues).collect();
            if targets.is_empty() && queue.dead_letter_key().is_none() {
                // Messages may also come by the default exchange, or with further keys in CC.
                let key = exchange.is_empty().then_some(queue.name.as_str());
                targets = self.route(exchange, key).queues;
            }
            edges.push((queue.name.clone(), targets.into_iter().map(str::to_owned).collect::<Vec<_>>()));
        }
        for (name, targets) in edges {
            // A queue that dead-letters into itself is a DLQ under a catch-all policy. It feeds no other queue.
            if !targets.contains(&name) {
                for target in &targets {
                    self.queues.entry(target.clone()).and_modify(|target| target.feeders.push(name.clone()));
                }
            }
            self.queues.entry(name).and_modify(|queue| queue.targets = targets);
        }
    }
}

impl Exchange {
    /// Returns the bindings that may take this key. A direct exchange can have thousands, so those are searched by key.
    fn candidates(&self, key: Option<&str>) -> &[Binding] {
        let ("direct", Some(key)) = (self.kind.as_str(), key) else { return &self.bindings };
        let rest = &self.bindings[self.bindings.partition_point(|binding| binding.routing_key.as_str() < key)..];
        &rest[..rest.partition_point(|binding| binding.routing_key == key)]
    }

    fn takes(&self, binding: &Binding, key: Option<&str>) -> Taken {
        let matches = match (self.kind.as_str(), key) {
            ("fanout", _) => true,
            ("topic", _) if binding.routing_key == "#" => true,
            ("topic", Some(key)) => topic_matches(&binding.routing_key, key),
            ("direct", Some(key)) => key == binding.routing_key,
            _ => return Taken::Maybe,
        };
        if matches { Taken::Yes } else { Taken::No }
    }
}

/// Whether a topic binding's pattern matches a key. `*` stands for one word, and `#` for any number of words.
fn topic_matches(pattern: &str, key: &str) -> bool {
    let words = split_words(key);
    // `matched[n]` says whether the parts of the pattern so far can match the first n words.
    let mut matched = vec![false; words.len() + 1];
    matched[0] = true;
    for part in split_words(pattern) {
        if part == "#" {
            for n in 1..=words.len() {
                matched[n] |= matched[n - 1];
            }
        } else {
            for n in (1..=words.len()).rev() {
                matched[n] = matched[n - 1] && (part == "*" || part == words[n - 1]);
            }
            matched[0] = false;
        }
    }
    matched[words.len()]
}

fn split_words(key: &str) -> Vec<&str> {
    if key.is_empty() { Vec::new() } else { key.split('.').collect() }
}

#[cfg(test)]
mod tests {
    use super::topic_matches;

    #[test]
    fn topics_match_by_whole_words() {
        for (pattern, key, matches) in [
            ("a.*", "a.b", true),
            ("a.*", "a", false),
            ("a.*", "a.b.c", false),
            ("a.#", "a", true),
            ("#.c", "a.b.c", true),
            ("a.#.#.c", "a.c", true),
            ("*", "", false),
            ("", "", true),
            ("a", "ab", false),
        ] {
            assert_eq!(topic_matches(pattern, key), matches, "{pattern} {key}");
        }
    }
}
