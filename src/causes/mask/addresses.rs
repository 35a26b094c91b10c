//! Finds email addresses, and the credentials in URLs, links and connection strings. The scanner in `mod.rs` calls
//! this file at each `@`, at each `://`, and at a word with digits after a slash.

use super::{LOOK_BACK, MaskKind, MaskedSpan, PHRASES};
use crate::causes::chars::{before, byte, class, skip, skip_back, within};

/// The least length of the token in a link. A shorter part of a path is more likely to be an id.
const MIN_LINK_TOKEN: usize = 20;
/// How far to look for the `@` after a URL's password. Cloud databases use signed tokens of over 1 KiB.
const MAX_USERINFO: usize = 2048;

/// Returns the email address or the password that belongs to the `@` at `at`.
pub fn around_at_sign(text: &[u8], at: usize) -> Option<MaskedSpan> {
    let email = email(text, at);
    match (dsn_password(text, at), email) {
        (Some(start), Some(email)) if start < email.range.start => MaskKind::Secret.at(start..email.range.end),
        (Some(start), None) => MaskKind::Secret.at(start..at),
        (_, email) => email,
    }
}

fn email(text: &[u8], at: usize) -> Option<MaskedSpan> {
    let start = local_part(text, at);
    let is_host = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
    let near = within(text, at, LOOK_BACK);
    let ascii_end = skip(near, at + 1, is_host);
    let host = &text[at + 1..ascii_end];
    let first_label = skip(host, 0, |byte| byte.is_ascii_digit());
    // As in `package@1.2.3`.
    let is_version = first_label > 0 && byte(host, first_label) == b'.' && byte(host, first_label + 1).is_ascii_digit();
    if start == at || is_version {
        return None;
    }
    let wide_end = skip(near, at + 1, |byte| is_host(byte) || byte >= 0x80);
    // A domain ends with its last part that has two letters or more.
    let domain_end = |end: usize, is_letter: fn(u8) -> bool| {
        let tops = (at + 2..end).rev().filter(|&dot| text[dot] == b'.');
        tops.map(|dot| (dot, skip(near, dot + 1, is_letter))).find(|(dot, end)| end - dot > 2).map(|(_, end)| end)
    };
    let end = domain_end(ascii_end, |byte| byte.is_ascii_alphabetic())
        .or_else(|| domain_end(wide_end, |byte| byte.is_ascii_alphabetic() || byte >= 0x80));
    // An address that was mistyped, or cut short by whoever wrote the error, is still someone's.
    let is_broken = || {
        let local = &text[start..at];
        let is_name = host.iter().any(|byte| (b'g'..=b'z').contains(byte)) && !local.iter().any(u8::is_ascii_uppercase);
        let is_quoted = b"'\"".contains(&before(text, start)) && before(text, start) == byte(text, ascii_end);
        let is_cut = host.ends_with(b"...") || text[ascii_end..].starts_with("…".as_bytes());
        is_cut
            || is_name && (is_quoted || host.contains(&b'.') || local.contains(&b'.') && byte(text, ascii_end) != b'/')
    };
    MaskKind::Email.at(start..end.or_else(|| is_broken().then_some(ascii_end))?)
}

/// Returns the start of the part of an email address before the `@`.
fn local_part(text: &[u8], at: usize) -> usize {
    if before(text, at) == b'"' {
        let inside = skip_back(text, at - 1, 64, |byte| !b"\"\n".contains(&byte));
        return if before(text, inside) == b'"' { inside - 1 } else { at };
    }
    let mut start = at;
    let mut has_latin = false;
    while start > at.saturating_sub(LOOK_BACK) {
        let last = text[start - 1];
        let width = if last < 0x80 { 1 } else { start + 1 - skip_back(text, start, 3, |byte| byte & 0xc0 == 0x80) };
        let belongs = match last {
            b'.' | b'_' | b'+' | b'-' | b'%' | b'*' => true,
            b'\'' => before(text, start - 1).is_ascii_alphabetic() && start < at,
            // Chinese and Japanese put no space between a sentence and an address.
            0x80.. => width == 2 || !has_latin,
            _ => class(last) != 0,
        };
        if !belongs {
            break;
        }
        has_latin |= last.is_ascii_alphabetic();
        start = start.saturating_sub(width);
    }
    start
}

