//! Turns a masked message into its template: the words that tell causes apart, with a gap (`…`) for each value. For
//! example, `Order 17 of Jane Doe not found` becomes `Order … of … not found`.
//!
//! `token.rs` cuts the message into tokens. `TemplateWriter` then goes through them from left to right, and either
//! keeps each token or writes a gap for it. It decides by the token's shape and by the roles of the words around it,
//! which `lexicon.rs` gives. The other files in this folder hold the rules for each shape.
//!
//! Nothing is learned from earlier messages, so one message always gives the same template.

mod cjk;
mod codes;
mod compound;
mod phrases;
mod places;
mod quotes;
mod slots;
mod token;
mod words;

pub use self::phrases::PHRASES;
use self::token::{MessageToken, TokenShape};
use super::lexicon::Roles;

/// What a template has in place of a value.
pub const GAP: &str = "…";
/// The length at which a template ends. Longer ones tell few more causes apart, and take in more values.
pub const MAX_TEMPLATE_BYTES: usize = 1024;

/// For how many words a word such as "invalid" has an effect, itself included. More would drop ordinary words.
const REJECTION_REACH: u8 = 4;

/// What the stack trace says about the message.
#[derive(Clone, Copy, Default)]
pub struct FailureSite<'a> {
    /// Whether the trace has a frame of the application.
    pub has_frame: bool,
    /// The line of code that failed.
    pub source: Option<&'a str>,
}

/// What stands between a word and the token after it.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Separator {
    /// There is no word before: the message or a sentence starts here.
    #[default]
    Start,
    Space,
    Colon,
    /// `key=value`, `key:value` or `"key": value`.
    Assignment,
    /// Other punctuation, or a gap.
    Other,
}

/// What stands on the left of the current token.
#[derive(Clone, Copy, Default)]
struct LeftContext {
    separator: Separator,
    /// The roles of the word before the token.
    roles: Roles,
    /// The roles of the word before that one.
    earlier_roles: Roles,
    /// A count that starts at `REJECTION_REACH` on a word such as "invalid", and falls by one with each word.
    rejection_left: u8,
}

impl LeftContext {
    /// Returns whether the word before the token has one of the `wanted` roles.
    fn is(&self, wanted: Roles) -> bool {
        self.roles.has(wanted)
    }
}

/// Makes templates. It keeps its buffers from one message to the next, which saves allocations.
#[derive(Clone, Default)]
pub struct Templater {
    tokens: Vec<MessageToken>,
    template: String,
}

impl Templater {
    /// Returns the template of a masked message.
    pub fn template(&mut self, message: &str, site: FailureSite<'_>) -> &str {
        token::tokenize(message, &mut self.tokens);
        self.template.clear();
        let mut writer = TemplateWriter {
            text: message,
            tokens: &self.tokens,
            site,
            template: &mut self.template,
            at: 0,
            left: LeftContext::default(),
            gap_end: None,
            braces: 0,
            outer_braces: Vec::new(),
            last_quote: None,
        };
        while writer.at < writer.tokens.len() && writer.template.len() < MAX_TEMPLATE_BYTES {
            writer.step();
        }
        &self.template
    }

    /// Returns the template that `template` made last.
    pub fn last(&self) -> &str {
        &self.template
    }
}

/// The state of templating one message.
struct TemplateWriter<'a> {
    /// The masked message.
    text: &'a str,
    tokens: &'a [MessageToken],
    site: FailureSite<'a>,
    /// The template so far.
    template: &'a mut String,
    /// The index of the current token.
    at: usize,
    left: LeftContext,
    /// Where the last gap ends in the template. `None` once something has been written that ends the value.
    gap_end: Option<usize>,
    /// How many braces of JSON are open.
    braces: usize,
    /// The value of `braces` outside each quoted inner message that is still open.
    outer_braces: Vec<usize>,
    /// The last quotation. The items of a list are all kept or all dropped, as the first one was.
    last_quote: Option<PastQuotation>,
}

