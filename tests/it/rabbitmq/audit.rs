//! The audit finds each setting that loses dead letters, and reports nothing on a sound set-up.

use std::collections::BTreeSet;

use lapin::BasicProperties;
use serde_json::{Value, json};

use super::broker::Release;
use super::vhost::{TestVhost, at_least_once, quorum};
use crate::support::{dlqd, eventually};

on_both_releases!(
    each_way_to_lose_dead_letters_is_found,
    a_sound_set_up_has_no_findings,
    a_policy_is_reported_exactly_when_the_broker_ignores_it
);

/// Runs the audit as a user who may only monitor. Returns the exit code and the findings.
async fn audit(vhost: &TestVhost<'_>) -> (i32, Vec<Value>) {
    let user = vhost.user(["^$"; 3]).await;
    let output = dlqd(&["audit", &vhost.url("").replace("guest:guest", &format!("{user}:{user}")), "--json"]).await;
    let json = output.json();
    (output.code, json.get("findings").unwrap_or(&json).as_array().unwrap().clone())
}

async fn each_way_to_lose_dead_letters_is_found(release: Release) {
    let vhost = TestVhost::new(release).await;
    vhost.exchange("dlx", "direct").await;
    vhost.queue("bin", json!({})).await;
    vhost.bind("dlx", "dead", "bin").await;
    let to =
        |exchange: &str, key: &str| json!({ "x-dead-letter-exchange": exchange, "x-dead-letter-routing-key": key });
    let with = |mut base: Value, more: Value| {
        base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        base
    };
    let safe = |more: Value| with(to("dlx", "dead"), more);
    let ttl = || json!({ "x-message-ttl": 60_000 });
    let v3 = release == Release::V3;
    let v4 = release == Release::V4;
    let only = |applies: bool, check: &'static str| if applies { check } else { "" };

    let mut expected = BTreeSet::new();
    for (name, arguments, checks) in [
        ("bare", json!({}), "no_dead_letter_exchange"),
        ("missing", to("gone", "dead"), "dead_letter_exchange_missing"),
        ("unbound", to("dlx", "other"), "dead_letter_unroutable"),
        ("own-key", json!({ "x-dead-letter-exchange": "dlx" }), "dead_letter_unroutable"),
        ("no-queue", to("", "nobody"), "dead_letter_unroutable"),
        ("stuck", with(at_least_once(), to("dlx", "other")), "dead_letter_unroutable"),
        ("by-policy", json!({}), "policy_ignored"),
        ("shadowed", json!({}), "policy_overridden"),
        (
            "weak",
            safe(with(quorum(), json!({ "x-dead-letter-strategy": "at-least-once" }))),
            "at_least_once_needs_reject_publish",
        ),
        ("ttl.dlq", ttl(), "dlq_ttl"),
        ("short.dlq", json!({ "x-max-length-bytes": 1000 }), "dlq_length_limit"),
        ("full.dlq", json!({ "x-max-length": 10, "x-overflow": "reject-publish" }), "dlq_rejects_when_full"),
        ("into-full", to("", "full.dlq"), ""),
        ("expiring", safe(json!({ "x-expires": 3_600_000 })), "queue_expires"),
        ("expiring.dlq", json!({ "x-expires": 3_600_000 }), "queue_expires"),
        (
            "limited",
            with(quorum(), json!({ "x-delivery-limit": 3 })),
            "no_dead_letter_exchange delivery_limit_without_dlx",
        ),
        ("default.dlq", quorum(), only(v4, "dlq_delivery_limit")),
        ("unlimited.dlq", with(quorum(), json!({ "x-delivery-limit": -1 })), only(v3, "dlq_delivery_limit")),
        ("itself", json!({ "x-dead-letter-exchange": "" }), "dead_letter_cycle"),
        ("caught.dlq", json!({}), "dead_letter_cycle"),
        ("ping", with(to("", "pong"), ttl()), "dead_letter_cycle"),
        ("pong", with(to("", "ping"), ttl()), "dead_letter_cycle"),
        ("overflowing", safe(quorum()), "reject_publish_dlx_on_quorum"),
        ("stream.dlq", json!({ "x-queue-type": "stream" }), only(v3, "stream_dlq")),
        ("into-stream", to("", "stream.dlq"), ""),
        ("transient.dlq", json!({}), "transient_dead_letters"),
        ("fragile.dlq", json!({}), "exchange_not_durable"),
    ] {
        expected.extend(checks.split_whitespace().map(|check| format!("{name} {check}")));
        if arguments.get("x-dead-letter-exchange").is_some() {
            expected.insert(format!("{name} hard_coded_arguments"));
        }
        vhost.queue(name, arguments).await;
    }
    let policy = json!({ "dead-letter-exchange": "dlx", "dead-letter-routing-key": "dead" });
    vhost
        .policy("strict", "^by-policy$", 1, with(policy.clone(), json!({ "dead-letter-strategy": "at-least-once" })))
        .await;
    vhost.policy("low", "^shadowed$", 1, policy).await;
    vhost.policy("high", "^shadowed$", 2, json!({ "max-length": 100 })).await;
    vhost.policy("overflow", "^overflowing$", 1, json!({ "overflow": "reject-publish-dlx" })).await;
    vhost.exchange("loop", "fanout").await;
    vhost.bind("loop", "", "caught.dlq").await;
    vhost.policy("catch", "^caught", 1, json!({ "dead-letter-exchange": "loop" })).await;
    vhost.publish("", "transient.dlq", [(BasicProperties::default(), Vec::new())]).await;
    vhost.api("PUT", "exchanges/fragile", json!({ "type": "fanout", "durable": false })).await;
    vhost.bind("fragile", "", "fragile.dlq").await;
    vhost.api("PUT", "queues/volatile.dlq", json!({ "durable": false })).await;
    vhost.api("PUT", "queues/auto.dlq", json!({ "durable": true, "auto_delete": true })).await;
    expected.extend(["volatile.dlq dlq_not_durable", "auto.dlq dlq_auto_delete"].map(String::from));

    let findings = eventually("exactly the expected findings", || async {
        let (code, findings) = audit(&vhost).await;
        let name =
            |finding: &Value| format!("{} {}", finding["queue"].as_str().unwrap(), finding["check"].as_str().unwrap());
        let found: BTreeSet<_> = findings.iter().map(|finding| name(finding).replace(&vhost.label(""), "")).collect();
        let wrong: Vec<_> = found.symmetric_difference(&expected).collect();
        if wrong.is_empty() && code == 1 {
            Ok(findings)
        } else {
            Err(format!("exit {code}, missing or extra: {wrong:?}"))
        }
    })
    .await;
    assert!(findings.iter().all(|finding| finding["fix"].as_str().unwrap().len() > 20), "{findings:#?}");

    // Each policy that a fix prints is accepted, and ends its finding.
    let mut fixed = Vec::new();
    for finding in findings.iter().filter(|finding| finding["advice_only"] == false) {
        let fix = finding["fix"].as_str().unwrap();
        if let Some((_, command)) = fix.split_once("--priority ").filter(|_| !fix.starts_with("Bind")) {
            let words: Vec<_> = command.split(' ').map(|word| word.trim_matches('\'')).collect();
            vhost.policy(words[1], words[2], words[0].parse().unwrap(), serde_json::from_str(words[3]).unwrap()).await;
            fixed.push(&finding["queue"]);
        }
    }
    assert_eq!(fixed.len(), if v4 { 5 } else { 4 });
    eventually("the fixes to work", || async {
        let mut left = audit(&vhost).await.1;
        left.retain(|finding| finding["advice_only"] == false && fixed.contains(&&finding["queue"]));
        if left.is_empty() { Ok(()) } else { Err(format!("{left:#?}")) }
    })
    .await;
}