/// Returns the start of the password in `user:password@tcp(host)` or `user:password@host:5432`.
fn dsn_password(text: &[u8], at: usize) -> Option<usize> {
    let host_end = skip(within(text, at, LOOK_BACK), at + 1, |byte| class(byte) != 0 || b".-".contains(&byte));
    let has_port = byte(text, host_end) == b':'
        && (4..=5)
            .contains(&(skip(within(text, host_end, 8), host_end + 1, |byte| byte.is_ascii_digit()) - host_end - 1));
    let is_oracle = text[at..].starts_with(b"@//");
    if !(has_port || is_oracle || text[at..].starts_with(b"@tcp(") || text[at..].starts_with(b"@unix(")) {
        return None;
    }
    let start = skip_back(text, at, LOOK_BACK, |byte| !ends_url(byte));
    let login = &text[start..at];
    // Oracle puts a slash between the user and the password.
    let uses_slash = is_oracle || login.starts_with(b"jdbc:");
    let slash = if uses_slash { login.iter().position(|&byte| byte == b'/') } else { None };
    let colon = || login.iter().position(|&byte| byte == b':').filter(|&colon| !login[colon..].starts_with(b"://"));
    Some(start + slash.or_else(colon)? + 1)
}

/// Returns the credentials in a URL, or the secret path of a webhook. `start` is just after `://`.
pub fn in_url(text: &[u8], start: usize) -> Option<MaskedSpan> {
    if let Some(path) = PHRASES.secret_urls.iter().find(|path| text[start..].starts_with(path.as_bytes())) {
        return MaskKind::Secret.at(start + path.len()..skip(text, start, |byte| !ends_url(byte)));
    }
    let near = within(text, start, MAX_USERINFO);
    let authority_end = skip(near, start, |byte| !ends_url(byte) && !b"/?#".contains(&byte));
    let authority = &text[start..authority_end];
    // A password may hold an unescaped slash or quote, and then the authority seems to have a port that is no number.
    let after_colon = authority.iter().position(|&byte| byte == b':').map(|colon| &authority[colon + 1..]);
    let is_port = |text: &[u8]| !text.is_empty() && text.iter().all(|byte| b"0123456789,.;)".contains(byte));
    let has_password = after_colon.is_some_and(|rest| !is_port(rest)) && !authority.starts_with(b"[");
    if !has_password {
        return MaskKind::Secret.at(start..start + authority.iter().rposition(|&byte| byte == b'@')?);
    }
    // The password ends at the last `@` of the URL.
    let mut end = None;
    for at in start..near.len() {
        let is_query = text[at] == b'?'
            && end.is_some()
            && byte(text, skip(near, at + 1, |byte| class(byte) != 0 || byte == b'_')) == b'=';
        if text[at].is_ascii_whitespace()
            || is_query
            || text[at..].starts_with(b"://")
            || end.is_some() && text[at] == b'"'
        {
            break;
        }
        if text[at] == b'@' {
            end = Some(at);
        }
    }
    MaskKind::Secret.at(start..end?)
}

/// Returns the token in a link such as `/reset-password/3f2a…`. `start` is just after a slash.
pub fn link_token(text: &[u8], start: usize) -> Option<MaskedSpan> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_+=%~".contains(&byte);
    let end = skip(text, start, is_plain);
    let is_file = byte(text, end) == b'.' && byte(text, end + 1).is_ascii_alphabetic();
    if end - start < MIN_LINK_TOKEN || is_file || byte(text, end) == b'@' {
        return None;
    }
    // This test is the slow one, so it comes last. Every path in a stack trace gets here.
    let step = &text[skip_back(text, start - 1, 32, is_plain)..start - 1];
    let is_in_step = |word: &String| step.windows(word.len()).any(|it| it.eq_ignore_ascii_case(word.as_bytes()));
    if PHRASES.link_words.iter().any(is_in_step) { MaskKind::Secret.at(start..end) } else { None }
}

fn ends_url(byte: u8) -> bool {
    byte.is_ascii_whitespace() || b"\"'`<>".contains(&byte)
}
