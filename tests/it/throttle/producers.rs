//! A bad deploy under a real BullMQ producer that uses the Node client, with real workers and the real daemon.
//!
//! The producer adds 200 `charge` jobs and 20 `email` jobs a second. Only `charge` jobs fail.

use serde_json::{Value, json};

use super::leases;
use crate::bullmq::{NodeApp, Redis};
use crate::support::{Daemon, Receiver, repository};

const SECRET: &str = "whsec_c2lnbi1teS10aHJvdHRsZS1ob29rcw==";

/// Starts `tests/fixtures/throttle/traffic.js` as `state.traffic`, and returns once dlqd watches its queue.
async fn start_traffic(redis: &Redis, daemon: &Daemon, guard: Value) -> NodeApp {
    let app = NodeApp::start("bullmq5", redis);
    let fixture = json!(repository().join("tests/fixtures/throttle/traffic.js"));
    app.run(&format!("state.traffic = await require({fixture})(queue('billing'), work, {guard})")).await;
    daemon.wait_for_metric("dlqd_depth", &[("queue", "billing")], 0.0).await;
    app
}

/// Announces a deploy, and makes every `charge` job fail or succeed from now on.
async fn deploy(daemon: &Daemon, app: &NodeApp, version: &str, broken: bool) {
    daemon.cli(&["deploy", "payments", version]).await.ok();
    app.run(&format!("state.traffic.broken = {broken}")).await;
}

/// Stops the producer, and gives the counts of `charge` once every job is accounted for and dlqd agrees.
async fn settle(daemon: &Daemon, app: &NodeApp) -> Value {
    let script = "const { stop, charge, email } = state.traffic;
        stop();
        await until(() => [charge, email].every((counts) => counts.offered === counts.refused + counts.finished));
        return [charge, email];";
    let [charge, email] = serde_json::from_value::<[Value; 2]>(app.run(script).await).unwrap();
    assert!(email["offered"].as_u64() > Some(0) && email["held"] == 0 && email["dead"] == 0, "{email}");
    daemon
        .wait_for_metric("dlqd_dead_letters_total", &[("job_type", "charge")], charge["dead"].as_f64().unwrap())
        .await;
    charge
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn a_bad_deploy_reaches_slack_the_metrics_the_producers_and_the_throttle_webhook() {
    let redis = Redis::start().await;
    let slack = Receiver::start().await;
    let hook = Receiver::start().await;
    let config = format!("[receivers.hook]\ntype = 'throttle_webhook'\nurl = '{}'\nsecret = '{SECRET}'", hook.url);
    let daemon = Daemon::start(&[&redis.url(), "--slack", &slack.url], &config).await;
    let app = start_traffic(&redis, &daemon, json!({"url": daemon.url})).await;

    deploy(&daemon, &app, "4f2a91c", true).await;
    let named = ["charge", "billing", "TypeError", "currency", "payments", "4f2a91c"];
    slack.wait_for("the job type, error and deploy", |call| named.iter().all(|text| call.body.contains(text))).await;
    let lease = leases(&daemon, 1).await.remove(0);
    assert_eq!(
        (&lease["queue"], &lease["job_type"], &lease["version"]),
        (&json!("billing"), &json!("charge"), &json!(null))
    );
    let metrics = daemon.metrics().await;
    assert_eq!(metrics.sum("dlqd_alerts_firing", &[("rule", "regression")]), Some(1.0));
    assert!(metrics.sum("dlqd_throttle_admit_ratio", &[("job_type", "charge")]).unwrap() <= 0.5);

    app.run("await until(() => state.traffic.client.leases().length === 1); await sleep(500)").await;
    deploy(&daemon, &app, "9be03d7", false).await;
    let released = hook.wait_for("the release", |call| call.json["type"] == "throttle.released").await;
    assert!(released.json["data"]["admit"] == 1.0 && released.headers.contains_key("webhook-signature"));
    let mut kinds: Vec<_> = hook.calls().iter().map(|call| call.json["type"].as_str().unwrap().to_owned()).collect();
    kinds.retain(|kind| kind != "throttle.renewed");
    kinds.dedup();
    assert_eq!(kinds, ["throttle.engaged", "throttle.changed", "throttle.released"]);
    daemon.wait_for_metric("dlqd_alerts_firing", &[], 0.0).await;

    let charge = settle(&daemon, &app).await;
    assert!(charge["held"].as_u64() > Some(0) && charge["refused"] == 0, "{charge}");
    let held = charge["held"].as_f64().unwrap();
    daemon.wait_for_metric("dlqd_throttle_jobs_total", &[("outcome", "deferred")], held).await;
    daemon.wait_for_metric("dlqd_throttle_deferred_jobs", &[], 0.0).await;
    leases(&daemon, 0).await;
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn a_guarded_producer_keeps_to_the_share_and_runs_free_when_dlqd_is_killed() {
    let redis = Redis::start().await;
    let mut daemon = Daemon::start(&[&redis.url()], "throttle.lease = '6s'").await;
    let app = start_traffic(&redis, &daemon, json!({"url": daemon.url, "mode": "throw"})).await;
    deploy(&daemon, &app, "4f2a91c", true).await;

    // No answer of dlqd's can come between these offers, so they all meet one lease.
    let offer_1000 = "const { client, offer, charge, stop } = state.traffic;
        await until(() => client.leases()[0]?.admit <= 0.05);
        stop();
        const [{ admit }, before] = [client.leases()[0], charge.refused];
        await Promise.all(Array.from({ length: 1000 }, () => offer('charge')));
        return [admit, 1000 - (charge.refused - before)];";
    let (admit, passed): (f64, f64) = serde_json::from_value(app.run(offer_1000).await).unwrap();
    assert!((passed - 1000.0 * admit).abs() <= 1.0, "{passed} passed at {admit}");
    settle(&daemon, &app).await;

    daemon.kill();
    let after_one_lease = "const { offer, charge } = state.traffic;
        await sleep(6500);
        const before = charge.refused;
        await Promise.all(Array.from({ length: 200 }, () => offer('charge')));
        return charge.refused - before;";
    assert_eq!(app.run(after_one_lease).await, 0);
}
