//! Child processes that never outlive the test that started them.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};

use super::eventually;

/// A child in a process group of its own. The group is killed on drop, or when the test binary
/// ends in any way, so a server shared through a `static` leaves nothing behind.
pub struct Process {
    pub child: Child,
    watchdog: Child,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let child =
            command.process_group(0).spawn().unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        let watchdog = Command::new("bash")
            .args(["-c", r#"read -r; kill -9 -- "-$0""#, &child.id().to_string()])
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        Self { child, watchdog }
    }

    /// `name` is as `kill` takes it: TERM, HUP, STOP.
    pub fn signal(&self, name: &str) {
        let sent =
            Command::new("bash").args(["-c", r#"kill -s "$0" "$1""#, name, &self.child.id().to_string()]).status();
        assert!(sent.unwrap().success());
    }

    pub async fn exit(&mut self) -> ExitStatus {
        eventually("a process to end", || std::future::ready(self.child.try_wait().unwrap().ok_or("it runs".into())))
            .await
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Waiting closes the watchdog's input, which is its cue.
        _ = self.watchdog.wait();
        _ = self.child.wait();
    }
}
