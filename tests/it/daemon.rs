//! The process: signals, its folder, and a disk that fills.

use crate::events::dead_letters;
use crate::support::{Daemon, Receiver, dlqd, free_port};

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
    daemon.limit("--fsize=16384:");
    assert_eq!(daemon.push(dead_letters("charge", "no currency", 2)).await["durable"], false);
    hook.wait_for("the alert", |call| call.json["data"]["rule"] == "critical").await;
    assert!(daemon.cli(&["status"]).await.ok().stdout.contains("LEDGER") && daemon.log().contains("disk full"));
    assert_eq!(daemon.metrics().await.sum("dlqd_ledger_writable", &[]), Some(0.0));

    daemon.limit("--fsize=unlimited:");
    daemon.wait_for_metric("dlqd_ledger_writable", &[], 1.0).await;
    daemon.restart().await;
    assert_eq!(daemon.metrics().await.sum("dlqd_dead_letters_total", &[]), Some(5.0));
    assert_eq!(daemon.text("/v1/export").await.matches("dead_letter").count(), 5);
}
