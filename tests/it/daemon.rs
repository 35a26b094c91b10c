//! Tests of the running process: reloads, its data folder, unreachable and renamed sources, and a full disk.

use serde_json::json;

use crate::bullmq::BullFixture;
use crate::contract::{BrokerFixture, Job};
use crate::events::{dead_letters, post};
use crate::support::{Daemon, Receiver, dlqd, free_port};

/// A rule by which one dead letter of the job type `charge` fires an alert at once.
const CRITICAL: &str = "[detect.rules.money]\njob_type = 'charge'\ncritical = true\n";

#[tokio::test]
async fn a_reload_applies_a_good_config_and_keeps_the_old_one_over_a_bad_one() {
    let hook = Receiver::start().await;
    let daemon = Daemon::start(&[], "").await;
    daemon.write_config(&format!("{CRITICAL}[receivers.a]\ntype = 'webhook'\nurl = '{}'", hook.url));
    daemon.signal("HUP");
    daemon.wait_for_log("reloaded the config").await;
    daemon.write_config("nonsense = true");
    daemon.signal("HUP");
    daemon.wait_for_metric("dlqd_config_reload_successful", &[], 0.0).await;
    assert!(daemon.log().contains("nonsense"));
    daemon.push(dead_letters("charge", "no currency", 1)).await;
    hook.wait_for("the alert", |call| call.json["data"]["rule"] == "critical").await;
}

#[tokio::test]
async fn a_second_daemon_on_the_same_folder_is_refused() {
    let daemon = Daemon::start(&[], "").await;
    let second = dlqd(&["run", "--listen", "127.0.0.1:0", "--data-dir", daemon.path("data").to_str().unwrap()]).await;
    assert!(second.code == 2 && second.stderr.contains("another dlqd is using"), "{second:?}");
}

#[tokio::test]
async fn an_unreachable_source_is_down_and_paged_while_the_rest_carries_on() {
    let hook = Receiver::start().await;
    let urls = ["redis", "amqp"].map(|scheme| format!("{scheme}://me:hunter2@127.0.0.1:{}", free_port()));
    let config = format!(
        "detect.source_grace = '1s'\nsources.a.url = '{}'\nsources.b.url = '{}?management=http://127.0.0.1:{}'",
        urls[0],
        urls[1],
        free_port()
    );
    let daemon = Daemon::start(&["--webhook", &hook.url], &config).await;
    for source in ["a", "b"] {
        hook.wait_for("source_down", |call| {
            call.json["data"]["rule"] == "source_down" && call.json["data"]["source"] == source
        })
        .await;
        assert_eq!(daemon.metrics().await.sum("dlqd_source_up", &[("source", source)]), Some(0.0));
    }
    assert_eq!(daemon.push(dead_letters("charge", "no currency", 1)).await["accepted"], 1);
    daemon.assert_nowhere("hunter2").await;

    daemon.write_config("");
    daemon.signal("HUP");
    daemon.wait_for_metric("dlqd_alerts_firing", &[], 0.0).await;
}

