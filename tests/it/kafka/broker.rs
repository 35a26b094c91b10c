//! Starts a real Kafka broker, and lets a test create topics, write records and read them back.

use std::fs::{self, File};
use std::process::Command;
use std::time::Duration;

use rdkafka::admin::{AdminClient, AdminOptions, NewPartitions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::OwnedMessage;
use rdkafka::producer::BaseProducer;
use rdkafka::{ClientConfig, Offset, TopicPartitionList};
use tempfile::TempDir;
use tokio::sync::OnceCell;

use super::issuer::{AUDIENCE, SigningKey};
use super::records::{FailOnRefusal, TestRecord, flush, produce};
use crate::support::{Certificates, PATIENCE, Process, eventually, free_port, tool};

/// The users of SASL PLAIN. Each one's password is its name and `-secret`.
const LOGIN: &str = r#"org.apache.kafka.common.security.plain.PlainLoginModule required user_plain="plain-secret" user_watcher="watcher-secret" user_replayer="replayer-secret";"#;
const SCRAM: &str = "org.apache.kafka.common.security.scram.ScramLoginModule required;";
const OAUTH: &str = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required;";
const TOKEN_VALIDATOR: &str = "org.apache.kafka.common.security.oauthbearer.OAuthBearerValidatorCallbackHandler";

pub fn java(folder: &TempDir, args: &[String]) -> Process {
    let log = File::options().create(true).append(true).open(folder.path().join("log")).unwrap();
    let mut command = Command::new("java");
    command.arg(format!("@{}", tool("kafka/options").display())).args(args);
    Process::spawn(command.stdout(log.try_clone().unwrap()).stderr(log))
}

pub struct Broker {
    /// The listener without authentication, on which anyone may do anything.
    pub address: String,
    process: Option<Process>,
    args: Vec<String>,
    folder: TempDir,
}

/// The shared broker's other listeners. Users have only the permissions that a test gives them.
pub struct SecureListeners {
    pub sasl: String,
    pub sasl_tls: String,
    /// Asks for a client certificate.
    pub mutual_tls: String,
    pub certificates: Certificates,
    /// The key whose tokens the two SASL listeners accept.
    pub signing_key: SigningKey,
}

static SHARED: OnceCell<(Broker, SecureListeners)> = OnceCell::const_new();

fn loopback() -> String {
    format!("127.0.0.1:{}", free_port())
}

impl SecureListeners {
    pub async fn shared() -> &'static Self {
        &SHARED.get_or_init(Self::start).await.1
    }

    async fn start() -> (Broker, Self) {
        let certificates = Certificates::new();
        let signing_key = SigningKey::new(certificates.ca.parent().unwrap());
        let listeners =
            Self { sasl: loopback(), sasl_tls: loopback(), mutual_tls: loopback(), certificates, signing_key };
        let Self { sasl, sasl_tls, mutual_tls, certificates: Certificates { ca, cert, key, .. }, .. } = &listeners;
        let key_set = format!("file:{}", listeners.signing_key.key_set.display());
        let plain = free_port();
        let controller = free_port();
        let store = key.with_file_name("store.pem");
        fs::write(&store, [fs::read(key).unwrap(), fs::read(cert).unwrap()].concat()).unwrap();
        let mut settings = format!(
            "listeners=PLAINTEXT://127.0.0.1:{plain},CONTROLLER://127.0.0.1:{controller},SASL_PLAINTEXT://{sasl},SASL_SSL://{sasl_tls},SSL://{mutual_tls}
            listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT,SASL_SSL:SASL_SSL,SSL:SSL
            authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
            super.users=User:ANONYMOUS;User:plain;User:scram;User:oidc;User:CN=localhost
            sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER
            sasl.oauthbearer.jwks.endpoint.url={key_set}\nsasl.oauthbearer.expected.audience={AUDIENCE}
            ssl.keystore.type=PEM\nssl.keystore.location={}\nssl.truststore.type=PEM\nssl.truststore.location={}
            listener.name.ssl.ssl.client.auth=required\n",
            store.display(),
            ca.display()
        );
        for listener in ["sasl_plaintext", "sasl_ssl"] {
            for (mechanism, login) in
                [("plain", LOGIN), ("scram-sha-256", SCRAM), ("scram-sha-512", SCRAM), ("oauthbearer", OAUTH)]
            {
                settings += &format!("listener.name.{listener}.{mechanism}.sasl.jaas.config={login}\n");
            }
            settings +=
                &format!("listener.name.{listener}.oauthbearer.sasl.server.callback.handler.class={TOKEN_VALIDATOR}\n");
            // With this, the broker closes a connection whose token has expired.
            settings += &format!("listener.name.{listener}.oauthbearer.connections.max.reauth.ms=3600000\n");
        }
        let allow_key_set = format!("-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={key_set}");
        (Broker::start(vec![allow_key_set], plain, controller, settings).await, listeners)
    }
}

