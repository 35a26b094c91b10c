//! Other servers than a plain Redis 7: Redis 6.2, Valkey, a full Redis, and stand-ins for sharded services.

use std::path::PathBuf;

use super::{NodeApp, Redis, replay, wait_for_depth, wait_for_true_counts, watch, watch_url, watch_with_replay};
use crate::support::{Certificates, dlqd, free_port, tool};

/// Watches, scans, audits and replays as the two users in the manual, and then again with the server's memory full.
async fn do_the_whole_job(program: PathBuf) {
    let redis = Redis::from_program(program, "", &[]).await;
    let app = NodeApp::start("bullmq5", &redis);
    app.run(
        "work('jobs'); await addAndFail(queue('jobs', { streams: { events: { maxLen: 200 } } }), 'old', 3); state.dead = {}",
    )
    .await;
    let mut daemon = watch_with_replay(&redis, "").await;
    app.run("await addAndFail(queue('jobs'), 'removed', 4, { error: 'boom' }, { removeOnFail: true })").await;
    wait_for_true_counts(&daemon, &app, "jobs").await;

    daemon.stop().await;
    app.run("await addAndFail(queue('jobs'), 'unseen', 200)").await;
    daemon.restart().await;
    wait_for_true_counts(&daemon, &app, "jobs").await;
    assert!(daemon.metrics().await.sum("dlqd_missed_events_total", &[]).unwrap() > 0.0);
    app.run("state.fixed = true").await;
    assert_eq!(replay(&daemon, "jobs", &["--job-type", "old"]).await["progress"]["succeeded"], 3);

    // These die while dlqd is stopped, so it has to read them from a server that refuses every write and transaction.
    daemon.stop().await;
    app.run("state.fixed = false; await addAndFail(queue('jobs'), 'last', 5)").await;
    redis.call::<()>("CONFIG SET maxmemory-policy noeviction");
    redis.call::<()>("CONFIG SET maxmemory 1");
    daemon.restart().await;
    wait_for_true_counts(&daemon, &app, "jobs").await;
    wait_for_depth(&daemon, "jobs", 205).await;
    let url = format!("redis://dlqd:PASSWORD@127.0.0.1:{}", redis.port);
    assert_eq!(dlqd(&["scan", &url, "--json"]).await.ok().json()["queues"][0]["dead_letters"], 205);
    let audit = dlqd(&["audit", &url, "--json"]).await;
    assert!(audit.stdout.contains("short_event_stream"), "{audit:?}");
    // Dismissing is how an operator makes room.
    assert_eq!(replay(&daemon, "jobs", &["--dismiss", "--job-type", "last"]).await["progress"]["sent"], 5);
    wait_for_depth(&daemon, "jobs", 200).await;
    assert!(!daemon.log().contains("cannot watch"), "{}", daemon.log());
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn redis_7_works_even_when_it_is_full() {
    do_the_whole_job("redis-server".into()).await;
}

#[tokio::test]
#[ignore = "needs Redis 6.2 and BullMQ"]
async fn redis_6_2_works_even_when_it_is_full() {
    do_the_whole_job(tool("redis6/bin/redis-server")).await;
}

#[tokio::test]
#[ignore = "needs Valkey and BullMQ"]
async fn valkey_works_even_when_it_is_full() {
    do_the_whole_job(tool("valkey/bin/valkey-server")).await;
}

/// Starts a cluster of one node that holds every slot.
async fn cluster_of_one(config: &str) -> Redis {
    let redis = Redis::with(&format!("cluster-enabled yes\ncluster-port {}\n{config}", free_port()), &[]).await;
    redis.call::<()>("CLUSTER ADDSLOTSRANGE 0 16383");
    redis.wait_for_reply("CLUSTER INFO", "cluster_state:ok").await;
    redis
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn a_sharded_proxy_that_does_not_say_so_is_watched() {
    // Without HELLO it looks like one server, but it still refuses a command whose keys are in several slots.
    let redis = cluster_of_one("rename-command HELLO \"\"").await;
    let app = NodeApp::start("bullmq5", &redis);
    app.run("for (const name of ['{a}', '{b}']) { work(name); await add(queue(name), 'fine', 1); }").await;
    let daemon = watch(&redis, "replay.allow = true").await;
    daemon.wait_for_log("sharded behind one address").await;
    app.run("for (const name of ['{a}', '{b}']) await addAndFail(queue(name), 'job', 3); state.fixed = true").await;
    for queue in ["{a}", "{b}"] {
        daemon.wait_for_metric("dlqd_dead_letters_total", &[("queue", queue)], 3.0).await;
    }
    assert_eq!(replay(&daemon, "{b}", &[]).await["progress"]["succeeded"], 3);
    assert!(!daemon.log().contains("cannot watch"), "{}", daemon.log());
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn a_tls_cluster_that_announces_ip_addresses_is_verified_by_the_name_in_the_url() {
    let certificates = Certificates::new();
    let port = free_port();
    let [ca, cert, key] = [&certificates.ca, &certificates.cert, &certificates.key].map(|path| path.display());
    // The certificate is valid for localhost and 127.0.0.1, and not for the address that the node announces.
    let redis = cluster_of_one(&format!(
        "bind 127.0.0.1 127.0.0.2\ncluster-announce-ip 127.0.0.2\ntls-cluster yes\ntls-auth-clients no\n\
         tls-port {port}\ntls-ca-cert-file {ca}\ntls-cert-file {cert}\ntls-key-file {key}"
    ))
    .await;
    let app = NodeApp::start("bullmq5", &redis);
    let daemon = watch_url(&format!("rediss://localhost:{port}?ca={ca}"), "").await;
    app.run("work('{a}'); await addAndFail(queue('{a}'), 'job', 3)").await;
    wait_for_true_counts(&daemon, &app, "{a}").await;

    let without_name = dlqd(&["scan", &format!("rediss://127.0.0.1:{port}?ca={ca}")]).await;
    assert!(without_name.code != 0 && without_name.stderr.contains("certificate"), "{without_name:?}");
}
