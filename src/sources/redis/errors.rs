//! Turns Redis's errors into messages for the user.
//!
//! Redis quotes keys and arguments in some errors. Those can hold job ids, so they are left out.

use redis::{ErrorKind, RedisError};

use crate::sources::SourceError;

/// Describes an error. `doing` says what dlqd was doing, as in "looking for queues".
pub fn explain(error: &RedisError, doing: &str) -> SourceError {
    let denied = |why: &str| SourceError::Denied(format!("{doing}: {why}"));
    let unavailable = |why: &str| SourceError::Unavailable(format!("{doing}: {why}"));
    let detail = error.detail().unwrap_or_default();
    match error.code() {
        _ if error.kind() == ErrorKind::AuthenticationFailed => denied("Redis refused the user name or password"),
        Some("NOAUTH" | "WRONGPASS") => denied("Redis asks for a password"),
        Some("NOPERM") => match refused_command(error) {
            Some(command) => denied(&format!("the Redis user lacks the permission +{command}")),
            None => denied("the Redis user has no access to these keys"),
        },
        // Redis 6 reports this inside the error of the script that met it.
        Some(code) if code == "OOM" || detail.contains("OOM command not allowed") => {
            unavailable("Redis has reached maxmemory and refuses writes: free some memory, or raise maxmemory")
        }
        Some(code) => unavailable(&format!("{code} {}", detail.split(", with args").next().unwrap_or_default())),
        None if error.is_timeout() => unavailable("Redis did not answer in time"),
        None if error.kind() == ErrorKind::Parse => {
            unavailable("the answer is not in the Redis protocol. If this is a TLS port, start the URL with rediss")
        }
        None => unavailable(&error.to_string()),
    }
}

/// The command that a `NOPERM` error names. Returns `None` when a key was refused, and not a command.
pub fn refused_command(error: &RedisError) -> Option<&str> {
    let (_, rest) = error.detail()?.split_once("to run the '")?;
    rest.split('\'').next()
}