/// The broker is the judge here: the test asks it which policies it applied.
async fn a_policy_is_reported_exactly_when_the_broker_ignores_it(release: Release) {
    let vhost = TestVhost::new(release).await;
    vhost.queue("bin", json!({})).await;
    vhost.bind("amq.fanout", "", "bin").await;
    let keys = json!({
        "max-age": "1D", "stream-max-segment-size-bytes": 1_000_000, "initial-cluster-size": 1, "delivery-limit": 5,
        "dead-letter-strategy": "at-most-once", "max-in-memory-length": 5, "max-in-memory-bytes": 5000,
        "target-group-size": 3, "queue-leader-locator": "balanced", "queue-master-locator": "random",
        "queue-mode": "lazy", "ha-mode": "all", "max-length": 5,
    });
    let mut queues = Vec::new();
    for (key, value) in keys.as_object().unwrap() {
        let definition = json!({ "dead-letter-exchange": "amq.fanout", key: value });
        // A queue with "dead-letter" in its name would be audited as a dead letter queue.
        let stem = key.trim_start_matches("dead-letter-");
        let policy = json!({ "pattern": format!("^{stem}[.]"), "definition": definition });
        // Each release refuses the keys that it does not know.
        if vhost.broker.try_api("PUT", &format!("policies/{}/{key}", vhost.name), &policy).await.is_ok() {
            for kind in ["classic", "quorum"] {
                let name = format!("{stem}.{kind}");
                vhost.queue(&name, json!({ "x-queue-type": kind })).await;
                queues.push(name);
            }
        }
    }
    let mut ignoring = BTreeSet::new();
    for name in &queues {
        vhost.wait_for_statistic(name, "messages", json!(0)).await;
        let queue = vhost.api("GET", &format!("queues/{name}"), Value::Null).await;
        if queue["effective_policy_definition"].get("dead-letter-exchange").is_none() {
            ignoring.insert(vhost.label(name));
        }
    }
    let mut findings = audit(&vhost).await.1;
    findings.retain(|finding| finding["check"] == "policy_ignored");
    let reported: BTreeSet<_> = findings.iter().map(|finding| finding["queue"].as_str().unwrap().to_owned()).collect();
    assert!(ignoring.len() >= 10, "{ignoring:?}");
    assert_eq!(reported, ignoring);
}

