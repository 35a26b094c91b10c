//! Reads a file of events for `backtest` and `classify`, with a progress bar on long runs.
//!
//! The file has one event on each line, or is one JSON array of events, or has events that each span several lines.
//! It is read as a stream, so its size does not matter.

use std::cell::Cell;
use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use serde::{Deserializer, de};
use serde_json::value::RawValue;

use super::{Intake, Line, LineError, MAX_LINE_BYTES};
use crate::model::{Event, Fact, Time};

/// A line of a history is sorted into place if it is at most this many lines away. Twice as many are held in memory.
const REORDERED_LINES: usize = 10_000;
/// A line that is further away counts as a late arrival. More than this many mean that the file is not in order.
const MAX_LATE_LINES: usize = 1000;
const READ_BUFFER_BYTES: usize = 1 << 18;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Why a file of events cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error("cannot read {name}: {error}")]
    Io { name: String, error: io::Error },
    #[error("{name} line {number}: {error}")]
    Line { name: String, number: u64, error: LineError },
    /// For a file whose events do not each have a line.
    #[error("{name} event {number}: {error}")]
    Event { name: String, number: u64, error: LineError },
}

/// An open file of events.
pub struct EventFile {
    name: String,
    reader: BufReader<Box<dyn Read + Send>>,
    progress: ProgressBar,
}

/// How the events of a file are separated.
#[derive(Clone, Copy, PartialEq)]
enum FileLayout {
    OnePerLine,
    Array,
    /// Objects that span lines, as `jq` prints them.
    Indented,
}

type VisitLine<'a> = dyn FnMut(&Line<'_>) -> Result<(), LineError> + 'a;

impl EventFile {
    /// Opens a file, or standard input if `path` is `-`.
    pub fn open(path: &Path) -> Result<Self, FileError> {
        if path == Path::new("-") {
            return Ok(Self::new("standard input".into(), io::stdin(), None));
        }
        let name = path.display().to_string();
        let file = File::open(path).map_err(|error| FileError::Io { name: name.clone(), error })?;
        let size = file.metadata().ok().map(|metadata| metadata.len());
        Ok(Self::new(name, file, size))
    }

    fn new(name: String, input: impl Read + Send + 'static, size: Option<u64>) -> Self {
        let template = if size.is_some() { "{wide_bar} {bytes}/{total_bytes} {eta}" } else { "{spinner} {bytes}" };
        let progress = ProgressBar::with_draw_target(size, ProgressDrawTarget::stderr_with_hz(4))
            .with_style(ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()))
            .with_finish(ProgressFinish::AndClear);
        let input: Box<dyn Read + Send> = Box::new(progress.wrap_read(input));
        Self { name, reader: BufReader::with_capacity(READ_BUFFER_BYTES, input), progress }
    }

    /// The progress bar. Hide it while printing to the same terminal.
    pub fn progress(&self) -> ProgressBar {
        self.progress.clone()
    }

    /// Reads a history and delivers it in batches, in order of time. An export keeps the order that the daemon saw.
    pub fn history(self, mut intake: Intake, mut deliver: impl FnMut(Vec<Event>)) -> Result<(), FileError> {
        let mut held = Vec::new();
        let mut is_export = false;
        let mut delivered_until = Time::EPOCH;
        let mut late_lines = 0;
        let sort = |events: &mut [Event], is_export: bool| {
            if !is_export && !events.is_sorted_by_key(|event| event.at) {
                events.sort_by_cached_key(|event| event.at);
            }
        };
        self.for_each(|line| {
            let event = line.event(&mut intake)?;
            is_export |= line.is_exported();
            // A deploy's time is that of its start, so it is often announced late.
            if !is_export && event.at < delivered_until && !matches!(event.fact, Fact::Deploy(_)) {
                late_lines += 1;
            }
            if late_lines > MAX_LATE_LINES {
                return Err(LineError::OutOfOrder);
            }
            held.push(event);
            if held.len() == 2 * REORDERED_LINES {
                sort(&mut held, is_export);
                delivered_until = delivered_until.max(held[REORDERED_LINES - 1].at);
                deliver(held.drain(..REORDERED_LINES).collect());
            }
            Ok(())
        })?;
        sort(&mut held, is_export);
        deliver(held);
        Ok(())
    }

    /// Calls `visit` for each event. It stops at the first bad one, and the error says which that is.
    pub fn for_each(mut self, mut visit: impl FnMut(&Line<'_>) -> Result<(), LineError>) -> Result<(), FileError> {
        match self.detect_layout() {
            Ok(FileLayout::OnePerLine) => self.read_lines(&mut visit),
            Ok(layout) => self.read_values(layout, &mut visit),
            Err(error) => Err(FileError::Io { name: self.name, error }),
        }
    }

    fn detect_layout(&mut self) -> io::Result<FileLayout> {
        if self.reader.fill_buf()?.starts_with(BYTE_ORDER_MARK) {
            self.reader.consume(BYTE_ORDER_MARK.len());
        }
        Ok(match self.reader.fill_buf()?.trim_ascii_start() {
            [b'[', ..] => FileLayout::Array,
            [b'{', b'\r' | b'\n', ..] => FileLayout::Indented,
            _ => FileLayout::OnePerLine,
        })
    }

    fn read_lines(mut self, visit: &mut VisitLine<'_>) -> Result<(), FileError> {
        let mut bytes = Vec::new();
        for number in 1.. {
            bytes.clear();
            match (&mut self.reader).take(MAX_LINE_BYTES as u64 + 1).read_until(b'\n', &mut bytes) {
                Ok(0) => break,
                Ok(_) => {}
                Err(error) => return Err(FileError::Io { name: self.name, error }),
            }
            if let Err(error) = parse_and_visit(&bytes, visit) {
                return Err(FileError::Line { name: self.name, number, error });
            }
        }
        Ok(())
    }

    fn read_values(self, layout: FileLayout, visit: &mut VisitLine<'_>) -> Result<(), FileError> {
        let event_bytes = Cell::new(0);
        let mut json =
            serde_json::Deserializer::from_reader(EventLimit { input: self.reader, event_bytes: &event_bytes });
        let mut number = 1;
        let mut on_value = |value: &RawValue| {
            parse_and_visit(value.get().as_bytes(), visit)?;
            event_bytes.set(0);
            number += 1;
            Ok(())
        };
        let as_line_error = |error: serde_json::Error| LineError::Json(error.to_string());
        let result = if layout == FileLayout::Array {
            let mut refusal = None;
            let parsed = json.deserialize_seq(EventArray { on_value: &mut on_value, refusal: &mut refusal });
            match refusal {
                Some(error) => Err(error),
                None => parsed.and_then(|()| json.end()).map_err(as_line_error),
            }
        } else {
            json.into_iter::<Box<RawValue>>().try_for_each(|value| on_value(&value.map_err(as_line_error)?))
        };
        result.map_err(|error| FileError::Event { name: self.name, number, error })
    }
}

