//! Tests of reloads that follow a change of the config's files, and of what a reload must leave alone.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use crate::events::dead_letters;
use crate::support::{Certificates, Daemon, PATIENCE, Receiver, eventually, free_port};

/// A rule by which each job type fires an alert at its first dead letter.
const CRITICAL: &str = "detect.rules.all = { job_type = '*', critical = true }\n";
const RELOADED: &str = "reloaded the config";

fn webhook(url: &str) -> String {
    format!("{CRITICAL}[receivers.a]\ntype = 'webhook'\nurl = '{url}'\n")
}

async fn wait_for_log_lines(daemon: &Daemon, text: &str, count: usize) {
    eventually(&format!("{count} lines with {text:?}"), || async {
        let found = daemon.log().matches(text).count();
        if found == count { Ok(()) } else { Err(format!("there were {found}")) }
    })
    .await;
}

fn add_certificate(bundle: &Path, certificate: &Path) {
    fs::write(bundle, [fs::read(bundle).unwrap(), fs::read(certificate).unwrap()].concat()).unwrap();
}

/// Publishes files as Kubernetes does in a volume: it fills a new folder, and then points the link `..data` at it.
fn publish(daemon: &Daemon, folder: &str, files: &[(&str, &str)]) {
    fs::create_dir(daemon.path(folder)).unwrap();
    for (name, text) in files {
        fs::write(daemon.path(folder).join(name), text).unwrap();
    }
    let point = |name: &str, target: &str| {
        symlink(target, daemon.path("new-link")).unwrap();
        fs::rename(daemon.path("new-link"), daemon.path(name)).unwrap();
    };
    point("..data", folder);
    for (name, _) in files {
        point(name, &format!("..data/{name}"));
    }
}

/// Accepts a connection, and waits for its first bytes.
async fn accept(listener: &TcpListener) -> TcpStream {
    let (mut stream, _) = timeout(PATIENCE, listener.accept()).await.unwrap().unwrap();
    assert!(stream.read(&mut [0; 1 << 16]).await.unwrap() > 0);
    stream
}

#[tokio::test]
async fn a_mounted_config_is_followed_and_its_missing_secret_is_awaited() {
    let hook = Receiver::start().await;
    let daemon = Daemon::start(&[], "").await;
    let config = format!("{CRITICAL}[receivers.a]\ntype = 'webhook'\nurl = {{ file = 'url' }}");
    publish(&daemon, "..1", &[("dlqd.toml", &config)]);
    daemon.wait_for_metric("dlqd_config_reload_successful", &[], 0.0).await;
    assert!(daemon.log().contains("cannot read url"));

    publish(&daemon, "..2", &[("dlqd.toml", &config), ("url", &format!("{}/hunter2", hook.url))]);
    daemon.wait_for_metric("dlqd_config_reload_successful", &[], 1.0).await;
    daemon.push(dead_letters("charge", "no currency", 1)).await;
    hook.wait_for("the alert", |call| call.path == "/hunter2").await;
    daemon.assert_nowhere("hunter2").await;
}

#[tokio::test]
async fn a_renewed_certificate_is_picked_up_by_a_receiver() {
    let hook = Receiver::start().await;
    let [old, new] = [Certificates::new(), Certificates::new()];
    let url = format!("https://127.0.0.1:{}", hook.behind_tls(&new).await);
    let daemon = Daemon::start(&[], &format!("{}ca = {:?}", webhook(&url), old.ca)).await;
    daemon.push(dead_letters("charge", "no currency", 1)).await;
    daemon.wait_for_log("cannot reach the receiver a").await;
    add_certificate(&old.ca, &new.ca);
    hook.wait_for("the alert", |call| call.json["data"]["rule"] == "critical").await;
}

#[tokio::test]
async fn only_the_source_whose_certificate_changes_is_started_again() {
    let certificates = Certificates::new();
    let config = format!(
        "sources.a.url = 'rediss://127.0.0.1:{}?ca={}'\nsources.b.url = 'redis://127.0.0.1:{}'",
        free_port(),
        certificates.ca.display(),
        free_port()
    );
    let daemon = Daemon::start(&[], &config).await;
    // No broker listens. A source logs that once each time that it is started.
    daemon.wait_for_log("cannot watch a").await;
    daemon.wait_for_log("cannot watch b").await;
    add_certificate(&certificates.ca, &Certificates::new().ca);
    wait_for_log_lines(&daemon, "cannot watch a", 2).await;
    wait_for_log_lines(&daemon, RELOADED, 1).await;
    assert_eq!(daemon.log().matches("cannot watch b").count(), 1);
}

#[tokio::test]
async fn a_call_in_progress_is_neither_cut_off_nor_repeated() {
    let slow = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let config = webhook(&format!("http://{}", slow.local_addr().unwrap()));
    let daemon = Daemon::start(&[], &config).await;
    daemon.push(dead_letters("charge", "no currency", 1)).await;
    let mut call = accept(&slow).await;
    daemon.push(dead_letters("ship", "no address", 1)).await;

    // A reload that leaves the receiver as it is does not wait for the call.
    daemon.write_config(&format!("{config}[services.mail]\nqueues = 'mail'"));
    daemon.signal("HUP");
    daemon.wait_for_log(RELOADED).await;

    // One that changes the receiver does wait. The second alert then goes to the new address.
    let hook = Receiver::start().await;
    daemon.write_config(&webhook(&hook.url));
    daemon.signal("HUP");
    tokio::time::sleep(Duration::from_millis(500)).await;
    call.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\nconnection: close\r\n\r\n").await.unwrap();
    hook.wait_for("the second alert", |call| call.json["data"]["job_type"] == "ship").await;
    assert!(hook.calls().iter().all(|call| call.json["data"]["job_type"] != "charge"));
}

#[tokio::test]
async fn a_webhook_that_was_gone_is_called_again_after_a_reload() {
    let hook = Receiver::start().await;
    hook.answer([410]);
    let daemon = Daemon::start(&[], &webhook(&hook.url)).await;
    daemon.push(dead_letters("charge", "no currency", 1)).await;
    daemon.wait_for_log("410 Gone").await;
    daemon.signal("HUP");
    daemon.wait_for_log(RELOADED).await;
    daemon.push(dead_letters("ship", "no address", 1)).await;
    hook.wait_for("the second alert", |call| call.json["data"]["job_type"] == "ship").await;
}
