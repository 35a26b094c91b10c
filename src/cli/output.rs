//! Tables and JSON for the terminal.

use std::borrow::Cow;
use std::io::{self, Write};

use comfy_table::{Table, presets};
use serde::Serialize;

pub use crate::model::spelling::{percent, seconds};

/// Keeps a broker's text from moving the cursor, recolouring the terminal or reordering the line.
pub fn plain(text: &str) -> Cow<'_, str> {
    let unsafe_char = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if text.contains(unsafe_char) { text.replace(unsafe_char, " ").into() } else { text.into() }
}

/// Prints nothing when there are no rows.
pub fn print_table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> io::Result<()> {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| plain(&cell).into_owned())));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    if table.is_empty() { Ok(()) } else { writeln!(io::stdout(), "{}", table.trim_fmt()) }
}

pub fn print_line(text: impl AsRef<str>) -> io::Result<()> {
    writeln!(io::stdout(), "{}", plain(text.as_ref()))
}

/// A figure that may be unknown.
pub fn or_dash<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map_or_else(|| "-".into(), show)
}

/// Shortens a cell, and shows that it did.
pub fn shorten(text: &str, max_chars: usize) -> String {
    text.char_indices().nth(max_chars).map_or_else(|| text.into(), |(end, _)| format!("{}…", &text[..end]))
}

pub fn print_json(value: &impl Serialize) -> io::Result<()> {
    writeln!(io::stdout(), "{}", serde_json::to_string_pretty(value)?)
}
