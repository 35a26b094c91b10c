//! Judges words with digits or inner punctuation: ids, codes, names in the program, paths and addresses.

use super::token::{Shape, Token};
use super::words::is_port;
use super::{GAP, Link, Writer};
use crate::causes::chars::looks_random;
use crate::causes::lexicon::{self, Roles};

/// The vendors' prefixes of error codes such as `ORA-00001`.
const CODE_PREFIXES: [&str; 16] = [
    "ORA-", "PLS-", "TNS-", "SQL", "HHH", "HV", "ARJUNA", "SRMSG", "AADSTS", "IDX", "NJS-", "DPY-", "ERR-", "ERR_",
    "ERR", "HTTP",
];

impl Writer<'_> {
    pub(super) fn compound(&mut self, token: Token) {
        let word = self.text(token);
        let has = |wanted: u8| word.as_bytes().contains(&wanted);
        let has_digit = word.bytes().any(|byte| byte.is_ascii_digit());
        if token.roles.has(Roles::KNOWN) || has_digit && self.is_error_code(word) {
            return self.keep(token);
        }
        if word.starts_with("HTTP/") {
            return self.put("HTTP", Roles::CODE, 1);
        }
        if has(b'/')
            || has(b'\\')
            || has(b':') && !word.contains("::")
            || word.starts_with("::")
            || self.is_host_or_file(word)
        {
            return self.address(token);
        }
        if self.previous() == "constant"
            && let Some((class, _)) = word.rsplit_once('.')
        {
            return self.put(&format!("{class}.{GAP}"), Roles::default(), 1);
        }
        let is_all_known = || parts(word).all(|part| lexicon::roles(part.as_bytes()).has(Roles::KNOWN));
        let is_value = if self.wants_name() && !(has_digit && has(b'-')) {
            false
        } else if has_digit {
            // Only a path into the payload, such as `lines.0.price`, is more than an id.
            !(has(b'.')
                && word.starts_with(char::is_alphabetic)
                && word.ends_with(char::is_alphabetic)
                && !has(b'-')
                && !has(b'@'))
        } else if self.is_value_slot(token) && !has_fault(word) || has(b'@') {
            true
        } else if has(b'-') {
            let is_slug = self.is_instance_slot()
                && !has_fault(word)
                && !self.roles_ahead(1).without(Roles::GRAMMAR).has(Roles::NAMING | Roles::ENTITY);
            is_slug && !self.wants_code()
                || !is_all_known() && !self.wants_code() && self.shape_ahead(1) != Some(Shape::Mark(b':'))
        } else {
            let is_lower = !word.contains(char::is_uppercase);
            is_lower
                && !self.wants_code()
                && !is_all_known()
                && (self.is_instance_slot()
                    || has(b'.')
                        && !parts(word).any(|part| lexicon::roles(part.as_bytes()).has(Roles::KNOWN))
                        && !self.text[token.end..].starts_with(" is not "))
                || self.lead.rejected > 1 && self.lead.is(Roles::ENTITY) && !self.wants_name() && !has_fault(word)
        };
        match if is_value { None } else { self.name(word) } {
            Some(name) => self.put_name(&name, token.roles),
            None => self.gap(1),
        }
    }

    pub(super) fn is_error_code(&self, word: &str) -> bool {
        let is_plain = word.len() <= 12
            && word.bytes().all(|byte| byte.is_ascii_uppercase() || byte.is_ascii_digit() || b"-_".contains(&byte));
        let prefix = word.trim_end_matches(|last: char| last.is_ascii_digit());
        let is_smtp_detail = word.len() <= 7
            && word.starts_with(['4', '5'])
            && word.matches('.').count() == 2
            && self.previous().len() == 3
            && !self.follows_gap();
        let is_labelled = self.wants_code() && !self.previous().ends_with("xpected")
            || self.lead.link == Link::Space && self.previous().eq_ignore_ascii_case("error");
        let opens = self.out.len() <= self.base + 1
            && word.len() <= 6
            && (word.starts_with(['E', 'P']) || self.shape_ahead(1) == Some(Shape::Mark(b':')));
        is_smtp_detail
            || is_plain && (is_labelled || opens || CODE_PREFIXES.contains(&prefix))
            || is_labelled && word.starts_with("0x") && word.len() == 10
    }

    fn is_host_or_file(&self, word: &str) -> bool {
        let Some((_, last)) = word.rsplit_once('.') else { return false };
        let roles = lexicon::listed(last.as_bytes());
        let is_expression = self.text[self.tokens[self.at].end..].starts_with(" is not a")
            || self.wants_name() && roles.has(Roles::KNOWN);
        roles.has(Roles::SUFFIX | Roles::SOURCE) && !is_expression && !last.starts_with(char::is_uppercase)
            || roles.has(Roles::SUFFIX) && !roles.has(Roles::KNOWN)
            || ["ENOTFOUND", "EAI_AGAIN"].contains(&self.previous())
    }

    /// Of a URL, host or path, only this is kept: a service's port, the name of a file that ships with
    /// the program, or, when no frame says what was being done, the first telling folder.
    pub(super) fn address(&mut self, token: Token) {
        self.address_of(self.text(token), 1);
    }

    pub(super) fn address_of(&mut self, word: &str, count: usize) {
        let word = word.split(['?', '#']).next().unwrap_or_default();
        let (authority, path) = match word.split_once("://") {
            Some((_, rest)) => rest.split_once('/').unwrap_or((rest, "")),
            None if word.contains(':') && !word.starts_with('/') && !word.contains('\\') => (word, ""),
            None => ("", word),
        };
        let is_url = word.contains("://");
        let port = authority.rsplit_once(':').filter(|(host, port)| {
            is_port(port) && (is_url || is_host(host)) && !(is_url && matches!(*port, "80" | "443"))
        });
        let roles = |part: &str| lexicon::roles(part.as_bytes());
        let (folders, file) = path.rsplit_once(['/', '\\']).unwrap_or(("", path));
        let is_plain = |name: &str| parts(name).all(|part| roles(part).has(Roles::KNOWN | Roles::SOURCE));
        let is_shipped = file
            .rsplit_once('.')
            .is_some_and(|(stem, extension)| roles(extension).has(Roles::SOURCE) && is_plain(stem))
            && !is_url;
        let is_module = self.wants_name()
            && !is_url
            && !file.is_empty()
            && !file.contains(|c: char| c.is_ascii_digit())
            && matches!(self.previous(), "module" | "package");
        let is_generic =
            |part: &&str| part.is_empty() || roles(part).has(Roles::ROOT) || part.len() <= 3 && part.starts_with('v');
        let searched = if is_url || path.starts_with("/v") || path.starts_with("/api/") { path } else { folders };
        let folder = searched.split(['/', '\\']).find(|part| !is_generic(part)).filter(|part| {
            !self.site.has_frame && (is_url || path.starts_with('/')) && !path.contains("releases/") && is_plain(part)
        });
        self.gap(count);
        let kept =
            [(":", port.map(|(_, port)| port)), ("/", if is_shipped || is_module { Some(file) } else { folder })];
        for (mark, part) in kept.into_iter().filter_map(|(mark, part)| Some((mark, part?))) {
            self.out.extend([mark, part]);
            self.gap_end = None;
        }
    }

    /// A name in the program, with gaps for its indexes. `None` when it is an id after all.
    pub(super) fn name(&self, word: &str) -> Option<String> {
        // Generated names of constraints hold digits, and stay the same.
        if self.previous().eq_ignore_ascii_case("constraint") {
            return Some(word.into());
        }
        let mut name = String::with_capacity(word.len());
        let (mut previous, mut rest) = ("", word);
        while let Some(start) = rest.find(char::is_alphanumeric) {
            let end = rest[start..].find(|c: char| !c.is_alphanumeric()).map_or(rest.len(), |len| start + len);
            let (marks, part) = (&rest[..start], &rest[start..end]);
            let letters = part.trim_end_matches(|last: char| last.is_ascii_digit());
            let is_known = || lexicon::roles(part.as_bytes()).has(Roles::KNOWN);
            // The tail of `cus_Nffr` or `order_17`.
            let is_id_tail = marks == "_"
                && end == rest.len()
                && name == previous
                && !previous.contains(char::is_uppercase)
                && (part.contains(|c: char| c.is_uppercase() || c.is_ascii_digit())
                    && !lexicon::roles(letters.as_bytes()).has(Roles::KNOWN)
                    || previous.len() <= 4
                        && part.len() >= 5
                        && (previous == "cus" || !part.contains(['a', 'e', 'i', 'o', 'u', 'y'])));
            let is_index = letters.is_empty()
                && !name.is_empty()
                && (marks.ends_with(['[', '.', '/', '$']) || end < rest.len() && marks == "_");
            let is_id = !is_index
                && (is_id_tail
                    || letters.is_empty()
                    || part.len() - letters.len() > 2
                    || letters.contains(|c: char| c.is_ascii_digit())
                    || looks_random(part.as_bytes()) && !is_readable(part));
            if is_id && !is_known() {
                return None;
            }
            name.extend([marks, if is_index { GAP } else { part }]);
            (previous, rest) = (part, &rest[end..]);
        }
        (!name.is_empty()).then(|| name + rest)
    }
}

/// Short words make `toISOString` and `getById` look random, but they are words.
pub fn is_readable(name: &str) -> bool {
    let words = name.as_bytes().chunk_by(|_, next| next.is_ascii_lowercase());
    words.filter(|word| word.len() >= 2 && lexicon::roles(word).has(Roles::KNOWN)).map(<[u8]>::len).sum::<usize>() * 2
        > name.len()
}

fn parts(word: &str) -> impl Iterator<Item = &str> {
    word.split(['-', '_', '.']).filter(|part| !part.is_empty())
}

pub fn has_fault(word: &str) -> bool {
    parts(word).any(|part| lexicon::listed(part.as_bytes()).has(Roles::FAULT))
}

/// As opposed to the front of a time of day, or of `file.js:12`.
fn is_host(host: &str) -> bool {
    let last = host.rsplit('.').next().unwrap_or_default();
    let is_file = host.contains('.') && lexicon::listed(last.as_bytes()).has(Roles::SOURCE);
    let is_ip = host.matches('.').count() >= 3 || host.contains("::");
    is_ip || !is_file && !host.contains(':') && host.starts_with(char::is_alphabetic) && host.contains('.')
}
