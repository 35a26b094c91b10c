//! The browsers that are signed in to the page.
//!
//! A browser's cookie holds a random secret. The session's id is a hash of that secret and of the token or the
//! provider that was used to sign in. The ledger stores only the id, so it reveals neither, and changing a token or the
//! provider ends its sessions. Rights are looked up in the config at each request.

use std::sync::{Mutex, MutexGuard, PoisonError};

use axum::http::HeaderMap;
use axum::http::header::COOKIE;
use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokio::sync::OnceCell;

use super::{NamedToken, Person};
use crate::config::{HttpConfig, OidcConfig};
use crate::engine::EngineHandle;
use crate::http::ApiError;
use crate::intake::HashKey;
use crate::ledger::Record;
use crate::model::{Span, Time};

/// How long a session with a token lasts. It is longer than a turn on call, so that nobody has to find a token at night.
const TOKEN_SESSION_LENGTH: Span = Span::from_days(30);
/// Beyond this, a new session ends the oldest one of the same token or person. It bounds the memory that sessions take.
const MAX_SESSIONS_PER_HOLDER: usize = 1000;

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
    /// The name of the token or of the person.
    holder: String,
    /// The person's groups. A token has none.
    #[serde(default)]
    groups: Vec<String>,
    expires_at: Time,
}

/// What a browser signed in with.
pub enum Credential<'a> {
    Token(NamedToken<'a>),
    /// Someone for whom the provider has vouched.
    Person(Person, &'a OidcConfig),
}

impl Credential<'_> {
    pub fn session_length(&self) -> Span {
        match self {
            Self::Token(_) => TOKEN_SESSION_LENGTH,
            Self::Person(_, oidc) => oidc.session_length,
        }
    }

    fn session_id(&self, secret: &str) -> String {
        match self {
            Self::Token(token) => session_id(secret, token.token.token.expose()),
            Self::Person(_, oidc) => person_session_id(secret, oidc),
        }
    }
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
    pub async fn start(&self, credential: &Credential<'_>) -> Result<String, ApiError> {
        let mut random = [0; 32];
        getrandom::fill(&mut random).map_err(ApiError::internal)?;
        let secret = URL_SAFE_NO_PAD.encode(random);
        let now = Time::now();
        let (holder, groups) = match credential {
            Credential::Token(token) => (token.name.to_owned(), Vec::new()),
            Credential::Person(person, _) => (person.name.clone(), person.groups.clone()),
        };
        let expires_at = now + credential.session_length();
        let session = StoredSession { id: credential.session_id(&secret), holder, groups, expires_at };
        let ended = {
            let mut sessions = self.lock().await?;
            let ended = make_room(&mut sessions, &session.holder, now);
            sessions.insert(session.id.clone(), session.clone());
            ended
        };
        self.delete_from_ledger(ended).await?;
        self.engine.call(move |engine| engine.store_session(&session.id, &session)).await?;
        Ok(secret)
    }

    /// What a request's browser signed in with, if its session is still valid.
    pub async fn credential_of<'a>(
        &self,
        headers: &HeaderMap,
        config: &'a HttpConfig,
    ) -> Result<Option<Credential<'a>>, ApiError> {
        let Some(secret) = cookie(headers, &self.cookie_name) else { return Ok(None) };
        let sessions = self.lock().await?;
        let now = Time::now();
        let valid = |id: String| sessions.get(&id).filter(|session| session.expires_at > now);
        if let Some(oidc) = &config.oidc
            && let Some(session) = valid(person_session_id(secret, oidc))
        {
            let person = Person { name: session.holder.clone(), groups: session.groups.clone() };
            return Ok(Some(Credential::Person(person, oidc)));
        }
        Ok(NamedToken::all(config).map(Credential::Token).find(|token| valid(token.session_id(secret)).is_some()))
    }

    /// Ends the session of a request's browser, and returns what it was for. Copies of its cookie stop working too.
    pub async fn end<'a>(
        &self,
        headers: &HeaderMap,
        config: &'a HttpConfig,
    ) -> Result<Option<Credential<'a>>, ApiError> {
        let Some(secret) = cookie(headers, &self.cookie_name) else { return Ok(None) };
        let Some(credential) = self.credential_of(headers, config).await? else { return Ok(None) };
        let id = credential.session_id(secret);
        self.lock().await?.remove(&id);
        self.delete_from_ledger(vec![id]).await?;
        Ok(Some(credential))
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

/// The value of a request's cookie.
pub fn cookie<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    let lines = headers.get_all(COOKIE).iter().filter_map(|line| line.to_str().ok());
    let mut cookies = lines.flat_map(|line| line.split(';')).filter_map(|cookie| cookie.trim().split_once('='));
    cookies.find(|(found, _)| *found == name).map(|(_, value)| value)
}

/// The text has spaces, which no token has. So a person's session is never taken for a token's.
fn person_session_id(secret: &str, oidc: &OidcConfig) -> String {
    session_id(secret, &format!("oidc {} {}", oidc.issuer, oidc.client_id))
}

fn session_id(secret: &str, signed_in_with: &str) -> String {
    let hash = Sha256::new().chain_update(secret).chain_update("\n").chain_update(signed_in_with);
    URL_SAFE_NO_PAD.encode(hash.finalize())
}

/// Removes the expired sessions, and the oldest of a holder who is at the limit. Returns their ids.
fn make_room(sessions: &mut HashMap<String, StoredSession>, holder: &str, now: Time) -> Vec<String> {
    let mut removed: Vec<_> = sessions.extract_if(|_, session| session.expires_at <= now).map(|(id, _)| id).collect();
    let of_holder = || sessions.values().filter(|session| session.holder == holder);
    if of_holder().count() >= MAX_SESSIONS_PER_HOLDER
        && let Some(oldest) = of_holder().min_by_key(|session| session.expires_at)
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
        let session = |id: &str, holder: &str, expires_at| {
            (id.to_owned(), StoredSession { id: id.into(), holder: holder.into(), groups: Vec::new(), expires_at })
        };
        let mut sessions: HashMap<_, _> = (1..=MAX_SESSIONS_PER_HOLDER as i64)
            .map(|number| session(&format!("read-{number}"), "read", now + Span::from_mins(number)))
            .chain([session("expired", "admin", now), session("valid", "admin", now + Span::from_secs(1))])
            .collect();
        assert_eq!(make_room(&mut sessions, "admin", now), ["expired"]);
        assert_eq!(make_room(&mut sessions, "read", now), ["read-1"]);
        assert!(sessions.contains_key("valid"));
    }
}
