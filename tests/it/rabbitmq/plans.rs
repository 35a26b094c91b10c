//! A replay or a dismissal takes only the messages that its plan covers, whatever happens to the queue after the plan.

use serde_json::{Value, json};

use super::broker::Release;
use super::replay::{ALLOW, replay, wait_for_run};
use super::vhost::{TestVhost, persistent, quorum};
use crate::support::Daemon;

on_both_releases!(
    what_replaced_the_planned_messages_stays,
    a_quorum_plan_stops_when_its_first_messages_were_taken,
    a_quorum_plan_takes_its_own_and_leaves_later_ones_unread,
    many_plans_lose_nothing_from_a_quorum_queue,
    a_quorum_plan_runs_after_someone_has_looked_at_the_queue,
);

/// Makes a plan for `orders.dlq`, and does not approve it.
async fn plan(daemon: &Daemon, vhost: &TestVhost<'_>, more: &[&str]) -> Value {
    daemon.cli(&[&["replay", "--queue", &vhost.label("orders.dlq"), "--json"], more].concat()).await.ok().json()
}

async fn steer(daemon: &Daemon, command: &str, run: &Value) -> Value {
    daemon.cli(&["replay", command, run["id"].as_str().unwrap(), "--json"]).await.json()
}

/// Publishes straight to the dead letter exchange, as an application does, so the messages carry no time of death.
async fn publish_dead(vhost: &TestVhost<'_>, numbers: impl Iterator<Item = usize>) {
    vhost
        .publish("orders.dlx", "orders.job", numbers.map(|number| (persistent(), number.to_string().into_bytes())))
        .await;
}

async fn with_quorum_dlq(release: Release) -> TestVhost<'static> {
    let vhost = TestVhost::new(release).await;
    vhost.pair("orders", json!({}), quorum()).await;
    vhost
}

/// The new messages are as many as the old ones, and identical to them.
async fn what_replaced_the_planned_messages_stays(release: Release) {
    for vhost in [with_quorum_dlq(release).await, TestVhost::with_orders(release).await] {
        let daemon = vhost.watch("", ALLOW).await;
        for action in [&["--dismiss"][..], &[]] {
            publish_dead(&vhost, 0..150).await;
            let planned = plan(&daemon, &vhost, action).await;
            assert_eq!(planned["plan"]["count"], 150);
            vhost.api("DELETE", "queues/orders.dlq/contents", Value::Null).await;
            publish_dead(&vhost, 0..150).await;
            let run = steer(&daemon, "approve", &planned).await;
            assert_eq!((&run["progress"]["sent"], vhost.ready("orders").await), (&json!(0), 0), "{run}");
            assert_ne!(run["result"], "succeeded");
            assert_eq!(vhost.numbers("orders.dlq", 150).await, Vec::from_iter(0..150));
            steer_to_end(&daemon, &run).await;
        }
    }
}

/// Cancels a run that has halted.
async fn steer_to_end(daemon: &Daemon, run: &Value) {
    if run["state"] == "halted" {
        steer(daemon, "cancel", run).await;
    }
}

async fn a_quorum_plan_stops_when_its_first_messages_were_taken(release: Release) {
    let vhost = with_quorum_dlq(release).await;
    vhost.fail("orders.job", 0..30).await;
    vhost.wait_for_ready("orders.dlq", 30).await;
    let daemon = vhost.watch("", ALLOW).await;
    let stale = plan(&daemon, &vhost, &["--dismiss", "--limit", "10"]).await;
    assert_eq!(replay(&daemon, &vhost, "orders.dlq", &["--dismiss", "--limit", "5"]).await["progress"]["sent"], 5);
    vhost.fail("orders.job", 30..35).await;
    let run = steer(&daemon, "approve", &stale).await;
    assert!(run["state"] == "halted" && run["reason"].as_str().unwrap().contains("make a new plan"), "{run}");
    assert_eq!(vhost.numbers("orders.dlq", 30).await, Vec::from_iter(5..35));
}

async fn a_quorum_plan_takes_its_own_and_leaves_later_ones_unread(release: Release) {
    let vhost = with_quorum_dlq(release).await;
    publish_dead(&vhost, 0..250).await;
    let mut daemon = vhost.watch("&tap=on", ALLOW).await;
    let planned = plan(&daemon, &vhost, &[]).await;
    publish_dead(&vhost, 250..260).await;
    daemon.restart().await;
    daemon.wait_for_metric("dlqd_source_up", &[], 1.0).await;
    let (run, taken) = tokio::join!(steer(&daemon, "approve", &planned), vhost.work("orders", 250));
    assert_eq!((&run["result"], taken), (&json!("succeeded"), Vec::from_iter(0..250)), "{run}");
    vhost.wait_for_ready("orders.dlq", 10).await;
    assert!(vhost.take("orders.dlq", 10, true).await.iter().all(|delivery| !delivery.redelivered));
}

