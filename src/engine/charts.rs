//! Charts of dead letters over time.
//!
//! A chart is made in two steps. The engine selects the series from memory. Then their counts are read from the
//! ledger on another thread, so that a long range does not hold up the engine.

use std::cmp::Reverse;
use std::mem;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Engine;
use crate::ledger::{LedgerError, Reader, STEPS};
use crate::measures::{CauseView, Gap, JobTypeTotals, QueueTotals, Series};
use crate::model::{CauseId, Name, OTHER, Span, Time};

/// A range is chosen so that a moment of interest lies within this share of it. The rest shows what came before.
const SHARE_AFTER_MOMENT: f64 = 0.8;

/// How far back a chart reaches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
pub enum Range {
    #[serde(rename = "15m")]
    QuarterHour,
    #[default]
    #[serde(rename = "1h")]
    Hour,
    #[serde(rename = "6h")]
    SixHours,
    #[serde(rename = "24h")]
    Day,
    #[serde(rename = "7d")]
    Week,
    #[serde(rename = "30d")]
    Month,
}

/// The lengths of time that make up a range.
#[derive(Clone, Copy)]
struct RangeLayout {
    length: Span,
    /// The time that one bar of the chart stands for.
    step: Span,
    /// The step of the ledger's rows from which the bars are added up.
    stored_step: Span,
}

impl Range {
    pub const ALL: [Self; 6] = [Self::QuarterHour, Self::Hour, Self::SixHours, Self::Day, Self::Week, Self::Month];

    pub fn as_str(self) -> &'static str {
        ["15m", "1h", "6h", "24h", "7d", "30d"][self as usize]
    }

    /// The shortest range that shows a moment of this age, and some time before it.
    pub fn holding(age: Span) -> Self {
        let holds = |range: &Self| range.layout().length.seconds() * SHARE_AFTER_MOMENT >= age.seconds();
        Self::ALL.into_iter().find(holds).unwrap_or(Self::Month)
    }

    fn layout(self) -> RangeLayout {
        let [fine, middle, coarse] = STEPS.map(|(step, _)| step);
        let layout = |length, step, stored_step| RangeLayout { length, step, stored_step };
        match self {
            Self::QuarterHour => layout(Span::from_mins(15), fine, fine),
            Self::Hour => layout(Span::from_hours(1), Span::from_mins(1), fine),
            Self::SixHours => layout(Span::from_hours(6), middle, middle),
            Self::Day => layout(Span::from_days(1), Span::from_mins(20), middle),
            Self::Week => layout(Span::from_days(7), coarse, coarse),
            Self::Month => layout(Span::from_days(30), Span::from_hours(8), coarse),
        }
    }
}

/// Selects what a chart shows. Each name that is given must match exactly.
#[derive(Clone, Debug, Default, Deserialize, IntoParams)]
#[serde(default)]
#[into_params(parameter_in = Query)]
pub struct ChartQuery {
    pub source: Option<Name>,
    pub queue: Option<Name>,
    pub job_type: Option<Name>,
    pub cause: Option<CauseId>,
    pub range: Range,
}

impl ChartQuery {
    fn selects_queue(&self, queue: &QueueTotals) -> bool {
        matches(&self.source, &queue.source) && matches(&self.queue, &queue.queue)
    }

    fn selects_series(&self, job: &JobTypeTotals, series: &Series) -> bool {
        matches(&self.job_type, &job.job_type) && matches(&self.cause, &series.cause.id)
    }
}

fn matches(wanted: &Option<Name>, name: &Name) -> bool {
    wanted.as_ref().is_none_or(|wanted| wanted == name)
}

