//! An OIDC issuer on loopback. It gives signed tokens for the client credentials grant, and the broker trusts its key.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::Json;
use axum::http::{HeaderMap, StatusCode};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING as ES256, EcdsaKeyPair, KeyPair};
use serde_json::json;
use tokio::net::TcpListener;

/// The audience that the broker demands of a token.
pub const AUDIENCE: &str = "kafka";
/// The one client that the issuer knows, as it is written in a URL.
pub const CLIENT: &str = "oidc:oidc%2Bsecret";

pub struct SigningKey {
    pair: EcdsaKeyPair,
    /// The public key, as a JSON Web Key Set.
    pub key_set: PathBuf,
}

pub struct Issuer {
    pub token_url: String,
    issued: Arc<AtomicUsize>,
}

impl SigningKey {
    pub fn new(folder: &Path) -> Self {
        let random = SystemRandom::new();
        let secret = EcdsaKeyPair::generate_pkcs8(&ES256, &random).unwrap();
        let pair = EcdsaKeyPair::from_pkcs8(&ES256, secret.as_ref(), &random).unwrap();
        // The public key is one byte for its form, and then the two coordinates.
        let (x, y) = pair.public_key().as_ref()[1..].split_at(32);
        let [x, y] = [x, y].map(|coordinate| URL_SAFE_NO_PAD.encode(coordinate));
        let key_set = folder.join("keys.json");
        let keys = json!({ "keys": [{ "kty": "EC", "crv": "P-256", "kid": "test", "x": x, "y": y }] });
        fs::write(&key_set, keys.to_string()).unwrap();
        Self { pair, key_set }
    }

    fn token(&self, audience: &str, lifetime_seconds: i64) -> String {
        let now = chrono::Utc::now().timestamp();
        let header = json!({ "alg": "ES256", "kid": "test" });
        let claims = json!({ "sub": "oidc", "aud": audience, "iat": now, "exp": now + lifetime_seconds + 1 });
        let signed = [header, claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let signature = self.pair.sign(&SystemRandom::new(), signed.as_bytes()).unwrap();
        format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature))
    }
}

impl Issuer {
    /// A token is for the audience that the client asks for.
    pub async fn start(key: &'static SigningKey, lifetime_seconds: i64) -> Self {
        let issued = Arc::new(AtomicUsize::new(0));
        let counter = issued.clone();
        let grant = move |headers: HeaderMap, form: String| {
            let is_known = headers["authorization"] == format!("Basic {}", STANDARD.encode(CLIENT));
            std::future::ready(match form.strip_prefix("grant_type=client_credentials&audience=") {
                Some(audience) if is_known => {
                    counter.fetch_add(1, Ordering::Relaxed);
                    let token = key.token(audience, lifetime_seconds);
                    (StatusCode::OK, Json(json!({ "access_token": token, "expires_in": lifetime_seconds })))
                }
                _ => (StatusCode::UNAUTHORIZED, Json(json!({ "error": "invalid_client" }))),
            })
        };
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let token_url = format!("http://{}/token", listener.local_addr().unwrap());
        tokio::spawn(
            axum::serve(listener, axum::Router::new().route("/token", axum::routing::post(grant))).into_future(),
        );
        Self { token_url, issued }
    }

    pub fn issued(&self) -> usize {
        self.issued.load(Ordering::Relaxed)
    }
}
