//! Prints lines, tables and JSON for the commands.
//!
//! Lines and tables pass through `printable`, so that text from a broker cannot move the cursor, recolour the
//! terminal or reorder a line.

use std::io::{self, Write};

use comfy_table::{Table, presets};
use serde::Serialize;

use crate::model::printable;

/// What a table shows for a figure that dlqd cannot know. A dash means that a figure does not apply.
pub const UNKNOWN_FIGURE: &str = "unknown";

pub fn print_line(text: impl AsRef<str>) -> io::Result<()> {
    writeln!(io::stdout(), "{}", printable(text.as_ref()))
}

/// Prints a table with aligned columns. With no rows, it prints nothing.
pub fn print_table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> io::Result<()> {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| printable(&cell).into_owned())));
    if table.is_empty() {
        return Ok(());
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    writeln!(io::stdout(), "{}", table.trim_fmt())
}

pub fn print_json(value: &impl Serialize) -> io::Result<()> {
    writeln!(io::stdout(), "{}", serde_json::to_string_pretty(value)?)
}

/// Formats `value` with `show`, or gives a dash if there is none.
pub fn or_dash<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map_or_else(|| "-".into(), show)
}

/// A count of dead letters over some time. If dlqd may have missed some, it is a lower bound, and 0 is unknown.
pub fn observed_count(count: u64, is_complete: bool) -> String {
    if is_complete {
        count.to_string()
    } else if count == 0 {
        UNKNOWN_FIGURE.into()
    } else {
        format!("≥{count}")
    }
}