async fn a_quorum_plan_runs_after_someone_has_looked_at_the_queue(release: Release) {
    let vhost = TestVhost::new(release).await;
    vhost.pair("orders", json!({}), json!({ "x-queue-type": "quorum", "x-delivery-limit": 20 })).await;
    publish_dead(&vhost, 0..20).await;
    let look = json!({ "count": 5, "ackmode": "ack_requeue_true", "encoding": "auto" });
    vhost.api("POST", "queues/orders.dlq/get", look).await;
    vhost.wait_for_ready("orders.dlq", 20).await;
    let daemon = vhost.watch("", ALLOW).await;
    let run = replay(&daemon, &vhost, "orders.dlq", &["--dismiss", "--limit", "8"]).await;
    assert_eq!(run["progress"]["sent"], 8, "{run}");
    assert_eq!(vhost.numbers("orders.dlq", 12).await, Vec::from_iter(8..20));
}

/// Each plan reads the first message, and a quorum queue drops a message that is read too often.
async fn many_plans_lose_nothing_from_a_quorum_queue(release: Release) {
    let vhost = TestVhost::new(release).await;
    vhost.pair("orders", json!({}), json!({ "x-queue-type": "quorum", "x-delivery-limit": 3 })).await;
    publish_dead(&vhost, 0..2).await;
    let daemon = vhost.watch("", ALLOW).await;
    for _ in 0..8 {
        let planned = plan(&daemon, &vhost, &[]).await;
        assert_eq!(planned["plan"]["count"], 2);
        steer(&daemon, "cancel", &planned).await;
    }

    // A user who cannot write to the DLQ cannot move a message to its tail, so planning must end before the limit.
    let user = vhost.user([r"^dlqd\.", r"^dlqd\.|^orders$", r"^dlqd\.|^orders\.dlq$"]).await;
    let daemon = vhost.watch("", &format!("replay.username = \"{user}\"\nreplay.password = \"{user}\"\n{ALLOW}")).await;
    let mut last_error = String::new();
    for _ in 0..6 {
        last_error = daemon.cli(&["replay", "--queue", &vhost.label("orders.dlq")]).await.stderr;
    }
    assert!(last_error.contains("at its delivery limit"), "{last_error}");
    let mut left = vhost.numbers("orders.dlq", 2).await;
    left.sort_unstable();
    assert_eq!(left, [0, 1]);
}

#[tokio::test]
#[ignore = "needs RabbitMQ 4"]
async fn a_purge_between_two_stages_stops_a_quorum_run() {
    let vhost = with_quorum_dlq(Release::V4).await;
    publish_dead(&vhost, 0..40).await;
    let daemon = vhost.watch("&tap=on", &format!("{ALLOW}\nsample = 5")).await;
    // With no worker, the run waits after its sample.
    let run = replay(&daemon, &vhost, "orders.dlq", &["--detach"]).await;
    wait_for_run(&daemon, &run, "/progress/sent", json!(5)).await;
    vhost.api("DELETE", "queues/orders.dlq/contents", Value::Null).await;
    publish_dead(&vhost, 5..40).await;
    vhost.take("orders", 5, true).await;
    assert_eq!(wait_for_run(&daemon, &run, "/state", json!("halted")).await["progress"]["sent"], 5);
    assert_eq!(vhost.numbers("orders.dlq", 35).await, Vec::from_iter(5..40));
}

mod long {
    use std::collections::BTreeSet;
    use std::time::Duration;

    use super::*;

    on_both_releases!(kills_during_a_quorum_run_lose_nothing_and_take_nothing_else);

    async fn kills_during_a_quorum_run_lose_nothing_and_take_nothing_else(release: Release) {
        const PLANNED: usize = 1000;
        const KILLS: usize = 10;
        let vhost = with_quorum_dlq(release).await;
        publish_dead(&vhost, 0..PLANNED + 50).await;
        // No worker runs, so every outcome is unknown. The run is one stage, so that does not halt it.
        let keys = "replay.allow = true\nrabbitmq.settle = \"1s\"\n[replay]\nmax_rate = 2000\nsample = 1000\nmax_waiting = 9999";
        let mut daemon = vhost.watch("", keys).await;
        let run = replay(&daemon, &vhost, "orders.dlq", &["--limit", &PLANNED.to_string(), "--detach"]).await;
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..KILLS {
            tokio::time::sleep(Duration::from_millis(random.u64(200..700))).await;
            daemon.restart().await;
        }
        let run = steer(&daemon, "watch", &run).await;
        let progress = &run["progress"];
        let taken = progress["sent"].as_u64().unwrap() + progress["unconfirmed"].as_u64().unwrap();
        if run["state"] == "halted" && matches!(release, Release::V4) {
            // A kill between reading a window and saving it leaves messages that RabbitMQ 4 gives back in another order.
            assert!(run["reason"].as_str().unwrap().contains("make a new plan"), "{run}");
            steer(&daemon, "cancel", &run).await;
            let rest = vhost.ready("orders.dlq").await - 50;
            replay(&daemon, &vhost, "orders.dlq", &["--limit", &rest.to_string()]).await;
        } else {
            assert_eq!(taken, PLANNED as u64, "{run}");
        }
        vhost.wait_for_ready("orders.dlq", 50).await;
        let sent = vhost.numbers("orders", vhost.ready("orders").await).await;
        assert!(sent.len() <= PLANNED + 20 * KILLS);
        assert_eq!(BTreeSet::from_iter(sent), BTreeSet::from_iter(0..PLANNED));
        assert_eq!(vhost.numbers("orders.dlq", 50).await, Vec::from_iter(PLANNED..PLANNED + 50));
    }
}
