//! Runs an application with a real worker. `tests/fixtures/postgres/README.md` describes how it is driven.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::contract::Job;
use crate::support::{Process, eventually};

pub struct WorkerApp {
    process: Arc<Mutex<Process>>,
    /// Every line that it has printed.
    lines: Arc<Mutex<Vec<String>>>,
}

impl WorkerApp {
    /// Returns once the application is ready.
    pub async fn start(command: &mut Command) -> Self {
        let mut process = Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()));
        let output = BufReader::new(process.child.stdout.take().unwrap());
        let app = Self { process: Arc::new(Mutex::new(process)), lines: Arc::default() };
        let lines = app.lines.clone();
        std::thread::spawn(move || {
            for line in output.lines().map_while(Result::ok) {
                lines.lock().unwrap().push(line);
            }
        });
        app.wait_for_lines("ready", 1).await;
        app
    }

    /// Adds the jobs, and returns when each has failed. The library may not have stored that yet.
    pub async fn fail(&self, jobs: &[Job]) {
        let goal = self.failures() + jobs.len();
        let jobs: Value =
            jobs.iter().map(|job| json!({"key": job.key, "type": job.job_type, "error": job.error})).collect();
        self.send(jobs.to_string()).await;
        self.wait_for_lines("failed", goal).await;
    }

    pub async fn fix(&self) {
        self.send("fix".into()).await;
        self.wait_for_lines("fixed", 1).await;
    }

    pub fn failures(&self) -> usize {
        self.count("failed")
    }

    pub fn succeeded(&self) -> Vec<String> {
        self.lines.lock().unwrap().iter().filter_map(|line| line.strip_prefix("succeeded ")).map(String::from).collect()
    }

    fn count(&self, text: &str) -> usize {
        self.lines.lock().unwrap().iter().filter(|line| *line == text).count()
    }

    async fn send(&self, line: String) {
        let process = self.process.clone();
        let write = move || writeln!(process.lock().unwrap().child.stdin.as_mut().unwrap(), "{line}").unwrap();
        tokio::task::spawn_blocking(write).await.unwrap();
    }

    async fn wait_for_lines(&self, text: &str, count: usize) {
        eventually(&format!("the application to print {text} {count} times"), || async {
            let ending = self.process.lock().unwrap().child.try_wait().unwrap();
            assert!(ending.is_none(), "the application ended: {:?}", self.lines.lock().unwrap());
            if self.count(text) >= count { Ok(()) } else { Err(format!("it has {} times", self.count(text))) }
        })
        .await;
    }
}
