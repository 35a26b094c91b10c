//! Values that the word before them marks as secret or personal.

use std::ops::Range;

use super::echoes::{self, Echo};
use super::values::{self, Link};
use super::{Found, Kind, markup, placeholder_len};
use crate::causes::chars::{before, byte, looks_random, skip, skip_back, within};
use crate::causes::lexicon::{self, Roles};

#[derive(Clone, Copy)]
enum Cue {
    /// Anything can be a password, even a plain word.
    Password,
    /// In a sentence, it must look like a token.
    Token,
    /// Secret only when it is plainly assigned.
    Setting,
    /// Secret only in a URL's query.
    Parameter,
    Authorization,
    Cookie,
    Personal(Kind),
    /// Personal only when it is plainly assigned.
    Field(Kind),
    /// Personal when it is quoted and reads like a person's name or a street.
    Name,
    Echo(Echo),
}

/// A space stands for any separator or none, so `api key` is also `apiKey` and `X-API-KEY`. The first match wins.
#[rustfmt::skip]
const CUES: &[(Cue, &[&str])] = &[
    (Cue::Password, &[
        "password", "passwd", "pwd", "passphrase", "passcode", "passwort", "kennwort", "contraseña",
        "mot de passe", "senha", "비밀번호", "비밀번호는", "비밀번호가", "패스워드", "암호", "인증번호",
        "パスワード", "密码", "cvv", "cvc", "cvv2", "otp", "pin", "security code", "verification code",
        "identified by",
    ]),
    (Cue::Token, &[
        "token", "secret", "api key", "access key", "secret key", "private key", "signing key", "encryption key",
        "account key", "license key", "app key", "auth key", "service key", "subscription key", "master key",
        "credential", "credentials", "signature", "jwt", "bearer", "basic", "토큰", "인증키", "トークン",
    ]),
    (Cue::Setting, &[
        "pass", "pw", "auth", "sig", "hmac", "session", "session id", "jsessionid", "phpsessid", "sid",
        "password hash", "password confirmation", "secrets", "tokens", "passwords", "assertion", "code verifier",
    ]),
    (Cue::Authorization, &["authorization"]),
    (Cue::Cookie, &["cookie", "cookies"]),
    (Cue::Personal(Kind::NationalId), &[
        "ssn", "national id", "passport number", "passport no", "tax id", "nino", "license number",
        "주민등록번호", "주민번호", "여권번호",
    ]),
    (Cue::Personal(Kind::Data), &[
        "first name", "last name", "full name", "given name", "family name", "surname", "customer name",
        "holder name", "recipient name", "date of birth", "birth date", "birthday", "dob", "생년월일",
    ]),
    (Cue::Field(Kind::Email), &["email", "email address"]),
    (Cue::Field(Kind::Phone), &["phone", "phone number", "mobile", "tel", "msisdn"]),
    (Cue::Field(Kind::Card), &["card number", "card no", "pan"]),
    (Cue::Field(Kind::Account), &["iban", "account number", "bank account"]),
    (Cue::Field(Kind::NationalId), &["passport", "rrn"]),
    (Cue::Field(Kind::Data), &[
        "street", "street address", "billing address", "shipping address", "home address", "address line1",
        "address line2",
    ]),
    (Cue::Name, &["name", "address"]),
    (Cue::Echo(Echo::Row), &["failing row contains"]),
    (Cue::Echo(Echo::Parameters), &["parameters"]),
    (Cue::Echo(Echo::Source), &["source"]),
    (Cue::Echo(Echo::Input), &["input value"]),
    (Cue::Echo(Echo::Enclosed), &[
        "duplicate entry", "dup key", "duplicate key value is", "rejected value", "truncated value",
        "deserialize data",
    ]),
    (Cue::Echo(Echo::Payload), &["payload", "job data", "request body", "message body", "args", "kwargs"]),
    (Cue::Echo(Echo::AmqpBody), &["body"]),
    (Cue::Echo(Echo::SqlValues), &["values"]),
    (Cue::Echo(Echo::RecordValue), &["value"]),
    (Cue::Echo(Echo::JsonSnippet), &["is not valid json"]),
    (Cue::Parameter, &["key", "code"]),
];

