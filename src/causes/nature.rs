//! Whether an unchanged retry may succeed.

use crate::model::Nature;

/// Faults in the program or its data, whatever words their messages hold.
#[rustfmt::skip]
const PERSISTENT_CLASSES: [&str; 23] = [
    "ReferenceError", "SyntaxError", "RangeError", "KeyError", "IndexError", "AttributeError", "NameError",
    "ImportError", "ModuleNotFound", "NullPointer", "NullReference", "ClassCast", "NumberFormat", "NoMethod",
    "Validation", "ZodError", "Integrity", "ConstraintViolation", "Unrecognized", "MismatchedInput", "InvalidFormat",
    "Recursion", "CastError",
];

// Phrases are matched from the start of a word, in lower case, with class names and codes split into words.
// A trailing space ends the word too.

/// They outweigh a transient phrase: "certificate has expired" within "connection error".
#[rustfmt::skip]
const DECISIVE: &[&str] = &[
    "certificate", "pkix", "authentication failed", "access denied", "permission denied", "wrongpass", "noauth",
    "insufficient quota", "no such column", "must be", "is required", "invalid timeout", "not a function",
    "cannot read propert", "account is locked", "account locked", "period is locked", "not available in",
    "unavailable in", "no longer", "precondition failed", "access refused", "found no queue", "found no exchange", "login failed",
    "permanently", "do not retry", "not retr", "non retr",
];

/// They outweigh a status: AWS throttles with 400, and GitHub with 403.
const THROTTLED: &[&str] = &["rate limit", "ratelimit", "rate exceeded", "throttl", "throughput exceeded"];

