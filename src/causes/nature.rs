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
    "unavailable in", "no longer", "precondition failed", "access refused", "found no queue", "found no exchange",
    "login failed", "permanently", "not retr", "non retr", "duplicate key", "duplicate entry",
    "violates",
];

/// They outweigh a status: AWS throttles with 400, and GitHub with 403.
const THROTTLED: &[&str] = &["rate limit", "ratelimit", "rate exceeded", "throttl", "throughput exceeded"];

#[rustfmt::skip]
const TRANSIENT: &[&str] = &[
    "timeout", "timed out", "time out", "timedout", "etimedout", "esockettimedout", "time limit", "deadline", "econn",
    "epipe", "eai again", "enotfound", "ehostunreach", "enetunreach", "enetdown", "eagain", "ebusy", "emfile",
    "enfile", "enomem", "enospc", "eaddrnotavail", "actively refused", "connection error", "connect error",
    "connect exception", "connection exception", "connection fail", "connection attempt", "connection pool",
    "connection slots", "other side closed", "bad connection", "could not connect",
    "cannot connect", "can t connect", "unable to connect", "failed to connect", "not connected", "disconnect",
    "broken pipe", "hang up", "socket exception", "socket error", "network", "fetch failed", "unreachable",
    "no route to host", "unknown host", "no such host", "name resolution", "name or service not known", "gaierror",
    "getaddrinfo", "unresolved address", "link failure", "gone away", "premature close", "prematurely",
    "incomplete read", "chunked encoding", "no http response", "failed to respond", "no response", "not respond",
    "received no bytes", "unavailable", "temporar", "try again", "try later", "retry later", "retry after",
    "retry in", "please retry", "transient", "busy", "overload", "too many connections",
    "too many clients", "too many requests", "too many open", "max number of clients", "slow down", "quota exceeded",
    "resource exhausted", "queue pool", "queue is full", "queue full", "full queue", "expired before a consumer",
    "rejected execution", "bulkhead", "circuit",
    "breaker", "call not permitted", "request not permitted", "backpressure", "maintenance", "shutting down",
    "starting up", "is loading", "in recovery", "not ready", "not yet", "still processing", "in progress",
    "bad gateway", "internal server error", "could not reach", "cannot reach", "unable to reach", "resolve host",
    "took too long", "is down", "offline", "outage", "will retry", "backing off", "unexpected eof",
    "since batch creation", "no space left", "out of memory", "oom ", "deadlock", "could not serialize access",
    "serialization failure", "lock wait", "acquire lock", "acquire the lock", "acquire a lock", "obtain lock",
    "lock not available", "lock is held", "lock held", "held by", "is locked", "locked by", "lock error",
    "missing lock", "optimistic", "stale object", "stale data", "version conflict", "write conflict",
    "concurrent update", "concurrently", "concurrency", "another transaction", "not enough replicas", "rebalanc",
    "clusterdown", "tryagain", "read only replica", "not primary", "no brokers", "stalled", "abort error",
    "was aborted", "cancelled error", "canceled exception", "context canceled", "interrupted", "greylist",
    "read only transaction", "from the pool", "concurrent modification", "already running", "yet ", "quorum",
    "no available", "deferred", "is starting", "restarting", "failover", "memory limit", "unable to lock",
    "exclusive access", "lease ", "goaway", "empty response", "empty reply", "in flight", "too many concurrent",
    "too many attempts", "at capacity", "over capacity", "insufficient capacity", "unhealthy", "degraded",
    "unresponsive", "preempted", "evicted", "heartbeat", "please wait", "retrying", "retry shortly",
    "max retries exceeded with url", "max retries per request", "not leader", "target closed", "stale state",
    "stale read", "version error", "contention", "conflict with recovery", "modified by another",
    "updated by another", "in use by another", "used by another", "another process", "another worker", "warming up",
    "catching up", "waiting for", "protocol banner", "exhausted the pool", "load shed", "please try", "no healthy",
    "can t reach", "couldn t reach", "couldn t connect", "currently unable", "at the moment", "right now", "for now",
    "still running", "still pending", "resets in", "resets at", "eof occurred", "cannot create transaction",
    "watch error", "empty body", "masterdown", "derzeit", "momentan", "zurzeit", "actuellement", "en este momento",
    "no momento", "being processed", "being updated", "being rebuilt", "being created", "crashed", "not answer",
    "never received", "memory error", "operation was cancel", "task was cancel", "혼잡", "대기 중", "처리중", "잠금",
    "混雑", "処理中", "서버 오류", "접속하지 못", "접속 실패", "접속할 수 없", "연결하지 못", "통신 오류", "네트워크",
    "처리 중입니다", "시간 초과", "시간초과", "시간이 초과", "타임아웃", "일시적", "잠시 후", "다시 시도",
    "연결 실패", "연결에 실패", "연결할 수 없", "연결이 끊", "연결이 거부", "응답이 없", "응답 없", "응답하지 않",
    "점검", "과부하", "요청이 너무 많", "요청 한도", "호출 한도", "지연", "교착", "zeitüberschreitung", "zeitlimit",
    "vorübergehend", "nicht erreichbar", "später erneut", "verbindung", "überlastet", "wartung", "antwortet nicht",
    "délai d", "indisponible", "réessayer", "tiempo de espera", "temporalmente", "más tarde", "tempo limite",
    "tempo esgotado", "indisponível", "tente novamente", "таймаут", "время ожидания", "временно", "недоступен",
    "タイムアウト", "一時的", "接続でき", "接続に失敗", "メンテナンス", "しばらく", "超时", "稍后", "繁忙",
    "连接失败", "暂时", "限流", "nicht verfügbar", "지금은", "진행 중", "불안정",
];

