//! TLS, SASL and permissions on a real broker. Each refusal must name its cause, and never a password.

use super::apps::app;
use super::broker::SecureListeners;
use super::records::deaths;
use super::{dead_letter_topic, expect_counts, watching};
use crate::support::{Daemon, dlqd, eventually};

#[tokio::test]
#[ignore = "needs Kafka"]
async fn tls_and_every_sasl_mechanism_connect() {
    let (broker, topic) = dead_letter_topic(1, &[]).await;
    let listeners = SecureListeners::shared().await;
    broker.send(&topic, deaths(0..3));
    let SecureListeners { sasl, sasl_tls, mutual_tls, certificates, .. } = listeners;
    let ca = listeners.certificates.ca.display();
    for url in [
        format!("kafka://plain:plain-secret@{sasl}?"),
        format!("kafka://scram:scram-secret@{sasl}?sasl.mechanism=SCRAM-SHA-256"),
        format!("kafkas://plain:plain-secret@{sasl_tls}?ca={ca}"),
        format!("kafkas://scram:scram-secret@{sasl_tls}?ca={ca}&sasl.mechanism=SCRAM-SHA-512"),
    ] {
        let scan = dlqd(&["scan", &format!("{url}&topics={topic}")]).await.ok();
        assert!(scan.stdout.contains("is closed"), "{scan:?}");
    }
    let config = format!(
        "[sources.main]\nurl = 'kafkas://{mutual_tls}'\ntls = {{ ca = '{ca}', cert = {:?}, key = {:?} }}\nkafka.topics = '{topic}'",
        certificates.cert, certificates.key
    );
    let mut daemon = Daemon::start(&[], &config).await;
    expect_counts(&daemon, 0, 3).await;
    daemon.stop().await;
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_refusal_names_its_cause_and_no_password() {
    let SecureListeners { sasl, sasl_tls, .. } = SecureListeners::shared().await;
    for (url, cause) in [
        (format!("kafka://plain:hunter2@{sasl}"), "refused the credentials"),
        (format!("kafka://scram:hunter2@{sasl}?sasl.mechanism=SCRAM-SHA-512"), "refused the credentials"),
        (format!("kafkas://plain:hunter2@{sasl_tls}"), "certificate verify failed"),
    ] {
        let scan = dlqd(&["scan", &url]).await;
        assert!(scan.code != 0 && scan.stderr.contains(cause) && !scan.stderr.contains("hunter2"), "{scan:?}");
    }
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn each_missing_permission_is_named_and_the_documented_ones_are_enough() {
    let (broker, topic) = dead_letter_topic(1, &[]).await;
    let listeners = SecureListeners::shared().await;
    let url = format!("kafka://watcher:watcher-secret@{}?topics={topic}&refresh=300ms", listeners.sasl);
    let fails_for = async |command: &str, url: &str, lack: String| {
        eventually(&lack, || async {
            let output = dlqd(&[command, url]).await;
            if output.code != 0 && output.stderr.contains(&lack) { Ok(()) } else { Err(format!("{output:?}")) }
        })
        .await;
    };
    broker.send(&topic, deaths(0..2));
    app(&["allow", &topic, "topic", "watcher", "describe"]).await;
    let lacks_read = format!("lacks the Read permission on the topic {topic}");
    fails_for("scan", &url, lacks_read.clone()).await;
    fails_for("audit", &url, format!("lacks the DescribeConfigs permission on the topic {topic}")).await;
    fails_for("scan", &format!("{url}&replay_groups=redrive"), "Describe permission on the group redrive".into()).await;

    let daemon = watching(&url).await;
    daemon.wait_for_log(&lacks_read).await;
    broker.send(&topic, deaths(2..5));
    app(&["allow", &topic, "topic", "watcher", "read,describe_configs"]).await;
    expect_counts(&daemon, 3, 5).await;
    daemon.assert_nowhere("watcher-secret").await;
}
