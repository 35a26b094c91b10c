//! A stand-in for the services that dlqd sends alerts to.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, Uri};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::Value;

use super::{Certificates, eventually};

/// Stands in for Slack, a webhook or PagerDuty, and records what it is sent.
#[derive(Clone)]
pub struct Receiver {
    pub url: String,
    calls: Arc<Mutex<Vec<Call>>>,
    answers: Arc<Mutex<VecDeque<u16>>>,
}

#[derive(Clone, Debug)]
pub struct Call {
    pub path: String,
    pub headers: HeaderMap,
    pub body: String,
    pub json: Value,
    pub answer: u16,
}

impl Receiver {
    /// Given to `answer`, holds the request open for good.
    pub const HANG: u16 = 0;

    pub async fn start() -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let receiver = Self { url, calls: Arc::default(), answers: Arc::default() };
        tokio::spawn(
            axum::serve(listener, axum::Router::new().fallback(record).with_state(receiver.clone())).into_future(),
        );
        receiver
    }

    /// Also serves it over TLS. Returns the port.
    pub async fn behind_tls(&self, certificates: &Certificates) -> u16 {
        // Building a client chooses the cryptography for this process.
        _ = super::http();
        let chain = vec![CertificateDer::from_pem_file(&certificates.cert).unwrap()];
        let key = PrivateKeyDer::from_pem_file(&certificates.key).unwrap();
        let provider = rustls::crypto::CryptoProvider::get_default().unwrap().clone();
        let builder = rustls::ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let config = builder.unwrap().with_no_client_auth().with_single_cert(chain, key).unwrap();
        let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let plain_address = self.url.trim_start_matches("http://").to_owned();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let Ok(mut client) = acceptor.accept(stream).await else { continue };
                let mut server = tokio::net::TcpStream::connect(&plain_address).await.unwrap();
                tokio::spawn(async move { tokio::io::copy_bidirectional(&mut client, &mut server).await });
            }
        });
        port
    }

    /// The statuses of the next calls. After them the answer is 200.
    pub fn answer(&self, statuses: impl IntoIterator<Item = u16>) {
        *self.answers.lock().unwrap() = statuses.into_iter().collect();
    }

    pub fn calls(&self) -> Vec<Call> {
        self.calls.lock().unwrap().clone()
    }

    /// The first accepted call that passes `wanted`.
    pub async fn wait_for(&self, what: &str, wanted: impl Fn(&Call) -> bool) -> Call {
        eventually(what, || async {
            let calls = self.calls();
            let bodies = || format!("{:#?}", calls.iter().map(|call| &call.body).collect::<Vec<_>>());
            calls.iter().find(|call| call.answer == 200 && wanted(call)).cloned().ok_or_else(bodies)
        })
        .await
    }
}

async fn record(State(receiver): State<Receiver>, uri: Uri, headers: HeaderMap, body: String) -> StatusCode {
    let answer = receiver.answers.lock().unwrap().pop_front().unwrap_or(200);
    let json = serde_json::from_str(&body).unwrap_or_default();
    receiver.calls.lock().unwrap().push(Call { path: uri.path().into(), headers, body, json, answer });
    if answer == Receiver::HANG {
        std::future::pending::<()>().await;
    }
    StatusCode::from_u16(answer).unwrap()
}
