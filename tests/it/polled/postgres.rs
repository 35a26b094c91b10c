//! What the PostgreSQL source does on any table: a user's own query, late commits, TLS, permissions and versions.

use serde_json::json;

use super::tables::grant_as_documented;
use super::{exported_deaths, item_with, manual, watch};
use crate::support::{Certificates, Daemon, Postgres, dlqd, eventually, http, repository};

const EMAIL: &str = "mina.o'park@example.org";

/// The table of the manual's own query.
const OUTBOX: &str = "
CREATE TABLE outbox (
  id text PRIMARY KEY, status text, kind text, last_error text, tries int, body jsonb, failed_at timestamptz
);
CREATE ROLE dlqd LOGIN;
GRANT SELECT ON outbox TO dlqd";

/// The manual's example of a user's own query, without its source's table.
fn documented_query() -> String {
    let manual = manual("postgres.md");
    let start = manual.find("[sources.main.postgres.queries.outbox]").unwrap();
    manual[start..].split("```").next().unwrap().to_owned()
}

fn insert_dead(id: &str, failed_at: &str) -> String {
    let id = id.replace('\'', "''");
    format!("INSERT INTO outbox VALUES ('{id}', 'dead', 'mail', 'no recipient', 3, '{{\"order\": 7}}', {failed_at})")
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn an_own_query_misses_no_late_commit_and_replays_only_what_was_planned() {
    let mut server = Postgres::start().await;
    let client = server.client("postgres").await;
    client.batch_execute(OUTBOX).await.unwrap();
    let url = format!("postgres://dlqd@127.0.0.1:{}/postgres", server.port);
    let config = format!(
        "keep.order = 'order'\nshow_payloads = true\nreplay = {{ allow = true, username = 'postgres' }}\n{}",
        documented_query()
    );
    let mut daemon = watch(&url, &config).await;
    daemon.wait_for_metric("dlqd_depth", &[("queue", "outbox")], 0.0).await;

    let slow = server.client("postgres").await;
    slow.batch_execute(&format!("BEGIN; {}", insert_dead(EMAIL, "now()"))).await.unwrap();
    client.batch_execute(&insert_dead("quick", "now()")).await.unwrap();
    daemon.wait_for_metric("dlqd_dead_letters_total", &[], 1.0).await;
    slow.batch_execute("COMMIT").await.unwrap();
    daemon.wait_for_metric("dlqd_dead_letters_total", &[], 2.0).await;
    // Neither a clock that is far behind nor one that is far ahead hides a death.
    for (id, time) in [("behind", "now() - interval '9 hours'"), ("ahead", "'infinity'"), ("untimed", "NULL")] {
        client.batch_execute(&insert_dead(id, time)).await.unwrap();
    }
    daemon.wait_for_metric("dlqd_dead_letters_total", &[("job_type", "mail")], 4.0).await;
    let deaths = exported_deaths(&daemon).await;
    let quick = item_with(&deaths, "id", "quick");
    assert_eq!(json!([quick["error"], quick["attempts"], quick["fields"]]), json!(["no recipient", 3, {"order": "7"}]));
    let letters = daemon.get("/v1/letters").await;
    let row = item_with(&letters["letters"], "job_id", "quick")["id"].as_str().unwrap();
    let one = daemon.cli(&["replay", "--id", row, "--json"]).await.ok().json();
    assert_eq!(one["plan"]["count"], 1, "{one}");
    let view = http().post(format!("{}/v1/letters/{row}/payload", daemon.url)).send().await.unwrap();
    let view = view.text().await.unwrap();
    assert!(view.contains("order") && view.contains("payload"), "{view}");
    // The application's schema changes never wait for dlqd.
    let open = "SELECT FROM pg_stat_activity WHERE usename = 'dlqd' AND state LIKE 'idle in transaction%'";
    assert!(client.query(open, &[]).await.unwrap().is_empty());
    let audit = dlqd(&["audit", "--json", "--config", daemon.path("dlqd.toml").to_str().unwrap()]).await;
    assert!(audit.stdout.contains("no_time_of_death"), "{audit:?}");

    let plan = daemon.cli(&["replay", "--queue", "outbox", "--json"]).await.ok().json();
    let id = plan["id"].as_str().unwrap();
    client.batch_execute("UPDATE outbox SET failed_at = now() WHERE id = 'behind'").await.unwrap();
    daemon.cli(&["replay", "approve", id, "--detach"]).await.ok();
    eventually("three replays to succeed", || async {
        client.batch_execute("UPDATE outbox SET status = 'sent' WHERE status = 'pending'").await.unwrap();
        let run = daemon.get(&format!("/v1/replays/{id}")).await;
        if run["state"] == "completed" && run["progress"]["succeeded"] == 3 { Ok(()) } else { Err(run.to_string()) }
    })
    .await;
    daemon.wait_for_metric("dlqd_depth", &[], 1.0).await;
    let statuses = async |daemon: &Daemon, expected: &[&str]| {
        eventually("the status of each dead letter", || async {
            let page = daemon.get("/v1/letters").await;
            let mut found: Vec<_> =
                page["letters"].as_array().unwrap().iter().map(|it| it["status"].as_str().unwrap()).collect();
            found.sort_unstable();
            if found == expected { Ok(()) } else { Err(page.to_string()) }
        })
        .await;
    };
    statuses(&daemon, &["dead", "gone", "replayed", "replayed", "replayed"]).await;
    daemon.assert_nowhere("park@example.org").await;

    server.stop().await;
    daemon.wait_for_metric("dlqd_source_up", &[("source", "main")], 0.0).await;
    server.restart().await;
    let client = server.client("postgres").await;
    client.batch_execute(&insert_dead("later", "now()")).await.unwrap();
    daemon.wait_for_metric("dlqd_dead_letters_total", &[], 6.0).await;

    daemon.kill();
    client.batch_execute("DELETE FROM outbox WHERE id = 'behind'").await.unwrap();
    daemon.restart().await;
    statuses(&daemon, &["dead", "gone", "gone", "replayed", "replayed", "replayed"]).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn tables_are_found_over_tls_and_what_hides_or_forbids_them_is_named() {
    let certificates = Certificates::new();
    let folder = tempfile::TempDir::new().unwrap();
    let rules = folder.path().join("pg_hba.conf");
    std::fs::write(&rules, "host all postgres 127.0.0.1/32 trust\nhostssl all dlqd 127.0.0.1/32 scram-sha-256")
        .unwrap();
    let settings = "ssl = on\nssl_cert_file = 'cert.pem'\nssl_key_file = 'key.pem'";
    let server = Postgres::with(settings, &[&certificates.cert, &certificates.key, &rules]).await;
    let client = server.client("postgres").await;
    let tables = std::fs::read_to_string(repository().join("tests/fixtures/postgres/rails.sql")).unwrap();
    client.batch_execute(&tables).await.unwrap();
    grant_as_documented(&client, "Solid Queue").await;
    let url = format!("postgres://dlqd:PASSWORD@127.0.0.1:{}/postgres", server.port);
    let assert_refused = async |url: &str, reason: &str| {
        let scan = dlqd(&["scan", url]).await;
        assert!(scan.code != 0 && scan.stderr.contains(reason), "{scan:?}");
    };
    assert_refused(&url, "permission denied for table good_job").await;
    grant_as_documented(&client, "GoodJob").await;

    let verified = format!("{url}?sslmode=verify-full&sslrootcert={}", certificates.ca.display());
    let daemon = watch(&verified, "replay.allow = true").await;
    for queue in ["solid-queue:default", "good-job:default"] {
        daemon.wait_for_metric("dlqd_depth", &[("queue", queue)], 1.0).await;
    }
    let deaths = exported_deaths(&daemon).await;
    let facts = |job_type: &str| {
        let death = item_with(&deaths, "job_type", job_type);
        assert!(death.to_string().contains("perform"), "the stack names the function: {death}");
        json!([death["at"], death["enqueued_at"], death["attempts"]])
    };
    assert_eq!(facts("InvoiceJob"), json!(["2024-05-01T10:01:00.000Z", "2024-05-01T10:00:00.000Z", 3]));
    assert_eq!(facts("ParcelJob"), json!(["2024-05-01T10:01:00.000Z", "2024-05-01T10:00:00.000Z", 2]));
    let plan = daemon.cli(&["replay", "--queue", "good-job:default"]).await;
    assert!(plan.code != 0 && plan.stdout.contains("retry the jobs in its dashboard"), "{plan:?}");

    let narrowed = dlqd(&["scan", &format!("{url}?type=good-job"), "--json"]).await.ok().json();
    assert_eq!(item_with(&narrowed["queues"], "queue", "default")["depth"], 1);
    assert_refused(&format!("{url}?sslmode=disable"), "no encryption").await;
    let strangers = Certificates::new();
    assert_refused(&format!("{url}?ca={}", strangers.ca.display()), "certificate").await;
    assert_refused(&url.replace("PASSWORD", "wrong"), "password authentication failed").await;
    client.batch_execute("ALTER TABLE good_jobs ENABLE ROW LEVEL SECURITY").await.unwrap();
    assert_refused(&url, "row security would hide rows").await;

    // A River from the future can be watched, and is not changed.
    let river = "DROP TABLE good_jobs;
        CREATE TABLE river_job AS SELECT 1 AS id, 'a' AS queue, 'b' AS kind, 'discarded' AS state, 1 AS attempt,
          now() AS created_at, now() AS finalized_at, '{}'::jsonb AS args, ARRAY[]::jsonb[] AS errors;
        CREATE TABLE river_queue (name text);
        CREATE TABLE river_migration AS SELECT 'main' AS line, 99 AS version";
    client.batch_execute(river).await.unwrap();
    grant_as_documented(&client, "River").await;
    daemon.wait_for_metric("dlqd_depth", &[("queue", "river:a")], 1.0).await;
    let plan = daemon.cli(&["replay", "--queue", "river:a"]).await;
    assert!(plan.code != 0 && plan.stdout.contains("has version 99"), "{plan:?}");
}