/// Dead letters by the time of their death, backlog included.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Chart {
    /// The start of the first step. The last step holds the present.
    pub from: Time,
    pub step_seconds: f64,
    pub steps: usize,
    /// The counts of each job type, busiest first.
    pub job_types: Vec<ChartSeries>,
    /// Each cause with its number of dead letters in the range, busiest first.
    pub causes: Vec<(CauseId, u64)>,
    /// What is usual in each step, or null where that is not known.
    /// It is empty unless the chart shows one queue and all of its causes.
    pub usual: Vec<Option<UsualBand>>,
    /// The parts of the range in which dlqd did not observe a source of the chart. A zero there means unknown.
    pub unobserved: Vec<Gap>,
    #[serde(skip)]
    counts_by_cause: HashMap<CauseId, Vec<u64>>,
}

/// The number of dead letters of one job type in each step.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ChartSeries {
    pub job_type: Name,
    pub counts: Vec<u64>,
}

/// The number of dead letters that the detector expects in one step, and the most that it finds usual.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct UsualBand {
    pub expected: f64,
    pub upper: f64,
}

impl Chart {
    /// A chart with the steps of a range, and nothing in them.
    pub fn empty(range: Range, now: Time) -> Self {
        let RangeLayout { length, step, .. } = range.layout();
        Self {
            from: (now + step).floor(step) - length,
            step_seconds: step.seconds(),
            steps: (length.millis() / step.millis()) as usize,
            ..Self::default()
        }
    }

    /// A cause's count in each step. It is empty when the cause has no dead letter in the range.
    pub fn trend(&self, cause: &str) -> &[u64] {
        self.counts_by_cause.get(cause).map_or(&[], Vec::as_slice)
    }
}

/// A chart that still lacks its counts, with what is needed to read them from the ledger.
pub struct ChartPlan {
    chart: Chart,
    layout: RangeLayout,
    /// The id of each queue to read, with the time from which to read it.
    queues: Vec<(i64, Time)>,
    /// Where to add the counts of each selected series, by its id.
    rows: HashMap<i64, TableRows>,
    /// Where to add the counts of series that were merged into `other`. It is `None` if the query leaves them out.
    rows_of_merged: Option<TableRows>,
    job_types: CountTable,
    causes: CountTable,
}

/// A row in each of the two tables of a `ChartPlan`.
#[derive(Clone, Copy)]
struct TableRows {
    job_type: usize,
    cause: usize,
}

/// Counts with a row for each name and a column for each step. A row stays empty until it gets a count.
#[derive(Default)]
struct CountTable {
    row_by_name: HashMap<Name, usize>,
    rows: Vec<Vec<u64>>,
}

impl CountTable {
    fn row_of(&mut self, name: &Name) -> usize {
        *self.row_by_name.entry(name.clone()).or_insert_with(|| {
            self.rows.push(Vec::new());
            self.rows.len() - 1
        })
    }

    /// The rows that have a count, busiest first.
    fn into_ranked(mut self) -> Vec<(Name, Vec<u64>)> {
        let named = self.row_by_name.into_iter().map(|(name, row)| (name, mem::take(&mut self.rows[row])));
        let mut ranked: Vec<_> = named.filter(|(_, counts)| !counts.is_empty()).collect();
        ranked.sort_by_cached_key(|(name, counts)| (Reverse(counts.iter().sum::<u64>()), name.clone()));
        ranked
    }
}

impl ChartPlan {
    fn new(query: &ChartQuery, queues: &[&QueueTotals], now: Time) -> Self {
        let mut plan = Self {
            chart: Chart::empty(query.range, now),
            layout: query.range.layout(),
            queues: Vec::new(),
            rows: HashMap::default(),
            rows_of_merged: None,
            job_types: CountTable::default(),
            causes: CountTable::default(),
        };
        let selects_whole_queues = query.job_type.is_none() && query.cause.is_none();
        if selects_whole_queues {
            plan.rows_of_merged = Some(plan.rows_for(&OTHER.into(), &OTHER.into()));
        }
        let start = plan.chart.from;
        for queue in queues {
            let mut first_death = Time::MAX;
            for (_, job, series) in queue.series() {
                if series.last_seen >= start && query.selects_series(job, series) {
                    first_death = first_death.min(series.first_seen);
                    let rows = plan.rows_for(&job.job_type, &series.cause.id);
                    plan.rows.insert(series.id, rows);
                }
            }
            if first_death < Time::MAX {
                let from = if selects_whole_queues { start } else { first_death.floor(plan.layout.stored_step) };
                plan.queues.push((queue.id, from.max(start)));
            }
        }
        plan
    }

