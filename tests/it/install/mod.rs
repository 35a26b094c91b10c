//! The ways to install dlqd. No container engine or service manager runs here, so their steps are run directly.

mod chart;
mod image;
mod long;
mod stack;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::monitoring::{captures, succeed};
use crate::support::{dlqd, repository};

fn cargo() -> Command {
    let mut command = Command::new(env!("CARGO"));
    command.current_dir(repository());
    command
}

fn files_under(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files_under(&entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(path.exists().then(|| path.canonicalize().unwrap())),
    }
}

/// The manifest, the lock file, the code, and each file that the code includes outside its unit tests.
fn build_inputs() -> BTreeSet<PathBuf> {
    let mut inputs: BTreeSet<_> =
        ["Cargo.toml", "Cargo.lock", "src"].iter().flat_map(|name| files_under(&repository().join(name))).collect();
    let is_built = |path: &&PathBuf| path.extension().is_some_and(|it| it == "rs") && !path.ends_with("tests.rs");
    for code in inputs.clone().iter().filter(is_built) {
        let included = captures(r#"include_(?:str|bytes)!\(\s*"([^"]+)""#, &fs::read_to_string(code).unwrap());
        inputs.extend(included.iter().map(|name| code.with_file_name(name).canonicalize().unwrap()));
    }
    assert!(inputs.iter().any(|path| path.ends_with("rules/defaults.toml")));
    inputs
}

#[test]
fn the_crate_holds_all_that_the_build_reads() {
    let listed = succeed(cargo().args(["package", "--list", "--allow-dirty", "--offline"]));
    let packaged: BTreeSet<_> = listed.lines().flat_map(|name| files_under(&repository().join(name))).collect();
    assert_eq!(build_inputs().difference(&packaged).next(), None);
}

#[tokio::test]
async fn bash_completes_a_command() {
    let script = dlqd(&["generate", "completions", "bash"]).await.ok().stdout;
    let complete = r#"source "$0"; COMP_WORDS=(dlqd sil) COMP_CWORD=1; _dlqd dlqd sil dlqd; echo "${COMPREPLY[@]}""#;
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, script).unwrap();
    assert_eq!(succeed(Command::new("bash").args(["-c", complete]).arg(file.path())), "silence\n");
}
