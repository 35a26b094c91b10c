//! Certificates for test servers on loopback.

use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

const SCRIPT: &str = "
key='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
openssl req -x509 $key -subj /CN=test-ca -keyout ca.key -out ca.pem
openssl req -x509 $key -subj /CN=localhost -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \
  -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:localhost,IP:127.0.0.1
";

/// A throw-away authority, and one certificate for loopback that serves a server or a client.
pub struct Certificates {
    pub ca: PathBuf,
    pub cert: PathBuf,
    pub key: PathBuf,
    _folder: TempDir,
}

impl Certificates {
    pub fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let made = Command::new("bash").args(["-ec", SCRIPT]).current_dir(&folder).output().unwrap();
        assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
        let file = |name| folder.path().join(name);
        Self { ca: file("ca.pem"), cert: file("cert.pem"), key: file("key.pem"), _folder: folder }
    }
}
