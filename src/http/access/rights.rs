//! What a caller's grants add up to.

use crate::config::{Grant, Scope};
use crate::http::ApiError;
use crate::model::QueuePatterns;

/// The queues in which a caller may do each kind of thing. The scope `admin` counts towards all three.
pub struct Rights {
    pub read: QueuePatterns,
    pub produce: QueuePatterns,
    pub admin: QueuePatterns,
}

impl Rights {
    pub fn of<'a>(grants: impl IntoIterator<Item = Grant<'a>>) -> Self {
        let grants: Vec<Grant<'_>> = grants.into_iter().collect();
        let queues_for = |scope: Scope| {
            let allowing = grants.iter().filter(|grant| grant.scope == scope || grant.scope == Scope::Admin);
            allowing.map(|grant| grant.queues()).collect()
        };
        Self { read: queues_for(Scope::Read), produce: queues_for(Scope::Producer), admin: queues_for(Scope::Admin) }
    }

    /// One scope on every queue.
    pub fn everywhere(scope: Scope) -> Self {
        Self::of([Grant { scope, queue: None, source: None }])
    }

    /// Fails unless the caller is an admin of all of `queues`. `refusal` says what they cannot do.
    pub fn check_admin_of(&self, queues: &QueuePatterns, refusal: &str) -> Result<(), ApiError> {
        if self.admin.contains(queues) { Ok(()) } else { Err(self.refuse(refusal)) }
    }

    pub fn refuse(&self, refusal: &str) -> ApiError {
        ApiError::forbidden(format!("{refusal}. You may change only: {}", self.admin))
    }
}
