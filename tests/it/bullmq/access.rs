//! Checks the ways to reach Redis: passwords, users with few permissions, TLS, Sentinel and Cluster.

use serde_json::json;

use super::{NodeApp, Redis, documented_acl, wait_for_events, wait_for_true_counts, watch_url};
use crate::support::{Certificates, dlqd, free_port};

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn the_documented_user_is_enough_and_nothing_is_written() {
    let redis = Redis::start().await;
    redis.call::<()>(&documented_acl("dlqd"));
    let app = NodeApp::connect("bullmq5", &json!({"host": "127.0.0.1", "port": redis.port, "db": 2}));
    app.run(
        "state.worker = work('jobs', { envelopes: queue('other-dlq') });
         await addAndFail(queue('jobs'), 'job', 5);
         await queue('secret', { prefix: 'other' }).add('job', {});
         await state.worker.close();",
    )
    .await;
    let changes = || redis.call::<redis::InfoDict>("INFO persistence").get::<u64>("rdb_changes_since_last_save");
    let before = changes();
    let url = format!("redis://dlqd:PASSWORD@127.0.0.1:{}/2", redis.port);
    let daemon = watch_url(&url, "").await;
    wait_for_events(&daemon, "backlog_read", 2).await;
    dlqd(&["scan", &url]).await.ok();
    dlqd(&["audit", &url]).await.ok();
    assert_eq!(changes(), before);
    daemon.wait_for_log("no access to some keys").await;
    assert!(!format!("{:?}", redis.call::<redis::Value>("ACL LOG 100")).contains("\"command\""));

    redis.call::<()>("ACL SETUSER dlqd -scan");
    let listed = watch_url(&url, "bullmq.queues = ['jobs']").await;
    listed.wait_for_metric("dlqd_depth", &[], 5.0).await;
}

