use std::collections::BTreeSet;

use lapin::BasicProperties;
use serde_json::{Value, json};

use super::broker::Release;
use super::site::{Site, at_least_once, quorum};
use crate::support::{dlqd, eventually};

on_both_releases!(each_way_to_lose_dead_letters_is_found, a_sound_set_up_has_no_findings);

/// Run by a user who may only monitor.
async fn audit(site: &Site<'_>) -> (i32, Vec<Value>) {
    let user = site.user(["^$"; 3]).await;
    let output = dlqd(&["audit", &site.url("").replace("guest:guest", &format!("{user}:{user}")), "--json"]).await;
    let json = output.json();
    (output.code, json.get("findings").unwrap_or(&json).as_array().unwrap().clone())
}

async fn each_way_to_lose_dead_letters_is_found(release: Release) {
    let site = Site::new(release).await;
    site.exchange("dlx", "direct").await;
    site.queue("bin", json!({})).await;
    site.bind("dlx", "dead", "bin").await;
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
        site.queue(name, arguments).await;
    }
    let policy = json!({ "dead-letter-exchange": "dlx", "dead-letter-routing-key": "dead" });
    site.policy("strict", "^by-policy$", 1, with(policy.clone(), json!({ "dead-letter-strategy": "at-least-once" })))
        .await;
    site.policy("low", "^shadowed$", 1, policy).await;
    site.policy("high", "^shadowed$", 2, json!({ "max-length": 100 })).await;
    site.policy("overflow", "^overflowing$", 1, json!({ "overflow": "reject-publish-dlx" })).await;
    site.exchange("loop", "fanout").await;
    site.bind("loop", "", "caught.dlq").await;
    site.policy("catch", "^caught", 1, json!({ "dead-letter-exchange": "loop" })).await;
    site.publish("", "transient.dlq", [(BasicProperties::default(), Vec::new())]).await;
    site.api("PUT", "exchanges/fragile", json!({ "type": "fanout", "durable": false })).await;
    site.bind("fragile", "", "fragile.dlq").await;
    site.api("PUT", "queues/volatile.dlq", json!({ "durable": false })).await;
    site.api("PUT", "queues/auto.dlq", json!({ "durable": true, "auto_delete": true })).await;
    expected.extend(["volatile.dlq dlq_not_durable", "auto.dlq dlq_auto_delete"].map(String::from));

    let findings = eventually("exactly the expected findings", || async {
        let (code, findings) = audit(&site).await;
        let name =
            |finding: &Value| format!("{} {}", finding["queue"].as_str().unwrap(), finding["check"].as_str().unwrap());
        let found: BTreeSet<_> = findings.iter().map(|finding| name(finding).replace(&site.label(""), "")).collect();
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
            site.policy(words[1], words[2], words[0].parse().unwrap(), serde_json::from_str(words[3]).unwrap()).await;
            fixed.push(&finding["queue"]);
        }
    }
    assert_eq!(fixed.len(), if v4 { 5 } else { 4 });
    eventually("the fixes to work", || async {
        let mut left = audit(&site).await.1;
        left.retain(|finding| finding["advice_only"] == false && fixed.contains(&&finding["queue"]));
        if left.is_empty() { Ok(()) } else { Err(format!("{left:#?}")) }
    })
    .await;
}

async fn a_sound_set_up_has_no_findings(release: Release) {
    let site = Site::new(release).await;
    site.exchange("dlx", "direct").await;
    let unlimited =
        if release == Release::V4 { json!({ "delivery-limit": -1 }) } else { json!({ "max-in-memory-length": 0 }) };
    site.policy("dead", r"\.dlq$", 1, unlimited).await;
    let strict =
        json!({ "dead-letter-exchange": "dlx", "dead-letter-strategy": "at-least-once", "overflow": "reject-publish" });
    site.policy("payments", "^payments$", 1, strict).await;
    site.policy("orders", "^orders$", 1, json!({ "dead-letter-exchange": "dlx", "max-length": 1000 })).await;
    let through = |queue: &str| json!({ "dead-letter-exchange": "", "dead-letter-routing-key": queue });
    site.policy("mail", "^mail$", 1, through("mail.wait")).await;
    site.policy("wait", r"^mail\.wait$", 1, through("mail")).await;
    for (name, arguments) in [("payments", quorum()), ("orders", json!({}))] {
        let dlq = format!("{name}.dlq");
        site.queue(name, arguments.clone()).await;
        site.queue(&dlq, arguments).await;
        site.bind("dlx", name, &dlq).await;
    }
    site.queue("mail", json!({})).await;
    site.queue("mail.wait", json!({ "x-message-ttl": 5000 })).await;
    site.api("PUT", "queues/replies", json!({ "auto_delete": true })).await;
    let daemon = site.watch("&tap=durable", "").await;
    let labels = [("queue", &*site.label("mail.wait"))];
    assert_eq!(daemon.metrics().await.sum("dlqd_depth", &labels), None);
    for tap in site.own("queues").await {
        site.wait_for_statistic(&tap, "consumers", json!(1)).await;
    }
    assert_eq!(audit(&site).await, (0, Vec::new()));
}
