//! Dead letters that real client frameworks wrote are counted, explained and replayed.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::json;
use tempfile::TempDir;

use super::broker::Release;
use super::replay::{ALLOW, replay};
use super::vhost::TestVhost;
use crate::support::{Daemon, Process, dlqd, eventually, repository, tool};

on_both_releases!(unreadable_messages_are_counted_and_do_not_leak);

const TOTAL: &str = "dlqd_dead_letters_total";

/// A worker process of a real framework. It fails every job until `fix` is called.
pub struct FrameworkWorker {
    process: Process,
    folder: TempDir,
}

impl FrameworkWorker {
    pub async fn start(command: &mut Command, ready: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let log = File::create(folder.path().join("log")).unwrap();
        command.current_dir(&folder).stdin(Stdio::piped()).stdout(log.try_clone().unwrap()).stderr(log);
        let worker = Self { process: Process::spawn(command), folder };
        worker.wait_for_output(ready, 1).await;
        worker
    }

    pub fn fix(&self) {
        fs::write(self.folder.path().join("fixed"), "").unwrap();
    }

    pub async fn wait_for_output(&self, text: &str, times: usize) {
        eventually(&format!("{text} {times} times"), || async {
            let log = fs::read_to_string(self.folder.path().join("log")).unwrap();
            if log.matches(text).count() == times { Ok(()) } else { Err(log) }
        })
        .await;
    }
}

pub fn fixture(name: &str) -> PathBuf {
    repository().join("tests/fixtures/rabbitmq").join(name)
}

pub fn python(script: &str, vhost: &TestVhost<'_>) -> Command {
    let mut command = Command::new(tool("rabbitmq-python/bin/python"));
    command.arg("-B").arg(fixture(script)).arg(vhost.amqp_url());
    command
}

/// Runs a command to its end, and returns its output.
async fn run(command: &mut Command) -> String {
    let mut command = std::mem::replace(command, Command::new(""));
    let output = tokio::task::spawn_blocking(move || command.output().unwrap()).await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub async fn assert_exported(daemon: &Daemon, texts: &[&str]) {
    let export = daemon.text("/v1/export").await;
    for text in texts {
        assert!(export.contains(text), "{text} is not in {export}");
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ 4 and Celery"]
async fn celery() {
    let vhost = TestVhost::new(Release::V4).await;
    vhost.exchange("dlx", "fanout").await;
    vhost.queue("failed", json!({})).await;
    vhost.bind("dlx", "", "failed").await;
    let worker = FrameworkWorker::start(&mut python("celery_worker.py", &vhost), " ready.").await;
    let daemon = vhost.watch("&tap=on", ALLOW).await;
    run(python("celery_worker.py", &vhost).arg("6")).await;
    for task in ["shop.resize", "shop.notify"] {
        daemon.wait_for_metric(TOTAL, &[("job_type", task)], 6.0).await;
    }
    vhost.expect(&daemon, "failed", 12, 12).await;
    assert_exported(&daemon, &[&format!(r#""origin":"{}""#, vhost.label("tasks"))]).await;

    worker.fix();
    assert_eq!(replay(&daemon, &vhost, "failed", &["--job-type", "shop.resize"]).await["progress"]["succeeded"], 6);
    worker.wait_for_output("resized ", 6).await;
    vhost.wait_for_ready("failed", 6).await;
    // Celery sends later retries to it.
    assert_eq!(vhost.own("exchanges").await.len(), 1);
    dlqd(&["cleanup", &vhost.url("")]).await.ok();
    assert_eq!(vhost.own("exchanges").await, [""; 0]);
}

async fn unreadable_messages_are_counted_and_do_not_leak(release: Release) {
    let vhost = TestVhost::with_orders(release).await;
    vhost.bind("orders.dlx", "orders", "orders.dlq").await;
    let daemon = vhost.watch("&tap=durable", &format!("keep.order = \"order.id\"\n{ALLOW}\nsample = 20")).await;
    let count: usize = run(python("hostile.py", &vhost).arg("orders")).await.trim().parse().unwrap();
    vhost.fail("orders.placed", 0..1).await;
    vhost.expect(&daemon, "orders.dlq", count + 1, count + 1).await;
    assert_eq!(daemon.metrics().await.sum(TOTAL, &[("job_type", "unknown")]).unwrap_or(0.0), 0.0);
    assert!(!daemon.log().contains("no tap"), "{}", daemon.log());
    daemon.assert_nowhere("grace@example.com").await;
    let scan = dlqd(&["scan", &vhost.url(""), "--inspect"]).await.ok().stdout;
    assert!(scan.contains("orders.placed") && !scan.contains("grace@example.com"), "{scan}");

    vhost.queue("elsewhere", json!({})).await;
    assert_eq!(replay(&daemon, &vhost, "orders.dlq", &["--target", "elsewhere"]).await["progress"]["sent"], count + 1);
    vhost.wait_for_ready("elsewhere", count + 1).await;
    daemon.assert_nowhere("grace@example.com").await;
}

mod long {
    use super::*;

    #[tokio::test]
    #[ignore = "needs RabbitMQ 4 and Java"]
    async fn spring_amqp_and_spring_cloud_stream() {
        let vhost = TestVhost::new(Release::V4).await;
        let built = tool("rabbitmq-spring").display().to_string();
        let mut java = Command::new("java");
        java.args(["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-cp", &format!("{built}/classes:{built}/lib/*")]);
        java.args(["shop.Worker", &format!("--spring.rabbitmq.addresses={}", vhost.amqp_url())]);
        let mut worker = FrameworkWorker::start(&mut java, "ready\n").await;
        let daemon = vhost.watch("&tap=on", ALLOW).await;
        vhost.wait_for_taps(2).await;
        writeln!(worker.process.child.stdin.as_mut().unwrap(), "12").unwrap();

        for (queue, job_type) in [("shop-errors", "shop.Worker$OrderPlaced"), ("invoices.billing.dlq", "invoices")] {
            daemon.wait_for_metric(TOTAL, &[("queue", &vhost.label(queue)), ("job_type", job_type)], 12.0).await;
            vhost.expect(&daemon, queue, 12, 12).await;
        }
        assert_eq!(daemon.metrics().await.0.lines().filter(|line| line.starts_with("dlqd_errors_total{")).count(), 2);
        let origins = ["orders", "invoices.billing"].map(|queue| format!(r#""origin":"{}""#, vhost.label(queue)));
        assert_exported(&daemon, &["IllegalStateException", "ArithmeticException", &origins[0], &origins[1]]).await;
        daemon.assert_nowhere("ada@example.com").await;

        // A second failure comes back with the replay's exchange in Spring's headers, and must still find its way.
        let queues = ["shop-errors", "invoices.billing.dlq"];
        for queue in queues {
            assert_eq!(replay(&daemon, &vhost, queue, &["--limit", "1"]).await["progress"]["failed"], 1);
        }
        worker.fix();
        for (queue, output) in queues.into_iter().zip(["charged ", "invoiced "]) {
            assert_eq!(replay(&daemon, &vhost, queue, &[]).await["progress"]["succeeded"], 12);
            worker.wait_for_output(output, 12).await;
        }
        assert_eq!(daemon.metrics().await.sum(TOTAL, &[("job_type", "invoices")]), Some(13.0));
    }
}