#[rustfmt::skip]
const TRANSIENT: &[&str] = &[
    "timeout", "timed out", "time out", "timedout", "etimedout", "esockettimedout", "time limit", "deadline", "econn",
    "epipe", "eai again", "enotfound", "ehostunreach", "enetunreach", "enetdown", "eagain", "ebusy", "emfile",
    "enfile", "enomem", "enospc", "eaddrnotavail", "connection refused", "actively refused", "connection reset",
    "connection closed", "connection is closed", "connection was closed", "connection has been closed",
    "connection already closed", "connection lost", "lost connection", "connection terminated",
    "terminating connection", "connection aborted", "connection error", "connect error", "connect exception",
    "connection exception", "connection fail", "connection attempt", "connection is not available", "connection pool",
    "connection slots", "connection ended", "closed connection", "closed the connection", "closed channel",
    "channel closed", "other side closed", "remote end closed", "closed network", "bad connection",
    "could not connect", "cannot connect", "can t connect", "unable to connect", "failed to connect", "not connected",
    "disconnect", "reset by peer", "broken pipe", "hang up", "socket exception", "socket error", "socket closed",
    "network", "fetch failed", "unreachable", "no route to host", "unknown host", "no such host", "name resolution",
    "name or service not known", "gaierror", "getaddrinfo", "unresolved address", "link failure", "gone away",
    "premature close", "prematurely", "incomplete read", "chunked encoding", "no http response", "failed to respond",
    "no response", "not respond", "received no bytes", "unavailable", "temporar", "try again", "try later",
    "retry later", "retry after", "retry in", "please retry", "try restarting", "transient", "busy", "overload",
    "too many connections", "too many clients", "too many requests", "too many open", "max number of clients",
    "slow down", "quota exceeded", "resource exhausted", "pool exhausted", "pool is full", "queue pool",
    "queue is full", "queue full", "rejected execution", "bulkhead", "circuit", "breaker", "call not permitted",
    "request not permitted", "backpressure", "maintenance", "shutting down", "starting up", "is loading",
    "in recovery", "not ready", "not yet", "still processing", "in progress", "bad gateway", "internal server error",
    "max retries exceeded", "max retries per request", "could not reach", "cannot reach", "unable to reach",
    "resolve host", "took too long", "is down", "offline", "outage", "will retry", "backing off",
    "unexpected eof", "since batch creation", "no space left", "out of memory", "oom ", "deadlock",
    "could not serialize access", "serialization failure", "lock wait", "acquire lock", "acquire the lock",
    "acquire a lock", "obtain lock", "lock not available", "lock is held", "lock held", "held by", "is locked",
    "locked by", "lock error", "missing lock", "optimistic", "stale object", "stale data", "version conflict",
    "write conflict", "concurrent update", "concurrently", "concurrency", "another transaction", "not leader",
    "leader not", "not enough replicas", "rebalanc", "clusterdown", "tryagain", "read only replica", "not primary",
    "no brokers", "stalled", "abort error", "was aborted", "cancelled error", "canceled exception",
    "context canceled", "interrupted", "worker lost", "greylist",
    "read only transaction", "from the pool", "concurrent modification", "already running", "yet ", "quorum",
    "no healthy", "no available", "servers available", "deferred", "is starting", "restarting", "failover",
    "memory limit", "unable to lock", "exclusive access", "lease ", "stream closed", "stream reset", "refused stream",
    "goaway", "empty response", "empty reply", "in flight", "too many concurrent", "too many attempts", "at capacity", "over capacity", "insufficient capacity",
    "unhealthy", "degraded", "unresponsive", "being processed", "being updated", "preempted",
    "evicted", "heartbeat", "broken connection", "connection broken", "connection dropped",
    "connection was reset", "server closed", "server error", "service error", "please wait", "retrying", "retry shortly",
    "서버 오류", "접속하지 못", "접속 실패", "접속할 수 없", "연결하지 못", "통신 오류", "네트워크", "처리 중입니다", "시간 초과", "시간초과", "시간이 초과", "타임아웃",
    "일시적", "잠시 후", "다시 시도", "연결 실패", "연결에 실패", "연결할 수 없", "연결이 끊", "연결이 거부",
    "응답이 없", "응답 없", "응답하지 않", "점검", "과부하", "요청이 너무 많", "요청 한도", "호출 한도", "지연",
    "교착", "zeitüberschreitung", "zeitlimit", "vorübergehend", "nicht erreichbar", "später erneut", "verbindung",
    "überlastet", "wartung", "antwortet nicht", "délai d", "indisponible", "réessayer", "tiempo de espera",
    "temporalmente", "más tarde", "tempo limite", "tempo esgotado", "indisponível", "tente novamente", "таймаут",
    "время ожидания", "временно", "недоступен", "タイムアウト", "一時的", "接続でき", "接続に失敗", "メンテナンス",
    "しばらく", "超时", "稍后", "繁忙", "连接失败", "暂时", "限流",
];

/// They say that something failed, and nothing of why.
#[rustfmt::skip]
const VAGUE: &[&str] = &[
    "failed", "failure", "could not", "unable to", "went wrong", "unknown error", "unexpected error",
    "internal error", "error occurred", "exited", "killed", "threw exception", "실패", "오류가 발생",
    "fehlgeschlagen", "失敗", "失败",
];

/// A message this long names some particular fault, even if only as "failed".
const SPECIFIC_WORDS: usize = 9;
/// They say why.
#[rustfmt::skip]
const PERSISTENT: &[&str] = &[
    "invalid", "not found", "no ", "missing", "find", "locate", "rejected", "blocked", "corrupt", "not ", "unknown ",
    "unsupported", "unexpected ", "already", "expired", "revoked", "denied", "declined", "forbidden", "unauthorized",
    "malformed", "violat", "constraint", "duplicate", "mismatch", "exceed", "too l", "illegal", "parse", "pars",
    "convert", "deserializ", "serializ", "decod", "encod", "validat", "verif", "assert", "signature", "null", "empty",
    "type error", "value error", "없", "않", "거부", "만료", "잘못", "이미", "초과", "부족", "ungültig", "nicht",
    "kein",
];

