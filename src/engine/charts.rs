//! Inflow over time.

use std::cmp::Reverse;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{Engine, EngineHandle};
use crate::ledger::{LedgerError, STEPS};
use crate::measures::{CauseView, JobTypeTotals, QueueTotals, Series};
use crate::model::{CauseId, Name, OTHER, Span, Time};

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

impl Range {
    pub const ALL: [Self; 6] = [Self::QuarterHour, Self::Hour, Self::SixHours, Self::Day, Self::Week, Self::Month];

    pub fn as_str(self) -> &'static str {
        ["15m", "1h", "6h", "24h", "7d", "30d"][self as usize]
    }

    /// The shortest that shows a moment of this age and some time before it.
    pub fn holding(age: Span) -> Self {
        let holds = |range: &Self| range.layout().0.seconds() * 0.8 >= age.seconds();
        Self::ALL.into_iter().find(holds).unwrap_or(Self::Month)
    }

    /// Its length, the step of its chart, and the stored step that the chart is made from.
    fn layout(self) -> (Span, Span, Span) {
        let [fine, middle, coarse] = STEPS.map(|(step, _)| step);
        match self {
            Self::QuarterHour => (Span::from_mins(15), fine, fine),
            Self::Hour => (Span::from_hours(1), Span::from_mins(1), fine),
            Self::SixHours => (Span::from_hours(6), middle, middle),
            Self::Day => (Span::from_days(1), Span::from_mins(20), middle),
            Self::Week => (Span::from_days(7), coarse, coarse),
            Self::Month => (Span::from_days(30), Span::from_hours(8), coarse),
        }
    }
}

/// Everything that is given must match exactly.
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

/// Dead letters by the time of their death, backlog included.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Chart {
    /// The start of the first step. The last step holds the present.
    pub from: Time,
    pub step_seconds: f64,
    pub steps: usize,
    /// Busiest first.
    pub job_types: Vec<ChartSeries>,
    /// Each cause with its dead letters in the range, busiest first.
    pub causes: Vec<(CauseId, u64)>,
    /// For each step, when the chart is of one queue and of all causes. Null while not known.
    pub usual: Vec<Option<UsualBand>>,
    #[serde(skip)]
    trends: HashMap<CauseId, Vec<u64>>,
}

impl Chart {
    /// The steps of a range, with nothing in them.
    pub fn empty(range: Range, now: Time) -> Self {
        let (length, step, _) = range.layout();
        let from = (now + step).floor(step) - length;
        let steps = (length.millis() / step.millis()) as usize;
        let (job_types, causes, usual, trends) = Default::default();
        Self { from, step_seconds: step.seconds(), steps, job_types, causes, usual, trends }
    }

