//! The compose file and the systemd unit.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::bullmq::Redis;
use crate::monitoring::{captures, read, succeed};
use crate::support::{BINARY, Daemon, repository, tool};

fn services() -> serde_json::Map<String, Value> {
    let mut command = Command::new(tool("compose/bin/docker-compose"));
    command.args(["--file", "deploy/compose.yaml", "config", "--format", "json"]).current_dir(repository());
    serde_json::from_str::<Value>(&succeed(&mut command)).unwrap()["services"].as_object().unwrap().clone()
}

#[test]
#[ignore = "needs docker-compose and promtool"]
fn the_compose_file_mounts_what_its_configs_name_and_publishes_only_on_loopback() {
    let services = services();
    let all = |key: &'static str| services.values().flat_map(move |service| service[key].as_array()).flatten();
    assert_eq!(Vec::from_iter(all("ports").map(|port| &port["host_ip"])), ["127.0.0.1"; 4]);
    for mount in all("volumes").filter(|mount| mount["type"] == "bind") {
        assert!(Path::new(mount["source"].as_str().unwrap()).exists(), "{mount}");
    }
    let dashboards = captures(r"path: (\S+)", &read("deploy/grafana/dashboards.yml")).remove(0);
    let config = services["dlqd"]["environment"]["DLQD_CONFIG"].as_str().unwrap();
    for target in [&dashboards, config] {
        assert!(all("volumes").any(|mount| mount["target"] == target), "{target}");
    }

    // Prometheus finds its rules relative to its config, so its mounts are laid out as in the container.
    let root = TempDir::new().unwrap();
    for mount in services["prometheus"]["volumes"].as_array().unwrap().iter().filter(|mount| mount["type"] == "bind") {
        let target = root.path().join(&mount["target"].as_str().unwrap()[1..]);
        fs::create_dir_all(target.parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(mount["source"].as_str().unwrap(), target).unwrap();
    }
    let config = root.path().join("etc/prometheus/prometheus.yml");
    let checked = succeed(Command::new("promtool").args(["check", "config"]).arg(config));
    assert!(checked.contains("etc/rules/recording.yml"), "{checked}");
}

#[tokio::test]
#[ignore = "needs docker-compose and Redis"]
async fn the_stacks_config_watches_redis_behind_a_token_that_is_made_once() {
    let secrets = TempDir::new().unwrap();
    let redis = Redis::start().await;
    let words: Vec<String> = serde_json::from_value(services()["token"]["command"].clone()).unwrap();
    let make_token = || {
        succeed(Command::new(&words[0]).args(&words[1..]).current_dir(&secrets));
        fs::read_to_string(secrets.path().join("token")).unwrap()
    };
    let token = make_token();
    assert_eq!((token.len(), &make_token()), (48, &token));

    let config = read("deploy/dlqd.toml").replace("/secrets", secrets.path().to_str().unwrap());
    assert!(config.contains("\"redis://redis:6379\""));
    let daemon = Daemon::start(&[], &config.replace("redis://redis:6379", &redis.url())).await;
    daemon.wait_for_metric("dlqd_source_up", &[("source", "redis")], 1.0).await;
    daemon.cli(&["health"]).await.ok();
    daemon.cli(&["status", "--token", &token]).await.ok();
    assert!(daemon.cli(&["status"]).await.stderr.contains("send a valid token"));
}

#[test]
#[ignore = "needs systemd-analyze"]
fn the_unit_is_valid_and_hardened() {
    let folder = TempDir::new().unwrap();
    let unit = folder.path().join("dlqd.service");
    fs::write(&unit, read("deploy/dlqd.service").replace("/usr/local/bin/dlqd", BINARY)).unwrap();
    // An unknown key is only a warning.
    let verified = Command::new("systemd-analyze").arg("verify").arg(&unit).output().unwrap();
    let complaints = String::from_utf8_lossy(&verified.stderr);
    assert!(verified.status.success() && !complaints.contains("dlqd.service"), "{complaints}");
    succeed(Command::new("systemd-analyze").args(["security", "--offline=true", "--threshold=20"]).arg(&unit));
}
