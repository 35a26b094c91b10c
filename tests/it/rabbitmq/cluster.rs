//! Taps on a cluster of three real nodes. A cluster is costly to start, so each test goes through several situations.

mod long {
    use std::time::Duration;

    use serde_json::{Value, json};

    use super::super::broker::{RabbitNode, Release};
    use super::super::vhost::{TestVhost, at_least_once, persistent, quorum};
    use crate::support::{Daemon, dlqd, eventually};

    on_both_releases!(
        a_lost_node_holds_up_nothing_and_counts_nothing_twice,
        taps_follow_a_broker_that_becomes_a_cluster
    );

    const TOTAL: &str = "dlqd_dead_letters_total";
    /// How many messages die in each queue before a fault, and again during it.
    const BATCH: usize = 100;

    #[derive(Clone, Copy, Debug)]
    enum Fault {
        Frozen,
        Killed,
        Stopped,
    }

    /// Returns a URL that lists the nodes in this order, for both AMQP and the management API.
    fn cluster_url(nodes: &[&RabbitNode], tap: &str) -> String {
        let amqp: Vec<_> = nodes.iter().map(|node| format!("127.0.0.1:{}", node.amqp)).collect();
        let http: Vec<_> = nodes.iter().map(|node| format!("http://127.0.0.1:{}", node.http)).collect();
        format!("amqp://{}/shop?management={}&poll=1s&tap={tap}", amqp.join(","), http.join(","))
    }

    async fn taps_of(vhost: &TestVhost<'_>, dlq: &str) -> Vec<Value> {
        let mut queues = vhost.api("GET", "queues", Value::Null).await.as_array().unwrap().clone();
        queues.retain(|queue| queue["arguments"]["x-dlqd-watches"] == dlq);
        queues
    }

    /// Waits until the DLQ has `count` taps that are being read, all of its own type and on its own node.
    async fn wait_for_matching_taps(vhost: &TestVhost<'_>, dlq: &str, count: usize) {
        eventually(&format!("{count} taps like {dlq}"), || async {
            let queue = vhost.api("GET", &format!("queues/{dlq}"), Value::Null).await;
            let taps = taps_of(vhost, dlq).await;
            let matches =
                |tap: &Value| tap["type"] == queue["type"] && tap["node"] == queue["node"] && tap["consumers"] == 1;
            if taps.len() == count && taps.iter().all(matches) { Ok(()) } else { Err(format!("{queue} {taps:?}")) }
        })
        .await;
    }

    /// Adds a batch to each DLQ. Every publish must be confirmed, and every dead letter must arrive.
    async fn add_batch(vhost: &TestVhost<'_>, before: usize) {
        for name in ["orders", "mail"] {
            let messages = (before..before + BATCH).map(|number| (persistent(), number.to_string().into_bytes()));
            vhost.publish(&format!("{name}.dlx"), &format!("{name}.job"), messages).await;
        }
        vhost.fail("payments.job", before..before + BATCH).await;
        for dlq in ["orders.dlq", "mail.dlq", "payments.dlq"] {
            vhost.wait_for_ready(dlq, before + BATCH).await;
        }
    }

