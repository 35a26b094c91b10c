//! Inflow over time.

use std::cmp::Reverse;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{Engine, Handle};
use crate::ledger::{LedgerError, STEPS};
use crate::measures::{CauseView, JobTally, QueueTally, Series};
use crate::model::{CauseId, Name, OTHER, Span, Time};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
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

    /// The shortest, from an hour up, that shows a moment of this age and some time before it.
    pub fn holding(age: Span) -> Self {
        let holds = |range: &Self| range.layout().0.seconds() * 0.8 >= age.seconds();
        Self::ALL.into_iter().skip(1).find(holds).unwrap_or(Self::Month)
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

/// The queues to read, and the job type and cause of each series that is wanted.
type Selection = (Vec<i64>, HashMap<i64, (Name, CauseId)>);

impl ChartQuery {
    fn has_queue(&self, queue: &QueueTally) -> bool {
        is(&self.source, &queue.source) && is(&self.queue, &queue.queue)
    }

    fn has_series(&self, job: &JobTally, series: &Series) -> bool {
        is(&self.job_type, &job.job_type) && is(&self.cause, &series.cause.id)
    }
}

fn is(wanted: &Option<Name>, name: &Name) -> bool {
    wanted.as_ref().is_none_or(|wanted| wanted == name)
}

impl Engine {
    /// Every cause that the chart could show, whatever its range.
    pub fn charted_causes(&self, query: &ChartQuery) -> Vec<CauseView> {
        let queues = self.tally.queues(self.now).filter(|queue| query.has_queue(queue));
        let series = queues.flat_map(QueueTally::series).filter(|(_, job, series)| query.has_series(job, series));
        let resolved = |view: CauseView| CauseView { resolved_at: self.resolved.get(&view.cause).copied(), ..view };
        CauseView::list(series, None, usize::MAX, self.now).into_iter().map(resolved).collect()
    }

    fn plan_chart(&self, query: &ChartQuery) -> (Chart, Selection) {
        let (length, step, _) = query.range.layout();
        let (from, steps) = ((self.now + step).floor(step) - length, (length.millis() / step.millis()) as usize);
        let queues: Vec<_> = self.tally.queues(self.now).filter(|queue| query.has_queue(queue)).collect();
        let (mut ids, mut wanted) = (Vec::new(), HashMap::default());
        for (queue, job, series) in queues.iter().flat_map(|queue| queue.series()) {
            if query.has_series(job, series) && series.last_seen >= from {
                ids.push(queue.id);
                wanted.insert(series.id, (job.job_type.clone(), series.cause.id.clone()));
            }
        }
        ids.dedup();
        let usual = match queues[..] {
            [queue] if query.cause.is_none() => std::iter::successors(Some(from), |start| Some(*start + step))
                .take(steps)
                .map(|start| {
                    self.detector.usual(&queue.source, &queue.queue, query.job_type.as_deref(), start, start + step)
                })
                .map(|band| band.map(|band| UsualBand { expected: band.expected, upper: band.upper }))
                .collect(),
            _ => Vec::new(),
        };
        (
            Chart {
                from,
                step_seconds: step.seconds(),
                steps,
                job_types: Vec::new(),
                causes: Vec::new(),
                usual,
                trends: HashMap::default(),
            },
            (ids, wanted),
        )
    }
}

impl Handle {
    /// The outer error is that dlqd is stopping.
    pub async fn chart(&self, query: ChartQuery) -> Result<Result<Chart, LedgerError>, super::Stopped> {
        let (_, step, stored_step) = query.range.layout();
        let is_whole = query.job_type.is_none() && query.cause.is_none();
        let (mut chart, (queues, wanted)) = self.call(move |engine| engine.plan_chart(&query)).await?;
        let fill = move |ledger: &crate::ledger::Reader| {
            let mut by_series: HashMap<i64, Vec<u64>> = HashMap::default();
            for queue in queues {
                ledger.inflow(stored_step, queue, chart.from, |bucket| {
                    let index = ((bucket.start - chart.from).millis() / step.millis()) as usize;
                    if index < chart.steps && (is_whole || wanted.contains_key(&bucket.series)) {
                        by_series.entry(bucket.series).or_insert_with(|| vec![0; chart.steps])[index] += bucket.count;
                    }
                })?;
            }
            // A series that is not known any more was folded into `other`.
            let other = (Name::from(OTHER), CauseId::from(OTHER));
            let mut job_types = HashMap::<Name, Vec<u64>>::default();
            for (series, counts) in by_series {
                let (job_type, cause) = wanted.get(&series).unwrap_or(&other);
                for (all, name) in [(&mut job_types, job_type), (&mut chart.trends, cause)] {
                    let sums = all.entry(name.clone()).or_insert_with(|| vec![0; chart.steps]);
                    sums.iter_mut().zip(&counts).for_each(|(sum, count)| *sum += count);
                }
            }
            chart.job_types.extend(job_types.into_iter().map(|(job_type, counts)| ChartSeries { job_type, counts }));
            chart
                .job_types
                .sort_by_cached_key(|series| (Reverse(series.counts.iter().sum::<u64>()), series.job_type.clone()));
            chart.causes.extend(chart.trends.iter().map(|(cause, counts)| (cause.clone(), counts.iter().sum())));
            chart.causes.sort_by_key(|(cause, count)| (Reverse(*count), cause.clone()));
            Ok(chart)
        };
        Ok(self.read(fill).await)
    }
}
