//! The Helm chart. No cluster runs here, so a folder stands for the pod's file system.

use std::fs;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

use super::files_under;
use super::image::instructions;
use crate::monitoring::{read, succeed};
use crate::support::{BINARY, Process, eventually, free_port, http, repository, tool};

const CHART: &str = "deploy/helm";
const DEFAULT_VALUES: &str = "--set=image.repository=dlqd";
const FULL_VALUES: &str = "--values=tests/fixtures/chart/full.yaml";

fn helm() -> Command {
    let mut command = Command::new(tool("helm/bin/helm"));
    command.current_dir(repository());
    command
}

fn yaml_documents(text: &str) -> Vec<Value> {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    let mut yq = Command::new(tool("helm/bin/yq"));
    yq.args(["--input-format=yaml", "--output-format=json", "--indent=0", "."]).arg(file.path());
    succeed(&mut yq).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

/// The objects of a release that is named `shop`.
struct Release(Vec<Value>);

impl Release {
    fn render(chart: impl AsRef<Path>, values: &[&str]) -> Self {
        Self(yaml_documents(&succeed(helm().args(["template", "shop"]).arg(chart.as_ref()).args(values))))
    }

    fn object(&self, kind: &str, name: &str) -> &Value {
        let found = self.0.iter().find(|object| object["kind"] == kind && object["metadata"]["name"] == name);
        found.unwrap_or_else(|| panic!("there is no {kind} {name}"))
    }

    fn spec(&self, kind: &str) -> &Value {
        &self.object(kind, "dlqd-shop")["spec"]
    }

    fn pod(&self) -> &Value {
        &self.spec("StatefulSet")["template"]["spec"]
    }

    fn container(&self) -> &Value {
        &self.pod()["containers"][0]
    }

    /// The path at which the container has the volume that `is_wanted` picks.
    fn mount_path(&self, is_wanted: impl Fn(&Value) -> bool) -> &str {
        let volume = items(&self.pod()["volumes"]).iter().find(|volume| is_wanted(volume)).unwrap();
        let mount = items(&self.container()["volumeMounts"]).iter().find(|mount| mount["name"] == volume["name"]);
        text(&mount.unwrap()["mountPath"])
    }

    fn config(&self) -> &str {
        text(&self.object("ConfigMap", "dlqd-shop")["data"]["dlqd.toml"])
    }
}

/// The real binary, with the arguments, the variables and the files that a release gives its container.
struct Pod {
    url: String,
    _process: Process,
    _root: TempDir,
}

impl Pod {
    /// Each of `secrets` is a Secret's name, a key and its value. This returns once all three probes have passed.
    async fn start(release: &Release, secrets: &[(&str, &str, &str)]) -> Self {
        let root = TempDir::new().unwrap();
        let inside = |text: &str| text.replace("/etc/dlqd/", &format!("{}/etc/dlqd/", root.path().display()));
        let write = |folder: &str, name: &str, content: &str| {
            let folder = PathBuf::from(inside(folder));
            assert!(folder.starts_with(&root), "{folder:?}");
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join(name), content).unwrap();
        };
        let config_folder = release.mount_path(|volume| volume["configMap"]["name"] == "dlqd-shop");
        write(config_folder, "dlqd.toml", &inside(release.config()));

        let container = release.container();
        let address = format!("127.0.0.1:{}", free_port());
        let mut command = Command::new(BINARY);
        command.args(items(&container["args"]).iter().map(text)).current_dir(&root).stdin(Stdio::null()).env_clear();
        command.env("DLQD_LOG", "error");
        for variable in items(&container["env"]).iter().filter(|variable| variable["value"].is_string()) {
            let name = text(&variable["name"]);
            let value = text(&variable["value"]);
            if name == "DLQD_LISTEN" {
                assert_eq!(value, format!("0.0.0.0:{}", container["ports"][0]["containerPort"]));
                // The test serves on loopback only.
                command.env(name, &address);
            } else {
                command.env(name, root.path().join(value.strip_prefix('/').unwrap()));
            }
        }
        for (secret, key, value) in secrets {
            let reference = json!({"name": secret, "key": key});
            match items(&container["env"]).iter().find(|variable| variable["valueFrom"]["secretKeyRef"] == reference) {
                Some(variable) => _ = command.env(text(&variable["name"]), value),
                None => write(release.mount_path(|volume| volume["secret"]["secretName"] == *secret), key, value),
            }
        }

        let mut process = Process::spawn(&mut command);
        let url = format!("http://{address}");
        for probe in ["startupProbe", "livenessProbe", "readinessProbe"] {
            let target = &container[probe]["httpGet"];
            assert_eq!(target["port"], container["ports"][0]["name"]);
            eventually(probe, || {
                assert!(process.child.try_wait().unwrap().is_none(), "dlqd ended on:\n{}", release.config());
                // The kubelet asks for the pod's address, and has no token.
                let sent = http().get(format!("{url}{}", text(&target["path"]))).header("host", "10.0.0.7").send();
                async { sent.await.and_then(|reply| reply.error_for_status()).map_err(|error| error.to_string()) }
            })
            .await;
        }

        let data = items(&container["volumeMounts"]).iter().find(|mount| mount["name"] == "data").unwrap();
        let on_volume = files_under(&root.path().join(&text(&data["mountPath"])[1..]));
        assert!(on_volume.iter().any(|file| file.ends_with("ledger.sqlite")), "{on_volume:?}");
        Self { url, _process: process, _root: root }
    }

    /// Whether dlqd serves a request that names `host`.
    async fn serves(&self, host: &str, path: &str, token: Option<&str>) -> bool {
        let mut request = http().get(format!("{}{path}", self.url)).header("host", host);
        if let Some(token) = token {
            request = request.bearer_auth(token);
        }
        let status = request.send().await.unwrap().status();
        assert!(matches!(status.as_u16(), 200 | 401 | 403), "{path}: {status}");
        status.is_success()
    }
}

