//! Inflow over time.

use std::cmp::Reverse;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{Engine, Handle};
use crate::ledger::{LedgerError, STEPS};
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

impl Engine {
    fn plan_chart(&self, query: &ChartQuery) -> (Chart, Selection) {
        let (length, step, _) = query.range.layout();
        let (from, steps) = ((self.now + step).floor(step) - length, (length.millis() / step.millis()) as usize);
        let is = |wanted: &Option<Name>, name: &Name| wanted.as_ref().is_none_or(|wanted| wanted == name);
        let queues: Vec<_> = self
            .tally
            .queues(self.now)
            .filter(|queue| is(&query.source, &queue.source) && is(&query.queue, &queue.queue))
            .collect();
        let (mut ids, mut wanted) = (Vec::new(), HashMap::default());
        for (queue, job, series) in queues.iter().flat_map(|queue| queue.series()) {
            if is(&query.job_type, &job.job_type) && is(&query.cause, &series.cause.id) && series.last_seen >= from {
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
            Chart { from, step_seconds: step.seconds(), steps, job_types: Vec::new(), causes: Vec::new(), usual },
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
            let (mut job_types, mut causes) = (HashMap::<&Name, Vec<u64>>::default(), HashMap::<&Name, u64>::default());
            for (series, counts) in by_series {
                let (job_type, cause) = wanted.get(&series).unwrap_or(&other);
                *causes.entry(cause).or_default() += counts.iter().sum::<u64>();
                let sums = job_types.entry(job_type).or_insert_with(|| vec![0; chart.steps]);
                sums.iter_mut().zip(counts).for_each(|(sum, count)| *sum += count);
            }
            chart
                .job_types
                .extend(job_types.into_iter().map(|(name, counts)| ChartSeries { job_type: name.clone(), counts }));
            chart
                .job_types
                .sort_by_cached_key(|series| (Reverse(series.counts.iter().sum::<u64>()), series.job_type.clone()));
            chart.causes.extend(causes.into_iter().map(|(cause, count)| (cause.clone(), count)));
            chart.causes.sort_by_key(|(cause, count)| (Reverse(*count), cause.clone()));
            Ok(chart)
        };
        Ok(self.read(fill).await)
    }
}
