//! Turns a masked message into its template: the words that tell causes apart, with a gap for each value.
//!
//! There is no learning. Each token is judged by its shape and by the words around it, so one
//! message always gives one template.

mod codes;
mod compound;
mod korean;
mod places;
mod quotes;
mod slots;
mod token;
mod words;

use self::token::{Shape, Token};
use super::lexicon::Roles;

pub const GAP: &str = "…";
pub const MAX_TEMPLATE_BYTES: usize = 1024;

/// Lines that only repeat data or give advice.
#[rustfmt::skip]
const NOISE: [&str; 14] = [
    "DETAIL:", "Detail:", "HINT:", "Hint:", "CONTEXT:", "Where:", "Position:", "LINE ", "Process ", "[parameters:",
    "(Background on", "For further information", "For more information", "at [Source",
];
/// From here on there is only an attachment.
#[rustfmt::skip]
const APPENDICES: [&str; 8] = [
    "+ actual", "[SQL:", "Call log:", "Require stack:", "Failed validating", "HTTP response headers", "Stacktrace:",
    "Traceback (",
];

/// What the stack trace says about the message.
#[derive(Clone, Copy, Default)]
pub struct Site<'a> {
    pub has_frame: bool,
    /// The line of code that failed.
    pub source: Option<&'a str>,
}

/// What stands between a word and the token after it.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Link {
    /// No word: the message or a sentence starts here.
    #[default]
    Start,
    Space,
    Colon,
    /// `key=value`, `key:value` or `"key": value`.
    Assignment,
    /// Other punctuation, or a value.
    Loose,
}

/// The context on a token's left.
#[derive(Clone, Copy, Default)]
struct Lead {
    link: Link,
    roles: Roles,
    /// Of the word before that.
    prior: Roles,
    /// Counts down the words since "unknown", "invalid" or the like.
    rejected: u8,
}

impl Lead {
    fn is(&self, wanted: Roles) -> bool {
        self.roles.has(wanted)
    }
}

/// Buffers that are reused from one message to the next.
#[derive(Clone, Default)]
pub struct Templater {
    tokens: Vec<Token>,
    template: String,
}

impl Templater {
    pub fn read(&mut self, message: &str, site: Site<'_>) -> &str {
        token::tokenize(message, &mut self.tokens);
        self.template.clear();
        let mut writer = Writer {
            text: message,
            tokens: &self.tokens,
            site,
            out: &mut self.template,
            at: 0,
            lead: Lead::default(),
            gap_end: None,
            braces: 0,
            outer_braces: Vec::new(),
            last_quote: None,
        };
        while writer.at < writer.tokens.len() && writer.out.len() < MAX_TEMPLATE_BYTES {
            writer.step();
        }
        &self.template
    }

    /// What `read` last returned.
    pub fn last(&self) -> &str {
        &self.template
    }
}

struct Writer<'a> {
    text: &'a str,
    tokens: &'a [Token],
    site: Site<'a>,
    out: &'a mut String,
    at: usize,
    lead: Lead,
    /// Where the last gap ends in `out`, while nothing but light punctuation has followed it.
    gap_end: Option<usize>,
    /// How deep in JSON this is, and was at each inner message that is still open.
    braces: usize,
    outer_braces: Vec<usize>,
    /// The token after the last quotation, and whether that was kept: the items of a list fare alike.
    last_quote: Option<(usize, bool)>,
}

impl<'a> Writer<'a> {
    fn step(&mut self) {
        if let Some(count) = self.refused_tail() {
            return self.gap(count);
        }
        let token = self.tokens[self.at];
        match token.shape {
            Shape::Lower => self.lower(token),
            Shape::Capital => self.capital(token),
            Shape::Upper => self.upper(token),
            Shape::Camel => self.camel(token),
            Shape::Number => self.number(token),
            Shape::Compound => self.compound(token),
            Shape::Url => self.place(self.text(token), 1),
            Shape::Cjk => self.cjk(token),
            Shape::Value => self.gap(1),
            Shape::Open(end) => self.quotation(token, end),
            Shape::Close => (self.at, self.braces) = (self.at + 1, self.outer_braces.pop().unwrap_or(self.braces)),
            Shape::Mark(mark) => self.mark(token, mark),
        }
    }