#[tokio::test]
#[ignore = "needs RabbitMQ 4"]
async fn an_error_queue_excuses_only_the_queues_of_its_framework() {
    let vhost = TestVhost::new(Release::V4).await;
    for name in ["error", "EasyNetQ_Default_Error_Queue", "Sales", "Shop.Order,Shop_billing", "plain"] {
        vhost.queue(name, json!({})).await;
    }
    vhost.exchange("nsb.v2.delay-delivery", "topic").await;
    vhost.bind("nsb.v2.delay-delivery", "#.Sales", "Sales").await;
    vhost.exchange("Shop.Order,Shop", "topic").await;
    vhost.bind("Shop.Order,Shop", "#", "Shop.Order,Shop_billing").await;
    let (code, findings) = audit(&vhost).await;
    let found: Vec<_> = findings.iter().map(|finding| (&finding["queue"], &finding["check"])).collect();
    assert_eq!((code, found), (1, vec![(&json!(vhost.label("plain")), &json!("no_dead_letter_exchange"))]));
}

async fn a_sound_set_up_has_no_findings(release: Release) {
    let vhost = TestVhost::new(release).await;
    vhost.exchange("dlx", "direct").await;
    let unlimited =
        if release == Release::V4 { json!({ "delivery-limit": -1 }) } else { json!({ "max-in-memory-length": 0 }) };
    vhost.policy("dead", r"\.dlq$", 1, unlimited).await;
    let strict =
        json!({ "dead-letter-exchange": "dlx", "dead-letter-strategy": "at-least-once", "overflow": "reject-publish" });
    vhost.policy("payments", "^payments$", 1, strict).await;
    vhost.policy("orders", "^orders$", 1, json!({ "dead-letter-exchange": "dlx", "max-length": 1000 })).await;
    let through = |queue: &str| json!({ "dead-letter-exchange": "", "dead-letter-routing-key": queue });
    vhost.policy("mail", "^mail$", 1, through("mail.wait")).await;
    vhost.policy("wait", r"^mail\.wait$", 1, through("mail")).await;
    for (name, arguments) in [("payments", quorum()), ("orders", json!({}))] {
        let dlq = format!("{name}.dlq");
        vhost.queue(name, arguments.clone()).await;
        vhost.queue(&dlq, arguments).await;
        vhost.bind("dlx", name, &dlq).await;
    }
    vhost.queue("mail", json!({})).await;
    vhost.queue("mail.wait", json!({ "x-message-ttl": 5000 })).await;
    vhost.api("PUT", "queues/replies", json!({ "auto_delete": true })).await;
    let daemon = vhost.watch("&tap=durable", "").await;
    let labels = [("queue", &*vhost.label("mail.wait"))];
    assert_eq!(daemon.metrics().await.sum("dlqd_depth", &labels), None);
    for tap in vhost.own("queues").await {
        vhost.wait_for_statistic(&tap, "consumers", json!(1)).await;
    }
    assert_eq!(audit(&vhost).await, (0, Vec::new()));
}
