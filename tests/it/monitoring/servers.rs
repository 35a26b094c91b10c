//! The demo, Prometheus and Alertmanager, each on a loopback port of its own.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};

use dlqd::testing::Time;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::files;
use crate::support::{BINARY, Process, eventually, free_port, http};

pub struct Server {
    pub url: String,
    _process: Process,
    _folder: TempDir,
}

impl Server {
    async fn start(command: &mut Command, address: &str, ready: &str, folder: TempDir) -> Self {
        let log = folder.path().join("log");
        let url = format!("http://{address}");
        command.current_dir(&folder).stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(&log).unwrap());
        let mut process = Process::spawn(command);
        let client = http();
        eventually(&format!("{command:?} to be ready"), || {
            assert!(process.child.try_wait().unwrap().is_none(), "it ended: {}", fs::read_to_string(&log).unwrap());
            let ready = client.get(format!("{url}{ready}")).send();
            async { ready.await.and_then(|reply| reply.error_for_status()).map_err(|error| error.to_string()) }
        })
        .await;
        Self { url, _process: process, _folder: folder }
    }

    /// JSON is YAML too.
    async fn with_config(command: &mut Command, config: &Value) -> Self {
        let address = free_address();
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("config.yml"), config.to_string()).unwrap();
        command.args(["--config.file=config.yml", "--web.listen-address", &address]);
        Self::start(command, &address, "/-/ready", folder).await
    }

    pub async fn text(&self, path: &str) -> String {
        let reply = http().get(format!("{}{path}", self.url)).send().await.unwrap();
        reply.error_for_status().unwrap().text().await.unwrap()
    }
}

pub fn free_address() -> String {
    format!("127.0.0.1:{}", free_port())
}

pub struct Demo(pub Server);

impl Demo {
    pub async fn start() -> Self {
        Self::of(Path::new(BINARY), &free_address()).await
    }

    /// Runs it in an empty folder, which also takes its ledger.
    pub async fn of(binary: &Path, address: &str) -> Self {
        let mut command = Command::new(binary);
        let folder = TempDir::new().unwrap();
        command.args(["demo", "--listen", address]).env("TMPDIR", folder.path());
        Self(Server::start(&mut command, address, "/readyz", folder).await)
    }
}

/// Passes each change of an incident on to `webhook` at once.
pub async fn alertmanager(webhook: &str) -> Server {
    let config = json!({
        "route": {"receiver": "test", "group_by": ["incident_key"], "group_wait": "0s", "group_interval": "1s"},
        "receivers": [{"name": "test", "webhook_configs": [{"url": webhook, "send_resolved": true}]}],
    });
    let arguments = ["--storage.path=data", "--cluster.listen-address="];
    Server::with_config(Command::new("prometheus-alertmanager").args(arguments), &config).await
}

pub struct Prometheus {
    server: Server,
    client: reqwest::Client,
    started: Time,
}

impl Prometheus {
    /// Scrapes the addresses and evaluates all of `rules/`, every second. Returns once each was tried.
    pub async fn start(addresses: &[&str]) -> Self {
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": files("rules", "yml"),
            "scrape_configs": [{"job_name": "dlqd", "static_configs": [{"targets": addresses}]}],
        });
        let server = Server::with_config(Command::new("prometheus").arg("--storage.tsdb.path=data"), &config).await;
        let prometheus = Self { server, client: http(), started: Time::now() };
        prometheus.wait_for("count(up)", addresses.len() as f64).await;
        prometheus
    }

    pub async fn api(&self, path: &str, parameters: &[(&str, &str)]) -> Value {
        let request = self.client.get(format!("{}/api/v1/{path}", self.server.url)).query(parameters);
        let mut answer: Value = request.send().await.unwrap().json().await.unwrap();
        assert_eq!(answer["status"], "success", "{parameters:?}: {answer}");
        answer["data"].take()
    }

    /// Each series' labels and value, sorted.
    pub async fn now(&self, query: &str) -> Vec<(String, f64)> {
        let data = self.api("query", &[("query", query)]).await;
        let sample = |it: &Value| (it["metric"].to_string(), it["value"][1].as_str().unwrap().parse().unwrap());
        let mut samples: Vec<(String, f64)> = data["result"].as_array().unwrap().iter().map(sample).collect();
        samples.sort_by(|a, b| a.0.cmp(&b.0));
        samples
    }

    /// Each series' labels and values, second by second since the start.
    pub async fn history(&self, query: &str) -> Vec<(String, f64)> {
        let [start, end] = [self.started, Time::now()].map(|time| (time - Time::EPOCH).seconds().to_string());
        let data = self.api("query_range", &[("query", query), ("start", &start), ("end", &end), ("step", "1")]).await;
        let mut samples = Vec::new();
        for series in data["result"].as_array().unwrap() {
            let values = series["values"].as_array().unwrap().iter().map(|it| it[1].as_str().unwrap().parse().unwrap());
            samples.extend(values.map(|value: f64| (series["metric"].to_string(), value)));
        }
        samples
    }

    pub async fn wait_for(&self, query: &str, value: f64) {
        eventually(&format!("{query} to be {value}"), || async {
            match self.now(query).await.as_slice() {
                [(_, found)] if *found == value => Ok(()),
                found => Err(format!("it is {found:?}")),
            }
        })
        .await;
    }
}