/// Parts of the infrastructure. One of them near a word of `BREAKDOWNS` is transient, in whatever wording.
#[rustfmt::skip]
const PARTS: &[&str] = &[
    "connection", "socket", "stream ", "channel", "handshake", "ssl", "tls", "peer", "remote", "transport", "tunnel",
    "packet", "communication", "response", "server", "host ", "node ", "broker", "cluster", "primary", "replica",
    "leader", "coordinator", "shard", "upstream", "backend", "gateway", "proxy", "database", "pool", "worker", "pod ",
    "container", "instance", "browser", "process ", "service ", "endpoint", "api ", "session ",
];

#[rustfmt::skip]
const BREAKDOWNS: &[&str] = &[
    "closed", "closing", "terminat", "lost", "reset", "refused", "aborted", "dropped", "ended", "broken", "eof",
    "end of file", "end of stream", "died", "dead ", "killed", "stopped", "gone", "went away", "down ", "not open",
    "not running", "not the leader", "lag ", "lags", "lagging", "behind", "out of order", "not complete",
    "incomplete", "truncated", "draining", "recovering", "saturated", "exhausted", "full ", "available", "i o error",
    "io error",
];
const NEAR_BYTES: usize = 32;

/// They suggest that a retry may succeed, but give way to any reason.
#[rustfmt::skip]
const HINTS: &[&str] = &[
    "server error", "service error", "internal error", "max retries", "retries exhausted", "retry exhausted",
    "retries exceeded", "giving up", "gave up", "io exception", "i o error", "error occurred while processing",
    "is running",
];

/// They say that something failed, and nothing of why.
#[rustfmt::skip]
const VAGUE: &[&str] = &[
    "failed", "failure", "could not", "unable to", "went wrong", "unknown error", "unexpected error",
    "internal error", "error occurred", "exited", "killed", "threw exception", "실패", "오류가 발생",
    "fehlgeschlagen", "失敗", "失败",
];

/// They say that a consumer gave a message up, and nothing of why.
const UNEXPLAINED: &[&str] = &["rejected by the consumer", "delivery limit"];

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
    let class = words(class);
    let message = words(&unquoted);
    let text = format!("{class}{}", &message[1..]);
    let says = |text: &str, phrases: &[&str]| places(text, phrases).next().is_some();
    let reasons = VAGUE.iter().fold(text.clone(), |text, phrase| text.replace(phrase, " "));
    match status(&unquoted) {
        None if says(&text, UNEXPLAINED) => Nature::Unknown,
        Some(408 | 421 | 423 | 425 | 429 | 450 | 452 | 500 | 502..=504 | 507..=529) => Nature::Transient,
        // In SMTP, where it is far more common than in HTTP.
        Some(451) if !text.contains(" legal ") => Nature::Transient,
        _ if says(&text, DECISIVE) => Nature::Persistent,
        _ if says(&text, THROTTLED) => Nature::Transient,
        Some(300..=402 | 404..=407 | 410..=422 | 535 | 550..=554) => Nature::Persistent,
        _ if says(&text, TRANSIENT) || has_breakdown(&message) || has_breakdown(&class) => Nature::Transient,
        Some(_) => Nature::Persistent,
        None if says(&reasons, PERSISTENT) => Nature::Persistent,
        None if text.split_whitespace().count() < if says(&text, VAGUE) { SPECIFIC_WORDS } else { 2 } => {
            Nature::Unknown
        }
        // Only a class's first words count: every error of MongoDB is a `MongoServerError`.
        None if says(&message, HINTS) || places(&class, HINTS).any(|at| at == 1) => Nature::Transient,
        // It names a particular fault, and nothing in it speaks of load, time or the network.
        None => Nature::Persistent,
    }
}

fn places(text: &str, phrases: &[&str]) -> impl Iterator<Item = usize> {
    let found = phrases.iter().flat_map(|phrase| text.match_indices(phrase));
    found.filter(|&(at, phrase)| !phrase.is_ascii() || text[..at].ends_with(' ')).map(|(at, _)| at)
}

fn has_breakdown(text: &str) -> bool {
    let parts: Vec<_> = places(text, PARTS).collect();
    places(text, BREAKDOWNS).any(|at| parts.iter().any(|part| part.abs_diff(at) <= NEAR_BYTES))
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
    let mut words = String::from(" ");
    let mut previous = ' ';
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
