//! Runs the contract suite on each real library that keeps its jobs in PostgreSQL.
//!
//! dlqd uses the two roles in the manual, with the grants that it lists for the library.

use std::marker::PhantomData;
use std::process::Command;

use async_trait::async_trait;
use tokio_postgres::Client;

use super::app::WorkerApp;
use super::{manual, watch};
use crate::contract::{BrokerFixture, Job, jobs, suite};
use crate::support::{Postgres, eventually, repository, tool};

pub trait TableLibrary: Send + Sync {
    /// The library's name in the manual.
    const NAME: &str;
    const QUEUE: &str = "jobs";
    /// The rows of the dead jobs, as the part of a query after FROM.
    const DEAD: &str;

    /// The command that runs the application, without the URL.
    fn command() -> Command;
}

pub struct TableFixture<L> {
    app: WorkerApp,
    client: Client,
    server: Postgres,
    library: PhantomData<L>,
}

/// Creates the manual's two roles, and gives them what it lists for a library.
pub async fn grant_as_documented(client: &Client, library: &str) {
    let manual = manual("postgres.md");
    let blocks = manual.split("```").filter_map(|block| block.strip_prefix("sql\n"));
    let parts: Vec<&str> = blocks.flat_map(|block| block.split("\n\n")).collect();
    if client.query_opt("SELECT FROM pg_roles WHERE rolname = 'dlqd'", &[]).await.unwrap().is_none() {
        client.batch_execute(parts.iter().find(|part| part.starts_with("CREATE ROLE")).unwrap()).await.unwrap();
    }
    let grants = parts.iter().find(|part| part.starts_with(&format!("-- {library}\n"))).unwrap();
    client.batch_execute(grants).await.unwrap();
}

impl<L: TableLibrary> TableFixture<L> {
    async fn dead_jobs(&self) -> usize {
        self.client.query_one(&format!("SELECT count(*) FROM {}", L::DEAD), &[]).await.unwrap().get::<_, i64>(0)
            as usize
    }
}

#[async_trait]
impl<L: TableLibrary> BrokerFixture for TableFixture<L> {
    /// Some of the workers take one job at a time.
    const LARGE_REPLAY: usize = 1000;

    async fn new() -> Self {
        let server = Postgres::start().await;
        let app = WorkerApp::start(L::command().arg(server.url("postgres"))).await;
        let client = server.client("postgres").await;
        grant_as_documented(&client, L::NAME).await;
        Self { app, client, server, library: PhantomData }
    }

    fn url(&self) -> String {
        format!("postgres://dlqd@127.0.0.1:{}/postgres", self.server.port)
    }

    fn queue(&self) -> String {
        L::QUEUE.into()
    }

    fn replay_config(&self) -> String {
        "replay = { allow = true, username = 'dlqd_replay' }\n".into()
    }

    async fn fail(&self, jobs: &[Job]) {
        let goal = self.dead_jobs().await + jobs.len();
        self.app.fail(jobs).await;
        eventually("the library to store the deaths", || async {
            let dead = self.dead_jobs().await;
            if dead == goal { Ok(()) } else { Err(format!("{dead} of {goal}")) }
        })
        .await;
    }

    async fn fix(&self) {
        self.app.fix().await;
    }

    async fn succeeded(&self) -> Vec<String> {
        self.app.succeeded()
    }

    async fn failures(&self) -> usize {
        self.app.failures()
    }
}

fn app(interpreter: impl AsRef<std::ffi::OsStr>, file: &str) -> Command {
    let mut command = Command::new(interpreter);
    command.arg(repository().join("tests/fixtures/postgres").join(file));
    command
}

fn node_app(package: &str) -> Command {
    let mut command = app(tool("job-tables/bin/node"), "app.js");
    command.arg(package).env("NODE_PATH", tool("job-tables/node/node_modules"));
    command
}

fn python_app(library: &str) -> Command {
    let mut command = app(tool("job-tables/bin/python"), "app.py");
    command.arg(library);
    command
}

/// Declares a library, and names its fixture `Fixture`.
macro_rules! library {
    ($name:literal, queue = $queue:literal, dead = $dead:literal, $command:expr) => {
        pub struct Library;
        type Fixture = TableFixture<Library>;

        impl TableLibrary for Library {
            const NAME: &str = $name;
            const QUEUE: &str = $queue;
            const DEAD: &str = $dead;

            fn command() -> Command {
                $command
            }
        }
    };
}

/// The cases for a library that stores job types and errors.
macro_rules! watch_cases {
    () => {
        suite!(@cases Fixture:
            watch::counts_equal_the_truth_across_a_crash(),
            watch::a_flood_after_a_deploy_pages_once_and_names_it(),
            watch::scan_shows_the_backlog_and_changes_nothing()
        );
    };
}

