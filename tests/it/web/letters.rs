//! Tests of the pages of single dead letters, and of the plans that take them.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{ADMIN, READ, between, client, death, post_form, tokens};
use crate::bullmq::BullFixture;
use crate::contract::{BrokerFixture, Job};
use crate::kafka::KafkaFixture;
use crate::rabbitmq::RabbitFixture;
use crate::support::{Daemon, eventually};

/// Sends a form, and returns the path that it leads to.
async fn submit(daemon: &Daemon, path: &str, form: &str) -> String {
    let reply = post_form(daemon, path, form).send().await.unwrap();
    let Some(location) = reply.headers().get("location") else { panic!("{}", reply.text().await.unwrap()) };
    location.to_str().unwrap()[1..].into()
}

/// Waits until exactly `count` rows match the query, and returns them.
async fn rows(daemon: &Daemon, query: &str, count: usize) -> Vec<Value> {
    eventually(&format!("{count} rows with {query}"), || async {
        let rows = daemon.get(&format!("/v1/letters?{query}")).await["letters"].as_array().unwrap().clone();
        if rows.len() == count { Ok(rows) } else { Err(format!("{rows:?}")) }
    })
    .await
}

#[tokio::test]
async fn the_list_is_paged_and_a_searched_address_is_found_and_kept_nowhere() {
    let config = "[links.Trace]\nurl = \"https://traces.example.com/{trace_id}?order={fields.order}\"\n";
    let daemon = Daemon::start(&[], config).await;
    let with_fields = |n: usize| {
        let mut event = death("billing");
        let traceparent = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";
        let customer = if n == 7 { "ann@example.com" } else { "bob@example.com" };
        event["keep"] = json!({"order": format!("<b>&{n}"), "customer": customer, "traceparent": traceparent});
        event
    };
    daemon.push((0..60).map(with_fields)).await;
    rows(&daemon, "limit=100", 60).await;

    let first_page = daemon.text("/letters?queue=billing").await;
    assert!(first_page.contains("98% have customer = &lt;email&gt;") && !first_page.contains("<b>&"), "{first_page}");
    let older = between(&first_page, "data-key=\"older\" href=\".", "\"").replace("&amp;", "&");
    let count_rows = |page: &str| page.matches("<tr data-key=\"dl_").count();
    assert_eq!([count_rows(&first_page), count_rows(&daemon.text(&older).await)], [50, 10]);

    let own_page = daemon.text(&submit(&daemon, "/search", "search=+ann%40example.com").await).await;
    assert!(own_page.contains("&lt;b&gt;&amp;7"), "{own_page}");
    let list = submit(&daemon, "/search", "search=bob%40example.com").await;
    assert!(!list.contains("bob") && count_rows(&daemon.text(&list).await) == 50, "{list}");
    let nothing = daemon.text(&submit(&daemon, "/search", "search=cy%40example.com").await).await;
    assert!(nothing.contains("No dead letter matches"), "{nothing}");
    for address in ["ann@example.com", "bob@example.com", "cy@example.com"] {
        daemon.assert_nowhere(address).await;
    }

    let mut event = with_fields(0);
    event["keep"]["order"] = "a/b c".into();
    daemon.push([event]).await;
    rows(&daemon, "where=order=a/b+c", 1).await;
    let page = daemon.text(&submit(&daemon, "/search", "search=a%2Fb+c").await).await;
    assert!(page.contains("https://traces.example.com/4bf92f3577b34da6a3ce929d0e0e4736?order=a%2Fb%20c"), "{page}");

    let unticked = post_form(&daemon, "/replay-ticked", "action=dismiss").send().await.unwrap();
    assert!(unticked.text().await.unwrap().contains("tick at least one"));
}

/// The table of a source that keeps each job's key, and allows replay. It shows payloads where the broker can.
fn source(name: &str, fixture: &impl BrokerFixture) -> String {
    let settings = format!("keep = {{ order = \"key\" }}\nshow_payloads = {}\n", !fixture.url().starts_with("amqp"));
    format!("[sources.{name}]\nurl = {:?}\n{settings}{}", fixture.url(), fixture.replay_config())
}

