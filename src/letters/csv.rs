//! Writes dead letters and breakdowns as CSV, so that a spreadsheet shows every cell as the text that it is.

use std::borrow::Cow;
use std::collections::BTreeSet;

use super::{Breakdown, LetterView};
use crate::model::Time;

/// Tells Excel that the file is UTF-8.
const BYTE_ORDER_MARK: &str = "\u{feff}";
/// A spreadsheet keeps this many digits of a number, and shows a longer one with an exponent.
const MAX_SHOWN_DIGITS: usize = 11;
const LETTER_COLUMNS: [&str; 16] = [
    "id",
    "status",
    "died_at",
    "source",
    "queue",
    "job_type",
    "job_id",
    "cause",
    "cause_title",
    "nature",
    "error_class",
    "error",
    "attempts",
    "enqueued_at",
    "first_failed_at",
    "version",
];

/// The columns of a list of dead letters: the fixed ones, and then one for each kept field.
pub struct LetterCsv {
    fields: BTreeSet<String>,
}

impl LetterCsv {
    pub fn new(fields: BTreeSet<String>) -> Self {
        Self { fields }
    }

    /// The first line. A kept field with the name of a fixed column gets the prefix `field_`.
    pub fn header(&self) -> Vec<u8> {
        let of_field = |field: &String| {
            if LETTER_COLUMNS.contains(&field.as_str()) { format!("field_{field}") } else { field.clone() }
        };
        let columns = LETTER_COLUMNS.map(String::from).into_iter().chain(self.fields.iter().map(of_field));
        lines(BYTE_ORDER_MARK, [columns.collect()])
    }

    pub fn rows(&self, letters: &[LetterView]) -> Vec<u8> {
        lines("", letters.iter().map(|letter| self.cells(letter)))
    }

    fn cells(&self, letter: &LetterView) -> Vec<String> {
        let time = |time: Option<Time>| time.map(|time| time.to_string()).unwrap_or_default();
        let mut cells = vec![
            letter.id.to_string(),
            letter.status.as_str().into(),
            letter.died_at.to_string(),
            letter.source.to_string(),
            letter.queue.to_string(),
            letter.job_type.to_string(),
            letter.job_id.clone().unwrap_or_default(),
            letter.cause.to_string(),
            letter.cause_title.clone(),
            letter.nature.as_str().into(),
            letter.error_class.clone().unwrap_or_default(),
            letter.error.clone(),
            letter.attempts.map(|attempts| attempts.to_string()).unwrap_or_default(),
            time(letter.enqueued_at),
            time(letter.first_failed_at),
            letter.version.as_deref().unwrap_or_default().into(),
        ];
        cells.extend(self.fields.iter().map(|field| letter.fields.get(field).cloned().unwrap_or_default()));
        cells
    }
}

/// One line for each of the top values of each field.
pub fn breakdown_csv(breakdown: &Breakdown) -> Vec<u8> {
    let mut rows = vec![["field", "value", "count"].map(String::from).to_vec()];
    for field in &breakdown.fields {
        rows.extend(field.top.iter().map(|it| vec![field.field.clone(), it.value.clone(), it.count.to_string()]));
    }
    lines(BYTE_ORDER_MARK, rows)
}

/// Every cell is quoted, because some spreadsheets also split at semicolons and tabs.
fn lines(start: &str, rows: impl IntoIterator<Item = Vec<String>>) -> Vec<u8> {
    let mut writer = csv::WriterBuilder::new().quote_style(csv::QuoteStyle::Always).from_writer(Vec::from(start));
    for row in rows {
        let cells: Vec<_> = row.iter().map(|cell| as_text(cell)).collect();
        writer.write_record(cells.iter().map(|cell| cell.as_bytes())).expect("all rows have the same length");
    }
    writer.into_inner().expect("writing to memory cannot fail")
}

/// Puts an apostrophe before a cell that a spreadsheet would run as a formula, or would change into another value.
fn as_text(cell: &str) -> Cow<'_, str> {
    let text = cell.trim_start();
    let is_formula =
        text.starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']) || cell.starts_with(['\t', '\r', '\n']);
    // A cell that starts with an apostrophe gets another, so that a program can always take one off.
    if is_formula || is_changed_as_number(text) || cell.starts_with('\'') {
        format!("'{cell}").into()
    } else {
        cell.into()
    }
}

/// Whether a spreadsheet would read the text as a number, a date or a time, and then show something else.
/// Examples are 007, 1.10, 12e34, 3-4 and an id of 18 digits.
fn is_changed_as_number(text: &str) -> bool {
    let is_plain_number = text.bytes().all(|byte| byte.is_ascii_digit())
        && text.len() <= MAX_SHOWN_DIGITS
        && (text == "0" || !text.starts_with('0'));
    let is_numeric = |letter: char| letter.is_ascii_digit() || ".,:/-+eE%$() ".contains(letter);
    !is_plain_number && text.chars().all(is_numeric) && text.contains(|letter: char| letter.is_ascii_digit())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_cells_that_a_spreadsheet_would_change_get_an_apostrophe() {
        for cell in
            ["=1+1", " =cmd|' /C calc'!A0", "+49 30", "-2", "@SUM(A1)", "\tx", "007", "1.10", "12e34", "3-4", "'a"]
        {
            assert_eq!(as_text(cell), format!("'{cell}"));
        }
        assert_eq!(as_text("123456789012345678"), "'123456789012345678");
        for cell in ["", "0", "1150", "ORD-1150", "3@17", "a=b", "2026-03-01T12:00:00.000Z", "결제"] {
            assert_eq!(as_text(cell), cell);
        }
    }

    #[test]
    fn quotes_and_line_breaks_stay_inside_their_cell() {
        let row = ["a\",=1".to_owned(), "b;=2\n=3".to_owned()];
        assert_eq!(lines("", [row.to_vec()]), b"\"a\"\",=1\",\"b;=2\n=3\"\n");
    }
}
