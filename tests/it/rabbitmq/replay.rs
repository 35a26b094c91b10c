use std::time::Duration;

use lapin::types::{AMQPValue, FieldTable};
use serde_json::{Value, json};

use super::broker::Release;
use super::site::{Site, persistent, quorum, text};
use crate::support::{Daemon, eventually};

on_both_releases!(
    a_message_returns_unchanged_to_its_own_queue_and_can_fail_again,
    a_quorum_queue_goes_from_its_head_and_refuses_a_selection,
);

/// Ends inside the `[replay]` table.
pub const ALLOW: &str = "replay.allow = true\nrabbitmq.settle = \"1s\"\n[replay]\nmax_rate = 5000";

/// Approves the plan, and gives the run as it is when the command returns.
pub async fn replay(daemon: &Daemon, site: &Site<'_>, queue: &str, more: &[&str]) -> Value {
    daemon.cli(&[&["replay", "--queue", &site.label(queue), "--yes", "--json"], more].concat()).await.json()
}

async fn wait_for_run(daemon: &Daemon, run: &Value, pointer: &str, value: Value) -> Value {
    eventually(&format!("{pointer} to be {value}"), || async {
        let run = daemon.get(&format!("/v1/replays/{}", run["id"].as_str().unwrap())).await;
        if run.pointer(pointer) == Some(&value) { Ok(run) } else { Err(run.to_string()) }
    })
    .await
}

async fn a_message_returns_unchanged_to_its_own_queue_and_can_fail_again(release: Release) {
    let site = Site::with_orders(release).await;
    site.queue("bystander", json!({})).await;
    site.bind("work", "orders.*", "bystander").await;
    site.exchange("unrouted", "fanout").await;
    site.policy("alternate", "^dlqd", 0, json!({ "alternate-exchange": "unrouted" })).await;
    let own = r"^dlqd\.";
    let user = site.user([own, r"^dlqd\.|^orders$", r"^dlqd\.|^orders\.dlq$"]).await;
    let daemon =
        site.watch("&tap=on", &format!("replay.username = \"{user}\"\nreplay.password = \"{user}\"\n{ALLOW}")).await;

    let mut headers = FieldTable::default();
    headers.insert("tenant".into(), text("a")).insert("small".into(), AMQPValue::ShortShortInt(-3));
    headers.insert("raw".into(), AMQPValue::ByteArray(vec![0xff, 0].into()));
    let properties = persistent().with_correlation_id("c".into()).with_priority(4).with_timestamp(1_700_000_000);
    let body: Vec<_> = (0..300_000_u32).map(|n| n as u8).collect();
    let sent = properties.clone().with_user_id("guest".into()).with_headers(headers.clone());
    site.publish("work", "orders.placed", [(sent, body.clone())]).await;
    site.take("orders", 1, false).await;
    site.wait_for_ready("orders.dlq", 1).await;

    for (count, outcome) in [(1, "failed"), (2, "succeeded")] {
        let (run, taken) = tokio::join!(replay(&daemon, &site, "orders.dlq", &[]), site.take("orders", 1, count == 2));
        assert_eq!(run["progress"][outcome], 1, "{run}");
        let message = &taken[0];
        let got = taken[0].properties.headers().clone().unwrap();
        assert_eq!((message.routing_key.as_str(), &message.data), ("orders.placed", &body));
        assert_eq!(message.properties, properties.clone().with_headers(got.clone()));
        let users = got.inner().iter().filter(|(name, _)| !name.as_str().starts_with("x-dlqd-"));
        assert!(users.eq(headers.inner()), "{got:?}");
        assert_eq!(got.inner()["x-dlqd-replay-count"], AMQPValue::LongLongInt(count));
        assert!(got.contains_key("x-dlqd-replay-id") && got.contains_key("x-dlqd-original-x-death"));
    }
    site.expect(&daemon, "orders.dlq", 0, 2).await;
    assert_eq!(site.ready("bystander").await, 1);
    assert_eq!(site.own("exchanges").await, [""; 0]);
}

async fn a_quorum_queue_goes_from_its_head_and_refuses_a_selection(release: Release) {
    let site = Site::new(release).await;
    site.pair("orders", json!({}), json!({ "x-queue-type": "quorum", "x-delivery-limit": 1 })).await;
    let daemon = site.watch("&tap=on", ALLOW).await;
    for number in 0..9 {
        site.fail("orders.placed", number..number + 1).await;
    }
    site.wait_for_ready("orders.dlq", 9).await;
    for selection in [["--job-type", "orders.placed"], ["--since", "1h"], ["--job-type", "*"]] {
        let run = replay(&daemon, &site, "orders.dlq", &selection).await;
        assert!(run["reason"].as_str().unwrap().contains("quorum queue"), "{run}");
    }
    assert_eq!(replay(&daemon, &site, "orders.dlq", &["--dismiss", "--limit", "2"]).await["progress"]["sent"], 2);
    let (run, numbers) =
        tokio::join!(replay(&daemon, &site, "orders.dlq", &["--limit", "3"]), site.numbers("orders", 3));
    assert_eq!((&run["progress"]["succeeded"], numbers), (&json!(3), vec![2, 3, 4]));
    assert_eq!(site.numbers("orders.dlq", 4).await, [5, 6, 7, 8]);
}

