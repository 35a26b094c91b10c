//! Starts real RabbitMQ nodes on loopback, alone or as a cluster, and stops, kills or freezes them.

use std::fs::{self, File};
use std::process::{Command, Stdio};
use std::sync::{Arc, LazyLock};

use serde_json::Value;
use tempfile::TempDir;
use tokio::sync::OnceCell;

use crate::support::{Certificates, Process, eventually, free_port, http, tool};

/// Keeps Erlang on loopback, and from using more of the machine than it needs.
const ERLANG_OPTIONS: &str = "-setcookie test -kernel inet_dist_use_interface {127,0,0,1} -start_epmd false \
    +S 2 +sbwt none +sbwtdcpu none +sbwtdio none";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Release {
    V3,
    V4,
}

/// One node. The four numbers are its ports.
pub struct RabbitNode {
    pub amqp: u16,
    pub amqps: u16,
    pub http: u16,
    pub https: u16,
    pub certificates: Certificates,
    release: Release,
    process: Option<Process>,
    port_mapper: Arc<PortMapper>,
    folder: TempDir,
}

/// Erlang's `epmd`, through which the nodes of a cluster find each other.
struct PortMapper {
    port: u16,
    _process: Process,
}

impl RabbitNode {
    /// Returns the node that all tests of a release share. Each test uses a vhost of its own there.
    pub async fn shared(release: Release) -> &'static Self {
        static BROKERS: [OnceCell<RabbitNode>; 2] = [OnceCell::const_new(), OnceCell::const_new()];
        BROKERS[release as usize].get_or_init(|| Self::new(release, "")).await
    }

    /// Starts a node of its own. `more_config` is added to its `rabbitmq.conf`.
    pub async fn new(release: Release, more_config: &str) -> Self {
        let port = free_port();
        let _process =
            Process::spawn(command(release, "epmd").args(["-address", "127.0.0.1", "-port", &port.to_string()]));
        let mut broker = Self::configure(release, Arc::new(PortMapper { port, _process }), |_| more_config.into());
        broker.start().await;
        broker
    }

    /// Starts another node in this node's cluster.
    pub async fn add_node(&self) -> Self {
        let config = |name: &str| {
            format!(
                "cluster_formation.peer_discovery_backend = classic_config\n\
                 cluster_formation.classic_config.nodes.1 = {}\ncluster_formation.classic_config.nodes.2 = {name}\n",
                self.name()
            )
        };
        let mut node = Self::configure(self.release, self.port_mapper.clone(), config);
        node.start().await;
        node
    }

    /// `more_config` is given the node's name.
    fn configure(release: Release, port_mapper: Arc<PortMapper>, more_config: impl Fn(&str) -> String) -> Self {
        let [amqp, amqps, http, https] = [(); 4].map(|()| free_port());
        let certificates = Certificates::new();
        let [ca, cert, key] = [&certificates.ca, &certificates.cert, &certificates.key].map(|path| path.display());
        let config = format!(
            "listeners.tcp.1 = 127.0.0.1:{amqp}\nlisteners.ssl.1 = 127.0.0.1:{amqps}\n\
             ssl_options.cacertfile = {ca}\nssl_options.certfile = {cert}\nssl_options.keyfile = {key}\n\
             ssl_options.verify = verify_peer\nssl_options.fail_if_no_peer_cert = true\n\
             management.tcp.ip = 127.0.0.1\nmanagement.tcp.port = {http}\n\
             management.ssl.ip = 127.0.0.1\nmanagement.ssl.port = {https}\n\
             management.ssl.cacertfile = {ca}\nmanagement.ssl.certfile = {cert}\nmanagement.ssl.keyfile = {key}\n\
             collect_statistics_interval = 500\ncluster_partition_handling = pause_minority\n"
        );
        let folder = TempDir::new().unwrap();
        let broker = Self { amqp, amqps, http, https, certificates, release, process: None, port_mapper, folder };
        let write = |name: &str, text: &str| fs::write(broker.folder.path().join(name), text).unwrap();
        write("rabbitmq.conf", &(config + &more_config(&broker.name())));
        write("advanced.config", "[{rabbit, [{quorum_tick_interval, 500}]}].");
        write("plugins", "[rabbitmq_management,rabbitmq_consistent_hash_exchange].");
        write("env.conf", "");
        broker
    }

    pub fn name(&self) -> String {
        format!("test{}@localhost", self.amqp)
    }

    pub async fn start(&mut self) {
        let output_path = self.folder.path().join("output");
        let log = File::create(&output_path).unwrap();
        let mut server = self.node_command("rabbitmq-server");
        server.env("RABBITMQ_DIST_PORT", free_port().to_string());
        let mut process = Process::spawn(server.stdout(log.try_clone().unwrap()).stderr(log));
        eventually("RabbitMQ to start", || {
            let output = fs::read_to_string(&output_path).unwrap();
            assert!(process.child.try_wait().unwrap().is_none(), "RabbitMQ ended: {output}");
            async {
                std::net::TcpStream::connect(("127.0.0.1", self.amqp)).map_err(|error| error.to_string())?;
                self.try_api("GET", "overview", &Value::Null).await
            }
        })
        .await;
        self.process = Some(process);
    }

    /// Shuts the node down cleanly.
    pub async fn stop(&mut self) {
        let mut process = self.process.take().unwrap();
        process.signal("TERM");
        process.exit().await;
    }

    /// Ends the node with `kill -9`.
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Sends a signal to the Erlang runtime, past its start script. `STOP` freezes the node, and `CONT` wakes it.
    pub fn signal(&self, name: &str) {
        let pid = fs::read_to_string(self.folder.path().join("pid")).unwrap();
        let sent = Command::new("bash").args(["-c", r#"kill -s "$0" "$1""#, name, pid.trim()]).status();
        assert!(sent.unwrap().success());
    }

    /// Raises or clears the disk alarm, which blocks every publisher.
    pub async fn set_disk_alarm(&self, is_on: bool) {
        let mut control = self.node_command("rabbitmqctl");
        control.args(["set_disk_free_limit", if is_on { "1000000GB" } else { "1MB" }]);
        let output = tokio::task::spawn_blocking(move || control.output().unwrap()).await.unwrap();
        assert!(output.status.success(), "{output:?}");
        eventually("the alarm to change", || async {
            let health = self.try_api("GET", "health/checks/alarms", &Value::Null).await;
            if health.is_err() == is_on { Ok(()) } else { Err(format!("{health:?}")) }
        })
        .await;
    }

    pub async fn api(&self, method: &str, path: &str, body: &Value) -> Value {
        self.try_api(method, path, body).await.unwrap_or_else(|error| panic!("{method} {path}: {error}"))
    }

    pub async fn try_api(&self, method: &str, path: &str, body: &Value) -> Result<Value, String> {
        static CLIENT: LazyLock<reqwest::Client> = LazyLock::new(http);
        let request = CLIENT.request(method.parse().unwrap(), format!("http://127.0.0.1:{}/api/{path}", self.http));
        // A pooled connection would belong to the runtime of another test.
        let request = request.basic_auth("guest", Some("guest")).header("connection", "close");
        let request = if body.is_null() { request } else { request.json(body) };
        let reply = request.send().await.map_err(|error| error.to_string())?;
        let status = reply.status();
        let text = reply.text().await.map_err(|error| error.to_string())?;
        if status.is_success() { Ok(serde_json::from_str(&text).unwrap_or_default()) } else { Err(text) }
    }

    /// Builds a command that has this node's name and files in its environment.
    fn node_command(&self, program: &str) -> Command {
        let home = self.folder.path();
        let mut command = command(self.release, program);
        for (name, file) in [
            ("CONFIG_FILE", "rabbitmq.conf"),
            ("ADVANCED_CONFIG_FILE", "advanced.config"),
            ("CONF_ENV_FILE", "env.conf"),
            ("ENABLED_PLUGINS_FILE", "plugins"),
            ("MNESIA_BASE", "data"),
            ("LOG_BASE", "log"),
            ("PID_FILE", "pid"),
        ] {
            command.env(format!("RABBITMQ_{name}"), home.join(file));
        }
        command
            .env("HOME", home)
            .env("RABBITMQ_NODENAME", self.name())
            .env("RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS", ERLANG_OPTIONS)
            .env("RABBITMQ_CTL_ERL_ARGS", ERLANG_OPTIONS)
            .env("ERL_EPMD_PORT", self.port_mapper.port.to_string())
            .env("ERL_EPMD_ADDRESS", "127.0.0.1")
            .current_dir(home);
        command
    }
}

/// Builds a command that finds the release's own programs, and its Erlang, first on the path.
fn command(release: Release, program: &str) -> Command {
    let folders = match release {
        Release::V3 => vec![tool("rabbitmq3/bin")],
        Release::V4 => vec![tool("rabbitmq4/lib/rabbitmq/sbin"), tool("rabbitmq4/bin")],
    };
    let path = std::env::join_paths(folders.into_iter().chain(["/usr/bin".into(), "/bin".into()])).unwrap();
    let mut command = Command::new(program);
    command.env("PATH", path).stdin(Stdio::null());
    command
}