    fn rows_for(&mut self, job_type: &Name, cause: &CauseId) -> TableRows {
        TableRows { job_type: self.job_types.row_of(job_type), cause: self.causes.row_of(cause) }
    }

    pub fn read_counts(mut self, ledger: &Reader) -> Result<Chart, LedgerError> {
        let mut chart = self.chart;
        for (queue_id, from) in self.queues {
            ledger.inflow(self.layout.stored_step, queue_id, from, |bucket| {
                let step = ((bucket.start - chart.from).millis() / self.layout.step.millis()) as usize;
                if let Some(rows) = self.rows.get(&bucket.series).copied().or(self.rows_of_merged)
                    && step < chart.steps
                {
                    for counts in [&mut self.job_types.rows[rows.job_type], &mut self.causes.rows[rows.cause]] {
                        counts.resize(chart.steps, 0);
                        counts[step] += bucket.count;
                    }
                }
            })?;
        }
        for (job_type, counts) in self.job_types.into_ranked() {
            chart.job_types.push(ChartSeries { job_type, counts });
        }
        for (cause, counts) in self.causes.into_ranked() {
            chart.causes.push((cause.clone(), counts.iter().sum()));
            chart.counts_by_cause.insert(cause, counts);
        }
        Ok(chart)
    }
}

impl Engine {
    /// Every cause in `queues` that `query` selects, including those with no dead letter in its range.
    pub fn charted_causes<'a>(
        &self,
        queues: impl Iterator<Item = &'a QueueTotals>,
        query: &ChartQuery,
    ) -> Vec<CauseView> {
        let queues = queues.filter(|queue| query.selects_queue(queue));
        let series = queues.flat_map(QueueTotals::series).filter(|(_, job, series)| query.selects_series(job, series));
        self.with_resolved_times(CauseView::list(series, None, usize::MAX, self.now))
    }

    /// Starts a chart of what `query` selects in `queues`. It shows the gaps of the sources that pass `has_source`.
    pub fn plan_chart<'a>(
        &self,
        queues: impl Iterator<Item = &'a QueueTotals>,
        has_source: impl Fn(&Name) -> bool,
        query: &ChartQuery,
    ) -> ChartPlan {
        let queues: Vec<_> = queues.filter(|queue| query.selects_queue(queue)).collect();
        let mut plan = ChartPlan::new(query, &queues, self.now);
        let chart = &mut plan.chart;
        if let [queue] = queues[..]
            && query.cause.is_none()
        {
            let source = self.journal_names.in_journal(&queue.source);
            let mut start = chart.from;
            for _ in 0..chart.steps {
                let end = start + plan.layout.step;
                let band = self.detector.usual(&source, &queue.queue, query.job_type.as_deref(), start, end);
                chart.usual.push(band.map(|band| UsualBand { expected: band.expected, upper: band.upper }));
                start = end;
            }
        }
        chart.unobserved =
            self.gaps_of(|source| has_source(source) && concerns_source(query, &queues, source), chart.from);
        plan
    }
}

/// Whether a gap in observing `source` could hide something from the chart. `queues` are those that it selects.
fn concerns_source(query: &ChartQuery, queues: &[&QueueTotals], source: &Name) -> bool {
    let mut its_queues = queues.iter().filter(|queue| queue.source == *source);
    if query.queue.is_some() {
        its_queues.next().is_some()
    } else if query.cause.is_some() {
        its_queues.flat_map(|queue| queue.series()).any(|(_, job, series)| query.selects_series(job, series))
    } else {
        matches(&query.source, source)
    }
}