fn parse_and_visit(bytes: &[u8], visit: &mut VisitLine<'_>) -> Result<(), LineError> {
    match Line::parse(bytes)? {
        Some(line) => visit(&line),
        None => Ok(()),
    }
}

/// A reader that fails once a single event is too long, so that a broken file cannot fill the memory.
struct EventLimit<'a, R> {
    input: R,
    /// The bytes read since the last event ended.
    event_bytes: &'a Cell<usize>,
}

impl<R: Read> Read for EventLimit<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.event_bytes.get() > MAX_LINE_BYTES {
            return Err(io::Error::other(LineError::TooLong));
        }
        let count = self.input.read(buffer)?;
        self.event_bytes.set(self.event_bytes.get() + count);
        Ok(count)
    }
}

/// Passes on each element of a JSON array as soon as it has been read.
struct EventArray<'a> {
    on_value: &'a mut dyn FnMut(&RawValue) -> Result<(), LineError>,
    /// The error of `on_value` that stopped the reading.
    refusal: &'a mut Option<LineError>,
}

impl<'de> de::Visitor<'de> for EventArray<'_> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("an array of events")
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut array: A) -> Result<(), A::Error> {
        while let Some(value) = array.next_element::<Box<RawValue>>()? {
            if let Err(error) = (self.on_value)(&value) {
                *self.refusal = Some(error);
                break;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn queues_in(text: String) -> Result<Vec<String>, String> {
        let mut queues = Vec::new();
        let read = EventFile::new("file".into(), io::Cursor::new(text), None).for_each(|line| {
            queues.push(line.queue()?.to_owned());
            Ok(())
        });
        read.map(|()| queues).map_err(|error| error.to_string())
    }

    #[test]
    fn events_may_be_lines_or_an_array_or_indented() {
        let [a, b] = ["a", "b"].map(|queue| serde_json::json!({ "type": "dead_letter", "queue": queue }));
        let layouts = [
            format!("{a}\n{b}"),
            format!("\u{feff}[{a},{b}]"),
            format!("\n[\n{a:#},\n{b:#}\n]\n"),
            format!("{a:#}\n{b:#}"),
        ];
        for text in layouts {
            assert_eq!(queues_in(text.clone()).unwrap(), ["a", "b"], "{text}");
        }
    }

    #[test]
    fn a_bad_event_in_an_array_is_named() {
        let good = r#"{"type":"dead_letter","queue":"a"}"#;
        let cases = [
            (format!(r#"[{good},{{"type":"dead_letter"}},{good}]"#), "file event 2: `queue` is missing"),
            (format!("[{good},"), "file event 2: EOF"),
            (format!("[{good},\"{}", "x".repeat(2 << 20)), "file event 2: longer than"),
        ];
        for (text, expected) in cases {
            let error = queues_in(text).unwrap_err();
            assert!(error.starts_with(expected), "{error}");
        }
    }
}