const SLOTS: usize = 4096;

/// For each hash of a word's last three bytes, the rows of `CUES` to try. Most words have none.
static ROWS_BY_ENDING: [u32; SLOTS] = {
    let mut rows = [0; SLOTS];
    let mut row = 0;
    while row < CUES.len() {
        let mut index = 0;
        while index < CUES[row].1.len() {
            match *CUES[row].1[index].as_bytes() {
                // A two-letter last word may follow a separator, or nothing.
                [.., joined, b' ', b, c] => {
                    rows[slot(joined, b, c)] |= 1 << row;
                    rows[slot(b' ', b, c)] |= 1 << row;
                }
                [.., a, b, c] => rows[slot(a, b, c)] |= 1 << row,
                [b, c] => rows[slot(b' ', b, c)] |= 1 << row,
                _ => {}
            }
            index += 1;
        }
        row += 1;
    }
    rows
};

/// The rows that can apply when only a space and a word follow.
const ROWS_IN_SENTENCES: u32 = {
    let mut rows = 0;
    let mut row = 0;
    while row < CUES.len() {
        if matches!(CUES[row].0, Cue::Password | Cue::Token | Cue::Parameter | Cue::Echo(Echo::JsonSnippet)) {
            rows |= 1 << row;
        }
        row += 1;
    }
    rows
};

const fn slot(a: u8, b: u8, c: u8) -> usize {
    let a = if a < b'A' || a == b'_' { b' ' } else { a };
    ((u32::from_le_bytes([a, b, c, 0]) | 0x20_2020).wrapping_mul(0x9e37_79b1) >> 20) as usize
}

/// A word ends at `end`.
#[inline(always)]
pub fn find(text: &[u8], end: usize) -> Option<Found> {
    let &[.., b, c] = &text[..end] else { return None };
    let rows = ROWS_BY_ENDING[slot(byte(text, end.wrapping_sub(3)), b, c)];
    if rows == 0 || matches!(byte(text, end), b'.' | b'/' | b'_' | b'-') && c != b'N' {
        None
    } else {
        find_in_rows(text, end, rows)
    }
}

fn find_in_rows(text: &[u8], end: usize, mut rows: u32) -> Option<Found> {
    if byte(text, end) == b' ' && byte(text, end + 1).is_ascii_alphanumeric() {
        rows &= ROWS_IN_SENTENCES;
    }
    let ending = [text[end - 2] | 0x20, text[end - 1] | 0x20];
    let ends_alike = |key: &&&str| matches!(*key.as_bytes(), [.., b, c] if [b | 0x20, c | 0x20] == ending);
    let rows = std::iter::from_fn(|| {
        let row = CUES.get(rows.trailing_zeros() as usize)?;
        rows &= rows - 1;
        Some(row)
    });
    let mut matches = rows.filter_map(|(cue, keys)| {
        Some((*cue, keys.iter().filter(ends_alike).find_map(|key| key_start(text, end, key))?))
    });
    let (cue, start) = matches.next()?;
    let found = match cue {
        Cue::Echo(echo) => echoes::find(text, start..end, echo),
        _ => value_after(text, start..end, cue),
    }?;
    (placeholder_len(&text[found.range.start..]) != Some(found.range.len())).then_some(found)
}