/// Lets the jobs `NAME-0` to `NAME-4` die, and then fixes the worker.
async fn fail_five(name: &str, fixture: &impl BrokerFixture) {
    let job = |n| Job { key: format!("{name}-{n}"), job_type: "charge".into(), error: "price is undefined".into() };
    fixture.fail(&(0..5).map(job).collect::<Vec<_>>()).await;
    fixture.fix().await;
}

/// Approves the plan that a page has asked for, and returns its run once that has ended.
async fn approve(daemon: &Daemon, plan_page: &str) -> Value {
    let id = plan_page.strip_prefix("/replay?id=").unwrap();
    daemon.cli(&["replay", "watch", id]).await.ok();
    daemon.cli(&["replay", "approve", id, "--json"]).await.ok().json()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Redis, Kafka and RabbitMQ"]
async fn one_plan_spans_three_brokers_and_touches_only_what_was_chosen() {
    let (bull, kafka, rabbit) = tokio::join!(BullFixture::new(), KafkaFixture::new(), RabbitFixture::new());
    let config = [source("bull", &bull), source("kafka", &kafka), source("rabbit", &rabbit)].concat();
    let daemon = Daemon::start(&[], &config).await;
    eventually("every queue to be watched", || async {
        let status = daemon.get("/v1/status").await;
        let is_watched = |queue: &&Value| queue["inflow"] == "exact" && queue["sees"].is_string();
        if status["queues"].as_array().unwrap().iter().filter(is_watched).count() == 3 {
            Ok(())
        } else {
            Err(status.to_string())
        }
    })
    .await;
    tokio::join!(fail_five("bull", &bull), fail_five("kafka", &kafka), fail_five("rabbit", &rabbit));
    let all = rows(&daemon, "status=dead", 15).await;
    let id_of = |order: &str| all.iter().find(|row| row["fields"]["order"] == order).unwrap()["id"].as_str().unwrap();

    let view_payload =
        async |order| client().post(format!("{}/v1/letters/{}/payload", daemon.url, id_of(order))).send().await;
    for order in ["bull-3", "kafka-3"] {
        let shown: Value = view_payload(order).await.unwrap().json().await.unwrap();
        assert!(shown["payload"].as_str().is_some_and(|text| text.contains(order)), "{shown}");
    }
    assert_eq!(view_payload("rabbit-3").await.unwrap().status(), 409, "reading would disturb the queue");

    let ticks = ["bull-1", "kafka-1", "rabbit-1"].map(|order| format!("&id={}", id_of(order))).concat();
    let run = approve(&daemon, &submit(&daemon, "/replay-ticked", &format!("action=dismiss{ticks}")).await).await;
    assert_eq!((&run["progress"]["sent"], run["queues"].as_array().unwrap().len()), (&3.into(), 3), "{run}");

    // A plan for one order reads only that one, where the broker can find it.
    for order in ["bull-4", "kafka-4"] {
        let plan = daemon.cli(&["replay", "--where", &format!("order={order}"), "--json"]).await.ok().json();
        assert_eq!([&plan["plan"]["count"], &plan["plan"]["unselected"]], [1, 0], "{plan}");
    }

    daemon.push([json!({"type": "dead_letter", "queue": "pushed", "error": "no", "keep": {"order": "bull-2"}})]).await;
    rows(&daemon, "queue=pushed", 1).await;
    let orders = ["--where=order=bull-2", "--where=order=kafka-2", "--where=order=rabbit-2", "--where=order=bull-1"];
    let run = daemon.cli(&[&["replay", "--yes", "--json"][..], &orders].concat()).await.ok().json();
    assert_eq!(
        (&run["progress"]["succeeded"], &run["plan"]["left_out"][0]["queue"]),
        (&3.into(), &"pushed".into()),
        "{run}"
    );
    assert_eq!(
        [bull.succeeded().await, kafka.succeeded().await, rabbit.succeeded().await],
        [["bull-2"], ["kafka-2"], ["rabbit-2"]]
    );

    for (status, numbers) in [("dismissed", &[1][..]), ("replayed", &[2]), ("dead", &[0, 3, 4])] {
        let found = rows(&daemon, &format!("status={status}&job_type=charge"), 3 * numbers.len()).await;
        let found: BTreeSet<_> = found.iter().map(|row| row["fields"]["order"].as_str().unwrap().to_owned()).collect();
        let of_source = |source| numbers.iter().map(move |n| format!("{source}-{n}"));
        assert_eq!(found, ["bull", "kafka", "rabbit"].into_iter().flat_map(of_source).collect());
    }
    daemon.wait_for_metric("dlqd_depth", &[], 9.0).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Redis"]
async fn a_payload_is_shown_only_to_an_admin_and_only_where_the_source_opts_in() {
    let bull = BullFixture::new().await;
    let script =
        "await addAndFail(queue('jobs'), 'charge', 1, {error: 'no', coupon: 'SPRING-ONLY', to: 'ann@example.com'})";
    bull.app.run(script).await;
    let config = format!("{}[sources.main]\nurl = {:?}\n", tokens(), bull.url());
    let mut daemon = Daemon::start(&[], &config).await;
    let view = async |daemon: &Daemon, token| {
        let find = || async {
            let request = client().get(format!("{}/v1/letters", daemon.url)).bearer_auth(READ);
            let list: Value = request.send().await.unwrap().json().await.unwrap();
            list["letters"][0]["id"].as_str().map(str::to_owned).ok_or(list.to_string())
        };
        let path = format!("/payload?id={}", eventually("the row", find).await);
        let reply = post_form(daemon, &path, "").bearer_auth(token).send().await.unwrap();
        (reply.status().as_u16(), reply.text().await.unwrap())
    };
    let (status, page) = view(&daemon, ADMIN).await;
    assert!(status == 409 && page.contains("show_payloads"), "{page}");

    daemon.write_config(&format!("{config}show_payloads = true\n"));
    daemon.restart().await;
    assert_eq!(view(&daemon, READ).await.0, 403);
    let page = eventually("the payload", || async {
        let (status, page) = view(&daemon, ADMIN).await;
        if status == 200 { Ok(page) } else { Err(page) }
    })
    .await;
    assert!(page.contains("SPRING-ONLY") && !page.contains("ann@"), "{page}");
    assert!(daemon.log().contains("\"token admin\": \"Viewed the payload"));

    daemon.write_config("");
    daemon.restart().await;
    let id = rows(&daemon, "", 1).await[0]["id"].take();
    assert!(
        daemon.text(&format!("/letter?id={}", id.as_str().unwrap())).await.contains("Viewed by <b>token admin</b>")
    );
    daemon.assert_nowhere("SPRING-ONLY").await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Redis"]
async fn a_job_whose_id_is_an_address_is_dismissed_alone_and_the_page_says_what_to_keep() {
    let bull = BullFixture::new().await;
    let script = "for (const jobId of ['ann@example.com', 'bob@example.com'])
                    await addAndFail(queue('jobs'), 'mail', 1, { error: 'no', orderId: 7 }, { jobId })";
    bull.app.run(script).await;
    let daemon = Daemon::start(&[&format!("{}?replay=on", bull.url())], "").await;
    rows(&daemon, "status=dead", 2).await;
    eventually("the names of the payload's fields", || async {
        let page = daemon.text("/queue?queue=jobs").await;
        if page.contains("keep = { orderId = &quot;orderId&quot; }") { Ok(()) } else { Err(page) }
    })
    .await;

    let run = daemon.cli(&["replay", "--id", "bob@example.com", "--dismiss", "--yes", "--json"]).await.ok().json();
    assert_eq!([&run["progress"]["sent"], &run["plan"]["unselected"]], [1, 0], "{run}");
    assert_eq!(bull.redis.call::<Vec<String>>("ZRANGE bull:jobs:failed 0 -1"), ["ann@example.com"]);
    daemon.assert_nowhere("bob@example.com").await;
}
