//! Credentials, permissions, CloudWatch and the audit, on moto. It checks each signature and each IAM policy.

use std::fs;
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{BINARY, Daemon, Output, Process, eventually, free_port, repository, tool};

const DAY: f64 = 86_400.0;

struct MotoAccount {
    port: u16,
    /// The `id` and `secret` of each user's key.
    keys: Value,
    folder: TempDir,
    _process: Process,
}

impl MotoAccount {
    async fn start() -> Self {
        let manual = fs::read_to_string(repository().join("docs/sqs.md")).unwrap();
        let watcher_policy = manual.split("```json").nth(1).unwrap().split("```").next().unwrap();
        let folder = TempDir::new().unwrap();
        let port = free_port();
        let keys_file = folder.path().join("keys");
        let mut command = isolated(Command::new(tool("moto/bin/python")), &folder);
        command.arg(repository().join("tests/fixtures/sqs/account.py")).arg(port.to_string());
        let mut process = Process::spawn(command.arg(&keys_file).arg(watcher_policy).stdout(Stdio::null()));
        let keys = eventually("moto to start", || {
            assert!(process.child.try_wait().unwrap().is_none(), "moto ended");
            let text = fs::read_to_string(&keys_file).unwrap_or_default();
            std::future::ready(text.parse::<Value>().map_err(|error| error.to_string()))
        });
        Self { port, keys: keys.await, folder, _process: process }
    }

    fn key(&self, user: &str) -> [&str; 2] {
        ["id", "secret"].map(|part| self.keys[user][part].as_str().unwrap())
    }

    /// Runs a command on this account. `key` goes into the environment, where the search for credentials finds it.
    fn dlqd(&self, args: &[&str], options: &str, key: Option<[&str; 2]>) -> Output {
        let mut command = isolated(Command::new(BINARY), &self.folder);
        command.args(args).arg(format!("sqs://eu-west-1?endpoint=http://127.0.0.1:{}{options}", self.port));
        command.envs(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"].into_iter().zip(key.into_iter().flatten()));
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Output { code: output.status.code().unwrap(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }
}

/// Keeps a program away from this machine's own credentials, and from the instance metadata service.
fn isolated(mut command: Command, home: &TempDir) -> Command {
    command.env_clear().env("HOME", home.path()).env("AWS_EC2_METADATA_DISABLED", "true");
    command
}

#[tokio::test]
#[ignore = "needs moto"]
async fn the_manuals_policy_is_enough_to_watch_and_each_refusal_is_named() {
    let account = MotoAccount::start().await;
    let [id, secret] = account.key("watcher");
    let watcher = Some([id, secret]);

    let endpoint = format!("http://127.0.0.1:{}", account.port);
    let config =
        format!("[sources.main]\nurl = 'sqs://{id}@eu-west-1'\npassword = '{secret}'\nsqs.endpoint = '{endpoint}'");
    let daemon = Daemon::start(&[], &config).await;
    daemon.wait_for_metric("dlqd_depth", &[("queue", "unwanted")], 3.0).await;
    let age = daemon.metrics().await.sum("dlqd_oldest_message_age_seconds", &[]).unwrap();
    assert!((DAY..DAY + 1800.0).contains(&age), "{age}");
    let status = daemon.get("/v1/status").await;
    let queue = &status["queues"][0];
    assert!(
        queue["inflow"] == "lower_bound" && queue["advice"].is_null() && !queue["expires_at"].is_null(),
        "{status}"
    );
    daemon.assert_nowhere(secret).await;

    let audit = account.dlqd(&["audit", "--json"], "", watcher);
    let has = |check| audit.stdout.contains(check);
    assert!(audit.code == 1 && has("dlq_retention_not_longer") && has("no_redrive_policy"), "{audit:?}");

    fs::create_dir(account.folder.path().join(".aws")).unwrap();
    let profile = format!("[shop]\naws_access_key_id = {id}\naws_secret_access_key = {secret}\n");
    fs::write(account.folder.path().join(".aws/credentials"), profile).unwrap();
    let by_profile = account.dlqd(&["scan"], "&profile=shop", Some(account.key("lister"))).ok();
    assert!(by_profile.stdout.contains("unwanted"), "{by_profile:?}");

    let ageless = account.dlqd(&["scan", "--json"], "", Some(account.key("ageless"))).ok().json();
    let queue = &ageless["queues"][0];
    assert!(queue["advice"].as_str().unwrap().contains("cloudwatch:GetMetricStatistics"), "{ageless}");
    assert!(queue["depth"] == 3 && queue["expires_at"].is_null(), "{ageless}");

    for (args, key, cause) in [
        (&["scan", "--inspect"][..], watcher, "lacks the permission sqs:"),
        (&["scan"], Some(account.key("lister")), "lacks the permission sqs:GetQueueAttributes on mail"),
        (&["scan"], Some([id, "hunter2"]), "AWS refused the credentials (SignatureDoesNotMatch)"),
        (&["scan"], None, "found no AWS credentials"),
    ] {
        let refused = account.dlqd(args, "", key);
        assert!(
            refused.code != 0 && refused.stderr.contains(cause) && !refused.stderr.contains("hunter2"),
            "{refused:?}"
        );
    }
}