    async fn a_lost_node_holds_up_nothing_and_counts_nothing_twice(release: Release) {
        let healthy = RabbitNode::new(release, "").await;
        healthy.api("PUT", "vhosts/shop", &json!({})).await;
        let mut victim = healthy.add_node().await;
        let third = healthy.add_node().await;
        // The quorum DLQs start with their leader on the node that will fail, and dlqd connects to that node.
        for dlq in ["orders.dlq", "payments.dlq"] {
            let queue = json!({ "durable": true, "arguments": quorum() });
            let path = format!("queues/shop/{dlq}");
            eventually("the vhost on each node", || victim.try_api("PUT", &path, &queue)).await;
        }
        let vhost = TestVhost::join(&healthy, "shop").await;
        vhost.pair("orders", quorum(), quorum()).await;
        vhost.pair("payments", at_least_once(), quorum()).await;
        vhost.pair("mail", json!({}), json!({})).await;
        let mut daemons = Vec::new();
        for tap in ["off", "on", "durable"] {
            let daemon = Daemon::start(&[&cluster_url(&[&victim, &third, &healthy], tap)], "").await;
            daemon.wait_for_metric("dlqd_source_up", &[], 1.0).await;
            daemons.push(daemon);
        }

        let mut died = 0;
        for fault in [Fault::Frozen, Fault::Killed, Fault::Stopped] {
            for (dlq, taps) in [("orders.dlq", 2), ("mail.dlq", 2), ("payments.dlq", 1)] {
                wait_for_matching_taps(&vhost, dlq, taps).await;
            }
            add_batch(&vhost, died).await;
            match fault {
                Fault::Frozen => victim.signal("STOP"),
                Fault::Killed => victim.kill(),
                Fault::Stopped => victim.stop().await,
            }
            add_batch(&vhost, died + BATCH).await;
            died += 2 * BATCH;
            match fault {
                Fault::Frozen => victim.signal("CONT"),
                Fault::Killed | Fault::Stopped => victim.start().await,
            }
            for daemon in &daemons {
                let expect = |dlq| vhost.expect(daemon, dlq, died, died);
                tokio::join!(expect("orders.dlq"), expect("mail.dlq"), expect("payments.dlq"));
            }
        }
        // dlqd doubts a rise in depth for 15 seconds after a node returns, so a false one would show by now.
        tokio::time::sleep(Duration::from_secs(20)).await;
        for daemon in &daemons {
            assert_eq!(daemon.metrics().await.sum(TOTAL, &[]), Some(3.0 * died as f64));
        }
        // RabbitMQ 3.10 answers no management call while a node is frozen, so dlqd cannot read the taps on another node.
        if release == Release::V4 {
            assert_eq!(daemons[2].metrics().await.sum(TOTAL, &[("job_type", "unknown")]).unwrap_or(0.0), 0.0);
        }

        // `cleanup` works while a node is down, although that node is the first in the URL.
        let url = cluster_url(&[&victim, &third, &healthy], "off");
        victim.kill();
        for daemon in &mut daemons[1..] {
            daemon.stop().await;
        }
        eventually("cleanup to remove every tap", || async {
            dlqd(&["cleanup", &url]).await.ok();
            let left = vhost.own("queues").await;
            if left.is_empty() { Ok(()) } else { Err(format!("{left:?}")) }
        })
        .await;
    }

    async fn taps_follow_a_broker_that_becomes_a_cluster(release: Release) {
        let first = RabbitNode::new(release, "").await;
        first.api("PUT", "vhosts/shop", &json!({})).await;
        let vhost = TestVhost::join(&first, "shop").await;
        vhost.pair("payments", at_least_once(), quorum()).await;
        let mut daemon = vhost.watch("&tap=durable", "").await;
        daemon.stop().await;
        // More than dlqd holds unacknowledged, so the old tap must be read in several batches.
        vhost.fail("payments.early", 0..2500).await;
        vhost.wait_for_ready("payments.dlq", 2500).await;
        let _others = [first.add_node().await, first.add_node().await];

        // A classic tap on a cluster, as the first release made them, is reported, read to its end, and replaced.
        assert_eq!(taps_of(&vhost, "payments.dlq").await[0]["type"], "classic");
        assert!(dlqd(&["audit", &vhost.url("")]).await.stdout.contains("unsafe_tap"));
        daemon.restart().await;
        wait_for_matching_taps(&vhost, "payments.dlq", 1).await;
        assert_eq!(taps_of(&vhost, "payments.dlq").await[0]["members"].as_array().unwrap().len(), 3);
        vhost.fail("payments.late", 2500..2510).await;
        vhost.expect(&daemon, "payments.dlq", 2510, 2510).await;
        assert_eq!(daemon.metrics().await.sum(TOTAL, &[("job_type", "payments.early")]), Some(2500.0));
        assert!(!dlqd(&["audit", &vhost.url("")]).await.stdout.contains("unsafe_tap"));

        // A policy that would make the tap reject removes it, until its pattern leaves dlqd's queues out.
        let rejecting = json!({ "overflow": "reject-publish" });
        vhost.policy("strict", ".*", 0, rejecting.clone()).await;
        vhost.wait_for_taps(0).await;
        vhost.wait_for_advice(&daemon, "the policy strict could make a full tap reject").await;
        vhost.policy("strict", r"^(?!dlqd\.)", 0, rejecting).await;
        wait_for_matching_taps(&vhost, "payments.dlq", 1).await;
    }
}
