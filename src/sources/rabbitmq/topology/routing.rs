//! Where an exchange sends a message.

use std::collections::BTreeSet;

use super::{Binding, Exchange, OWN_PREFIX, Queue, Vhost};

#[derive(Default)]
pub struct Route<'a> {
    /// Without dlqd's own.
    pub queues: BTreeSet<&'a str>,
    /// Those that it passes.
    pub exchanges: BTreeSet<&'a str>,
}

impl Vhost {
    /// Where a message with this key can go. Without a key, where any message can.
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
                surely_routed |= taken == Some(true);
                match taken {
                    Some(false) => {}
                    _ if binding.destination_type == "queue" => _ = route.queues.insert(&binding.destination),
                    _ => ahead.extend(self.exchanges.get(&binding.destination)),
                }
            }
            if !surely_routed {
                ahead.extend(exchange.alternate.as_ref().and_then(|name| self.exchanges.get(name)));
            }
        }
        route
    }

    /// The keys that a queue's dead letters carry. `None` stands for keys that cannot be known.
    pub fn dead_letter_keys<'a>(&self, queue: &'a Queue) -> BTreeSet<Option<&'a str>> {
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
            // A queue that dead-letters into itself is caught by a catch-all policy, and feeds nobody.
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
    /// One direct exchange may serve thousands of dead letter queues.
    fn candidates(&self, key: Option<&str>) -> &[Binding] {
        let Some(key) = key.filter(|_| self.kind == "direct") else { return &self.bindings };
        let rest = &self.bindings[self.bindings.partition_point(|binding| binding.routing_key.as_str() < key)..];
        &rest[..rest.partition_point(|binding| binding.routing_key == key)]
    }

    /// `None` when it depends on what is not known.
    fn takes(&self, binding: &Binding, key: Option<&str>) -> Option<bool> {
        match self.kind.as_str() {
            "fanout" => Some(true),
            "direct" => Some(key? == binding.routing_key),
            "topic" if binding.routing_key == "#" => Some(true),
            "topic" => Some(topic_matches(&binding.routing_key, key?)),
            _ => None,
        }
    }
}

fn topic_matches(pattern: &str, key: &str) -> bool {
    let words: Vec<_> = key.split('.').filter(|_| !key.is_empty()).collect();
    // Whether the pattern so far can match the first n words.
    let mut matched: Vec<_> = (0..=words.len()).map(|n| n == 0).collect();
    for part in pattern.split('.').filter(|_| !pattern.is_empty()) {
        if part == "#" {
            (1..=words.len()).for_each(|n| matched[n] |= matched[n - 1]);
        } else {
            (1..=words.len()).rev().for_each(|n| matched[n] = matched[n - 1] && (part == "*" || part == words[n - 1]));
            matched[0] = false;
        }
    }
    matched[words.len()]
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