/// What an exception's class says of itself.
pub fn declared(class: &str) -> Option<Nature> {
    // Nearly every class is ruled out by this one look.
    if !class
        .as_bytes()
        .windows(3)
        .any(|three| matches!(three, b"etr" | b"cov" | b"sie" | b"rma" | b"mpo" | b"Fat" | b"Req"))
    {
        return None;
    }
    let says = |words: &[&str]| words.iter().any(|word| class.contains(word));
    if says(&[
        "NonRetr",
        "NotRetr",
        "Nonretr",
        "Unretr",
        "UnRetr",
        "NoRetry",
        "DoNotRetry",
        "Unrecoverable",
        "NonRecoverable",
        "NonTransient",
        "Permanent",
        "Fatal",
        "DontRequeue",
    ]) {
        Some(Nature::Persistent)
    } else {
        says(&["Retryable", "Retriable", "Recoverable", "Transient", "Temporary"]).then_some(Nature::Transient)
    }
}

pub fn infer(class: &str, template: &str) -> Nature {
    if PERSISTENT_CLASSES.iter().any(|name| class.contains(name)) {
        return Nature::Persistent;
    }
    // Quoted names, such as a column called 'timeout', say nothing.
    let unquoted: String = template
        .split(" '")
        .enumerate()
        .map(|(at, part)| if at == 0 { part } else { part.split_once('\'').map_or(part, |(_, rest)| rest) })
        .collect();
    let text = words(&format!("{class} {unquoted}"));
    let says = |text: &str, phrases: &[&str]| {
        phrases
            .iter()
            .any(|phrase| text.match_indices(phrase).any(|(at, _)| !phrase.is_ascii() || text[..at].ends_with(' ')))
    };
    let reasons = VAGUE.iter().fold(text.clone(), |text, phrase| text.replace(phrase, " "));
    match status(&unquoted) {
        Some(408 | 421 | 423 | 425 | 429 | 450 | 452 | 500 | 502..=504 | 507..=529) => Nature::Transient,
        // In SMTP, where it is far more common than in HTTP.
        Some(451) if !text.contains(" legal ") => Nature::Transient,
        _ if says(&text, DECISIVE) => Nature::Persistent,
        _ if says(&text, THROTTLED) => Nature::Transient,
        Some(300..=402 | 404..=407 | 410..=422 | 535 | 550..=554) => Nature::Persistent,
        _ if says(&text, TRANSIENT) => Nature::Transient,
        Some(_) => Nature::Persistent,
        None if says(&reasons, PERSISTENT) => Nature::Persistent,
        None if text.split_whitespace().count() < if says(&text, VAGUE) { SPECIFIC_WORDS } else { 2 } => {
            Nature::Unknown
        }
        // It names a particular fault, and nothing in it speaks of load, time or the network.
        None => Nature::Persistent,
    }
}

/// The HTTP or SMTP status. A template keeps few numbers, so any of this size that is no port is one.
fn status(template: &str) -> Option<u16> {
    let is_port = |before: &str| {
        before.ends_with("…:") || before.ends_with("]:") || before.trim_end_matches([' ', '=', ':']).ends_with("ort")
    };
    template.match_indices(['3', '4', '5']).find_map(|(at, _)| {
        let (before, rest) = template.split_at(at);
        let is_whole = !before.ends_with(|last: char| last.is_ascii_alphanumeric() || last == '-')
            && !rest.get(3..)?.starts_with(|next: char| next.is_ascii_alphanumeric());
        rest.get(..3)?.parse().ok().filter(|_| is_whole && !is_port(before))
    })
}

/// " socket timeout exception read timed out " for "SocketTimeoutException: Read timed out."
fn words(text: &str) -> String {
    let (mut words, mut previous) = (String::from(" "), ' ');
    let mut letters = text.chars().peekable();
    while let Some(letter) = letters.next() {
        let is_hump = letter.is_uppercase()
            && (previous.is_lowercase()
                || previous.is_uppercase() && letters.peek().is_some_and(|next| next.is_lowercase()));
        if (is_hump || !letter.is_alphanumeric()) && !words.ends_with(' ') {
            words.push(' ');
        }
        words.extend(letter.to_lowercase().filter(|letter| letter.is_alphanumeric()));
        previous = letter;
    }
    words + " "
}
