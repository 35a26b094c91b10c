//! Finds the values inside an SQL statement that an error quotes.
//!
//! Drivers and ORMs often repeat the failed statement with its values filled in. The values are users' data, so
//! they are masked. Tables, columns, placeholders and plain numbers stay, because an engineer needs them.

use std::ops::Range;

use super::{LOOK_BACK, MaskKind, MaskedSpan, PHRASES, values};
use crate::causes::chars::{before, byte, skip, skip_back, within};

/// The first word of each kind of statement, with a keyword that soon follows it.
const STATEMENTS: [(&str, &str); 4] = [("select", "from"), ("delete", "from"), ("update", "set"), ("insert", "into")];

/// Returns whether `word` is the first word of a statement, such as the `UPDATE` of `UPDATE people SET`.
#[inline(always)]
pub fn starts_statement(text: &[u8], word: &Range<usize>) -> bool {
    // This test rejects nearly every word, so it comes first.
    if word.len() != 6 || !matches!(text[word.end - 1] | 0x20, b't' | b'e') {
        return false;
    }
    let is = |verb: &str| text[word.clone()].eq_ignore_ascii_case(verb.as_bytes());
    let Some((_, second_keyword)) = STATEMENTS.iter().find(|(verb, _)| is(verb)) else { return false };
    if !byte(text, word.end).is_ascii_whitespace() {
        return false;
    }
    let near = &within(text, word.end, 4 * LOOK_BACK)[word.end..];
    let mut words = near.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    let is_keyword = |word: &[u8]| word.eq_ignore_ascii_case(second_keyword.as_bytes());
    // Only `SELECT` has a list of any length before its second keyword.
    if is("select") { words.any(is_keyword) } else { words.take(3).any(is_keyword) }
}

/// Adds the values of the statement at `start` to `found`, and returns where the statement ends.
pub fn find_values(text: &[u8], start: usize, found: &mut Vec<MaskedSpan>) -> usize {
    let is_in_double_quotes = before(text, start) == b'"';
    let mut depth = 0usize;
    // Until a comparison or a bracket, this may be a sentence, such as "cannot insert into view 'totals'".
    let mut is_surely_sql = false;
    let mut is_generated = false;
    let mut at = start;
    while at < text.len() {
        let starts_with = |word: &[u8]| within(text, at, word.len())[at..].eq_ignore_ascii_case(word);
        is_surely_sql |= b"=<>(".contains(&text[at]) || starts_with(b" where ");
        is_generated |= b"$?`".contains(&text[at]);
        let value = match text[at..] {
            [b'"', ..] if is_in_double_quotes && before(text, at) != b'\\' => break,
            [b';', ..] | [b':', b' ', ..] | [b')' | b']', ..] if depth == 0 => break,
            // Knex puts the database's message after the statement. It quotes columns, so this is no subtraction.
            [b' ', b'-', b' ', next, ..] if is_generated && next.is_ascii_alphabetic() => break,
            [b'\n', ..] if values::is_before_frame(text, at) || byte(text, at + 1) == b'\n' => break,
            [b'\'', ..] if is_surely_sql && opens_string(text, at) => Some(string(text, at)),
            [b'=' | b'<' | b'>', b' ', ..] => value_after_operator(text, at, at + 2),
            [b' ', b'l', b'i', b'k', b'e', b' ', ..] => value_after_operator(text, at + 1, at + 6),
            [b' ', b'i', b'n', b' ', b'(', ..] if follows_quoted_name(text, at + 1) => {
                let head = values::bracketed(within(text, at, LOOK_BACK), at + 4).unwrap_or_default();
                let is_subquery = within(text, head.start, 6)[head.start..].eq_ignore_ascii_case(b"select");
                if has_data(&text[head]) && !is_subquery { values::bracketed(text, at + 4) } else { None }
            }
            _ => None,
        };
        match (value, text[at]) {
            (Some(value), _) => {
                let is_enclosed = b"'\"(".contains(&before(text, value.start));
                at = value.end + usize::from(is_enclosed);
                found.extend(MaskKind::Data.at(value));
                continue;
            }
            (None, b'(' | b'[') => depth += 1,
            (None, b')' | b']') => depth -= 1,
            _ => {}
        }
        at += 1;
    }
    at
}

/// Returns the rows that follow `VALUES`, if they hold data. `keyword` is that word.
pub fn inserted_rows(text: &[u8], keyword: Range<usize>) -> Option<Range<usize>> {
    let open = skip(within(text, keyword.end, 16), keyword.end, |byte| byte.is_ascii_whitespace());
    if byte(text, open) != b'(' {
        return None;
    }
    let first_row = &text[values::bracketed(within(text, open, LOOK_BACK), open)?];
    // Without a list of columns before it, this may be a sentence, such as "allowed values (a, b)".
    let follows_columns = text[..keyword.start].trim_ascii_end().ends_with(b")");
    if !(first_row.contains(&b'\'') || follows_columns && has_data(first_row)) {
        return None;
    }
    let mut end = values::bracketed(text, open)?.end;
    while byte(text, end + 1) == b',' {
        let next = skip(within(text, end, 16), end + 2, |byte| byte.is_ascii_whitespace());
        let Some(row) = values::bracketed(text, next) else { break };
        end = row.end;
    }
    Some(open + 1..end)
}

