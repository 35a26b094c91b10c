//! Starts a real Redis server and a real BullMQ application for one test.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use redis::FromRedisValue;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Process, eventually, free_port, repository, tool};

/// The npm aliases of the BullMQ versions that `scripts/setup/bullmq.sh` installs.
pub const VERSIONS: [&str; 4] = ["bullmq4", "bullmq5-12", "bullmq5", "bullmq6"];

/// A Redis server that belongs to one test. It starts in milliseconds, and stops when it is dropped.
pub struct Redis {
    pub port: u16,
    program: PathBuf,
    process: Option<Process>,
    args: Vec<String>,
    folder: TempDir,
}

impl Redis {
    pub async fn start() -> Self {
        Self::with("", &[]).await
    }

    /// Starts a server. `config` is added to its config file, and `args` to its command line.
    pub async fn with(config: &str, args: &[&str]) -> Self {
        Self::from_program("redis-server".into(), config, args).await
    }

    /// Starts another server that speaks Redis's protocol, such as Valkey.
    pub async fn from_program(program: PathBuf, config: &str, args: &[&str]) -> Self {
        let port = free_port();
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("redis.conf"), format!("bind 127.0.0.1\nport {port}\nsave \"\"\n{config}\n"))
            .unwrap();
        let mut redis =
            Self { port, program, process: None, args: args.iter().map(|&arg| arg.into()).collect(), folder };
        redis.restart().await;
        redis
    }

    /// Starts it again, after `kill -9` if it still runs. It keeps only what `SAVE` wrote.
    pub async fn restart(&mut self) {
        self.kill();
        let mut command = Command::new(&self.program);
        command.arg("redis.conf").args(&self.args).current_dir(&self.folder).stdout(Stdio::null());
        self.process = Some(Process::spawn(&mut command));
        eventually("Redis to listen", || async {
            TcpStream::connect(("127.0.0.1", self.port)).map_err(|error| error.to_string())
        })
        .await;
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn signal(&self, name: &str) {
        self.process.as_ref().unwrap().signal(name);
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Runs one command, whose words are separated by spaces.
    #[track_caller]
    pub fn call<T: FromRedisValue>(&self, command: &str) -> T {
        let mut connection = redis::Client::open(self.url()).unwrap().get_connection().unwrap();
        redis::Cmd::new().arg(command.split_whitespace().collect::<Vec<_>>()).query(&mut connection).unwrap()
    }

    /// Runs a Lua script that returns nothing.
    #[track_caller]
    pub fn eval(&self, script: &str) {
        let mut connection = redis::Client::open(self.url()).unwrap().get_connection().unwrap();
        redis::cmd("EVAL").arg((script, 0)).query(&mut connection).unwrap()
    }

    /// Waits until the reply to `command` contains `text`.
    pub async fn wait_for_reply(&self, command: &str, text: &str) {
        eventually(text, || async {
            let reply = format!("{:?}", self.call::<redis::Value>(command));
            if reply.contains(text) { Ok(()) } else { Err(reply) }
        })
        .await;
    }
}

/// A Node process that runs the scripts of a test. `tests/fixtures/bullmq/app.js` defines what a script can use.
pub struct NodeApp(Arc<Mutex<Process>>);

impl NodeApp {
    pub fn start(version: &str, redis: &Redis) -> Self {
        Self::connect(version, &json!({"host": "127.0.0.1", "port": redis.port}))
    }

    /// Starts the application. `connection` holds ioredis options, or `cluster` with a list of nodes.
    pub fn connect(version: &str, connection: &Value) -> Self {
        let mut command = Command::new("node");
        command.arg(repository().join("tests/fixtures/bullmq/app.js")).args([version, &connection.to_string()]);
        command.env("NODE_PATH", tool("bullmq/node_modules")).stdin(Stdio::piped()).stdout(Stdio::piped());
        Self(Arc::new(Mutex::new(Process::spawn(&mut command))))
    }

    /// Runs the body of an async JavaScript function, and returns its result.
    pub async fn run(&self, script: &str) -> Value {
        let process = self.0.clone();
        let request = json!(script);
        let exchange = move || {
            let child = &mut process.lock().unwrap().child;
            writeln!(child.stdin.as_mut().unwrap(), "{request}").unwrap();
            BufReader::new(child.stdout.as_mut().unwrap()).lines().next().expect("Node ended").unwrap()
        };
        let mut reply: Value = serde_json::from_str(&tokio::task::spawn_blocking(exchange).await.unwrap()).unwrap();
        assert!(reply["error"].is_null(), "{}", reply["error"].as_str().unwrap());
        reply["value"].take()
    }
}
