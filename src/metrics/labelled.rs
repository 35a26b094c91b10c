//! Groups the totals by the labels under which they are exported. Whatever is past a cap on labels joins `other`.

use std::borrow::Cow;
use std::collections::BTreeMap;

use crate::measures::{Histogram, JobTypeTotals, QueueTotals, Totals};
use crate::model::{Cause, OTHER, Time};

/// The queues that share one pair of `source` and `queue` labels. Only `other` has more than one.
pub struct LabelledQueue<'a> {
    pub source: &'a str,
    pub queue: &'a str,
    /// This includes deleted queues, so that the counters of `other` do not fall.
    pub members: Vec<&'a QueueTotals>,
    pub job_types: BTreeMap<&'a str, LabelledJobType<'a>>,
}

/// The job types of a `LabelledQueue` that share one `job_type` label.
#[derive(Default)]
pub struct LabelledJobType<'a> {
    pub members: Vec<&'a JobTypeTotals>,
    /// By the value of the `cause` label.
    pub causes: BTreeMap<&'a str, LabelledCause<'a>>,
}

/// The series of a `LabelledJobType` that share one `cause` label.
pub struct LabelledCause<'a> {
    /// `None` for `other`.
    pub cause: Option<&'a Cause>,
    pub dead_letters: u64,
}

/// The queues to export, in order of source and name.
pub fn queues(totals: &Totals, now: Time) -> Vec<LabelledQueue<'_>> {
    let mut groups: BTreeMap<[&str; 2], LabelledQueue<'_>> = BTreeMap::new();
    for member in totals.queues(now).filter(|queue| !queue.unlabelled).chain(totals.unlabelled_queues()) {
        let source = &*member.source;
        let queue = label(&member.queue, member.unlabelled);
        let empty = || LabelledQueue { source, queue, members: Vec::new(), job_types: BTreeMap::new() };
        groups.entry([source, queue]).or_insert_with(empty).add(member);
    }
    groups.into_values().collect()
}

pub fn label(name: &str, unlabelled: bool) -> &str {
    if unlabelled { OTHER } else { name }
}

impl<'a> LabelledQueue<'a> {
    pub fn labels(&self) -> [(&'static str, &'a str); 2] {
        [("source", self.source), ("queue", self.queue)]
    }

    /// The members that still exist on their broker.
    pub fn existing(&self) -> impl Iterator<Item = &'a QueueTotals> {
        self.members.iter().copied().filter(|queue| queue.gone_at.is_none())
    }

    fn add(&mut self, queue: &'a QueueTotals) {
        self.members.push(queue);
        for job in queue.job_types.values() {
            let group = self.job_types.entry(label(&job.job_type, queue.unlabelled || job.unlabelled)).or_default();
            group.members.push(job);
            for series in job.causes.values() {
                let id = label(&series.cause.id, queue.unlabelled || series.unlabelled);
                let cause = (id != OTHER).then_some(&*series.cause);
                let sum = group.causes.entry(id).or_insert(LabelledCause { cause, dead_letters: 0 });
                sum.dead_letters += series.dead_letters;
            }
        }
    }
}

impl<'a> LabelledJobType<'a> {
    pub fn has_failed(&self) -> bool {
        self.members.iter().any(|job| job.has_failed())
    }

    /// The sum of one histogram over all members.
    pub fn histogram(&self, select: fn(&JobTypeTotals) -> &Histogram) -> Cow<'a, Histogram> {
        if let [only] = self.members[..] {
            return Cow::Borrowed(select(only));
        }
        let mut sum = Histogram::default();
        for job in &self.members {
            sum.merge(select(job));
        }
        Cow::Owned(sum)
    }
}
