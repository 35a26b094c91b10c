//! What dlqd does when it is asked to read messages: FIFO queues, wrappers, and the queues that it must leave alone.

use serde_json::{Value, json};

use super::server::ElasticMq;
use super::worker::{GROUPS, OnFailure, WorkQueue};
use crate::contract::jobs;
use crate::support::{Daemon, dlqd, eventually, unique};

const BUG: &str = "invoice {n} has no currency";

async fn watching(queue: &WorkQueue, config: &str, depth: usize) -> Daemon {
    let daemon = Daemon::start(&[&format!("{}&replay=on", queue.source_url())], config).await;
    daemon.wait_for_metric("dlqd_depth", &[], depth as f64).await;
    daemon
}

/// Checks that the first `count` jobs each ran once, and in the order of their group.
fn assert_in_order(queue: &WorkQueue, count: usize) {
    let number = |key: &String| key.strip_prefix("charge-").unwrap().parse::<usize>().unwrap();
    let ran: Vec<_> = queue.record().succeeded.iter().map(number).collect();
    for group in 0..GROUPS {
        let of_group: Vec<_> = ran.iter().copied().filter(|number| number % GROUPS == group).collect();
        assert_eq!(of_group, (group..count).step_by(GROUPS).collect::<Vec<_>>());
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs ElasticMQ"]
async fn a_fifo_replay_keeps_each_groups_order_and_leaves_what_came_after_the_plan() {
    let queue = WorkQueue::start(".fifo", OnFailure::LeaveToRedrive).await;
    queue.fail(&jobs("charge", 0..45, BUG)).await;
    let daemon = watching(&queue, "", 45).await;
    let selected = daemon.cli(&["replay", "--queue", &queue.dlq, "--job-type", "charge"]).await;
    assert!(selected.code != 0 && format!("{selected:?}").contains("nothing can be selected"), "{selected:?}");

    let plan = daemon.cli(&["replay", "--queue", &queue.dlq, "--json"]).await.ok().json();
    queue.fail(&jobs("late", 0..4, BUG)).await;
    queue.record().is_fixed = true;
    let run = daemon.cli(&["replay", "approve", plan["id"].as_str().unwrap(), "--json"]).await.ok().json();
    assert_eq!([&run["plan"]["count"], &run["progress"]["succeeded"]], [45, 45], "{run}");
    assert_in_order(&queue, 45);
    daemon.wait_for_metric("dlqd_depth", &[], 4.0).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs ElasticMQ"]
async fn no_message_is_received_by_default_or_where_that_could_do_harm() {
    let server = ElasticMq::shared().await;
    let stem = unique("refused") + "-";
    let [plain, last, chained, fifo, busy] =
        ["plain-dlq", "last-dlq", "chained-dlq", "dlq.fifo", "busy-dlq"].map(|name| format!("{stem}{name}"));
    for (name, dlq) in [(&plain, None), (&last, None), (&chained, Some(&*last)), (&fifo, None), (&busy, None)] {
        server.create(name, dlq).await;
    }
    for name in [&plain, &chained, &busy] {
        server.call("SendMessage", name, json!({ "MessageBody": "\u{202e}not JSON" })).await;
    }
    let grouped = json!({ "MessageBody": "{}", "MessageGroupId": "a", "MessageDeduplicationId": "a" });
    server.call("SendMessage", &fifo, grouped).await;
    assert_eq!(server.receive(&busy, 1).await.len(), 1);

    let url = server.source_url(&stem);
    let daemon = Daemon::start(&[&format!("{url}&replay=on")], "").await;
    daemon.wait_for_metric("dlqd_depth", &[], 4.0).await;
    let row = |scan: &Value, name: &str| {
        scan["queues"].as_array().unwrap().iter().find(|queue| queue["queue"] == name).unwrap().clone()
    };
    let harmless = dlqd(&["scan", &url, "--json"]).await.ok().json();
    assert_eq!([&row(&harmless, &plain)["depth"], &row(&harmless, &plain)["dead_letters"]], [1, 0]);
    let inspected = dlqd(&["scan", &url, "--inspect", "--json"]).await.ok().json();
    assert_eq!(row(&inspected, &plain)["dead_letters"], 1, "{inspected}");
    for (name, reason) in [(&chained, "redrive policy of its own"), (&fifo, "FIFO"), (&busy, "1 message in flight")] {
        assert!(row(&inspected, name)["advice"].as_str().unwrap().contains(reason), "{inspected}");
    }
    let refused = daemon.cli(&["replay", "--queue", &chained]).await;
    assert!(refused.code != 0 && format!("{refused:?}").contains("redrive policy of its own"), "{refused:?}");

    // The count includes the receive that asks for it.
    for (name, receives) in [(&plain, "2"), (&chained, "1"), (&fifo, "1")] {
        assert_eq!(server.receive(name, 1).await[0]["Attributes"]["ApproximateReceiveCount"], receives, "{name}");
    }
}

async fn wait_until_visible(server: &ElasticMq, queue: &str, count: usize) {
    eventually("dlqd to release the queue", || async {
        let counts = server.counts(queue).await;
        if counts == [count, 0] { Ok(()) } else { Err(format!("{counts:?}")) }
    })
    .await;
}

mod long {
    use std::time::Duration;

    use super::*;

    #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
    #[ignore = "needs ElasticMQ"]
    async fn a_fifo_replay_stops_at_a_message_that_it_cannot_send_and_counts_those_before_it() {
        let queue = WorkQueue::start(".fifo", OnFailure::LeaveToRedrive).await;
        queue.record().is_fixed = true;
        let job =
            |key: &str| json!({ "MessageBody": json!({ "key": key }).to_string(), "MessageDeduplicationId": key });
        let mut entries = vec![job("a"), job("b"), job("lost"), job("c")];
        entries[2]["MessageBody"] = json!({ "error": "boom", "queue": "deleted", "payload": {} }).to_string().into();
        for entry in &mut entries {
            entry["MessageGroupId"] = "only".into();
        }
        queue.server.call_batch("SendMessageBatch", &queue.dlq, entries).await;
        let daemon = watching(&queue, "", 4).await;
        let run = daemon.cli(&["replay", "--queue", &queue.dlq, "--yes", "--json"]).await.json();
        assert!(run["reason"].as_str().unwrap().contains("its work queue no longer exists"), "{run}");
        assert_eq!((&run["state"], &run["progress"]["sent"]), (&"halted".into(), &2.into()), "{run}");
        wait_until_visible(&queue.server, &queue.dlq, 2).await;
        wait_until_visible(&queue.server, &queue.name, 0).await;
        assert_eq!(queue.record().succeeded, ["a", "b"]);
    }

    #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
    #[ignore = "needs ElasticMQ"]
    async fn a_fifo_replay_halts_when_the_queue_grows_back() {
        let queue = WorkQueue::start(".fifo", OnFailure::LeaveToRedrive).await;
        queue.fail(&jobs("charge", 0..15, BUG)).await;
        let daemon = watching(&queue, "", 15).await;
        let run = daemon.cli(&["replay", "--queue", &queue.dlq, "--yes", "--json"]).await.json();
        assert_eq!((&run["state"], &run["progress"]["unknown"]), (&"halted".into(), &10.into()), "{run}");
        assert_eq!(queue.record().failures, 25);
        daemon.wait_for_metric("dlqd_dead_letters_total", &[], 10.0).await;
    }

    #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
    #[ignore = "needs ElasticMQ"]
    async fn a_wrapper_is_unwrapped_and_is_known_when_it_comes_back_without_its_mark() {
        let queue = WorkQueue::start("", OnFailure::WriteWrapper).await;
        queue.fail(&jobs("charge", 0..4, BUG)).await;
        let daemon = watching(&queue, "", 4).await;
        let replay = async || daemon.cli(&["replay", "--queue", &queue.dlq, "--yes", "--json"]).await.json();
        let failed = replay().await;
        assert_eq!(failed["progress"]["failed"], 4, "{failed}");
        assert!(failed["plan"]["warnings"].to_string().contains("only the JSON in its field payload"), "{failed}");

        wait_until_visible(&queue.server, &queue.dlq, 4).await;
        queue.record().is_fixed = true;
        let succeeded = replay().await;
        assert_eq!(
            (&succeeded["progress"]["succeeded"], queue.record().succeeded.len()),
            (&4.into(), 4),
            "{succeeded}"
        );
    }

    #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
    #[ignore = "needs ElasticMQ"]
    async fn a_fifo_replay_runs_each_job_once_and_in_order_through_twenty_crashes() {
        const COUNT: usize = 1500;
        let queue = WorkQueue::start(".fifo", OnFailure::LeaveToRedrive).await;
        queue.fail(&jobs("charge", 0..COUNT, BUG)).await;
        queue.record().is_fixed = true;
        let mut daemon = watching(&queue, "replay.sample = 100\nreplay.max_rate = 800", COUNT).await;
        let run = daemon.cli(&["replay", "--queue", &queue.dlq, "--yes", "--detach", "--json"]).await.ok().json();
        let id = run["id"].as_str().unwrap();
        // A crash leaves outcomes unknown, and it takes a person to go on.
        let resume_if_halted = async |daemon: &Daemon| {
            let run = daemon.get(&format!("/v1/replays/{id}")).await;
            if run["state"] == "halted" {
                assert!(run["reason"].as_str().unwrap().contains("unknown"), "{run}");
                daemon.cli(&["replay", "resume", id, "--detach"]).await.ok();
            }
            run
        };
        let mut random = fastrand::Rng::with_seed(20);
        for _ in 0..20 {
            let before = queue.record().succeeded.len();
            eventually("the run to go on", || async {
                let run = resume_if_halted(&daemon).await;
                let ran = queue.record().succeeded.len();
                if ran > before || ran == COUNT { Ok(()) } else { Err(run.to_string()) }
            })
            .await;
            tokio::time::sleep(Duration::from_millis(random.u64(0..200))).await;
            daemon.restart().await;
        }
        eventually("the run to end", || async {
            let run = resume_if_halted(&daemon).await;
            if run["state"] == "completed" { Ok(()) } else { Err(run.to_string()) }
        })
        .await;
        wait_until_visible(&queue.server, &queue.name, 0).await;
        assert_in_order(&queue, COUNT);
        wait_until_visible(&queue.server, &queue.dlq, 0).await;
    }
}
