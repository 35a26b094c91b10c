//! Release builds from outside the checkout. They share one target folder, so the dependencies are built once.

use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;
use tokio::sync::Mutex;

use super::cargo;
use super::image::{assert_runs_as_in_the_image, context, instructions};
use crate::monitoring::{Demo, captures, succeed};
use crate::support::{free_port, repository};

/// Each build leaves its binary at the same path in the target folder.
static ONE_AT_A_TIME: Mutex<()> = Mutex::const_new(());

fn target() -> PathBuf {
    repository().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target/install".into()))
}

/// The sources are deleted first, so that the binary can lean on none of them.
async fn assert_works_alone(binary: &Path, sources: TempDir) {
    drop(sources);
    let demo = Demo::of(binary, &format!("127.0.0.1:{}", free_port())).await;
    assert!(demo.0.text("/").await.contains("billing"));
    assert!(demo.0.text("/metrics").await.contains("dlqd_errors_total{"));
    assert_runs_as_in_the_image(binary).await;
}

async fn assert_installs(arguments: &[&str], sources: TempDir) {
    let root = TempDir::new().unwrap();
    let mut install = cargo();
    install.args(["install", "--locked"]).args(arguments).arg("--root").arg(root.path());
    succeed(install.env("CARGO_TARGET_DIR", target()).current_dir(&sources));
    assert_works_alone(&root.path().join("bin/dlqd"), sources).await;
}

#[tokio::test]
#[ignore = "needs a release build"]
async fn the_dockerfiles_steps_build_a_binary_that_its_base_image_can_run() {
    let _turn = ONE_AT_A_TIME.lock().await;
    let build = TempDir::new().unwrap();
    let image = TempDir::new().unwrap();
    succeed(Command::new("cp").arg("-R").args(context()).arg(build.path()).current_dir(repository()));
    for step in instructions("RUN") {
        let script = &captures(r"^(?:--\S+\s+)*(.+)$", &step)[0];
        succeed(Command::new("sh").args(["-c", script]).env("CARGO_TARGET_DIR", target()).current_dir(&build));
    }
    let workdir = format!("{}/", instructions("WORKDIR")[0]);
    for copy in instructions("COPY").iter().filter(|copy| copy.starts_with("--from")) {
        let source = copy.rsplit(' ').nth(1).unwrap().strip_prefix(&workdir).unwrap();
        succeed(Command::new("cp").args(["-R", source]).arg(image.path()).current_dir(&build));
    }

    let binary = image.path().join("dlqd");
    let in_base_image = ["libc", "libm", "libgcc_s", "libstdc++", "libssl", "libcrypto"];
    for library in captures(r"(\S+)\.so\S* =>", &succeed(Command::new("ldd").arg(&binary))) {
        assert!(in_base_image.contains(&library.as_str()), "the image lacks {library}");
    }
    assert_works_alone(&binary, build).await;
}

#[tokio::test]
#[ignore = "needs a release build"]
async fn the_packaged_crate_installs() {
    let _turn = ONE_AT_A_TIME.lock().await;
    let sources = TempDir::new().unwrap();
    let name = concat!("dlqd-", env!("CARGO_PKG_VERSION"));
    succeed(cargo().args(["package", "--no-verify", "--allow-dirty"]).env("CARGO_TARGET_DIR", target()));
    succeed(Command::new("tar").arg("-xzf").arg(target().join(format!("package/{name}.crate"))).current_dir(&sources));
    assert_installs(&["--path", name], sources).await;
}

#[tokio::test]
#[ignore = "needs a release build"]
async fn the_latest_commit_installs_from_a_git_url() {
    let _turn = ONE_AT_A_TIME.lock().await;
    let sources = TempDir::new().unwrap();
    succeed(Command::new("git").args(["clone", "--quiet", "--bare"]).args([repository(), sources.path()]));
    assert_installs(&["--git", &format!("file://{}", sources.path().display()), "dlqd"], sources).await;
}
