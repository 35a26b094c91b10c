//! URLs, hosts and paths. Only this is kept of one: a service's port, the name of a file that ships
//! with the program, or, when no frame says what was being done, the first telling folder.

use super::Writer;
use super::codes::is_port;
use super::compound::parts;
use crate::causes::lexicon::{self, Roles};

/// Files under these come and go with the jobs.
const DATA_FOLDERS: [&str; 8] = ["data", "tmp", "temp", "uploads", "exports", "imports", "downloads", "cache"];

impl Writer<'_> {
    /// `word` takes `count` tokens.
    pub(super) fn place(&mut self, word: &str, count: usize) {
        let word = word.split(['?', '#']).next().unwrap_or_default();
        let (port, name) = match word.split_once("://") {
            Some((_, rest)) => {
                let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
                let port =
                    authority.rsplit_once(':').map(|(_, port)| port).filter(|port| !matches!(*port, "80" | "443"));
                (port, self.telling_folder(path))
            }
            None => match word.rsplit_once(':') {
                Some((host, port)) if !word.contains('\\') => (Some(port).filter(|_| is_host(host)), None),
                _ => (None, self.telling_part(word)),
            },
        };
        self.gap(count);
        for (mark, part) in [(":", port.filter(|port| is_port(port))), ("/", name)] {
            if let Some(part) = part {
                self.out.extend([mark, part]);
                self.gap_end = None;
            }
        }
    }

    fn telling_part<'w>(&self, path: &'w str) -> Option<&'w str> {
        let (folders, file) = path.rsplit_once(['/', '\\']).unwrap_or(("", path));
        let is_module =
            matches!(self.lead_word(), "module" | "package") && !file.contains(|c: char| c.is_ascii_digit());
        let is_source =
            file.rsplit_once('.').is_some_and(|(stem, end)| roles(end).has(Roles::SOURCE) && is_plain(stem));
        let is_data = folders.split(['/', '\\']).any(|folder| DATA_FOLDERS.contains(&folder));
        if !file.is_empty() && (is_module || is_source && !is_data) {
            return Some(file);
        }
        // Ajv points into the payload with "data/items/3/price".
        if path.starts_with("data/") && !file.contains('.') && is_plain(file) {
            return Some(file).filter(|file| !file.is_empty());
        }
        let is_route = path.starts_with("/v") || path.starts_with("/api/");
        self.telling_folder(if is_route { path } else { folders })
            .filter(|_| path.starts_with('/') && !path.contains("releases/"))
    }

    fn telling_folder<'w>(&self, path: &'w str) -> Option<&'w str> {
        let is_generic =
            |part: &str| part.is_empty() || roles(part).has(Roles::ROOT) || part.len() <= 3 && part.starts_with('v');
        path.split(['/', '\\']).find(|part| !is_generic(part)).filter(|part| !self.site.has_frame && is_plain(part))
    }

    /// As opposed to `order.total` or `response.json`, which are code.
    pub(super) fn is_host_or_file(&self, word: &str, rest: &str) -> bool {
        let Some((stem, last)) = word.rsplit_once('.') else { return false };
        let ending = lexicon::listed(last.as_bytes());
        let is_code =
            rest.starts_with(" is not a") || last.starts_with(char::is_uppercase) && stem.contains(char::is_lowercase);
        let is_ambiguous = ending.has(Roles::KNOWN) && self.wants_name();
        ending.has(Roles::SUFFIX | Roles::SOURCE) && !is_code && !is_ambiguous
            || matches!(self.previous(), "ENOTFOUND" | "EAI_AGAIN")
    }
}

fn roles(word: &str) -> Roles {
    lexicon::roles(word.as_bytes())
}

fn is_plain(name: &str) -> bool {
    parts(name).all(|part| roles(part).has(Roles::KNOWN | Roles::SOURCE))
}

/// As opposed to the front of a time of day, or of `file.js:12`.
fn is_host(host: &str) -> bool {
    let is_ip = host.matches('.').count() >= 3 || host.contains("::");
    let is_name = host.starts_with(char::is_alphabetic) && !host.contains(':');
    is_ip || is_name && host.rsplit_once('.').is_some_and(|(_, last)| !roles(last).has(Roles::SOURCE))
}
