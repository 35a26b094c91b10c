//! Tests of which queues count as dead letter queues, and helpers that build a vhost for other unit tests.

use serde_json::{Value, json};

use super::*;

/// Builds a classic queue. Each setting is an argument without its `x-`, except `consumers` (0 by default).
pub fn queue(name: &str, settings: Value) -> Value {
    let settings = settings.as_object().unwrap();
    let arguments: serde_json::Map<_, _> =
        settings.iter().map(|(key, value)| (format!("x-{key}"), value.clone())).collect();
    json!({ "name": name, "type": "classic", "durable": true, "arguments": arguments, "consumers": settings.get("consumers").unwrap_or(&json!(0)) })
}

/// Builds a vhost. Each binding is "exchange key destination". An exchange is direct, unless its name starts with another type.
pub fn vhost(queues: &[Value], bindings: &[&str], policies: Value) -> Vhost {
    let mut exchanges = Vec::new();
    let mut listed = Vec::new();
    for binding in bindings {
        let [source, key, to] = binding.split(' ').collect::<Vec<_>>()[..] else { panic!("{binding}") };
        let kind = ["topic", "fanout"].into_iter().find(|kind| source.starts_with(kind)).unwrap_or("direct");
        let to_kind = if queues.iter().any(|queue| queue["name"] == to) { "queue" } else { "exchange" };
        exchanges.push(json!({ "name": source, "type": kind, "durable": true }));
        listed.push(json!({ "source": source, "routing_key": key, "destination": to, "destination_type": to_kind }));
    }
    let listing = json!({ "queues": queues, "exchanges": exchanges, "bindings": listed, "policies": policies });
    Vhost::new("/".into(), BrokerVersion(4, 2), serde_json::from_value(listing).unwrap(), &Globs::default())
}

fn to(exchange: &str, key: &str) -> Value {
    json!({ "dead-letter-exchange": exchange, "dead-letter-routing-key": key })
}

fn plain(name: &str) -> Value {
    queue(name, json!({}))
}

/// Asserts that exactly these queues are dead letter queues.
#[track_caller]
fn check(vhost: &Vhost, expected: &[&str]) {
    let found = vhost.queues.values().filter(|queue| queue.role == QueueRole::DeadLetters);
    assert_eq!(found.map(|queue| queue.name.as_str()).collect::<Vec<_>>(), expected);
}

#[test]
fn dead_letters_are_followed_through_keys_and_exchanges() {
    let queues =
        [queue("a", to("first", "k")), queue("b", to("", "parked")), plain("bin"), plain("parked"), plain("c")];
    check(&vhost(&queues, &["first k topic1", "topic1 * bin", "first other c"], json!([])), &["bin", "parked"]);
}

#[test]
fn the_binding_of_a_replay_is_not_one_of_the_queues_own() {
    let vhost = vhost(&[plain("orders.dlq")], &["dlx k orders.dlq", "dlqd.replay.1f k orders.dlq"], json!([]));
    let sources: Vec<_> = vhost.queues["orders.dlq"].bindings.iter().map(|binding| &binding.source).collect();
    assert_eq!(sources, ["dlx"]);
}

#[test]
fn a_retry_loop_holds_no_dead_letter_queue() {
    let with_ttl = json!({ "dead-letter-exchange": "main", "message-ttl": 5000 });
    let by_message = json!({ "dead-letter-exchange": "main" });
    for (name, wait) in [("later", &with_ttl), ("orders.dlq", &with_ttl), ("later", &by_message)] {
        let queues = [queue("orders", json!({ "dead-letter-exchange": "again" })), queue(name, wait.clone())];
        check(&vhost(&queues, &["main k orders", &format!("again k {name}")], json!([])), &[]);
    }
}

#[test]
fn the_target_of_a_delay_queue_is_a_work_queue() {
    let delay = json!({ "dead-letter-exchange": "", "dead-letter-routing-key": "mail", "message-ttl": 1 });
    check(&vhost(&[queue("soon", delay), queue("mail", json!({ "consumers": 1 }))], &[], json!([])), &[]);
    check(&vhost(&[queue("mail.delay", to("", "mail")), plain("mail")], &[], json!([])), &[]);
}

#[test]
fn a_work_queue_with_a_ttl_and_no_worker_still_has_its_dead_letter_queue() {
    let work = json!({ "dead-letter-exchange": "", "dead-letter-routing-key": "bin", "message-ttl": 1 });
    check(&vhost(&[queue("mail", work), plain("bin")], &[], json!([])), &["bin"]);
}

#[test]
fn a_catch_all_policy_does_not_hide_the_dead_letter_queues() {
    let policy =
        json!([{ "pattern": "^(?!amq\\.).*", "apply-to": "all", "definition": { "dead-letter-exchange": "fanout1" } }]);
    check(
        &vhost(&[plain("a"), plain("bin"), plain("copy")], &["fanout1 k bin", "fanout1 k copy"], policy),
        &["bin", "copy"],
    );
}

#[test]
fn a_doubtful_name_counts_without_a_consumer_if_it_names_another_queue_or_none() {
    let queues = ["failed_jobs", "mail", "mail.failed", "payment.failed", "poison_queue", "work.XQ"].map(plain);
    check(&vhost(&queues, &[], json!([])), &["failed_jobs", "mail.failed", "poison_queue", "work.XQ"]);
    check(&vhost(&[queue("failed", json!({ "consumers": 1 }))], &[], json!([])), &[]);
}

#[test]
fn the_frameworks_names_are_known_and_events_are_not_mistaken_for_them() {
    let dead = ["error", "orders.billing.dlq", "ordersDLQ", "submit_error", "submit_skipped", "x-dead-letters"];
    let others = ["submit", "payment.failed", "deadline", "error-reports", "dlqd.tap.1"];
    check(&vhost(&dead.iter().chain(&others).map(|name| plain(name)).collect::<Vec<_>>(), &[], json!([])), &dead);
}
