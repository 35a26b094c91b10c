//! Builds the blocks and the markup of Slack messages. It escapes users' text and cuts it to Slack's limits.

use serde_json::{Value, json};

// The longest text of each kind. Together they keep every section under Slack's limit of 3,000 characters.
pub const MAX_SUMMARY: usize = 1500;
pub const MAX_TITLE: usize = 400;
const MAX_NAME: usize = 130;
const MAX_URL: usize = 700;

/// A block of markup. Any text of a user in it must already be escaped.
pub fn section(markup: &str) -> Value {
    json!({ "type": "section", "text": { "type": "mrkdwn", "text": markup, "verbatim": true } })
}

/// A block of small, plain text.
pub fn context(text: &str) -> Value {
    json!({ "type": "context", "elements": [plain(text, MAX_SUMMARY)] })
}

pub fn plain(text: &str, limit: usize) -> Value {
    json!({ "type": "plain_text", "text": escape(text, limit), "emoji": false })
}

/// Inline code. Slack cannot escape a backtick or a line break there, so a similar character and a space replace them.
pub fn code(text: &str) -> String {
    format!("`{}`", escape(&text.replace('`', "ˋ").replace(['\n', '\r'], " "), MAX_NAME))
}

pub fn code_block(text: &str) -> String {
    format!("```{}```", escape(&text.replace('`', "ˋ"), MAX_TITLE))
}

/// A link. It is `None` if there is no URL, or if the URL is too long to include whole.
pub fn link(label: &str, url: &Option<String>) -> Option<String> {
    let url = escape(&url.as_ref()?.replace('|', "%7C"), usize::MAX);
    (url.len() <= MAX_URL).then(|| format!("<{url}|{label}>"))
}

/// Escapes text and cuts it to `limit`. Slack measures the length after escaping, in UTF-16 units.
pub fn escape(text: &str, limit: usize) -> String {
    let mut escaped = String::new();
    let mut length = 0;
    for character in text.chars() {
        let mut buffer = [0; 4];
        let piece = match character {
            '&' => "&amp;",
            '<' => "&lt;",
            '>' => "&gt;",
            other => other.encode_utf8(&mut buffer),
        };
        length += piece.encode_utf16().count();
        if length >= limit {
            escaped.push('…');
            break;
        }
        escaped.push_str(piece);
    }
    escaped
}
