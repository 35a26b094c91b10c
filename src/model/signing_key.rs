//! Signatures of the Standard Webhooks specification. dlqd signs its own webhooks so, and checks those of GitLab.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::Secret;

/// The key that the sender and the receiver of a webhook share.
pub struct SigningKey(Hmac<Sha256>);

impl SigningKey {
    /// Returns `None` unless the secret is `whsec_` followed by a key in base64.
    pub fn parse(secret: &Secret) -> Option<Self> {
        let encoded = secret.expose().strip_prefix("whsec_")?;
        let key = STANDARD.decode(encoded).ok().filter(|key| !key.is_empty())?;
        Hmac::new_from_slice(&key).ok().map(Self)
    }

    /// The `webhook-signature` of a call that has this `webhook-id`, `webhook-timestamp` and body.
    pub fn sign(&self, id: &str, timestamp: i64, body: &[u8]) -> String {
        let mut mac = self.0.clone();
        mac.update(format!("{id}.{timestamp}.").as_bytes());
        mac.update(body);
        format!("v1,{}", STANDARD.encode(mac.finalize().into_bytes()))
    }
}