fn key_start(text: &[u8], end: usize, key: &str) -> Option<usize> {
    let mut at = end;
    for wanted in key.bytes().rev() {
        match before(text, at) {
            b' ' | b'_' | b'-' | b'.' if wanted == b' ' => at -= 1,
            _ if wanted == b' ' => {}
            found if found.to_ascii_lowercase() == wanted => at -= 1,
            _ => return None,
        }
    }
    let previous = before(text, at);
    let starts_word = !previous.is_ascii_alphabetic() || previous.is_ascii_lowercase() && text[at].is_ascii_uppercase();
    (starts_word || matches!(key, "password" | "passwd" | "secret" | "token" | "api key")).then_some(at)
}

fn value_after(text: &[u8], key: Range<usize>, cue: Cue) -> Option<Found> {
    let kind_in_markup = match cue {
        Cue::Password | Cue::Token | Cue::Setting | Cue::Authorization | Cue::Cookie => Some(Kind::Secret),
        Cue::Personal(kind) | Cue::Field(kind) => Some(kind),
        Cue::Parameter | Cue::Name | Cue::Echo(_) => None,
    };
    if let Some(kind) = kind_in_markup
        && let Some(value) = markup::value(text, &key)
        && !is_absent(&text[value.clone()])
    {
        return kind.at(value);
    }
    let (mut link, mut start) = values::link(text, key.end)?;
    if link == Link::Space && matches!(cue, Cue::Password | Cue::Token) {
        (link, start) = past_fillers(text, start);
    }
    let is_short = || skip(within(text, start, 20), start, |byte| byte != b' ') < start + 20;
    if link == Link::Space
        && !matches!(cue, Cue::Password | Cue::Token)
        && (!matches!(cue, Cue::Parameter) || is_short())
    {
        return None;
    }
    // The value is judged by its beginning, so that one which is not taken costs little.
    let near = within(text, start, 96);
    let is_quoted = values::quoted(near, start).is_some();
    let head = &text[values::any(near, start)];
    let is_assigned = link == Link::Assignment || is_quoted && link != Link::Space;
    if head.is_empty() || is_absent(head) || (link != Link::Assignment || head.contains(&b' ')) && is_complaint(head) {
        return None;
    }
    let lead = &text[..key.start];
    let kind = match cue {
        Cue::Password if is_assigned || is_quoted || link == Link::Colon => Kind::Secret,
        // A job's id, such as `reset-password:17`.
        Cue::Password | Cue::Token if link == Link::TightColon && is_job_id(lead, head) => return None,
        Cue::Password if link == Link::TightColon && !is_words(head) => Kind::Secret,
        Cue::Password if is_password_like(head) || lead.ends_with(b"with ") && !is_words(head) => Kind::Secret,
        // A parser's token is a piece of syntax.
        Cue::Token if head.len() < 16 && (lead.ends_with(b"nexpected ") || lead.ends_with(b"nrecognized ")) => {
            return None;
        }
        Cue::Token if is_assigned || is_token_like(head) => Kind::Secret,
        Cue::Token if text[key.clone()] == *b"Bearer" && head.len() >= 4 && !is_words(head) => Kind::Secret,
        Cue::Parameter if link == Link::Assignment && matches!(lead, [.., b'?' | b'&']) && head.len() >= 8 => {
            Kind::Secret
        }
        Cue::Parameter if text[key.clone()].eq_ignore_ascii_case(b"key") && is_random_key(head) => Kind::Secret,
        Cue::Authorization => return credentials(text, start, is_assigned),
        Cue::Cookie if !is_quoted && head.contains(&b'=') => return Kind::Secret.at(values::until(text, start, b"")),
        Cue::Setting | Cue::Cookie if is_assigned => Kind::Secret,
        Cue::Personal(kind) if is_assigned || link == Link::Colon && !is_words(head) => kind,
        Cue::Field(kind) if is_assigned => kind,
        Cue::Name if is_quoted && is_whole_key(lead) && head.iter().any(|&byte| byte == b' ' || byte >= 0x80) => {
            Kind::Data
        }
        _ => return None,
    };
    let is_bare = !is_quoted && !b"{[(".contains(&byte(text, start));
    kind.at(match kind {
        // A connection string's values may hold spaces.
        Kind::Secret if is_bare && before(text, key.start) == b';' && link == Link::Assignment => {
            values::until(text, start, b";")
        }
        Kind::Secret if is_bare && link == Link::Colon && matches!(cue, Cue::Password) => {
            start..phrase_end(text, start)
        }
        Kind::Secret
            if is_bare && link == Link::Assignment && matches!(cue, Cue::Password) && allows_spaces(text, &key) =>
        {
            start..phrase_end(text, start)
        }
        Kind::Secret | Kind::Email => values::any(text, start),
        _ if is_bare => start..words_end(text, start),
        _ => values::any(text, start),
    })
}