#[tokio::test]
#[ignore = "needs helm"]
async fn the_default_release_serves_a_forwarded_port_and_not_the_cluster() {
    let release = Release::render(CHART, &[DEFAULT_VALUES]);
    let mut kinds = Vec::from_iter(release.0.iter().map(|object| text(&object["kind"])));
    kinds.sort_unstable();
    assert_eq!(kinds, ["ConfigMap", "Service", "ServiceAccount", "StatefulSet"]);
    assert_eq!(release.container()["image"], concat!("dlqd:", env!("CARGO_PKG_VERSION")));

    let pod = Pod::start(&release, &[]).await;
    assert!(pod.serves("127.0.0.1:7857", "/v1/status", None).await);
    assert!(!pod.serves("dlqd-shop:7857", "/v1/status", None).await);
}

#[tokio::test]
#[ignore = "needs helm"]
async fn the_full_release_runs_with_its_config_and_secrets() {
    let release = Release::render(CHART, &[FULL_VALUES]);
    for expected in [
        "max_size_mib = 2048\n",
        "depth = 10000000,",
        "min_success = 0.95\n",
        r#"rules = [{ message = "ENOTFOUND (\\S+)", title = "Cannot resolve $1" }]"#,
        r#""billing.*" = { owner = "Zoë's \"Payments\" <team> & C:\\friends" }"#,
        r#"public_url = "https://dlqd.example.com""#,
    ] {
        assert!(release.config().contains(expected), "{expected} is not in:\n{}", release.config());
    }

    // This broker never answers, and the probes must pass all the same.
    let broker = TcpListener::bind("127.0.0.1:0").unwrap();
    let broker_url = format!("redis://{}", broker.local_addr().unwrap());
    let scrape = &release.spec("ServiceMonitor")["endpoints"][0];
    let credentials = &scrape["authorization"]["credentials"];
    let admin_token = "the-token-of-an-admin";
    let scrape_token = "the-token-of-prometheus";
    let secrets = [
        ("redis", "url", broker_url.as_str()),
        ("dlqd.tokens", "oncall", admin_token),
        (text(&credentials["name"]), text(&credentials["key"]), scrape_token),
    ];
    let pod = Pod::start(&release, &secrets).await;
    assert!(pod.serves("dlqd.example.com", "/v1/status", Some(admin_token)).await);
    assert!(!pod.serves("127.0.0.1:7857", "/v1/status", None).await);
    assert!(pod.serves("10.0.0.7:7857", text(&scrape["path"]), Some(scrape_token)).await);
    assert!(!pod.serves("dlqd.example.com", "/metrics", None).await);
}