#[tokio::test]
#[ignore = "needs prlimit"]
async fn on_a_full_disk_it_says_so_still_alerts_and_recovers_by_itself() {
    let hook = Receiver::start().await;
    let mut daemon = Daemon::start(&["--webhook", &hook.url], CRITICAL).await;
    daemon.push(dead_letters("ship", "no address", 3)).await;
    // A limit on the size of files makes writes fail, as a full disk does.
    daemon.limit("--fsize=16384:");
    let batch = json!(dead_letters("charge", "no currency", 2)).to_string();
    for _ in 0..2 {
        let (status, reply) = post(&daemon, batch.clone(), None).await;
        assert_eq!((status, &reply["durable"]), (503, &json!(false)));
    }
    hook.wait_for("the alert", |call| call.json["data"]["rule"] == "critical").await;
    assert!(daemon.cli(&["status"]).await.ok().stdout.contains("LEDGER") && daemon.log().contains("disk full"));
    assert_eq!(daemon.metrics().await.sum("dlqd_ledger_writable", &[]), Some(0.0));

    daemon.limit("--fsize=unlimited:");
    daemon.wait_for_metric("dlqd_ledger_writable", &[], 1.0).await;
    daemon.restart().await;
    assert_eq!(post(&daemon, batch.clone(), None).await.0, 200);
    assert_eq!(daemon.metrics().await.sum("dlqd_dead_letters_total", &[]), Some(5.0));
    assert_eq!(daemon.text("/v1/export").await.matches("dead_letter").count(), 5);
    assert_eq!(post(&daemon, batch, None).await.1["accepted"], 2, "once acknowledged, the same body is a new batch");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Redis and BullMQ"]
async fn a_source_that_gets_another_name_is_the_same_source() {
    let fixture = BullFixture::new().await;
    let jobs = |numbers: std::ops::Range<u32>| -> Vec<Job> {
        numbers
            .map(|n| Job { key: format!("job-{n}"), job_type: "charge".into(), error: "no currency".into() })
            .collect()
    };
    let config = |name: &str| format!("{CRITICAL}[sources.{name:?}]\nurl = '{}'", fixture.url());
    let mut daemon = Daemon::start(&[], &config(&fixture.url().replacen("://", ":", 1))).await;
    daemon.wait_for_metric("dlqd_depth", &[], 0.0).await;
    fixture.fail(&jobs(0..3)).await;
    daemon.wait_for_metric("dlqd_alerts_firing", &[("rule", "critical")], 1.0).await;
    daemon.wait_for_metric("dlqd_dead_letters_total", &[], 3.0).await;

    daemon.kill();
    fixture.fail(&jobs(3..5)).await;
    daemon.write_config(&config("main"));
    daemon.restart().await;
    daemon.wait_for_metric("dlqd_dead_letters_total", &[("source", "main")], 5.0).await;
    daemon.write_config(&config("shop"));
    daemon.signal("HUP");
    daemon.wait_for_log("reloaded the config").await;
    daemon.restart().await;
    fixture.fail(&jobs(5..6)).await;
    daemon.wait_for_metric("dlqd_dead_letters_total", &[("source", "shop")], 6.0).await;
    daemon.wait_for_metric("dlqd_depth", &[], 6.0).await;

    let status = daemon.get("/v1/status").await;
    assert_eq!(
        [&status["totals"]["depth"], &status["totals"]["last_hour"], &status["queues"][0]["backlog"]],
        [6, 6, 0]
    );
    for list in ["queues", "alerts"] {
        let sources: Vec<_> = status[list].as_array().unwrap().iter().map(|item| &item["source"]).collect();
        assert_eq!(sources, ["shop"], "{status}");
    }
    let cause = daemon.get(&format!("/v1/causes/{}", status["alerts"][0]["cause"].as_str().unwrap())).await;
    let export = daemon.cli(&["export"]).await.ok().json_lines();
    let deaths = export.iter().filter(|event| event["type"] == "dead_letter");
    assert!(deaths.chain(cause["samples"].as_array().unwrap()).all(|event| event["source"] == "shop"));
}

#[tokio::test]
async fn a_url_on_the_command_line_is_not_watched_again_beside_its_source_in_the_file() {
    let port = free_port();
    let config = format!("sources.main.url = 'redis://localhost:{port}/0'");
    let daemon = Daemon::start(&[&format!("redis://127.0.0.1:{port}")], &config).await;
    let sources = daemon.get("/v1/status").await["sources"].take();
    assert_eq!((sources.as_array().unwrap().len(), &sources[0]["name"]), (1, &json!("main")));
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn queues_with_one_name_on_two_sources_are_told_apart() {
    let fixture = BullFixture::new().await;
    let daemon = Daemon::start(&[], &format!("sources.main.url = '{}'", fixture.url())).await;
    daemon.wait_for_metric("dlqd_depth", &[], 0.0).await;
    fixture.fail(&[Job { key: "a".into(), job_type: "charge".into(), error: "no currency".into() }]).await;
    daemon.push(vec![json!({ "type": "dead_letter", "queue": fixture.queue() })]).await;
    daemon.wait_for_metric("dlqd_dead_letters_total", &[], 2.0).await;
    let status = daemon.cli(&["status"]).await.ok().stdout;
    for source in ["main", "push"] {
        assert!(status.contains(&format!("{} on {source}", fixture.queue())), "{status}");
    }
}