/// A space ends the value of a URL's parameter, a shell's variable and a command's option.
fn allows_spaces(text: &[u8], key: &Range<usize>) -> bool {
    let name_start = skip_back(text, key.start, 48, |byte| byte.is_ascii_alphanumeric() || b"_.".contains(&byte));
    !b"?&-".contains(&before(text, name_start)) && text[key.clone()].iter().any(|byte| !byte.is_ascii_uppercase())
}

/// Returns the end of a passphrase: the next key, punctuation, or the place where the error's own sentence goes on.
fn phrase_end(text: &[u8], start: usize) -> usize {
    let mut end = values::bare(text, start).end;
    let mut at = end;
    while byte(text, at) == b' ' && byte(text, at + 1).is_ascii_alphanumeric() {
        let next = values::bare(text, at + 1);
        let word = &text[next.clone()];
        let is_fault = lexicon::listed(word).has(Roles::FAULT);
        let is_key = byte(text, next.end) == b':' || word.contains(&b'=');
        // After a word such as "and" or "for", only an unusual word shows that the passphrase goes on.
        if is_fault || is_key || at > end && is_words(word) && !is_complaint(word) {
            break;
        }
        at = next.end;
        if !is_complaint(word) {
            end = at;
        }
    }
    end
}

/// A name or a number goes on while its words start with a capital or a digit.
fn words_end(text: &[u8], start: usize) -> usize {
    let mut end = values::bare(text, start).end;
    while matches!(text[end..], [b' ' | b'-', b'A'..=b'Z' | b'0'..=b'9', ..] | [b')', b' ', b'0'..=b'9', ..]) {
        end = values::bare(text, end + 1 + usize::from(text[end] == b')')).end;
    }
    end
}

/// Steps over the middle of "password is x" and "API key provided: x".
fn past_fillers(text: &[u8], mut start: usize) -> (Link, usize) {
    let mut link = Link::Space;
    for _ in 0..2 {
        let end = skip(within(text, start, 12), start, |byte| byte.is_ascii_lowercase());
        let is_filler = matches!(
            &text[start..end],
            b"is"
                | b"was"
                | b"provided"
                | b"given"
                | b"used"
                | b"value"
                | b"header"
                | b"expired"
                | b"invalid"
                | b"revoked"
                | b"rejected"
        );
        let Some(next) = values::link(text, end).filter(|_| is_filler) else { break };
        link = if next.0 == Link::Assignment { next.0 } else { Link::Space };
        start = next.1;
    }
    (link, start)
}

