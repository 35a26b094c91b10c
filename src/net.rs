//! The client for outgoing HTTP calls, with the settings that every such call needs.

use std::error::Error;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};

/// Chooses the cryptography for TLS, and must run before any TLS connection.
/// It is ring, because the alternative needs CMake to build.
pub fn install_tls() {
    #[expect(deprecated, reason = "the only objection is that ring has no post-quantum key exchange")]
    let provider = rustls::crypto::ring::default_provider();
    _ = provider.install_default();
}

/// Starts building a client for calls to `url`.
///
/// It follows no redirect, because a signed or authorized request must reach only the configured address.
pub fn client_for(url: &str) -> reqwest::ClientBuilder {
    install_tls();
    let mut builder = reqwest::Client::builder()
        .user_agent(concat!("dlqd/", env!("CARGO_PKG_VERSION")))
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(Duration::from_secs(5));
    let Ok(url) = url::Url::parse(url) else { return builder };
    if url.host_str().is_some_and(is_loopback) {
        // Through a proxy, the call would reach the proxy's own machine and not this one.
        builder = builder.no_proxy();
    }
    if url.scheme() == "http" {
        // The system's certificates take time and memory to load, and may be absent.
        builder = builder.tls_certs_only([]);
    }
    builder
}

/// Makes a client trust only the certificates in the PEM file `ca`, if one is given.
pub fn trusting(builder: reqwest::ClientBuilder, ca: Option<&Path>) -> anyhow::Result<reqwest::ClientBuilder> {
    let Some(path) = ca else { return Ok(builder) };
    let pem = std::fs::read(path).with_context(|| format!("cannot read the certificates in {}", path.display()))?;
    let certificates = reqwest::Certificate::from_pem_bundle(&pem).unwrap_or_default();
    ensure!(!certificates.is_empty(), "{} holds no certificate in PEM form", path.display());
    Ok(builder.tls_certs_only(certificates))
}

pub fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

/// Describes the root cause of an error. It leaves out the URL, which may be a secret.
pub fn describe(error: reqwest::Error) -> String {
    if error.is_timeout() {
        return "no answer in time".into();
    }
    let error = error.without_url();
    std::iter::successors(Some(&error as &dyn Error), |&error| error.source())
        .last()
        .map_or_else(String::new, ToString::to_string)
}
