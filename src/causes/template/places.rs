//! Decides what a template keeps of a URL, a host or a path.
//!
//! Each becomes a gap. After the gap, three things may be kept: the port of a service, the name of a file that ships
//! with the program, and the first folder or resource with a meaning, as in `…/orders`. The last is kept only when no
//! stack frame says what the program was doing.

use super::codes::is_port;
use super::compound::parts;
use super::token::MessageToken;
use super::{PHRASES, TemplateWriter};
use crate::causes::lexicon::{self, Roles};

/// The most words in a file's name. More would take in the error's own words.
const MAX_FILE_NAME_WORDS: usize = 4;

impl TemplateWriter<'_> {
    /// Writes the template of a URL, host or path, which takes up the next `count` tokens.
    pub(super) fn place(&mut self, word: &str, count: usize) {
        let word = word.split(['?', '#']).next().unwrap_or_default();
        let (port, name) = match word.split_once("://") {
            Some((_, rest)) => {
                let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
                let port =
                    authority.rsplit_once(':').map(|(_, port)| port).filter(|port| !matches!(*port, "80" | "443"));
                (port, self.distinctive_folder(path))
            }
            None => match word.rsplit_once(':') {
                Some((host, port)) if !word.contains('\\') => (is_host(host).then_some(port), None),
                _ => (None, self.distinctive_part(word)),
            },
        };
        self.write_gap(count);
        for (mark, part) in [(":", port.filter(|port| is_port(port))), ("/", name)] {
            if let Some(part) = part {
                self.template.extend([mark, part]);
                self.gap_end = None;
            }
        }
    }

    /// Returns how many tokens from here are the name of a data file with spaces, as in "upload Spring prices.csv".
    pub(super) fn spaced_file_name(&self) -> Option<usize> {
        let is_word = |token: &&MessageToken| token.is_spaced && !token.roles.has(Roles::GRAMMAR | Roles::FAULT);
        let has_extension = |word: &str| word.rsplit_once('.').is_some_and(|(_, end)| roles(end).has(Roles::SUFFIX));
        let mut words = self.tokens[self.at..].iter().take(MAX_FILE_NAME_WORDS).take_while(is_word);
        if !PHRASES.file_words.has(self.last_word()) || PHRASES.file_words.has(self.text(self.tokens[self.at])) {
            return None;
        }
        words.position(|&token| has_extension(self.text(token))).filter(|&last| last > 0).map(|last| last + 1)
    }

    /// Returns the part of a path that tells causes apart, if it has one.
    fn distinctive_part<'w>(&self, path: &'w str) -> Option<&'w str> {
        let (folders, file) = path.rsplit_once(['/', '\\']).unwrap_or(("", path));
        let is_module =
            matches!(self.last_word(), "module" | "package") && !file.contains(|c: char| c.is_ascii_digit());
        let is_source =
            file.rsplit_once('.').is_some_and(|(stem, end)| roles(end).has(Roles::SOURCE) && is_plain(stem));
        let is_data = folders.split(['/', '\\']).any(|folder| PHRASES.data_folders.has(folder));
        if !file.is_empty() && (is_module || is_source && !is_data) {
            return Some(file);
        }
        // Ajv points into the payload with "data/items/3/price".
        if path.starts_with("data/") && !file.contains('.') && is_plain(file) {
            return Some(file).filter(|file| !file.is_empty());
        }
        if !path.starts_with('/') || path.contains("releases/") {
            return None;
        }
        let is_route = path.starts_with("/v") || path.starts_with("/api/");
        self.distinctive_folder(if is_route { path } else { folders })
    }

    /// Returns the first folder that is not generic, as `api` and `v2` are. It must be made of ordinary words.
    fn distinctive_folder<'w>(&self, path: &'w str) -> Option<&'w str> {
        let is_generic =
            |part: &str| part.is_empty() || roles(part).has(Roles::ROOT) || part.len() <= 3 && part.starts_with('v');
        path.split(['/', '\\']).find(|part| !is_generic(part)).filter(|part| !self.site.has_frame && is_plain(part))
    }

    /// Returns whether a word with a dot is a host or a file, and not code such as `order.total`. `rest` follows it.
    pub(super) fn is_host_or_file(&self, word: &str, rest: &str) -> bool {
        let Some((stem, last)) = word.rsplit_once('.') else { return false };
        let ending = lexicon::listed(last.as_bytes());
        let is_code =
            rest.starts_with(" is not a") || last.starts_with(char::is_uppercase) && stem.contains(char::is_lowercase);
        let is_ambiguous = ending.has(Roles::KNOWN) && self.expects_name();
        ending.has(Roles::SUFFIX | Roles::SOURCE) && !is_code && !is_ambiguous
            || matches!(self.previous(), "ENOTFOUND" | "EAI_AGAIN")
    }
}

/// Returns whether the word is a path. A name in code has slashes too: PHP's `App\Job`, or Elixir's `Job.run/1`.
pub fn is_path(word: &str) -> bool {
    let is_class = word.trim_start_matches('\\').split('\\').all(|part| part.starts_with(char::is_uppercase));
    let is_code = match word.split_once('/') {
        Some((function, arity)) => is_class && function.contains('.') && arity.len() == 1,
        None => is_class && !word.contains('.') && !word.contains(":\\"),
    };
    word.contains(['/', '\\']) && !is_code
}

fn roles(word: &str) -> Roles {
    lexicon::roles(word.as_bytes())
}

/// Returns whether the name is made only of ordinary words.
fn is_plain(name: &str) -> bool {
    parts(name).all(|part| roles(part).has(Roles::KNOWN | Roles::SOURCE))
}

/// Returns whether the text before a colon is a host, and not part of a time or of `file.js:12`.
fn is_host(host: &str) -> bool {
    let is_ip = host.matches('.').count() >= 3 || host.contains("::");
    let is_name = host.starts_with(char::is_alphabetic) && !host.contains(':');
    is_ip || is_name && host.rsplit_once('.').is_some_and(|(_, last)| !roles(last).has(Roles::SOURCE))
}
