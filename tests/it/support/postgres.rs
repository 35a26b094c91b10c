//! Starts a real PostgreSQL server for one test, on loopback and with a folder of its own.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use tempfile::TempDir;
use tokio_postgres::{Client, NoTls};

use super::{Process, eventually, free_port, tool};

/// The settings of every test server. With `mmap`, a server that is killed leaves no shared memory behind.
const SETTINGS: &str = "
listen_addresses = '127.0.0.1'
unix_socket_directories = ''
dynamic_shared_memory_type = mmap
shared_buffers = 16MB
fsync = off
";

/// A server that stops when it is dropped. Its superuser is `postgres`, and needs no password.
pub struct Postgres {
    pub port: u16,
    process: Option<Process>,
    /// The id of the system user who runs the server. PostgreSQL refuses to run as root.
    user_id: u32,
    folder: TempDir,
}

impl Postgres {
    pub async fn start() -> Self {
        Self::with("", &[]).await
    }

    /// Starts a server. `settings` are added to `postgresql.conf`.
    /// `files`, such as a certificate or a `pg_hba.conf`, are copied into its data folder.
    pub async fn with(settings: &str, files: &[&Path]) -> Self {
        let folder = TempDir::new().unwrap();
        let own_id = folder.path().metadata().unwrap().uid();
        let user_id = if own_id == 0 { id_of_postgres_user() } else { own_id };
        chown(&folder, Some(user_id), None).unwrap();
        let mut server = Self { port: free_port(), process: None, user_id, folder };

        let mut initdb = server.command("initdb");
        initdb.args(["--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"]);
        let made = tokio::task::spawn_blocking(move || initdb.output().unwrap()).await.unwrap();
        assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
        let data = server.folder.path();
        fs::write(data.join("postgresql.conf"), format!("{SETTINGS}port = {}\n{settings}\n", server.port)).unwrap();
        for file in files {
            let copy = data.join(file.file_name().unwrap());
            fs::copy(file, &copy).unwrap();
            fs::set_permissions(&copy, Permissions::from_mode(0o600)).unwrap();
            chown(&copy, Some(user_id), None).unwrap();
        }
        server.restart().await;
        server
    }

    /// Starts the server again with its data, and returns once it accepts connections.
    pub async fn restart(&mut self) {
        self.stop().await;
        self.process = Some(Process::spawn(self.command("postgres").stderr(Stdio::null())));
        let url = self.url("postgres");
        eventually("PostgreSQL to accept connections", || async {
            tokio_postgres::connect(&url, NoTls).await.map(drop).map_err(|error| error.to_string())
        })
        .await;
    }

    /// Shuts the server down as `pg_ctl stop` does: it ends every session, and keeps all data.
    pub async fn stop(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.signal("INT");
            process.exit().await;
        }
    }

    /// The superuser's URL for a database.
    pub fn url(&self, database: &str) -> String {
        format!("postgres://postgres@127.0.0.1:{}/{database}", self.port)
    }

    /// Connects to a database as the superuser.
    pub async fn client(&self, database: &str) -> Client {
        let (client, connection) = tokio_postgres::connect(&self.url(database), NoTls).await.unwrap();
        tokio::spawn(connection);
        client
    }

    fn command(&self, program: &str) -> Command {
        // The link is resolved here, because the server's user may not be allowed into the folder that holds it.
        let mut command = Command::new(tool("postgres/bin").canonicalize().unwrap().join(program));
        command.arg("-D").arg(self.folder.path()).current_dir(&self.folder).uid(self.user_id);
        command
    }
}

/// The id of the system user that Debian's package creates.
fn id_of_postgres_user() -> u32 {
    let output = Command::new("id").args(["-u", "postgres"]).output().unwrap();
    String::from_utf8(output.stdout).unwrap().trim().parse().expect("the user postgres exists")
}
