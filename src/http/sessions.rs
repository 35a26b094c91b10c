//! The browsers that are signed in to the page.
//!
//! A browser's cookie holds a random secret. The session's id is a hash of that secret and of the token that was
//! used to sign in. The ledger stores only the id, so it reveals neither, and changing a token ends its sessions.

use std::sync::{Mutex, MutexGuard, PoisonError};

use axum::http::HeaderMap;
use axum::http::header::COOKIE;
use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokio::sync::OnceCell;

use super::ApiError;
use super::access::NamedToken;
use crate::config::HttpConfig;
use crate::engine::EngineHandle;
use crate::intake::HashKey;
use crate::ledger::Record;
use crate::model::{Span, Time};

/// How long a session lasts. It is longer than a turn on call, so that nobody has to find a token at night.
pub const SESSION_LENGTH: Span = Span::from_days(30);
/// Beyond this, a new session ends the oldest one of the same token. It bounds the memory that sessions take.
const MAX_SESSIONS_PER_TOKEN: usize = 1000;

/// Every session. They are kept in memory, so that signing in and out works while the ledger cannot be written.
pub struct Sessions {
    engine: EngineHandle,
    cookie_name: String,
    /// Loaded from the ledger at first use.
    by_id: OnceCell<Mutex<HashMap<String, StoredSession>>>,
}

#[derive(Clone, Serialize, Deserialize)]
struct StoredSession {
    id: String,
    token_name: String,
    expires_at: Time,
}

impl Sessions {
    pub fn new(engine: EngineHandle, key: HashKey) -> Self {
        // A browser shares cookies between the ports of a host, so each daemon needs a name of its own.
        let cookie_name = format!("dlqd_session_{:08x}", key.identity("cookie name").0 as u32);
        Self { engine, cookie_name, by_id: OnceCell::new() }
    }

    pub fn cookie_name(&self) -> &str {
        &self.cookie_name
    }

    /// Starts a session, and returns the secret for its cookie.
    pub async fn start(&self, token: NamedToken<'_>) -> Result<String, ApiError> {
        let mut random = [0; 32];
        getrandom::fill(&mut random).map_err(ApiError::internal)?;
        let secret = URL_SAFE_NO_PAD.encode(random);
        let now = Time::now();
        let session = StoredSession {
            id: session_id(&secret, token),
            token_name: token.name.into(),
            expires_at: now + SESSION_LENGTH,
        };
        let ended = {
            let mut sessions = self.lock().await?;
            let ended = make_room(&mut sessions, token.name, now);
            sessions.insert(session.id.clone(), session.clone());
            ended
        };
        self.delete_from_ledger(ended).await?;
        self.engine.call(move |engine| engine.store_session(&session.id, &session)).await?;
        Ok(secret)
    }

    /// The token with which a request's browser signed in, if its session is still valid.
    pub async fn token_of<'a>(
        &self,
        headers: &HeaderMap,
        config: &'a HttpConfig,
    ) -> Result<Option<NamedToken<'a>>, ApiError> {
        let Some(secret) = self.secret_in(headers) else { return Ok(None) };
        let sessions = self.lock().await?;
        let now = Time::now();
        let is_valid = |id: String| sessions.get(&id).is_some_and(|session| session.expires_at > now);
        Ok(NamedToken::all(config).find(|token| is_valid(session_id(secret, *token))))
    }

    /// Ends the session of a request's browser, if it has one. Copies of its cookie stop working too.
    pub async fn end(&self, headers: &HeaderMap, config: &HttpConfig) -> Result<(), ApiError> {
        let Some(secret) = self.secret_in(headers) else { return Ok(()) };
        let Some(token) = self.token_of(headers, config).await? else { return Ok(()) };
        let id = session_id(secret, token);
        self.lock().await?.remove(&id);
        self.delete_from_ledger(vec![id]).await
    }

    fn secret_in<'a>(&self, headers: &'a HeaderMap) -> Option<&'a str> {
        let lines = headers.get_all(COOKIE).iter().filter_map(|line| line.to_str().ok());
        let mut cookies = lines.flat_map(|line| line.split(';')).filter_map(|cookie| cookie.trim().split_once('='));
        cookies.find(|(name, _)| *name == self.cookie_name).map(|(_, secret)| secret)
    }

    async fn lock(&self) -> Result<MutexGuard<'_, HashMap<String, StoredSession>>, ApiError> {
        let sessions = self.by_id.get_or_try_init(|| self.load()).await?;
        Ok(sessions.lock().unwrap_or_else(PoisonError::into_inner))
    }

    async fn load(&self) -> Result<Mutex<HashMap<String, StoredSession>>, ApiError> {
        let stored: Vec<StoredSession> = self.engine.read(|ledger| ledger.records(Record::Session)).await?;
        Ok(Mutex::new(stored.into_iter().map(|session| (session.id.clone(), session)).collect()))
    }

    async fn delete_from_ledger(&self, ids: Vec<String>) -> Result<(), ApiError> {
        let deleted = self.engine.call(move |engine| {
            for id in &ids {
                engine.delete_session(id);
            }
        });
        Ok(deleted.await?)
    }
}

fn session_id(secret: &str, token: NamedToken<'_>) -> String {
    let hash = Sha256::new().chain_update(secret).chain_update("\n").chain_update(token.token.token.expose());
    URL_SAFE_NO_PAD.encode(hash.finalize())
}

/// Removes the expired sessions, and a token's oldest session if the token is at its limit. Returns their ids.
fn make_room(sessions: &mut HashMap<String, StoredSession>, token_name: &str, now: Time) -> Vec<String> {
    let mut removed: Vec<_> = sessions.extract_if(|_, session| session.expires_at <= now).map(|(id, _)| id).collect();
    let of_token = || sessions.values().filter(|session| session.token_name == token_name);
    if of_token().count() >= MAX_SESSIONS_PER_TOKEN
        && let Some(oldest) = of_token().min_by_key(|session| session.expires_at)
    {
        let id = oldest.id.clone();
        sessions.remove(&id);
        removed.push(id);
    }
    removed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expired_sessions_and_a_full_tokens_oldest_make_room() {
        let now = Time::now();
        let session = |id: &str, token_name: &str, expires_at| {
            (id.to_owned(), StoredSession { id: id.into(), token_name: token_name.into(), expires_at })
        };
        let mut sessions: HashMap<_, _> = (1..=MAX_SESSIONS_PER_TOKEN as i64)
            .map(|number| session(&format!("read-{number}"), "read", now + Span::from_mins(number)))
            .chain([session("expired", "admin", now), session("valid", "admin", now + Span::from_secs(1))])
            .collect();
        assert_eq!(make_room(&mut sessions, "admin", now), ["expired"]);
        assert_eq!(make_room(&mut sessions, "read", now), ["read-1"]);
        assert!(sessions.contains_key("valid"));
    }
}
