//! Loads the config again, on request or when its files have changed and come to rest.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::anyhow;
use tracing::info;

use crate::config::{Config, ConfigFiles, Overrides};

/// The pause between two polls. A shorter one applies a change sooner, but gives a writer less time to finish.
pub const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// For how many polls the files must stay the same after a change.
const QUIET_POLLS: u32 = 1;
/// The same, when a file has become shorter. Its writer may have paused, and the first part of a config is often
/// valid by itself. The value is an estimate of a long pause on a slow disk or network.
const QUIET_POLLS_IF_SHORTER: u32 = 5;

/// A valid config that has been loaded again.
pub struct ReloadedConfig {
    pub config: Config,
    /// The files that differ from those of the config in force.
    pub changed_files: BTreeSet<PathBuf>,
}

/// Call `poll` once in each `POLL_INTERVAL`, or `load` at any time. Call `mark_applied` once their config is in force.
pub struct Reloader {
    overrides: Overrides,
    /// The files of the config in force.
    applied: ConfigFiles,
    /// The files of the latest attempt, whether it was applied or not. A mistake is reported only once.
    attempted: ConfigFiles,
    /// The files as the latest poll saw them.
    seen: ConfigFiles,
    /// How many polls in a row have found no change.
    quiet_polls: u32,
}

impl Reloader {
    /// Loads the first config.
    pub fn start(overrides: Overrides) -> anyhow::Result<(Self, Config)> {
        let mut files = ConfigFiles::default();
        let config = overrides.load_noting_files(&mut files)?;
        if let Some(path) = files.stream() {
            info!("{} is not a regular file, so dlqd will not reload by itself", path.display());
        }
        let reloader =
            Self { overrides, applied: files.clone(), attempted: files.clone(), seen: files, quiet_polls: 0 };
        Ok((reloader, config))
    }

    /// Loads the config now, whatever state its files are in.
    pub fn load(&mut self) -> anyhow::Result<ReloadedConfig> {
        let loaded = self.read_config();
        self.attempted = self.seen.clone();
        loaded
    }

    /// Loads the config if its files have changed and come to rest. Otherwise it returns `None`.
    pub fn poll(&mut self) -> Option<anyhow::Result<ReloadedConfig>> {
        if self.applied.stream().is_some() {
            return None;
        }
        let files = self.seen.read_again();
        if files != self.seen {
            self.seen = files;
            self.quiet_polls = 0;
            return None;
        }
        if files == self.attempted {
            return None;
        }
        self.quiet_polls += 1;
        let polls_needed = if files.has_shrunk_since(&self.applied) { QUIET_POLLS_IF_SHORTER } else { QUIET_POLLS };
        if self.quiet_polls < polls_needed {
            return None;
        }

        let loaded = self.read_config();
        // The config may name a file that has not been watched yet, or a writer may have begun during the load.
        if !self.seen.changed_since(&files).is_empty() || files.read_again() != files {
            return None;
        }
        self.attempted = self.seen.clone();
        if let Some(path) = self.attempted.emptied_since(&self.applied) {
            return Some(Err(anyhow!("{} is empty. If that is intended, send SIGHUP", path.display())));
        }
        Some(loaded)
    }

    pub fn mark_applied(&mut self) {
        self.applied = self.attempted.clone();
    }