/// A quotation that has been written or dropped.
#[derive(Clone, Copy)]
struct PastQuotation {
    /// The position of the token after it.
    end: usize,
    was_kept: bool,
}

impl<'a> TemplateWriter<'a> {
    /// Handles the current token, and moves past it.
    fn step(&mut self) {
        if let Some(count) = self.refused_tail().or_else(|| self.spaced_file_name()) {
            return self.write_gap(count);
        }
        let token = self.tokens[self.at];
        match token.shape {
            TokenShape::Lower => self.lower(token),
            TokenShape::Capital => self.capital(token),
            TokenShape::Upper => self.upper(token),
            TokenShape::Camel => self.camel(token),
            TokenShape::Number => self.number(token),
            TokenShape::Compound => self.compound(token),
            TokenShape::Url => self.place(self.text(token), 1),
            TokenShape::Cjk => self.cjk(token),
            TokenShape::Value => self.write_gap(1),
            TokenShape::Open(end) => self.quotation(token, end),
            TokenShape::Close => {
                self.at += 1;
                self.braces = self.outer_braces.pop().unwrap_or(self.braces);
            }
            TokenShape::Mark(mark) => self.mark(token, mark),
        }
    }

    fn text(&self, token: MessageToken) -> &'a str {
        &self.text[token.start..token.end]
    }

    /// Returns the token that is `count` places after the current one.
    fn ahead(&self, count: usize) -> Option<MessageToken> {
        self.tokens.get(self.at + count).copied()
    }

    fn shape_ahead(&self, count: usize) -> Option<TokenShape> {
        self.ahead(count).map(|token| token.shape)
    }

    fn roles_ahead(&self, count: usize) -> Roles {
        self.ahead(count).map(|token| token.roles).unwrap_or_default()
    }

    /// Returns the text of the token before the current one.
    fn previous(&self) -> &'a str {
        self.at.checked_sub(1).map_or("", |at| self.text(self.tokens[at]))
    }

    /// Returns whether the template ends in a gap.
    fn follows_gap(&self) -> bool {
        self.gap_end == Some(self.template.len())
    }

    /// Writes a space if the message has one before the current token.
    fn space(&mut self) {
        if self.tokens[self.at].is_spaced && !self.template.is_empty() && !self.template.ends_with([' ', '\n']) {
            self.template.push(' ');
        }
    }

    /// Writes `text` in place of the next `count` tokens. It becomes the word on the left, with these `roles`.
    fn write(&mut self, text: &str, roles: Roles, count: usize) {
        self.space();
        self.template.push_str(text);
        let rejection_left =
            if roles.has(Roles::REJECTING) { REJECTION_REACH } else { self.left.rejection_left.saturating_sub(1) };
        self.left = LeftContext { separator: Separator::Space, roles, earlier_roles: self.left.roles, rejection_left };
        self.at += count;
        self.gap_end = None;
    }

    fn keep(&mut self, token: MessageToken) {
        self.write(self.text(token), token.roles, 1);
    }

    /// Writes a gap in place of the next `count` tokens. Gaps that touch become one.
    fn write_gap(&mut self, count: usize) {
        match self.gap_end {
            Some(end) => self.template.truncate(end),
            None => {
                self.space();
                self.template.push_str(GAP);
            }
        }
        self.left = LeftContext { separator: Separator::Other, ..LeftContext::default() };
        self.at += count;
        self.gap_end = Some(self.template.len());
    }

    /// Keeps the token, or else writes a gap for it.
    fn keep_if(&mut self, is_kept: bool, token: MessageToken) {
        if is_kept { self.keep(token) } else { self.write_gap(1) }
    }

    /// Moves past the tokens that start before this offset in the message, and writes nothing for them.
    fn skip_to(&mut self, offset: usize) {
        self.at += self.tokens[self.at..].iter().take_while(|token| token.start < offset).count();
    }

    /// Writes a punctuation mark, and notes how it joins the word before it to the next token.
    fn mark(&mut self, token: MessageToken, mark: u8) {
        let rest = &self.text[token.start..];
        let is_tight = self.ahead(1).is_some_and(|next| !next.is_spaced);
        let starts_with = |start: &String| rest.get(..start.len()).is_some_and(|text| text.eq_ignore_ascii_case(start));
        match mark {
            b'\n' => return self.new_line(token),
            b'<' if PHRASES.html_starts.iter().any(starts_with) => return self.write_gap(self.tokens.len()),
            // An escaped line break or tab, such as `\n`.
            b'\\'
                if matches!(rest.as_bytes().get(1), Some(b'n' | b'r' | b't'))
                    && self.ahead(1).is_some_and(|next| next.end == token.end + 1) =>
            {
                self.at += 2;
                return;
            }
            _ if PHRASES.inline_appendices.any_starts(rest) => return self.skip_to(usize::MAX),
            b'{' => self.braces += 1,
            b'}' => self.braces = self.braces.saturating_sub(1),
            _ => {}
        }
        self.left = match (mark, self.left.separator) {
            (b'=', Separator::Space) => LeftContext { separator: Separator::Assignment, ..self.left },
            (b':', Separator::Space) if self.braces > 0 || is_tight && !token.is_spaced => {
                LeftContext { separator: Separator::Assignment, ..self.left }
            }
            (b':', Separator::Space) => LeftContext { separator: Separator::Colon, ..self.left },
            (b'(' | b'[' | b'#' | b'<' | b'$' | b':', _) | (b'>' | b'-', Separator::Assignment) => self.left,
            (b'-', _) if is_tight => self.left,
            (b'.' | b'!' | b'?' | b';', _) if !is_tight => LeftContext::default(),
            _ => LeftContext { separator: Separator::Other, ..LeftContext::default() },
        };
        // These marks may stand inside one value, as in a date or an amount, so they do not separate two gaps.
        if !b",.-+:/~%*&".contains(&mark) {
            self.gap_end = None;
        }
        self.space();
        self.template.push_str(self.text(token));
        self.at += 1;
    }

    /// Handles a line break, and skips the next line if that is only data, advice or source code.
    fn new_line(&mut self, token: MessageToken) {
        let line = self.text[token.end..].trim_ascii_start();
        let line_start = self.text.len() - line.len();
        let mut lines = line.split('\n');
        let line = lines.next().unwrap_or_default();
        // A parser shows the input, and points into it on the next line.
        let is_excerpt =
            lines.next().is_some_and(|next| next.trim_ascii().trim_start_matches(['-', '~']).starts_with('^'));
        if PHRASES.appendices.any_starts(line) {
            self.at = self.tokens.len();
        } else if PHRASES.skipped_lines.any_starts(line) || is_excerpt || is_listing(line) {
            // Jackson names the failing property after the place in the payload.
            self.skip_to(line_start + line.find("(through reference chain").unwrap_or(line.len()));
        } else {
            if !self.template.ends_with(['\n', '[', '{']) && !self.template.is_empty() {
                self.template.push('\n');
            }
            // A JSON array's items are still their key's.
            if self.braces == 0 && self.left.separator != Separator::Colon {
                self.left = LeftContext::default();
            }
            self.at += 1;
        }
    }
}

/// Returns whether this is a numbered line of source code. Its number changes with every edit.
fn is_listing(line: &str) -> bool {
    let line = line.trim_start_matches(['→', '>', ' ']);
    let code = line.trim_start_matches(|first: char| first.is_ascii_digit());
    code.len() < line.len()
        && (code.is_empty()
            || code.starts_with("  ")
            || code.starts_with(" |")
            || code.starts_with(' ') && code.trim_end().ends_with(['{', '}', ';', '(', ')']))
}
