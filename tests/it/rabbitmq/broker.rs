use std::fs::{self, File};
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;
use tokio::sync::OnceCell;

use crate::support::{Certificates, Process, eventually, free_port, http, tool};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Release {
    V3,
    V4,
}

/// A single node on loopback, with plain and TLS listeners.
pub struct Broker {
    pub amqp: u16,
    pub amqps: u16,
    pub http: u16,
    pub https: u16,
    pub certificates: Certificates,
    release: Release,
    node: Option<Process>,
    epmd: u16,
    _epmd: Process,
    folder: TempDir,
}

impl Broker {
    pub async fn shared(release: Release) -> &'static Self {
        static BROKERS: [OnceCell<Broker>; 2] = [OnceCell::const_new(), OnceCell::const_new()];
        BROKERS[release as usize].get_or_init(|| Self::new(release)).await
    }

    pub async fn new(release: Release) -> Self {
        let [amqp, amqps, http, https, epmd] = [(); 5].map(|()| free_port());
        let folder = TempDir::new().unwrap();
        let certificates = Certificates::new();
        let [ca, cert, key] = [&certificates.ca, &certificates.cert, &certificates.key].map(|path| path.display());
        let config = format!(
            "listeners.tcp.1 = 127.0.0.1:{amqp}\nlisteners.ssl.1 = 127.0.0.1:{amqps}\n\
             ssl_options.cacertfile = {ca}\nssl_options.certfile = {cert}\nssl_options.keyfile = {key}\n\
             ssl_options.verify = verify_peer\nssl_options.fail_if_no_peer_cert = true\n\
             management.tcp.ip = 127.0.0.1\nmanagement.tcp.port = {http}\n\
             management.ssl.ip = 127.0.0.1\nmanagement.ssl.port = {https}\n\
             management.ssl.cacertfile = {ca}\nmanagement.ssl.certfile = {cert}\nmanagement.ssl.keyfile = {key}\n\
             collect_statistics_interval = 500\n"
        );
        let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
        write("rabbitmq.conf", &config);
        write("advanced.config", "[{rabbit, [{quorum_tick_interval, 500}]}].");
        write("plugins", "[rabbitmq_management,rabbitmq_consistent_hash_exchange].");
        write("env.conf", "");
        let mut mapper = command(release, "epmd");
        let _epmd = Process::spawn(mapper.args(["-address", "127.0.0.1", "-port", &epmd.to_string()]));
        let mut broker = Self { amqp, amqps, http, https, certificates, release, node: None, epmd, _epmd, folder };
        broker.start().await;
        broker
    }

    pub async fn start(&mut self) {
        let home = self.folder.path();
        let log = File::create(self.folder.path().join("output")).unwrap();
        let mut server = command(self.release, "rabbitmq-server");
        for (name, file) in [
            ("CONFIG_FILE", "rabbitmq.conf"),
            ("ADVANCED_CONFIG_FILE", "advanced.config"),
            ("CONF_ENV_FILE", "env.conf"),
            ("ENABLED_PLUGINS_FILE", "plugins"),
            ("MNESIA_BASE", "data"),
            ("LOG_BASE", "log"),
            ("PID_FILE", "pid"),
        ] {
            server.env(format!("RABBITMQ_{name}"), home.join(file));
        }
        let erlang = "-kernel inet_dist_use_interface {127,0,0,1} -start_epmd false +S 2 +sbwt none +sbwtdcpu none +sbwtdio none";
        server
            .env("HOME", home)
            .env("RABBITMQ_NODENAME", format!("test{}@localhost", self.amqp))
            .env("RABBITMQ_DIST_PORT", free_port().to_string())
            .env("RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS", erlang)
            .env("ERL_EPMD_PORT", self.epmd.to_string())
            .env("ERL_EPMD_ADDRESS", "127.0.0.1")
            .current_dir(home);
        let mut node = Process::spawn(server.stdout(log.try_clone().unwrap()).stderr(log));
        eventually("RabbitMQ to start", || {
            let output = fs::read_to_string(home.join("output")).unwrap();
            assert!(node.child.try_wait().unwrap().is_none(), "RabbitMQ ended: {output}");
            async {
                std::net::TcpStream::connect(("127.0.0.1", self.amqp)).map_err(|error| error.to_string())?;
                self.try_api("GET", "overview", &Value::Null).await
            }
        })
        .await;
        self.node = Some(node);
    }

    pub async fn stop(&mut self) {
        let mut node = self.node.take().unwrap();
        node.signal("TERM");
        node.exit().await;
    }

    pub async fn api(&self, method: &str, path: &str, body: &Value) -> Value {
        self.try_api(method, path, body).await.unwrap_or_else(|error| panic!("{method} {path}: {error}"))
    }

    pub async fn try_api(&self, method: &str, path: &str, body: &Value) -> Result<Value, String> {
        static CLIENT: std::sync::LazyLock<reqwest::Client> = std::sync::LazyLock::new(http);
        let request = CLIENT.request(method.parse().unwrap(), format!("http://127.0.0.1:{}/api/{path}", self.http));
        // A pooled connection would belong to the runtime of another test.
        let request = request.basic_auth("guest", Some("guest")).header("connection", "close");
        let reply =
            if body.is_null() { request } else { request.json(body) }.send().await.map_err(|e| e.to_string())?;
        let status = reply.status();
        let text = reply.text().await.map_err(|error| error.to_string())?;
        if status.is_success() { Ok(serde_json::from_str(&text).unwrap_or_default()) } else { Err(text) }
    }
}

/// With the release's own programs, and its Erlang, first on the path.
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
