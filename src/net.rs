//! Outgoing HTTP.

use std::error::Error;
use std::net::IpAddr;
use std::time::Duration;

/// Must run before any TLS connection. ring is used because the alternative takes CMake to build.
pub fn install_tls() {
    #[expect(deprecated, reason = "the only objection is that ring has no post-quantum key exchange")]
    let provider = rustls::crypto::ring::default_provider();
    _ = provider.install_default();
}

/// Follows no redirect, since a signed or authorized request must reach only the address that was configured.
/// Only for https does it load the system's certificates, which take time and memory and may be absent.
pub fn client_for(url: &str) -> reqwest::ClientBuilder {
    install_tls();
    let builder = reqwest::Client::builder()
        .user_agent(concat!("dlqd/", env!("CARGO_PKG_VERSION")))
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(Duration::from_secs(5));
    let url = url::Url::parse(url).ok();
    let is_local = |host: &str| {
        host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    };
    // A proxy's loopback is not ours.
    let builder =
        if url.as_ref().and_then(url::Url::host_str).is_some_and(is_local) { builder.no_proxy() } else { builder };
    if url.is_some_and(|url| url.scheme() == "http") { builder.tls_certs_only([]) } else { builder }
}

/// The root of the error, without the URL, which may be a secret.
pub fn describe(error: reqwest::Error) -> String {
    if error.is_timeout() {
        return "no answer in time".into();
    }
    let error = error.without_url();
    std::iter::successors(Some(&error as &dyn Error), |&error| error.source())
        .last()
        .map_or_else(String::new, ToString::to_string)
}