    /// Loads the config, and from now on watches the files that it names.
    fn read_config(&mut self) -> anyhow::Result<ReloadedConfig> {
        self.seen = ConfigFiles::default();
        self.quiet_polls = 0;
        let config = self.overrides.load_noting_files(&mut self.seen)?;
        Ok(ReloadedConfig { config, changed_files: self.seen.changed_since(&self.applied) })
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use tempfile::TempDir;

    use super::*;

    const FIRST: &str = "alerts.scope = 'one'\n";
    const SECOND: &str = "alerts.scope = 'two'\n";

    /// A reloader of the file `dlqd.toml` in a folder of its own.
    struct WatchedFolder {
        folder: TempDir,
        reloader: Reloader,
    }

    impl WatchedFolder {
        fn new(config: &str) -> Self {
            let folder = TempDir::new().unwrap();
            let file = folder.path().join("dlqd.toml");
            fs::write(&file, config).unwrap();
            let (reloader, _) = Reloader::start(Overrides { file: Some(file), ..Overrides::default() }).unwrap();
            Self { folder, reloader }
        }

        fn write(&self, name: &str, text: &str) {
            fs::write(self.folder.path().join(name), text).unwrap();
        }

        /// Polls until there is a result, and applies it. Returns the number of polls with it.
        fn next(&mut self) -> Option<(u32, anyhow::Result<Config>)> {
            let (polls, loaded) = (1..=20).find_map(|polls| Some((polls, self.reloader.poll()?)))?;
            if loaded.is_ok() {
                self.reloader.mark_applied();
            }
            Some((polls, loaded.map(|it| it.config)))
        }

        fn next_config(&mut self) -> Config {
            self.next().unwrap().1.unwrap()
        }

        fn next_problem(&mut self) -> String {
            self.next().unwrap().1.unwrap_err().to_string()
        }
    }

    #[test]
    fn a_change_is_loaded_once_after_it_has_come_to_rest() {
        let mut watched = WatchedFolder::new(FIRST);
        watched.write("dlqd.toml", FIRST);
        assert!(watched.next().is_none(), "the same contents are no change");
        for number in 100..110 {
            watched.write("dlqd.toml", &format!("alerts.scope = '{number}'\n"));
            assert!(watched.reloader.poll().is_none());
        }
        assert_eq!(watched.next_config().alerts.scope, "109");
        assert!(watched.next().is_none());
    }

    #[test]
    fn a_shorter_file_must_rest_for_longer() {
        let mut watched = WatchedFolder::new(FIRST);
        let file = watched.folder.path().join("secret");
        watched.write("secret", "0123456789abcdef");
        watched.write("dlqd.toml", &format!("{FIRST}deploys.github.a.secret.file = {file:?}"));
        assert_eq!(watched.next().unwrap().0, 1 + 2 * QUIET_POLLS, "the newly named file must rest too");
        watched.write("dlqd.toml", FIRST);
        assert_eq!(watched.next().unwrap().0, 1 + QUIET_POLLS_IF_SHORTER);
    }

    #[test]
    fn an_emptied_file_is_loaded_only_on_request() {
        let mut watched = WatchedFolder::new(FIRST);
        watched.write("dlqd.toml", "\n");
        assert!(watched.next_problem().contains("dlqd.toml is empty"));
        assert_eq!(watched.reloader.load().unwrap().config.alerts.scope, "");
    }

    #[test]
    fn a_change_that_was_loaded_on_request_is_not_loaded_again() {
        let mut watched = WatchedFolder::new(FIRST);
        watched.write("dlqd.toml", SECOND);
        assert!(watched.reloader.poll().is_none());
        watched.reloader.load().unwrap();
        assert!(watched.next().is_none());
    }

    #[test]
    fn a_mistake_is_reported_once_and_undoing_it_is_a_change() {
        let mut watched = WatchedFolder::new(FIRST);
        watched.write("dlqd.toml", "nonsense = true");
        assert!(watched.next_problem().contains("nonsense"));
        assert!(watched.next().is_none());
        fs::remove_file(watched.folder.path().join("dlqd.toml")).unwrap();
        assert!(watched.next_problem().contains("cannot read"));
        watched.write("dlqd.toml", FIRST);
        assert_eq!(watched.next_config().alerts.scope, "one");
    }

    #[test]
    fn a_secret_file_is_awaited_and_then_followed() {
        let mut watched = WatchedFolder::new(FIRST);
        let file = watched.folder.path().join("password");
        watched.write("dlqd.toml", &format!("[sources.a]\nurl = 'redis://127.0.0.1'\npassword.file = {file:?}"));
        assert!(watched.next_problem().contains("cannot read"));
        for password in ["first", "second"] {
            watched.write("password", "");
            assert!(watched.next_problem().contains("password is empty"));
            watched.write("password", password);
            let config = watched.next_config();
            assert_eq!(config.sources.values().next().unwrap().password, Some(password.into()));
        }
    }

    #[test]
    fn a_certificate_that_a_url_names_is_watched() {
        let mut watched = WatchedFolder::new(FIRST);
        let file = watched.folder.path().join("ca.pem");
        watched.write("dlqd.toml", &format!("sources.a.url = 'amqps://127.0.0.1?ca={}'", file.display()));
        assert!(watched.next_problem().contains("cannot read"));
        watched.write("ca.pem", "text");
        assert!(watched.next_problem().contains("holds no certificate"));
    }
}