    fn text(&self, token: Token) -> &'a str {
        &self.text[token.start..token.end]
    }

    fn ahead(&self, count: usize) -> Option<Token> {
        self.tokens.get(self.at + count).copied()
    }

    fn shape_ahead(&self, count: usize) -> Option<Shape> {
        self.ahead(count).map(|token| token.shape)
    }

    fn roles_ahead(&self, count: usize) -> Roles {
        self.ahead(count).map(|token| token.roles).unwrap_or_default()
    }

    /// The token just before this one.
    fn previous(&self) -> &'a str {
        self.at.checked_sub(1).map_or("", |at| self.text(self.tokens[at]))
    }

    fn follows_gap(&self) -> bool {
        self.gap_end == Some(self.out.len())
    }

    fn space(&mut self) {
        if self.tokens[self.at].is_spaced && !self.out.is_empty() && !self.out.ends_with([' ', '\n']) {
            self.out.push(' ');
        }
    }

    /// Writes `text` for the next `count` tokens, and makes it the lead.
    fn put(&mut self, text: &str, roles: Roles, count: usize) {
        self.space();
        self.out.push_str(text);
        let rejected = if roles.has(Roles::REJECTING) { 4 } else { self.lead.rejected.saturating_sub(1) };
        self.lead = Lead { link: Link::Space, roles, prior: self.lead.roles, rejected };
        self.at += count;
        self.gap_end = None;
    }

    fn keep(&mut self, token: Token) {
        self.put(self.text(token), token.roles, 1);
    }

    /// Leaves a gap for the next `count` tokens. Gaps that touch become one.
    fn gap(&mut self, count: usize) {
        match self.gap_end {
            Some(end) => self.out.truncate(end),
            None => {
                self.space();
                self.out.push_str(GAP);
            }
        }
        self.lead = Lead { link: Link::Loose, ..Lead::default() };
        self.at += count;
        self.gap_end = Some(self.out.len());
    }

    fn keep_if(&mut self, is_kept: bool, token: Token) {
        if is_kept { self.keep(token) } else { self.gap(1) }
    }

    fn skip_to(&mut self, offset: usize) {
        self.at += self.tokens[self.at..].iter().take_while(|token| token.start < offset).count();
    }

    fn mark(&mut self, token: Token, mark: u8) {
        let rest = &self.text[token.start..];
        let is_tight = self.ahead(1).is_some_and(|next| !next.is_spaced);
        let is_page = |start: &str| rest.get(..start.len()).is_some_and(|text| text.eq_ignore_ascii_case(start));
        match mark {
            b'\n' => return self.new_line(token),
            b'<' if is_page("<html") || is_page("<!doctype") || is_page("<head") => return self.gap(self.tokens.len()),
            b'\\'
                if matches!(rest.as_bytes().get(1), Some(b'n' | b'r' | b't'))
                    && self.ahead(1).is_some_and(|next| next.end == token.end + 1) =>
            {
                self.at += 2;
                return;
            }
            b';' if rest.starts_with("; SQL statement:") => return self.skip_to(usize::MAX),
            b'{' => self.braces += 1,
            b'}' => self.braces = self.braces.saturating_sub(1),
            _ => {}
        }
        self.lead = match (mark, self.lead.link) {
            (b'=', Link::Space) => Lead { link: Link::Assignment, ..self.lead },
            (b':', Link::Space) if self.braces > 0 || is_tight && !token.is_spaced => {
                Lead { link: Link::Assignment, ..self.lead }
            }
            (b':', Link::Space) => Lead { link: Link::Colon, ..self.lead },
            (b'(' | b'[' | b'#' | b'<' | b'$' | b':', _) | (b'>' | b'-', Link::Assignment) => self.lead,
            (b'-', _) if is_tight => self.lead,
            (b'.' | b'!' | b'?' | b';', _) if !is_tight => Lead::default(),
            _ => Lead { link: Link::Loose, ..Lead::default() },
        };
        if !b",.-+:/~%*&".contains(&mark) {
            self.gap_end = None;
        }
        self.space();
        self.out.push_str(self.text(token));
        self.at += 1;
    }

    fn new_line(&mut self, token: Token) {
        let line = self.text[token.end..].trim_ascii_start();
        let line_start = self.text.len() - line.len();
        let mut lines = line.split('\n');
        let line = lines.next().unwrap_or_default();
        // A parser shows the input, and points into it on the next line.
        let is_excerpt =
            lines.next().is_some_and(|next| next.trim_ascii().trim_start_matches(['-', '~']).starts_with('^'));
        if APPENDICES.iter().any(|start| line.starts_with(start)) {
            self.at = self.tokens.len();
        } else if NOISE.iter().any(|start| line.starts_with(start)) || is_excerpt || is_listing(line) {
            // Jackson names the failing property after the place in the payload.
            self.skip_to(line_start + line.find("(through reference chain").unwrap_or(line.len()));
        } else {
            if !self.out.ends_with(['\n', '[', '{']) && !self.out.is_empty() {
                self.out.push('\n');
            }
            // A JSON array's items are still their key's.
            if self.braces == 0 && self.lead.link != Link::Colon {
                self.lead = Lead::default();
            }
            self.at += 1;
        }
    }
}

/// A numbered line of source code, which moves with every edit.
fn is_listing(line: &str) -> bool {
    let line = line.trim_start_matches(['→', '>', ' ']);
    let code = line.trim_start_matches(|first: char| first.is_ascii_digit());
    code.len() < line.len()
        && (code.is_empty()
            || code.starts_with("  ")
            || code.starts_with(" |")
            || code.starts_with(' ') && code.trim_end().ends_with(['{', '}', ';', '(', ')']))
}
