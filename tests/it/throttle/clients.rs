//! The Python and JVM clients, from their built packages, with the real daemon, real producers and real brokers.

use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use super::throttle;
use crate::kafka::Broker;
use crate::rabbitmq::{Release, TestVhost};
use crate::support::{Daemon, Process, eventually, repository, tool, unique};

fn fixture(name: &str) -> PathBuf {
    repository().join("tests/fixtures/throttle").join(name)
}

/// The Python that has the client's wheel installed.
fn python() -> Command {
    Command::new(tool("python-client/bin/python"))
}

/// Compiles one Java file against the client's jar, with warnings as errors. Returns the start of a `java` command.
async fn compile_java(daemon: &Daemon, file: PathBuf) -> Command {
    let jars = format!("{}:{}/*:.", tool("jvm-client/dlqd-client.jar").display(), tool("kafka/lib").display());
    let mut compiler = Command::new("javac");
    run(
        daemon,
        compiler.args(["-proc:none", "-Xlint:all,-path,-classfile", "-Werror", "-cp", &jars, "-d", "."]).arg(file),
    )
    .await;
    let mut java = Command::new("java");
    java.args(["-XX:TieredStopAtLevel=1", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", &jars]);
    java
}

/// Starts a producer in the daemon's folder, and tells it where the daemon is.
fn spawn(daemon: &Daemon, command: &mut Command) -> Process {
    Process::spawn(command.env("DLQD_SERVER", &daemon.url).current_dir(daemon.path("")))
}

async fn run(daemon: &Daemon, command: &mut Command) {
    assert!(spawn(daemon, command).exit().await.success(), "{command:?}");
}

/// The number of jobs that producers have reported as published.
async fn published(daemon: &Daemon) -> u64 {
    let export = daemon.text("/v1/export").await;
    let events = export.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    events.filter(|event| event["type"] == "throughput").map(|event| event["count"].as_u64().unwrap()).sum()
}

/// Runs one of the two Kafka fixtures against a paused topic, and accounts for its six records.
async fn check_kafka_producer(daemon: &Daemon, producer: &mut Command) {
    let broker = Broker::shared().await;
    let topic = unique("orders");
    let parked_topic = format!("{topic}-parked");
    broker.create(&topic, 1, &[]).await;
    broker.create(&parked_topic, 1, &[]).await;
    throttle(daemon, &format!("set {topic} --job-type order-placed --admit 0")).await.ok();

    run(daemon, producer.args([&broker.address, &topic])).await;
    assert_eq!([broker.written(&topic, 1), broker.written(&parked_topic, 1)], [3, 2]);
    for (outcome, jobs) in [("delayed", 3.0), ("parked", 2.0), ("refused", 1.0)] {
        daemon.wait_for_metric("dlqd_throttle_jobs_total", &[("outcome", outcome)], jobs).await;
    }
    assert_eq!(published(daemon).await, 3);
}

#[tokio::test]
#[ignore = "needs Kafka and the Python client"]
async fn python_delays_parks_and_refuses_kafka_records_as_asked() {
    let daemon = Daemon::start(&[], "").await;
    check_kafka_producer(&daemon, python().arg(fixture("kafka_producer.py"))).await;
}

#[tokio::test]
#[ignore = "needs Kafka and the JVM client"]
async fn the_jvm_delays_parks_and_refuses_kafka_records_as_asked() {
    let daemon = Daemon::start(&[], "").await;
    let mut java = compile_java(&daemon, fixture("KafkaProducerApp.java")).await;
    check_kafka_producer(&daemon, java.arg("KafkaProducerApp")).await;
}

#[tokio::test]
#[ignore = "needs Kafka and the JVM client"]
async fn the_spring_example_sends_through_the_guard() {
    let daemon = Daemon::start(&[], "").await;
    let broker = Broker::shared().await;
    let topic = unique("orders");
    broker.create(&topic, 1, &[]).await;
    let mut java = compile_java(&daemon, repository().join("clients/jvm/examples/SpringShop.java")).await;
    run(&daemon, java.args([&format!("-Dkafka.servers={}", broker.address), "SpringShop", &topic])).await;
    assert_eq!(broker.written(&topic, 1), 3);
    assert_eq!(published(&daemon).await, 3);
}

#[tokio::test]
#[ignore = "needs RabbitMQ and the Python client"]
async fn a_celery_prefork_child_obeys_a_throttle_that_begins_after_the_fork() {
    let daemon = Daemon::start(&[], "").await;
    let vhost = TestVhost::new(Release::V4).await;
    vhost.queue("billing", json!({})).await;
    let _worker = spawn(&daemon, python().arg(fixture("celery_shop.py")).args([vhost.amqp_url(), vhost.label("")]));
    eventually("the worker to fork", || async { daemon.path("forked").metadata().map_err(|error| error.to_string()) })
        .await;

    throttle(&daemon, &format!("set {} --job-type shop.charge --admit 0", vhost.label("billing"))).await.ok();
    daemon.wait_for_metric("dlqd_throttle_jobs_total", &[("outcome", "delayed")], 3.0).await;
    vhost.wait_for_ready("billing", 3).await;
    daemon.wait_for_metric("dlqd_throttle_producers", &[], 1.0).await;
}
