//! Runs the built binary: one command to its end, or a daemon that a test can query, kill and restart.

use std::fs::{self, OpenOptions};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use super::{Process, eventually, free_port, http};

pub const BINARY: &str = env!("CARGO_BIN_EXE_dlqd");

#[derive(Debug)]
pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    pub fn json_lines(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.code, 0, "{}\n{}", self.stdout, self.stderr);
        self
    }
}

/// The built binary. No test may let it ask a cloud's metadata service for credentials.
fn dlqd_command() -> Command {
    let mut command = Command::new(BINARY);
    command.env("AWS_EC2_METADATA_DISABLED", "true");
    command
}

/// Runs one command to its end.
pub async fn dlqd(args: &[&str]) -> Output {
    let mut command = dlqd_command();
    command.args(args).stdin(Stdio::null());
    let output = tokio::task::spawn_blocking(move || command.output().unwrap()).await.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Output { code: output.status.code().unwrap(), stdout: text(output.stdout), stderr: text(output.stderr) }
}

/// `dlqd run` with a folder and a port of its own.
pub struct Daemon {
    pub url: String,
    process: Option<Process>,
    args: Vec<String>,
    client: reqwest::Client,
    folder: TempDir,
}

impl Daemon {
    /// Returns once HTTP answers, which may be before a source is up.
    pub async fn start(args: &[&str], config: &str) -> Self {
        let mut daemon = Self {
            url: format!("http://127.0.0.1:{}", free_port()),
            process: None,
            args: args.iter().map(|&arg| arg.into()).collect(),
            client: http(),
            folder: TempDir::new().unwrap(),
        };
        daemon.write_config(config);
        daemon.restart().await;
        daemon
    }

    /// Starts it again on the same folder, after `kill -9` if it still runs.
    pub async fn restart(&mut self) {
        self.kill();
        let log = OpenOptions::new().create(true).append(true).open(self.path("log")).unwrap();
        let mut command = dlqd_command();
        command.args(["run", "--config", "dlqd.toml", "--data-dir", "data", "--listen", &self.url["http://".len()..]]);
        command
            .args(&self.args)
            .current_dir(&self.folder)
            .stdin(Stdio::null())
            .stdout(log.try_clone().unwrap())
            .stderr(log);
        let mut process = Process::spawn(&mut command);
        eventually("dlqd to be ready", || {
            assert!(process.child.try_wait().unwrap().is_none(), "dlqd ended: {}", self.log());
            let ready = self.client.get(format!("{}/readyz", self.url)).send();
            async { ready.await.and_then(|reply| reply.error_for_status()).map_err(|error| error.to_string()) }
        })
        .await;
        self.process = Some(process);
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// SIGTERM, which must end it cleanly.
    pub async fn stop(&mut self) {
        self.signal("TERM");
        assert!(self.process.take().unwrap().exit().await.success(), "{}", self.log());
    }

    pub fn signal(&self, name: &str) {
        self.process.as_ref().unwrap().signal(name);
    }

    /// `option` is as `prlimit` takes it.
    pub fn limit(&self, option: &str) {
        let pid = format!("--pid={}", self.process.as_ref().unwrap().child.id());
        assert!(Command::new("prlimit").args([&pid, option]).status().unwrap().success());
    }

    pub fn write_config(&self, config: &str) {
        fs::write(self.path("dlqd.toml"), config).unwrap();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap()
    }

    pub async fn wait_for_log(&self, text: &str) {
        eventually(text, || async { self.log().contains(text).then_some(()).ok_or("it is not in the log".into()) })
            .await;
    }

    /// Runs a command such as `status` against this daemon.
    pub async fn cli(&self, args: &[&str]) -> Output {
        dlqd(&[args, &["--server", &self.url]].concat()).await
    }

    pub async fn text(&self, path: &str) -> String {
        let reply = self.client.get(format!("{}{path}", self.url)).send().await.unwrap();
        reply.error_for_status().unwrap().text().await.unwrap()
    }

    pub async fn get(&self, path: &str) -> Value {
        serde_json::from_str(&self.text(path).await).unwrap()
    }

    /// Sends events to `POST /v1/events`, which must accept them all.
    pub async fn push(&self, events: impl IntoIterator<Item = Value>) -> Value {
        let body: String = events.into_iter().map(|event| format!("{event}\n")).collect();
        let reply = self.client.post(format!("{}/v1/events", self.url)).body(body).send().await.unwrap();
        let status = reply.status();
        let answer = reply.json().await.unwrap();
        assert_eq!(status, 200, "{answer}");
        answer
    }

    pub async fn metrics(&self) -> Metrics {
        Metrics(self.text("/metrics").await)
    }

    /// Waits until the series that match add up to exactly `value`.
    pub async fn wait_for_metric(&self, name: &str, labels: &[(&str, &str)], value: f64) {
        eventually(&format!("{name}{labels:?} to be {value}"), || async {
            let found = self.metrics().await.sum(name, labels);
            if found == Some(value) { Ok(()) } else { Err(format!("it is {found:?}")) }
        })
        .await;
    }

    /// Fails if `secret` is in the data folder, the log, the metrics or the API.
    pub async fn assert_nowhere(&self, secret: &str) {
        for path in ["/metrics", "/v1/status", "/v1/causes", "/v1/alerts", "/v1/export"] {
            assert!(!self.text(path).await.contains(secret), "{secret} is in {path}");
        }
        for file in
            fs::read_dir(self.path("data")).unwrap().map(|entry| entry.unwrap().path()).chain([self.path("log")])
        {
            assert!(
                memchr::memmem::find(&fs::read(&file).unwrap(), secret.as_bytes()).is_none(),
                "{secret} is in {file:?}"
            );
        }
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("dlqd's log:\n{}", self.log());
        }
    }
}

pub struct Metrics(pub String);

impl Metrics {
    /// Adds up the series that have all these labels. `None` when there is none.
    pub fn sum(&self, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
        let has = |rest: &str, (key, value): &(&str, &str)| {
            ['{', ','].iter().any(|c| rest.contains(&format!("{c}{key}=\"{value}\"")))
        };
        (self.0.lines().filter_map(|line| line.strip_prefix(name)))
            .filter(|rest| rest.starts_with(['{', ' ']) && labels.iter().all(|label| has(rest, label)))
            .map(|rest| rest.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .reduce(|sum, value| sum + value)
    }
}