/// An apostrophe inside a word opens nothing, but a string may have a prefix of one letter, as in `N'text'`.
fn opens_string(text: &[u8], quote: usize) -> bool {
    let start = skip_back(text, quote, 1, |byte| b"NEnebxX\\".contains(&byte));
    let ends_word = before(text, quote).is_ascii_alphabetic() && byte(text, quote + 1) == b' ';
    !ends_word && b" \t\n(,=<>|".contains(&before(text, start))
}

/// Returns the inside of a string. A doubled quote or a backslash does not end it, and neither does a line break.
fn string(text: &[u8], quote: usize) -> Range<usize> {
    // A statement that is itself inside a string has a backslash before both of its quotes.
    let is_escaped = before(text, quote) == b'\\';
    let mut at = quote + 1;
    while at < text.len() {
        match text[at..] {
            [b'\\', next, ..] if !is_escaped || next != b'\'' => at += 2,
            [b'\'', b'\'', ..] => at += 2,
            [b'\'', next, ..] if next.is_ascii_alphanumeric() => at += 1,
            [b'\'', ..] => break,
            [b'\n', ..] if values::is_before_frame(text, at) => break,
            _ => at += 1,
        }
    }
    quote + 1..at
}

/// Returns a value that is not in single quotes. Laravel fills values in with no quotes, and MySQL allows double ones.
fn value_after_operator(text: &[u8], operator: usize, start: usize) -> Option<Range<usize>> {
    let column_end = before(text, skip_back(text, operator, 3, |byte| b" <>!".contains(&byte)));
    match byte(text, start) {
        // In standard SQL, double quotes surround names. Then the column on the left has them too.
        b'"' if column_end != b'"' => values::quoted(text, start).filter(|inside| byte(text, inside.end + 1) != b'.'),
        b'"' | b'\'' | b'`' | b'(' | b'\\' | b'?' => None,
        b'$' | b':' | b'@' | b'%' if !has_data(&within(text, start, 2)[start..]) => None,
        _ if follows_quoted_name(text, operator) => {
            let is_data = has_data(&text[start..unquoted_end(within(text, start, 32), start)]);
            is_data.then(|| start..unquoted_end(text, start))
        }
        _ => None,
    }
}

/// The ORMs that leave values without quotes always put quotes around the columns.
fn follows_quoted_name(text: &[u8], at: usize) -> bool {
    b"`\"]".contains(&before(text, skip_back(text, at, 3, |byte| b" <>!".contains(&byte))))
}

/// A value without quotes ends at the next column, the next clause, or a bracket that it did not open.
fn unquoted_end(text: &[u8], start: usize) -> usize {
    // A number is often the statement's last value, and then the error's own message may follow it.
    let digits_end = skip(text, start, |byte| byte.is_ascii_digit());
    if digits_end > start
        && matches!(text[digits_end..], [b' ', b'-', b' ', ..] | [b':', b' ', ..] | [b';' | b'\n', ..])
    {
        return digits_end;
    }
    let mut depth = 0usize;
    for at in start..text.len() {
        let rest = &text[at..];
        let starts_with =
            |clause: &&String| rest.get(..clause.len()).is_some_and(|it| it.eq_ignore_ascii_case(clause.as_bytes()));
        let starts_clause = || {
            let Some(clause) = PHRASES.sql_clauses.iter().find(starts_with) else { return false };
            b"`\"[(0123456789".contains(&byte(rest, clause.len()))
        };
        match rest {
            [b'(' | b'[' | b'{', ..] => depth += 1,
            [b')' | b']' | b'}', ..] if depth > 0 => depth -= 1,
            [b')' | b']' | b'}', ..] | [b',', b' ', b'`' | b'"' | b'[', ..] if depth == 0 => return at,
            [b' ', ..] if depth == 0 && starts_clause() => return at,
            [b'\n', ..] if values::is_before_frame(text, at) || byte(text, at + 1) == b'\n' => return at,
            _ => {}
        }
    }
    text.len()
}

/// Returns whether a list of values has more than placeholders, keywords and whole numbers.
fn has_data(list: &[u8]) -> bool {
    list.split(|&byte| byte == b',').any(|item| {
        let word = item.trim_ascii().split(u8::is_ascii_whitespace).next().unwrap_or_default();
        let is_placeholder = matches!(word, [] | [b'?', ..] | [b'$' | b':' | b'@', _, ..] | [b'%', b's' | b'(', ..]);
        let is_keyword = PHRASES.sql_keywords.iter().any(|keyword| word.eq_ignore_ascii_case(keyword.as_bytes()));
        let is_number = item.trim_ascii().iter().all(u8::is_ascii_digit);
        !(is_placeholder || is_keyword || is_number)
    })
}