#[tokio::test]
#[ignore = "needs Redis"]
async fn a_wrong_url_password_or_permission_is_named() {
    let redis = Redis::start().await;
    redis.call::<()>("HSET bull:jobs:meta opts.maxLenEvents 10000");
    redis.call::<()>("ACL SETUSER narrow on >hunter2 ~* +@all -zcard");
    redis.call::<()>("ACL SETUSER blind on >hunter2 ~other:* +@all");
    redis.call::<()>("CONFIG SET requirepass right");
    let address = format!("127.0.0.1:{}", redis.port);
    for (url, complaint) in [
        (format!("redis://{address}"), "asks for a password"),
        (format!("redis://:hunter2@{address}"), "refused the user name or password"),
        (format!("redis://narrow:hunter2@{address}"), "+zcard"),
        (format!("redis://blind:hunter2@{address}"), "no access to the keys"),
        (format!("redis://:hunter2@{address}/jobs"), "database number"),
        (format!("redis://:hunter2@{address}?tap=on"), "unknown URL option tap"),
        (format!("redis+sentinel://:hunter2@{address}"), "must name the master"),
    ] {
        let output = dlqd(&["scan", &url]).await;
        assert!(
            output.code != 0 && output.stderr.contains(complaint) && !output.stderr.contains("hunter2"),
            "{output:?}"
        );
    }
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn tls_is_verified_and_can_be_mutual() {
    let certificates = Certificates::new();
    let port = free_port();
    let [ca, cert, key] = [&certificates.ca, &certificates.cert, &certificates.key].map(|path| path.display());
    let config = format!("tls-port {port}\ntls-ca-cert-file {ca}\ntls-cert-file {cert}\ntls-key-file {key}");
    let redis = Redis::with(&config, &[]).await;
    let url = format!("rediss://localhost:{port}");
    let app = NodeApp::start("bullmq6", &redis);
    let daemon = watch_url(&url, &format!("tls = {{ ca = '{ca}', cert = '{cert}', key = '{key}' }}")).await;
    app.run("work('jobs'); await addAndFail(queue('jobs'), 'job', 3)").await;
    wait_for_true_counts(&daemon, &app, "jobs").await;
    let untrusted = dlqd(&["scan", &url]).await;
    assert!(untrusted.code != 0 && untrusted.stderr.contains("certificate"), "{untrusted:?}");
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn sentinel_is_followed_through_a_failover() {
    let mut master = Redis::with("repl-diskless-sync-delay 0", &[]).await;
    let replica = Redis::with(&format!("replicaof 127.0.0.1 {}", master.port), &[]).await;
    replica.wait_for_reply("INFO replication", "master_link_status:up").await;
    let config = format!(
        "sentinel monitor main 127.0.0.1 {} 1\nsentinel down-after-milliseconds main 2000\nsentinel failover-timeout main 5000",
        master.port
    );
    let sentinel = Redis::with(&config, &["--sentinel"]).await;
    sentinel.wait_for_reply("SENTINEL REPLICAS main", "\"ok\"").await;
    let connection = json!({"name": "main", "sentinels": [{"host": "127.0.0.1", "port": sentinel.port}]});
    let app = NodeApp::connect("bullmq5", &connection);
    let daemon =
        watch_url(&format!("redis+sentinel://127.0.0.1:{},127.0.0.1:{}/main", free_port(), sentinel.port), "").await;
    app.run("work('jobs'); await addAndFail(queue('jobs'), 'before', 10)").await;
    wait_for_true_counts(&daemon, &app, "jobs").await;

    replica.wait_for_reply("ZCARD bull:jobs:failed", "10").await;
    master.kill();
    sentinel.wait_for_reply("SENTINEL GET-MASTER-ADDR-BY-NAME main", &replica.port.to_string()).await;
    app.run("await addAndFail(queue('jobs'), 'after', 7)").await;
    wait_for_true_counts(&daemon, &app, "jobs").await;
    daemon.wait_for_metric("dlqd_depth", &[], 17.0).await;
    assert!(dlqd(&["scan", &sentinel.url()]).await.stderr.contains("redis+sentinel://"));
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn every_shard_of_a_cluster_is_watched_through_a_failover() {
    // Three masters, and a replica of the first.
    let mut nodes: Vec<Redis> = Vec::new();
    for _ in 0..4 {
        let bus = free_port();
        let config =
            format!("cluster-enabled yes\ncluster-port {bus}\ncluster-node-timeout 2000\nrepl-diskless-sync-delay 0");
        let node = Redis::with(&config, &[]).await;
        for other in &nodes {
            other.call::<()>(&format!("CLUSTER MEET 127.0.0.1 {} {bus}", node.port));
        }
        node.call::<()>(&documented_acl("dlqd"));
        node.call::<()>("ACL SETUSER dlqd %R~{*");
        nodes.push(node);
    }
    for (node, slots) in nodes.iter().zip(["0 5460", "5461 10922", "10923 16383"]) {
        node.call::<()>(&format!("CLUSTER ADDSLOTSRANGE {slots}"));
    }
    for node in &nodes {
        node.wait_for_reply("CLUSTER INFO", "cluster_state:ok").await;
    }
    nodes[3].call::<()>(&format!("CLUSTER REPLICATE {}", nodes[0].call::<String>("CLUSTER MYID")));
    nodes[3].wait_for_reply("INFO replication", "master_link_status:up").await;
    for node in &nodes[1..3] {
        node.wait_for_reply("CLUSTER NODES", "slave").await;
    }

    let cluster = json!({"cluster": [{"host": "127.0.0.1", "port": nodes[1].port}]});
    let url = format!("redis://dlqd:PASSWORD@127.0.0.1:{}", nodes[0].port);
    let daemon = watch_url(&url, "").await;
    // These hash tags fall on the first, second and third master.
    let fail_everywhere = "for (const [prefix, name] of [['bull', '{b}'], ['{c}', 'jobs'], ['bull', '{a}']]) {
                             work(name, { prefix });
                             await addAndFail(queue(name, { prefix }), 'job', 5);
                           }";
    NodeApp::connect("bullmq5", &cluster).run(fail_everywhere).await;
    daemon.wait_for_metric("dlqd_dead_letters_total", &[], 15.0).await;

    nodes[3]
        .wait_for_reply("INFO keyspace", nodes[0].call::<String>("INFO keyspace").split(['\n', ',']).nth(1).unwrap())
        .await;
    nodes[0].kill();
    nodes[3].wait_for_reply("INFO replication", "role:master").await;
    for node in &nodes[1..] {
        node.wait_for_reply(
            "CLUSTER SLOTS",
            &format!("int(5460), array([bulk-string('\"127.0.0.1\"'), int({})", nodes[3].port),
        )
        .await;
        node.wait_for_reply("CLUSTER INFO", "cluster_state:ok").await;
    }
    NodeApp::connect("bullmq5", &cluster).run(fail_everywhere).await;
    for queue in ["{b}", "{c}:jobs", "{a}"] {
        daemon.wait_for_metric("dlqd_dead_letters_total", &[("queue", queue)], 10.0).await;
        daemon.wait_for_metric("dlqd_depth", &[("queue", queue)], 10.0).await;
    }
    let scan = dlqd(&["scan", &nodes[2].url()]).await.ok().stdout;
    assert!(["{a}", "{b}", "{c}:jobs"].iter().all(|queue| scan.contains(queue)), "{scan}");
}
