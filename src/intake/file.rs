//! Reads a file of event lines, with a progress bar on long runs.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

use super::{Intake, Line, LineError, MAX_LINE_BYTES};
use crate::model::{Event, Fact, Time};

/// A line of a history may be this many lines out of place.
const REORDERED_LINES: usize = 10_000;
/// Lines further out than that count as late arrivals, but so many of them mean that the file is not in order.
const MAX_LATE_LINES: usize = 1000;

#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error("cannot read {name}: {error}")]
    Io { name: String, error: io::Error },
    #[error("{name} line {number}: {error}")]
    Line { name: String, number: u64, error: LineError },
}

pub struct EventFile {
    name: String,
    reader: BufReader<Box<dyn Read + Send>>,
    progress: ProgressBar,
}

impl EventFile {
    /// `-` is standard input.
    pub fn open(path: &Path) -> Result<Self, FileError> {
        let (name, size, input): (String, _, Box<dyn Read + Send>) = if path == Path::new("-") {
            ("standard input".into(), None, Box::new(io::stdin()))
        } else {
            let name = path.display().to_string();
            let file = File::open(path).map_err(|error| FileError::Io { name: name.clone(), error })?;
            (name, file.metadata().ok().map(|about| about.len()), Box::new(file))
        };
        let template = if size.is_some() { "{wide_bar} {bytes}/{total_bytes} {eta}" } else { "{spinner} {bytes}" };
        let progress = ProgressBar::with_draw_target(size, ProgressDrawTarget::stderr_with_hz(4))
            .with_style(ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()))
            .with_finish(ProgressFinish::AndClear);
        let input: Box<dyn Read + Send> = Box::new(progress.wrap_read(input));
        Ok(Self { name, reader: BufReader::with_capacity(1 << 18, input), progress })
    }

    /// Hide it while printing to the same terminal.
    pub fn progress(&self) -> ProgressBar {
        self.progress.clone()
    }

    /// Reads a history in batches, in order of time. What `export` wrote is in the daemon's order, which is kept.
    pub fn history(self, mut intake: Intake, mut deliver: impl FnMut(Vec<Event>)) -> Result<(), FileError> {
        let mut held = Vec::new();
        let mut exported = false;
        let mut delivered = Time::EPOCH;
        let mut late = 0;
        let sort = |events: &mut [Event], exported: bool| {
            if !exported && !events.is_sorted_by_key(|event| event.at) {
                events.sort_by_cached_key(|event| event.at);
            }
        };
        self.for_each(|line| {
            let event = line.event(&mut intake)?;
            exported |= line.is_exported();
            late += usize::from(!exported && event.at < delivered && !matches!(event.fact, Fact::Deploy(_)));
            if late > MAX_LATE_LINES {
                return Err(LineError::OutOfOrder);
            }
            held.push(event);
            if held.len() == 2 * REORDERED_LINES {
                sort(&mut held, exported);
                delivered = delivered.max(held[REORDERED_LINES - 1].at);
                deliver(held.drain(..REORDERED_LINES).collect());
            }
            Ok(())
        })?;
        sort(&mut held, exported);
        deliver(held);
        Ok(())
    }

    /// Stops at the first bad line, and names it.
    pub fn for_each(mut self, mut visit: impl FnMut(&Line<'_>) -> Result<(), LineError>) -> Result<(), FileError> {
        let mut bytes = Vec::new();
        for number in 1.. {
            bytes.clear();
            match (&mut self.reader).take(MAX_LINE_BYTES as u64 + 1).read_until(b'\n', &mut bytes) {
                Ok(0) => break,
                Ok(_) => {}
                Err(error) => return Err(FileError::Io { name: self.name, error }),
            }
            if let Err(error) = Line::parse(&bytes).and_then(|line| line.map_or(Ok(()), |line| visit(&line))) {
                return Err(FileError::Line { name: self.name, number, error });
            }
        }
        Ok(())
    }
}
