//! Dead letters in formats that applications write by hand: reading them, and replaying what is inside a wrapper.

use std::process::Command;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use lapin::types::{AMQPValue, FieldTable};
use serde_json::{Value, json};

use super::broker::Release;
use super::frameworks::{FrameworkWorker, assert_exported, fixture, python};
use super::replay::{ALLOW, replay};
use super::vhost::{TestVhost, persistent, quorum, text};
use crate::support::{dlqd, tool};

on_both_releases!(a_node_consumer_gets_its_text_back, a_python_consumer_gets_its_bytes_and_headers_back);

pub const AWKWARD_JSON: &str = "{ \"price\": 1.10,\n\"id\": 12345678901234567890, \"name\": \"Zo\\u00eb é\" }";

pub fn node_consumer(vhost: &TestVhost<'_>) -> Command {
    let mut node = Command::new("node");
    node.env("NODE_PATH", tool("rabbitmq-node/node_modules")).arg(fixture("consumer.js")).arg(vhost.amqp_url());
    node
}

/// Lets three messages fail in a real consumer, replays them before the fix and after it, and compares their bytes.
/// `options` are those of dlqd's URL, and `payload_field` is where the consumer's wrapper holds the body.
pub async fn replay_through(
    vhost: &TestVhost<'_>,
    consumer: &mut Command,
    options: &str,
    body: &[u8],
    payload_field: &str,
) {
    let worker = FrameworkWorker::start(consumer, "ready\n").await;
    let mut daemon = vhost.watch(options, ALLOW).await;
    let mut headers = FieldTable::default();
    headers.insert("version".into(), AMQPValue::LongInt(2));
    vhost.publish("work", "orders.placed", vec![(persistent().with_headers(headers), body.to_vec()); 3]).await;
    vhost.expect(&daemon, "orders.dlq", 3, 3).await;
    let origin = format!(r#""origin":"{}""#, vhost.label("orders"));
    assert_exported(&daemon, &["the price list is empty", &origin, r#""job_type":"orders.placed""#]).await;
    daemon.restart().await;
    daemon.wait_for_metric("dlqd_source_up", &[], 1.0).await;
    vhost.wait_for_advice(&daemon, &format!("payload from {payload_field}")).await;

    // The wrapper has none of dlqd's headers, and the failure must be seen all the same.
    let too_early = replay(&daemon, vhost, "orders.dlq", &[]).await;
    assert!(too_early["plan"].to_string().contains(&format!("its field {payload_field}")), "{too_early}");
    daemon.wait_for_metric("dlqd_replays_total", &[("outcome", "failed")], 3.0).await;
    assert_eq!(too_early["progress"]["succeeded"], 0, "{too_early}");
    vhost.expect(&daemon, "orders.dlq", 3, 6).await;

    worker.fix();
    daemon.cli(&["replay", "cancel", too_early["id"].as_str().unwrap()]).await;
    let run = replay(&daemon, vhost, "orders.dlq", &[]).await;
    assert_eq!(run["progress"]["succeeded"], 3, "{run}");
    worker.wait_for_output(&format!("handled orders.placed {}\n", BASE64.encode(body)), 3).await;
    vhost.expect(&daemon, "orders.dlq", 0, 6).await;
}

async fn a_node_consumer_gets_its_text_back(release: Release) {
    let vhost = TestVhost::with_orders(release).await;
    let mut consumer = node_consumer(&vhost);
    replay_through(&vhost, consumer.arg("orders.dlx"), "&tap=on", AWKWARD_JSON.as_bytes(), "originalMessage").await;
}

/// Its dead letter queue is a quorum queue.
async fn a_python_consumer_gets_its_bytes_and_headers_back(release: Release) {
    let vhost = TestVhost::new(release).await;
    vhost.pair("orders", json!({}), quorum()).await;
    let mut consumer = python("consumer.py", &vhost);
    replay_through(&vhost, consumer.arg("orders.dlx"), "&tap=on", &[0, 0xff, 0xfe, b'{', 7], "body_b64").await;
}

/// Publishes a body to a queue by the default exchange, as an application publishes its dead letters.
async fn put(vhost: &TestVhost<'_>, queue: &str, body: &Value) {
    vhost.publish("", queue, [(persistent().with_type("Wrapper".into()), body.to_string().into_bytes())]).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ 4"]
async fn easynetq_gets_its_message_and_properties_back() {
    const ERRORS: &str = "EasyNetQ_Default_Error_Queue";
    for arguments in [json!({}), quorum()] {
        let vhost = TestVhost::new(Release::V4).await;
        vhost.queue("orders", json!({})).await;
        vhost.queue(ERRORS, arguments).await;
        let wrapper = json!({
            "RoutingKey": "placed", "Exchange": "Shop.Order, Shop", "Queue": "orders", "Message": AWKWARD_JSON,
            "Exception": "System.TimeoutException: slow", "DateTime": "2024-01-01T00:00:00Z",
            "BasicProperties": {
                "Type": "Shop.Order, Shop", "CorrelationId": "c-1", "ReplyTo": null, "Priority": 0, "Timestamp": 0,
                "Headers": { "tenant": "a", "version": 2 },
            },
        });
        put(&vhost, ERRORS, &wrapper).await;
        let daemon = vhost.watch("", ALLOW).await;
        let (run, taken) = tokio::join!(replay(&daemon, &vhost, ERRORS, &[]), vhost.take("orders", 1, true));
        assert!(run["plan"].to_string().contains("its field Message"), "{run}");
        let message = &taken[0];
        assert_eq!((message.routing_key.as_str(), message.data.as_slice()), ("placed", AWKWARD_JSON.as_bytes()));
        let headers = message.properties.headers().clone().unwrap();
        assert_eq!(headers.inner()["tenant"], text("a"));
        assert_eq!(headers.inner()["version"], AMQPValue::LongLongInt(2));
        let expected = persistent().with_type("Shop.Order, Shop".into()).with_correlation_id("c-1".into());
        assert_eq!(message.properties, expected.with_headers(headers));
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ 4"]
async fn a_possible_wrapper_is_sent_only_as_the_config_and_the_plan_say() {
    for arguments in [json!({}), quorum()] {
        let vhost = TestVhost::new(Release::V4).await;
        vhost.pair("orders", json!({}), arguments).await;
        put(&vhost, "orders.dlq", &json!({ "id": "e-1", "data": { "n": 1 }, "error": "no stock" })).await;
        let plan = ["replay", "--queue", &vhost.label("orders.dlq"), "--json"];
        let mut daemon = vhost.watch("", ALLOW).await;
        let mut plans = Vec::new();
        for format in ["", "payload = '$'", "formats.own = { queue = '*.dlq', payload = 'data' }"] {
            daemon.write_config(&format!("[sources.main]\nurl = '{}'\n{format}\n{ALLOW}", vhost.url("")));
            daemon.restart().await;
            vhost.expect(&daemon, "orders.dlq", 1, 0).await;
            daemon.cli(&plan).await;
            plans.push(daemon.get("/v1/replays").await["replays"][0].clone());
        }
        assert!(plans[0]["plan"].to_string().contains("it may be a wrapper"), "{}", plans[0]);

        let [whole, unwrapped] = [1, 2].map(|index| plans[index]["id"].as_str().unwrap());
        let stale = daemon.cli(&["replay", "approve", whole, "--json"]).await.stdout;
        assert!(stale.contains("its format has changed"), "{stale}");
        assert_eq!(vhost.ready("orders").await, 0);
        daemon.cli(&["replay", "cancel", whole]).await;
        vhost.wait_for_ready("orders.dlq", 1).await;
        daemon.cli(&["replay", "approve", unwrapped]).await;
        assert_eq!(vhost.take("orders", 1, true).await[0].data, br#"{"n":1}"#);
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ 4"]
async fn only_what_a_writer_added_is_removed() {
    let vhost = TestVhost::with_orders(Release::V4).await;
    let body = br#"{"data": {"n": 1}, "error": "card declined"}"#;
    let mut business = FieldTable::default();
    business.insert("attempts".into(), AMQPValue::LongInt(1));
    vhost.publish("work", "orders.placed", [(persistent().with_headers(business), body.to_vec())]).await;
    vhost.take("orders", 1, false).await;
    vhost.wait_for_ready("orders.dlq", 1).await;
    let mut failure = FieldTable::default();
    failure.insert("x-error".into(), text("no stock")).insert("x-retry-count".into(), AMQPValue::LongInt(3));
    failure.insert("version".into(), AMQPValue::LongInt(2));
    vhost.publish("", "orders.dlq", [(persistent().with_headers(failure), b"7".to_vec())]).await;

    let daemon = vhost.watch("", ALLOW).await;
    let (_, taken) = tokio::join!(replay(&daemon, &vhost, "orders.dlq", &[]), vhost.take("orders", 2, true));
    for (message, (body, header)) in taken.iter().zip([(&body[..], "attempts"), (&b"7"[..], "version")]) {
        let headers = message.properties.headers().clone().unwrap();
        let names = headers.inner().keys().map(|name| name.as_str());
        let names: Vec<_> = names.filter(|name| !name.starts_with("x-dlqd-")).collect();
        assert_eq!((message.data.as_slice(), names), (body, vec![header]));
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ 4"]
async fn an_unknown_format_shows_its_field_names_and_a_doubtful_name_is_listed() {
    let vhost = TestVhost::with_orders(Release::V4).await;
    vhost.queue("payment.failed", json!({})).await;
    let daemon = vhost.watch("&tap=on", "").await;
    let body = json!({ "to": "ann@example.com", "whatHappened": "mailbox is full" }).to_string();
    vhost.publish("orders.dlx", "orders.mail", [(persistent(), body.into_bytes())]).await;
    vhost.wait_for_advice(&daemon, "to, whatHappened").await;
    daemon.assert_nowhere("mailbox is full").await;
    let scan = dlqd(&["scan", &vhost.url(""), "--inspect"]).await.ok().stdout;
    assert!(scan.contains("formats.mine") && !scan.contains("payment"), "{scan}");

    let audit = dlqd(&["audit", "--json", &vhost.url("")]).await.json();
    let candidates = audit["findings"].as_array().unwrap().iter().filter(|finding| finding["check"] == "not_watched");
    let queues: Vec<_> = candidates.map(|finding| finding["queue"].as_str().unwrap()).collect();
    assert_eq!(queues, [vhost.label("payment.failed")]);
}
