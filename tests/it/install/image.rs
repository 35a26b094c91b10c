//! The Dockerfile.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;

use super::{build_inputs, files_under};
use crate::monitoring::{captures, read, succeed};
use crate::support::{BINARY, Process, eventually, free_port, repository};

/// What follows each use of an instruction, in order.
pub fn instructions(name: &str) -> Vec<String> {
    captures(&format!(r"(?m)^{name} +(.+)$"), &read("Dockerfile").replace("\\\n", " "))
}

/// The words of an instruction in its JSON form.
fn exec_form(name: &str) -> Vec<String> {
    let line = instructions(name).pop().unwrap();
    serde_json::from_str(&line[line.find('[').unwrap()..]).unwrap()
}

/// The names that `.dockerignore` lets through. It must be a plain list of exceptions to `*`.
pub fn context() -> Vec<String> {
    let rules = captures(r"(?m)^([^#\n].*)$", &read(".dockerignore"));
    assert_eq!(rules[0], "*");
    rules[1..].iter().map(|rule| rule.strip_prefix('!').unwrap().to_owned()).collect()
}

/// Runs the image's entry point and health check around `binary`, in a folder that stands for the image's root.
/// When the tests run as root, both run as the image's user.
pub async fn assert_runs_as_in_the_image(binary: &Path) {
    let root = TempDir::new().unwrap();
    let inside = |path: &str| root.path().join(path.trim_start_matches('/'));
    let copies = instructions("COPY");
    let program = copies.iter().find(|copy| copy.ends_with("/dlqd") && copy.contains("/bin/")).unwrap();
    let program = inside(program.rsplit(' ').next().unwrap());
    let volume = inside(&instructions("VOLUME")[0]);
    succeed(Command::new("install").arg("-D").args([binary, &program]));
    fs::create_dir_all(&volume).unwrap();
    succeed(Command::new("chmod").args(["-R", "a+rX"]).arg(root.path()));

    let user = &instructions("USER")[0];
    let id: u32 = user.split(':').next().unwrap().parse().unwrap();
    assert_ne!(id, 0);
    let owns_volume = format!("--chown={user} /build/out/data {}", instructions("VOLUME")[0]);
    assert!(copies.iter().any(|copy| copy.ends_with(&owns_volume)), "{copies:?}");
    let is_root = fs::metadata(&root).unwrap().uid() == 0;
    if is_root {
        chown(&volume, Some(id), Some(id)).unwrap();
    }

    let address = format!("127.0.0.1:{}", free_port());
    let public = format!("0.0.0.0:{}", instructions("EXPOSE")[0]);
    let command = |words: &[String]| {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).current_dir(&root).stdin(Stdio::null()).env_clear();
        command.env("PATH", program.parent().unwrap()).env("DLQD_SERVER", &address);
        for (name, value) in instructions("ENV")[0].split(' ').map(|pair| pair.split_once('=').unwrap()) {
            // The test serves on loopback only.
            command.env(name, if value == public { PathBuf::from(&address) } else { inside(value) });
        }
        if is_root {
            command.uid(id).gid(id);
        }
        command
    };
    let is_healthy = || command(&exec_form("HEALTHCHECK")).output().unwrap().status.success();

    assert!(!is_healthy());
    let mut daemon =
        Process::spawn(command(&[exec_form("ENTRYPOINT"), exec_form("CMD")].concat()).stderr(Stdio::null()));
    eventually("the health check to pass", || async { is_healthy().then_some(()).ok_or("it fails".into()) }).await;
    daemon.signal("TERM");
    assert!(daemon.exit().await.success());
    let ledger = files_under(&volume);
    assert!(!ledger.is_empty() && ledger.iter().all(|file| file.metadata().unwrap().uid() != 0), "{ledger:?}");
}

#[tokio::test]
async fn the_entry_point_and_health_check_work_without_root() {
    assert_runs_as_in_the_image(BINARY.as_ref()).await;
}

#[test]
fn the_context_holds_all_that_is_copied_or_built() {
    let sent: BTreeSet<_> = context().iter().flat_map(|name| files_under(&repository().join(name))).collect();
    assert_eq!(build_inputs().difference(&sent).next(), None);
    for copy in instructions("COPY").iter().filter(|copy| !copy.starts_with("--from") && !copy.starts_with(". ")) {
        let source = repository().join(copy.split(' ').next().unwrap());
        assert!(sent.contains(&source.canonicalize().unwrap()), "{copy}");
    }
}

#[test]
fn the_builder_has_the_rust_that_the_crate_asks_for() {
    assert!(instructions("FROM")[0].starts_with(concat!("rust:", env!("CARGO_PKG_RUST_VERSION"), "-")));
}
