//! Signing in with a token, on a real broker that checks each token's signature, audience and expiry.

use super::KafkaFixture;
use super::broker::SecureListeners;
use super::expect_counts;
use super::issuer::{AUDIENCE, CLIENT, Issuer};
use crate::contract::{BrokerFixture, jobs};
use crate::support::{Daemon, dlqd, eventually};

/// Watches and replays with tokens of this lifetime. `renewals` is how many more must be issued between the two.
async fn watch_and_replay(lifetime_seconds: i64, renewals: usize) {
    let fixture = KafkaFixture::new().await;
    let listeners = SecureListeners::shared().await;
    let issuer = Issuer::start(&listeners.signing_key, lifetime_seconds).await;
    let url = format!(
        "kafka://{CLIENT}@{}?topics={}&refresh=300ms&settle=500ms&replay=on&token_url={}&audience={AUDIENCE}\
         &extensions=logicalCluster=lkc-1,identityPoolId=pool-2",
        listeners.sasl,
        fixture.queue(),
        issuer.token_url
    );
    let daemon = Daemon::start(&[&url], "").await;
    expect_counts(&daemon, 0, 0).await;
    let wanted = issuer.issued() + renewals;
    eventually("renewals", || async { if issuer.issued() >= wanted { Ok(()) } else { Err(daemon.log()) } }).await;

    fixture.fail(&jobs("charge", 0..3, "invoice {n} has no currency")).await;
    expect_counts(&daemon, 3, 3).await;
    fixture.fix().await;
    let run = daemon.cli(&["replay", "--queue", &fixture.queue(), "--yes", "--json"]).await.ok().json();
    assert_eq!(run["progress"]["succeeded"], 3, "{run}");
    assert!(!daemon.log().contains("refused the credentials"));
    // Every token starts with this, which is the start of its header in Base64.
    for secret in ["oidc+secret", "eyJhbGci"] {
        daemon.assert_nowhere(secret).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Kafka"]
async fn a_token_from_an_issuer_is_enough_to_watch_and_replay() {
    watch_and_replay(3600, 0).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Kafka"]
async fn a_refusal_says_whether_the_issuer_or_the_broker_refused() {
    let SecureListeners { sasl, sasl_tls, certificates, signing_key, .. } = SecureListeners::shared().await;
    let token_url = Issuer::start(signing_key, 3600).await.token_url;
    let ca = certificates.ca.display();
    for (url, cause) in [
        (format!("kafka://oidc:hunter2@{sasl}?token_url={token_url}"), "refused the client: invalid_client"),
        (format!("kafka://oidc:hunter2@{sasl}?token_url={token_url}/wrong"), "404 Not Found"),
        (format!("kafka://{CLIENT}@{sasl}?token_url={token_url}&audience=other"), "Kafka refused the credentials"),
        // This broker is not MSK, so its refusal shows that the token reached it.
        (format!("kafkas://key:hunter2@{sasl_tls}?ca={ca}&aws_region=eu-west-1"), "invalid_token"),
    ] {
        let scan = dlqd(&["scan", &url]).await;
        assert!(scan.code != 0 && scan.stderr.contains(cause) && !scan.stderr.contains("hunter2"), "{scan:?}");
    }
}

mod long {
    #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
    #[ignore = "needs Kafka"]
    async fn tokens_are_renewed_before_they_expire() {
        // Each of the watcher's two clients renews every five seconds, so the first tokens are long gone by then.
        super::watch_and_replay(10, 10).await;
    }
}