    /// A cause's count in each step. Empty when it has none in the range.
    pub fn trend(&self, cause: &str) -> &[u64] {
        self.trends.get(cause).map_or(&[], Vec::as_slice)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ChartSeries {
    pub job_type: Name,
    pub counts: Vec<u64>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct UsualBand {
    pub expected: f64,
    pub upper: f64,
}

/// What to read from the ledger, and where to add it.
#[derive(Default)]
struct Selection {
    /// Each queue, with the earliest time at which a wanted series has anything.
    queues: Vec<(i64, Time)>,
    /// Each wanted series, with its rows in the two tables below.
    rows: HashMap<i64, [usize; 2]>,
    job_types: Table,
    causes: Table,
}

/// Counts by name and step.
#[derive(Default)]
struct Table {
    rows: HashMap<Name, usize>,
    counts: Vec<Vec<u64>>,
}

impl Table {
    fn row(&mut self, name: &Name) -> usize {
        *self.rows.entry(name.clone()).or_insert_with(|| {
            self.counts.push(Vec::new());
            self.counts.len() - 1
        })
    }

    /// The rows that have anything, busiest first.
    fn ranked(mut self) -> Vec<(Name, Vec<u64>)> {
        let rows = self.rows.into_iter().map(|(name, row)| (name, std::mem::take(&mut self.counts[row])));
        let mut rows: Vec<_> = rows.filter(|(_, counts)| !counts.is_empty()).collect();
        rows.sort_by_cached_key(|(name, counts)| (Reverse(counts.iter().sum::<u64>()), name.clone()));
        rows
    }
}

impl ChartQuery {
    fn has_queue(&self, queue: &QueueTotals) -> bool {
        is(&self.source, &queue.source) && is(&self.queue, &queue.queue)
    }

    fn has_series(&self, job: &JobTypeTotals, series: &Series) -> bool {
        is(&self.job_type, &job.job_type) && is(&self.cause, &series.cause.id)
    }
}

fn is(wanted: &Option<Name>, name: &Name) -> bool {
    wanted.as_ref().is_none_or(|wanted| wanted == name)
}

impl Engine {
    /// Every cause that the chart could show, whatever its range.
    pub fn charted_causes(&self, query: &ChartQuery) -> Vec<CauseView> {
        let queues = self.totals.queues(self.now).filter(|queue| query.has_queue(queue));
        let series = queues.flat_map(QueueTotals::series).filter(|(_, job, series)| query.has_series(job, series));
        let resolved = |view: CauseView| CauseView { resolved_at: self.resolved.get(&view.cause).copied(), ..view };
        CauseView::list(series, None, usize::MAX, self.now).into_iter().map(resolved).collect()
    }

    fn plan_chart(&self, query: &ChartQuery) -> (Chart, Selection) {
        let mut chart = Chart::empty(query.range, self.now);
        let mut selection = Selection::default();
        let queues: Vec<_> = self.totals.queues(self.now).filter(|queue| query.has_queue(queue)).collect();
        for queue in &queues {
            let mut first = Time::MAX;
            for (_, job, series) in queue.series() {
                if series.last_seen >= chart.from && query.has_series(job, series) {
                    first = first.min(series.first_seen);
                    let rows = [selection.job_types.row(&job.job_type), selection.causes.row(&series.cause.id)];
                    selection.rows.insert(series.id, rows);
                }
            }
            selection.queues.extend((first < Time::MAX).then_some((queue.id, first)));
        }
        if let ([queue], None) = (&queues[..], &query.cause) {
            let step = query.range.layout().1;
            let job_type = query.job_type.as_deref();
            chart.usual = std::iter::successors(Some(chart.from), |start| Some(*start + step))
                .take(chart.steps)
                .map(|start| self.detector.usual(&queue.source, &queue.queue, job_type, start, start + step))
                .map(|band| band.map(|band| UsualBand { expected: band.expected, upper: band.upper }))
                .collect();
        }
        (chart, selection)
    }
}

impl EngineHandle {
    /// The outer error is that dlqd is stopping.
    pub async fn chart(&self, query: ChartQuery) -> Result<Result<Chart, LedgerError>, super::Stopped> {
        let (_, step, stored_step) = query.range.layout();
        let is_whole = query.job_type.is_none() && query.cause.is_none();
        let (mut chart, selection) = self.call(move |engine| engine.plan_chart(&query)).await?;
        let fill = move |ledger: &crate::ledger::Reader| {
            let Selection { queues, rows, mut job_types, mut causes } = selection;
            // A series that is not known any more was folded into `other`.
            let other = is_whole.then(|| [job_types.row(&OTHER.into()), causes.row(&OTHER.into())]);
            for (queue, first) in queues {
                let from = if is_whole { chart.from } else { first.floor(stored_step).max(chart.from) };
                ledger.inflow(stored_step, queue, from, |bucket| {
                    let index = ((bucket.start - chart.from).millis() / step.millis()) as usize;
                    let Some(&[job_type, cause]) = rows.get(&bucket.series).or(other.as_ref()) else { return };
                    if index < chart.steps {
                        for counts in [&mut job_types.counts[job_type], &mut causes.counts[cause]] {
                            counts.resize(chart.steps, 0);
                            counts[index] += bucket.count;
                        }
                    }
                })?;
            }
            let job_types = job_types.ranked().into_iter();
            let causes = causes.ranked();
            chart.job_types = job_types.map(|(job_type, counts)| ChartSeries { job_type, counts }).collect();
            chart.causes = causes.iter().map(|(cause, counts)| (cause.clone(), counts.iter().sum())).collect();
            chart.trends = causes.into_iter().collect();
            Ok(chart)
        };
        Ok(self.read(fill).await)
    }
}