#[tokio::test]
#[ignore = "needs RabbitMQ 4"]
async fn a_quorum_message_that_cannot_be_sent_is_not_worn_out_by_trying() {
    let site = Site::new(Release::V4).await;
    let mut limited = quorum();
    limited["x-delivery-limit"] = 2.into();
    site.pair("orders", json!({}), limited).await;
    site.pair("gone", json!({}), json!({})).await;
    site.bind("gone.dlx", "gone.*", "orders.dlq").await;
    site.fail("gone.job", 7..8).await;
    site.wait_for_ready("orders.dlq", 1).await;
    site.api("DELETE", "queues/gone", Value::Null).await;
    let daemon = site.watch("", ALLOW).await;
    for _ in 0..5 {
        let run = replay(&daemon, &site, "orders.dlq", &[]).await;
        assert!(run["reason"].as_str().unwrap().contains("no longer exists"), "{run}");
        daemon.cli(&["replay", "cancel", run["id"].as_str().unwrap()]).await.ok();
        site.wait_for_ready("orders.dlq", 1).await;
    }
    assert_eq!(site.numbers("orders.dlq", 1).await, [7]);
}

#[tokio::test]
#[ignore = "needs RabbitMQ 4"]
async fn identical_messages_are_taken_as_often_as_planned_and_the_rest_keep_their_order() {
    let site = Site::with_orders(Release::V4).await;
    for number in 0..30 {
        site.publish("orders.dlx", "orders.twin", vec![(persistent(), b"1000".to_vec()); 2]).await;
        site.publish("orders.dlx", "orders.other", [(persistent(), number.to_string().into_bytes())]).await;
    }
    let daemon = site.watch("&tap=on", ALLOW).await;
    let twins = ["--job-type", "orders.twin"];
    let some = [&twins[..], &["--limit", "45"]].concat();
    let (run, _) = tokio::join!(replay(&daemon, &site, "orders.dlq", &some), async {
        site.take("orders", 10, true).await;
        site.take("orders", 35, true).await
    });
    assert_eq!(run["progress"]["succeeded"], 45, "{run}");
    let dismissed = replay(&daemon, &site, "orders.dlq", &[&twins[..], &["--dismiss"]].concat()).await;
    assert_eq!((&dismissed["progress"]["sent"], site.ready("orders").await), (&json!(15), 0));
    assert_eq!(site.numbers("orders.dlq", 30).await, Vec::from_iter(0..30));
}

#[tokio::test]
#[ignore = "needs RabbitMQ 4"]
async fn success_is_not_claimed_without_a_worker_or_without_a_tap() {
    let site = Site::with_orders(Release::V4).await;
    site.fail("orders.placed", 0..6).await;
    site.wait_for_ready("orders.dlq", 6).await;
    let (tapped, polled) = tokio::join!(site.watch("&tap=on", ALLOW), site.watch("", ALLOW));

    let run = replay(&tapped, &site, "orders.dlq", &["--limit", "3", "--detach"]).await;
    site.wait_for_ready("orders", 3).await;
    tokio::time::sleep(Duration::from_secs(3)).await;
    assert_eq!(wait_for_run(&tapped, &run, "/progress/sent", json!(3)).await["progress"]["succeeded"], 0);
    site.take("orders", 3, true).await;
    wait_for_run(&tapped, &run, "/progress/succeeded", json!(3)).await;

    site.wait_for_ready("orders.dlq", 3).await;
    let (run, _) = tokio::join!(replay(&polled, &site, "orders.dlq", &[]), site.take("orders", 3, true));
    assert_eq!(run["progress"]["unknown"], 3, "{run}");
    assert!(run["plan"]["warnings"].to_string().contains("every outcome will be unknown"), "{run}");
}

#[tokio::test]
#[ignore = "needs RabbitMQ 4"]
async fn a_full_target_is_waited_for_and_drops_nothing() {
    let site = Site::with_orders(Release::V4).await;
    site.fail("orders.placed", 0..8).await;
    site.wait_for_ready("orders.dlq", 8).await;
    site.policy("short", "^orders$", 0, json!({ "max-length": 3 })).await;
    site.wait_for_statistic("orders", "policy", json!("short")).await;
    let daemon = site.watch("&tap=on", ALLOW).await;
    let run = replay(&daemon, &site, "orders.dlq", &["--detach"]).await;
    site.wait_for_ready("orders", 3).await;
    let taken = site.take("orders", 8, true).await;
    assert!(taken.iter().map(|delivery| delivery.data.clone()).eq((0..8).map(|n| n.to_string().into_bytes())));
    wait_for_run(&daemon, &run, "/progress/succeeded", json!(8)).await;
    site.expect(&daemon, "orders.dlq", 0, 0).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ 4"]
async fn a_missing_permission_is_named_and_moves_nothing() {
    let site = Site::with_orders(Release::V4).await;
    site.fail("orders.placed", 0..3).await;
    site.wait_for_ready("orders.dlq", 3).await;
    let user = site.user([r"^dlqd\.", r"^dlqd\.", ".*"]).await;
    let daemon = site.watch("", &format!("replay.username = \"{user}\"\nreplay.password = \"{user}\"\n{ALLOW}")).await;
    let run = replay(&daemon, &site, "orders.dlq", &[]).await;
    assert!(run["reason"].as_str().unwrap().contains("write on the work queue"), "{run}");
    assert_eq!(site.numbers("orders.dlq", 3).await, [0, 1, 2]);
    assert_eq!(site.own("exchanges").await, [""; 0]);
}