/// The cases for such a library that can also be replayed.
macro_rules! replay_cases {
    () => {
        suite!(@cases Fixture:
            replay::halts_before_the_fix_and_replays_exactly_the_cause_after_it(5000),
            replay::loses_nothing_to_crashes(4, 0),
            replay::dismisses_only_what_was_selected(),
            replay::a_failed_replay_says_so_and_parked_ones_can_be_replayed_on_purpose()
        );
    };
}

/// The cases for any library that can be replayed.
macro_rules! polled_cases {
    () => {
        suite!(@cases Fixture:
            polled::counts_equal_the_truth_through_twenty_crashes(),
            polled::a_replay_halts_before_the_fix_and_runs_each_job_once_after_it()
        );
    };
}

mod bullmq {
    use super::*;

    library!("BullMQ", queue = "jobs", dead = "bullmq.job WHERE state = 'failed'", {
        let mut command = app("node", "app.js");
        let folders = [tool("bullmq/node_modules"), tool("postgres-node/node_modules")];
        command.arg("bullmq6").env("NODE_PATH", std::env::join_paths(folders).unwrap());
        command
    });
    suite!(@cases Fixture: polled::a_replay_halts_before_the_fix_and_runs_each_job_once_after_it());

    mod long {
        use super::*;

        watch_cases!();
        replay_cases!();
        suite!(@cases Fixture: polled::counts_equal_the_truth_through_twenty_crashes());
    }
}

mod long {
    use super::*;

    mod river {
        use super::*;

        library!("River", queue = "jobs", dead = "river_job WHERE state = 'discarded'", {
            Command::new(tool("job-tables/bin/river-app"))
        });
        watch_cases!();
        replay_cases!();
        polled_cases!();
    }

    mod oban {
        use super::*;

        library!("Oban", queue = "jobs", dead = "oban_jobs WHERE state = 'discarded'", python_app("oban"));
        watch_cases!();
        replay_cases!();
        polled_cases!();
    }

    mod graphile_worker_18 {
        use super::*;

        library!("Graphile Worker", queue = "default", dead = "graphile_worker.jobs WHERE last_error IS NOT NULL", {
            node_app("graphile-worker18")
        });
        watch_cases!();
        replay_cases!();
        polled_cases!();
    }

    mod graphile_worker_16 {
        use super::*;

        library!("Graphile Worker", queue = "default", dead = "graphile_worker.jobs WHERE last_error IS NOT NULL", {
            node_app("graphile-worker16")
        });
        polled_cases!();
    }

    mod pg_boss_10 {
        use super::*;

        library!("pg-boss", queue = "jobs", dead = "pgboss.job WHERE state = 'failed'", node_app("pg-boss10"));
        polled_cases!();
    }

    mod pg_boss_11 {
        use super::*;

        library!("pg-boss", queue = "jobs", dead = "pgboss.job WHERE state = 'failed'", node_app("pg-boss11"));
        polled_cases!();
    }

    mod pg_boss_12 {
        use super::*;

        library!("pg-boss", queue = "jobs", dead = "pgboss.job WHERE state = 'failed'", node_app("pg-boss12"));
        polled_cases!();
        suite!(@cases Fixture: replay::dismisses_only_what_was_selected(), replay::loses_nothing_to_crashes(4, 0));
    }

    mod procrastinate {
        use super::*;

        library!("Procrastinate", queue = "jobs", dead = "procrastinate_jobs WHERE status = 'failed'", {
            python_app("procrastinate")
        });
        polled_cases!();
    }

    mod laravel {
        use super::*;

        library!("Laravel", queue = "default", dead = "failed_jobs", app("/usr/bin/php", "app.php"));
        watch_cases!();
        suite!(@cases Fixture: polled::counts_equal_the_truth_through_twenty_crashes());

        #[tokio::test]
        #[ignore = "needs PostgreSQL and Laravel"]
        async fn jobs_can_be_dismissed_and_a_replay_is_left_to_artisan() {
            let fixture = Fixture::new().await;
            fixture.fail(&[jobs("charge", 0..3, "boom"), jobs("ship", 0..2, "boom")].concat()).await;
            let daemon = watch(&fixture.url(), &fixture.replay_config()).await;
            daemon.wait_for_metric("dlqd_depth", &[], 5.0).await;
            let plan = daemon.cli(&["replay", "--queue", "default"]).await;
            assert!(plan.code == 2 && plan.stdout.contains("php artisan queue:retry"), "{plan:?}");
            daemon.cli(&["replay", "--queue", "default", "--job-type", "charge", "--dismiss", "--yes"]).await.ok();
            assert_eq!(fixture.dead_jobs().await, 2);
        }
    }
}