impl Broker {
    pub async fn shared() -> &'static Self {
        &SHARED.get_or_init(SecureListeners::start).await.0
    }

    /// A broker of its own, for a test that harms it or looks at the whole cluster.
    pub async fn private() -> Self {
        Self::start(Vec::new(), free_port(), free_port(), String::new()).await
    }

    async fn start(java_options: Vec<String>, port: u16, controller: u16, settings: String) -> Self {
        let folder = TempDir::new().unwrap();
        let mut args = java_options;
        args.extend([
            "Broker".into(),
            folder.path().display().to_string(),
            port.to_string(),
            controller.to_string(),
            settings,
        ]);
        let mut broker = Self { address: format!("127.0.0.1:{port}"), process: None, args, folder };
        broker.restart().await;
        broker
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn lose_data(&mut self) {
        self.kill();
        fs::remove_dir_all(self.folder.path().join("data")).unwrap();
    }

    pub async fn restart(&mut self) {
        self.kill();
        let mut process = java(&self.folder, &self.args);
        let probe = self.consumer(None);
        eventually("Kafka to start", || {
            let log = fs::read_to_string(self.folder.path().join("log")).unwrap();
            assert!(process.child.try_wait().unwrap().is_none(), "Kafka ended: {log}");
            let metadata = probe.fetch_metadata(None, Duration::from_secs(1));
            std::future::ready(metadata.ok().filter(|it| !it.brokers().is_empty()).map(drop).ok_or(log))
        })
        .await;
        self.process = Some(process);
    }

    pub fn signal(&self, name: &str) {
        self.process.as_ref().unwrap().signal(name);
    }

    /// Watches the topics that match, and looks at the cluster often.
    pub fn url(&self, topics: &str) -> String {
        format!("kafka://{}?topics={topics}&refresh=300ms", self.address)
    }

    fn config(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.address).set("allow.auto.create.topics", "false");
        config.set("reconnect.backoff.max.ms", "200");
        config
    }

    fn admin(&self) -> AdminClient<DefaultClientContext> {
        self.config().create().unwrap()
    }

    fn consumer(&self, group: Option<&str>) -> BaseConsumer {
        let mut config = self.config();
        if let Some(group) = group {
            config.set("group.id", group).set("enable.auto.commit", "false").set("enable.partition.eof", "true");
        }
        config.set("fetch.wait.max.ms", "10").create().unwrap()
    }

    pub fn producer(&self, settings: &[(&str, &str)]) -> BaseProducer<FailOnRefusal> {
        let mut config = self.config();
        config.set("message.max.bytes", "50000000").set("enable.idempotence", "true");
        config.extend(settings.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())));
        config.create_with_context(Default::default()).unwrap()
    }

    pub fn send(&self, topic: &str, records: impl IntoIterator<Item = TestRecord>) {
        let producer = self.producer(&[]);
        produce(&producer, topic, records);
        flush(&producer);
    }

    pub async fn create(&self, topic: &str, partitions: i32, settings: &[(&str, &str)]) {
        let new =
            NewTopic { config: settings.to_vec(), ..NewTopic::new(topic, partitions, TopicReplication::Fixed(1)) };
        self.admin().create_topics([&new], &options()).await.unwrap().remove(0).unwrap();
        self.wait_for_partitions(topic, partitions).await;
    }

    pub async fn grow(&self, topic: &str, partitions: i32) {
        let grown = self.admin().create_partitions([&NewPartitions::new(topic, partitions as usize)], &options()).await;
        grown.unwrap().remove(0).unwrap();
        self.wait_for_partitions(topic, partitions).await;
    }

    pub async fn delete(&self, topic: &str) {
        self.admin().delete_topics(&[topic], &options()).await.unwrap().remove(0).unwrap();
        self.wait_for_partitions(topic, 0).await;
    }

    pub async fn wait_for_partitions(&self, topic: &str, count: i32) {
        let probe = self.consumer(None);
        eventually(&format!("{topic} to have {count} partitions"), || async {
            let metadata = probe.fetch_metadata(Some(topic), PATIENCE).unwrap();
            let led = metadata.topics()[0].partitions().iter().filter(|partition| partition.leader() >= 0).count();
            if led == count as usize { Ok(()) } else { Err(format!("it has {led}")) }
        })
        .await;
    }

    /// Moves the start of partition 0, as retention does.
    pub async fn delete_before(&self, topic: &str, offset: i64) {
        let deleted = self.admin().delete_records(&at(topic, 0, Offset::Offset(offset)), &options()).await.unwrap();
        deleted.elements()[0].error().unwrap();
    }

    /// Sets a group's offset in partition 0.
    pub async fn commit(&self, group: &str, topic: &str, offset: i64) {
        let consumer = self.consumer(Some(group));
        let offsets = at(topic, 0, Offset::Offset(offset));
        eventually("a commit", || async { consumer.commit(&offsets, CommitMode::Sync).map_err(|it| it.to_string()) })
            .await;
    }

    pub fn written(&self, topic: &str, partitions: i32) -> i64 {
        let probe = self.consumer(None);
        (0..partitions).map(|partition| probe.fetch_watermarks(topic, partition, PATIENCE).unwrap().1).sum()
    }

    /// The committed records of one partition.
    pub fn read(&self, topic: &str, partition: i32) -> Vec<OwnedMessage> {
        let consumer = self.consumer(Some("reader"));
        consumer.assign(&at(topic, partition, Offset::Beginning)).unwrap();
        let next = || match consumer.poll(PATIENCE).unwrap() {
            Err(KafkaError::PartitionEOF(_)) => None,
            message => Some(message.unwrap().detach()),
        };
        std::iter::from_fn(next).collect()
    }

    /// Every topic with the ends of its partitions, and every group. Commits are records of a topic too.
    pub fn state(&self) -> Vec<String> {
        let probe = self.consumer(None);
        let metadata = probe.fetch_metadata(None, PATIENCE).unwrap();
        let groups = probe.fetch_group_list(None, PATIENCE).unwrap();
        let mut state: Vec<_> = groups.groups().iter().map(|group| format!("group {}", group.name())).collect();
        for topic in metadata.topics() {
            let ends =
                topic.partitions().iter().map(|it| probe.fetch_watermarks(topic.name(), it.id(), PATIENCE).unwrap());
            state.push(format!("topic {} {:?}", topic.name(), ends.collect::<Vec<_>>()));
        }
        state.sort();
        state
    }
}

fn options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(PATIENCE)).operation_timeout(Some(PATIENCE))
}

fn at(topic: &str, partition: i32, offset: Offset) -> TopicPartitionList {
    let mut list = TopicPartitionList::new();
    list.add_partition_offset(topic, partition, offset).unwrap();
    list
}
