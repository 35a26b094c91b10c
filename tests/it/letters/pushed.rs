//! The list, the search, the breakdown and the CSV files, on pushed dead letters.

use serde_json::{Value, json};

use super::{rows, texts, wait_for_history, wait_for_statuses};
use crate::support::{Daemon, http};

const ANN: &str = "ann@example.com";
const TRACE: &str = "00-4111111111111111a3ce929d0e0e4736-00f067aa0ba902b7-01";

/// Orders 1100 to 1149 fail for their currency, which is KRW in all but one. Ann has every fifth order.
async fn shop() -> Daemon {
    let daemon = Daemon::start(&[], "").await;
    let order = |number: usize| {
        let customer = if number.is_multiple_of(5) { ANN.into() } else { format!("user{}@example.com", number % 5) };
        let error = format!("order {number} of {customer} has no exchange rate");
        json!({
            "type": "dead_letter", "queue": "billing", "job_type": "charge", "id": format!("job-{number}"),
            "error": error, "stack": format!("RangeError: {error}\n    at convert (/app/src/money.js:7:3)"),
            "keep": {
                "order": format!("ORD-{number}"), "customer": customer, "trace": TRACE,
                "currency": if number == 1100 { "=1+1" } else { "KRW" },
            },
        })
    };
    let mail =
        json!({ "type": "dead_letter", "queue": "mail", "job_type": "welcome", "id": ANN, "error": "SMTP timeout" });
    daemon.push((1100..1150).map(order).chain([mail])).await;
    daemon
}

async fn job_ids(daemon: &Daemon, args: &[&str]) -> Vec<String> {
    let page = daemon.cli(&[&["letters", "--json"], args].concat()).await.ok().json();
    texts(page["letters"].as_array().unwrap(), "job_id")
}

#[tokio::test]
async fn one_search_finds_ids_values_and_words_and_an_address_is_stored_nowhere() {
    let mut daemon = shop().await;
    daemon.restart().await;
    for search in ["job-1142", "ORD-1142", "1142", "dl_42", "Exchange 1142 RangeError"] {
        assert_eq!(job_ids(&daemon, &["--search", search]).await, ["job-1142"], "{search}");
    }
    assert_eq!(
        job_ids(&daemon, &["--where", "order=ORD-1142", "--where", "order=ORD-1101"]).await,
        ["job-1142", "job-1101"]
    );
    assert_eq!(job_ids(&daemon, &["--where", "order=ORD-1142", "--where", "currency=EUR"]).await, [""; 0]);
    assert_eq!(job_ids(&daemon, &["--search", "bob@example.com"]).await, [""; 0]);

    let of_ann = job_ids(&daemon, &["--search", ANN]).await;
    assert!(of_ann.len() == 11 && of_ann[0].starts_with("<email>~") && of_ann[1] == "job-1145", "{of_ann:?}");
    assert_eq!(job_ids(&daemon, &["--id", ANN]).await, of_ann[..1]);
    assert_eq!(job_ids(&daemon, &["--where", &format!("customer={}", of_ann[0])]).await, of_ann[1..]);

    let detail = daemon.cli(&["letters", "show", "job-1145", "--json"]).await.ok().json();
    let stack = "RangeError: order 1145 of <email> has no exchange rate\n    at convert (/app/src/money.js:7:3)";
    assert_eq!((&detail["stack"], &detail["stack_is_example"]), (&stack.into(), &false.into()));
    assert_eq!((&detail["status"], &detail["fields"]["trace"]), (&"unknown".into(), &TRACE.into()));
    daemon.assert_nowhere(ANN).await;
}

#[tokio::test]
async fn pages_breakdowns_and_files_agree() {
    let daemon = shop().await;
    let first = daemon.get("/v1/letters?queue=bill*&limit=30").await;
    let rest = rows(&daemon, &format!("queue=bill*&before={}", first["next"].as_str().unwrap())).await;
    let ids = [texts(first["letters"].as_array().unwrap(), "job_id"), texts(&rest, "job_id")].concat();
    assert_eq!(
        (ids, &first["total"]),
        ((1100..1150).rev().map(|number| format!("job-{number}")).collect(), &50.into())
    );

    let affected =
        daemon.cli(&["letters", "--queue", "billing", "--by", "customer", "--by", "currency"]).await.ok().stdout;
    assert!(
        affected.contains("customer has 5 different values") && affected.contains("98% have currency = KRW"),
        "{affected}"
    );
    assert!(!affected.contains("have customer"), "{affected}");

    let file = daemon.cli(&["letters", "--csv"]).await.ok().stdout;
    let lines: Vec<_> = file.lines().collect();
    assert!(lines.len() == 52 && lines[0].ends_with(r#""currency","customer","order","trace""#), "{file}");
    assert!(lines[51].contains(r#","'=1+1","#) && !file.contains(r#","="#), "{file}");
    let orders = daemon.cli(&["letters", "--by", "order", "--csv"]).await.ok().stdout;
    assert_eq!(orders.lines().count(), 51);

    for (query, problem) in [
        ("cuase=1", "unknown"),
        ("status=alive", "must be dead"),
        ("where=order", "FIELD=VALUE"),
        ("limit=5000", "at most"),
        ("incident=x", "no such incident"),
    ] {
        let reply = http().get(format!("{}/v1/letters?{query}", daemon.url)).send().await.unwrap();
        let status = reply.status();
        let answer: Value = reply.json().await.unwrap();
        assert!(status == 400 && answer["error"].as_str().unwrap().contains(problem), "{query}: {answer}");
    }
}

#[tokio::test]
async fn an_outcome_goes_to_its_own_job_although_the_ids_mask_alike() {
    let daemon = Daemon::start(&[], "").await;
    let death = |id, job_type| json!({ "type": "dead_letter", "queue": "mail", "id": id, "job_type": job_type });
    daemon.push([death(ANN, "welcome"), death("bob@example.com", "digest")]).await;
    daemon.push([json!({ "type": "replay", "queue": "mail", "id": ANN, "outcome": "succeeded" })]).await;
    daemon.wait_for_metric("dlqd_replays_total", &[("job_type", "welcome"), ("outcome", "succeeded")], 1.0).await;
    wait_for_statuses(&daemon, &[("replayed", 1), ("unknown", 1)]).await;
    wait_for_history(&daemon, ANN, &["died", "replay_succeeded"]).await;
    wait_for_history(&daemon, "bob@example.com", &["died"]).await;
}