#[test]
#[ignore = "needs helm"]
fn the_pod_is_hardened_and_alone_behind_its_service() {
    let release = Release::render(CHART, &[FULL_VALUES]);
    let pod = release.pod();
    let context = &pod["securityContext"];
    assert_eq!(format!("{}:{}", context["runAsUser"], context["fsGroup"]), instructions("USER")[0]);
    assert_eq!(context["runAsNonRoot"], true);
    assert_eq!(context["seccompProfile"]["type"], "RuntimeDefault");
    assert_eq!(
        release.container()["securityContext"],
        json!({"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}})
    );
    assert_eq!(pod["automountServiceAccountToken"], false);
    assert_eq!(pod["enableServiceLinks"], false);

    assert_eq!(release.spec("StatefulSet")["replicas"], 1);
    let mut labels = release.spec("StatefulSet")["selector"]["matchLabels"].clone();
    labels["statefulset.kubernetes.io/pod-name"] = json!("dlqd-shop-0");
    assert_eq!(release.spec("Service")["selector"], labels);
}

#[test]
#[ignore = "needs helm"]
fn a_new_config_reaches_the_pod_without_a_restart() {
    let before = Release::render(CHART, &[FULL_VALUES]);
    let after = Release::render(CHART, &[FULL_VALUES, "--set=config.ledger.retention=7d"]);
    assert_ne!(before.config(), after.config());
    assert_eq!(before.spec("StatefulSet"), after.spec("StatefulSet"));
    for mount in items(&after.container()["volumeMounts"]) {
        assert!(mount["subPath"].is_null(), "Kubernetes would never update {mount}");
    }
}

#[test]
#[ignore = "needs helm"]
fn the_packaged_chart_holds_the_repositorys_rules_and_dashboards() {
    let folder = TempDir::new().unwrap();
    succeed(helm().args(["package", CHART, "--destination"]).arg(folder.path()));
    let package = folder.path().join(concat!("dlqd-", env!("CARGO_PKG_VERSION"), ".tgz"));
    let release = Release::render(package, &[FULL_VALUES]);
    let names_in = |folder: &str, extension: &str| {
        assert!(repository().join(CHART).join(folder).is_symlink(), "the chart must not hold a copy of {folder}");
        let entries = fs::read_dir(repository().join(folder)).unwrap();
        let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let mut names = Vec::from_iter(names.filter(|name| name.ends_with(extension)));
        assert!(!names.is_empty(), "{folder}");
        names.sort();
        names
    };

    let mut groups = Vec::new();
    for name in names_in("rules", ".yml") {
        groups.extend_from_slice(items(&yaml_documents(&read(&format!("rules/{name}")))[0]["groups"]));
    }
    assert_eq!(items(&release.spec("PrometheusRule")["groups"]), groups);
    for name in names_in("dashboards", ".json") {
        let map = release.object("ConfigMap", &format!("dlqd-shop-dashboard-{}", name.trim_end_matches(".json")));
        let dashboard = text(&map["data"][format!("dlqd-{name}")]);
        assert!(dashboard.trim() == read(&format!("dashboards/{name}")).trim(), "{name} differs");
    }

    // The rules and dashboards depend on these two settings of the scrape.
    let scrape = &release.spec("ServiceMonitor")["endpoints"][0];
    assert_eq!(scrape["honorLabels"], true);
    assert_eq!(scrape["relabelings"][0]["targetLabel"], "instance");
}

#[test]
#[ignore = "needs helm"]
fn values_that_cannot_work_are_refused_with_the_reason() {
    for (values, reason) in [
        ("image.repository=", "set image.repository"),
        ("replicas=2", "replicas"),
        ("config.http.listen=0.0.0.0:80", "remove config.http.listen"),
        ("config.ledger.data_dir=/data", "remove config.ledger.data_dir"),
        ("config.sources=main", "config.sources must be a table"),
        ("ingress.enabled=true", "set ingress.host"),
        ("ingress.enabled=true,ingress.host=dlqd.example.com", "an Ingress needs config.http.tokens"),
        ("serviceMonitor.enabled=true,config.http.protect_metrics=true", "set serviceMonitor.tokenSecret:"),
        ("serviceMonitor.enabled=true,config.http.tokens.team.queue=billing", "set serviceMonitor.tokenSecret:"),
        ("serviceMonitor.enabled=true,serviceMonitor.tokenSecret.name=tokens", "set serviceMonitor.tokenSecret.key"),
        ("prometheusRule.enabled=true,prometheusRule.files={queues.yml}", "add recording.yml"),
        ("prometheusRule.enabled=true,prometheusRule.files={helth.yml}", "no rules/helth.yml"),
    ] {
        let output = helm().args(["template", "shop", CHART, DEFAULT_VALUES, "--set", values]).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && message.contains(reason), "{values}: {message}");
    }
}