/// The value of an `Authorization` header. Its scheme stays readable.
fn credentials(text: &[u8], start: usize, is_assigned: bool) -> Option<Found> {
    let near = within(text, start, 96);
    let start = start + usize::from(byte(text, start) == b'[');
    let inside = values::quoted(near, start).map_or(start, |inside| inside.start);
    let scheme_end = skip(near, inside, |byte| byte.is_ascii_alphanumeric() || byte == b'-');
    match text[inside..scheme_end].to_ascii_lowercase().as_slice() {
        _ if byte(text, scheme_end) != b' ' => {}
        b"digest" | b"oauth" | b"aws4-hmac-sha256" | b"signature" | b"hawk" => {
            return Kind::Secret.at(values::until(text, scheme_end + 1, b""));
        }
        b"bearer" | b"basic" | b"token" | b"apikey" | b"api-key" | b"key" | b"bot" | b"negotiate" | b"ntlm"
        | b"kakaoak" => return Kind::Secret.at(values::any(text, scheme_end + 1)),
        _ => {
            let second = values::bare(near, scheme_end + 1);
            if inside == start && is_token_like(&text[second]) {
                return Kind::Secret.at(start..values::bare(text, scheme_end + 1).end);
            }
        }
    }
    if is_assigned || is_token_like(&text[values::any(near, start)]) {
        Kind::Secret.at(values::any(text, start))
    } else {
        None
    }
}

fn is_job_id(lead: &[u8], value: &[u8]) -> bool {
    let verbs = ["reset", "send", "change", "expire", "rotate", "refresh", "forgot"];
    let lead = lead.strip_suffix(b"-").or(lead.strip_suffix(b"_")).unwrap_or(lead);
    value.iter().all(u8::is_ascii_digit) && verbs.iter().any(|verb| lead.ends_with(verb.as_bytes()))
}

/// The key is `name`, and not `file_name` or "bean name".
fn is_whole_key(lead: &[u8]) -> bool {
    matches!(lead.trim_ascii_end(), [] | [.., b'"' | b'\'' | b'{' | b'(' | b',' | b'&' | b'?'])
}

/// In a sentence, where the next word is more often "reset" or "policy".
pub fn is_password_like(value: &[u8]) -> bool {
    let is_word = |rest: &[u8]| rest.iter().all(|&byte| byte.is_ascii_lowercase() || byte >= 0x80);
    value.len() >= 3
        && !is_words(value)
        && (!is_word(&value[1..]) || !value[0].is_ascii_alphabetic() && value[0] < 0x80)
}

fn is_absent(value: &[u8]) -> bool {
    matches!(value, b"null" | b"undefined" | b"None" | b"nil" | b"true" | b"false" | b"YES" | b"NO" | b"?" | b"%s")
}

fn words(value: &[u8]) -> impl Iterator<Item = Roles> {
    value.split(|byte| b" _-.:,'\"".contains(byte)).filter(|word| !word.is_empty()).map(lexicon::roles)
}

fn is_words(value: &[u8]) -> bool {
    words(value).all(|roles| roles.has(Roles::KNOWN))
}

/// Such as "is required" in `"password": "is required"`.
fn is_complaint(value: &[u8]) -> bool {
    is_words(value) && words(value).any(|roles| roles.has(Roles::GRAMMAR | Roles::FAULT))
}

fn is_token_like(value: &[u8]) -> bool {
    let has = |wanted: fn(&u8) -> bool| value.iter().any(wanted);
    let is_place = value.starts_with(b"/") || value.windows(3).any(|three| three == b"://") || value.contains(&b'(');
    let is_unpronounceable = || {
        value
            .split(|byte| b"_-.".contains(byte))
            .any(|part| looks_random(part) || part.len() >= 16 && !part.iter().any(u8::is_ascii_uppercase))
    };
    let min_len = if has(u8::is_ascii_alphabetic) { 6 } else { 12 };
    value.len() >= min_len
        && value.is_ascii()
        && !value.contains(&b' ')
        && !is_place
        && !is_words(value)
        && (has(u8::is_ascii_digit) || value.ends_with(b"=") || is_unpronounceable())
}

/// After the bare word "key", which far more often names a row or a file.
fn is_random_key(value: &[u8]) -> bool {
    let last = &value[skip_back(value, value.len(), 96, |byte| byte.is_ascii_alphanumeric())..];
    value.len() >= 20
        && last.len() >= 16
        && last.iter().any(u8::is_ascii_lowercase)
        && last.iter().any(u8::is_ascii_uppercase)
        && looks_random(last)
}
