//! The caps on labels bound `/metrics`. They do not decide what exists.

use super::*;
use crate::measures::Totals;

const DEAD_LETTERS: &str = "dlqd_dead_letters_total";
const ERRORS: &str = "dlqd_errors_total";

fn with_small_caps(config: &mut Config) {
    config.metrics.max_job_types = 10;
    config.metrics.max_causes = 20;
}

/// Reports one death for each of many job types, each with a cause of its own.
fn fail_with_distinct_names(test: &mut TestEngine, count: usize) {
    for number in 0..count {
        test.fail(1, &word(number), &format!("{} is broken", word(number)));
    }
}

fn count_of(test: &mut TestEngine, job_type: &str) -> Option<u64> {
    test.queue().job_types.iter().find(|job| job.job_type == job_type).map(|job| job.dead_letters)
}

#[test]
fn labels_are_capped_and_totals_stay_exact() {
    let mut test = TestEngine::new(with_small_caps);
    fail_with_distinct_names(&mut test, 3000);
    assert_eq!(test.queue().dead_letters, 3000);
    assert_eq!(test.metric(DEAD_LETTERS, "").iter().filter(|count| **count > 0.0).count(), 11);
    assert_eq!(test.metric(ERRORS, "").len(), 21);

    test.pass(Span::from_hours(2));
    test.fail(2, "charge", "no currency");
    test.pass(Span::from_secs(1));
    test.crash();
    assert_eq!(test.metric(DEAD_LETTERS, r#"job_type="charge""#), [2.0], "an idle label makes room");
    assert_eq!(test.metric(DEAD_LETTERS, r#"job_type="other""#), [2991.0]);
    assert_eq!(test.metric(ERRORS, "").iter().sum::<f64>(), 3002.0);
    assert_eq!(test.queue().dead_letters, 3002);
    assert_eq!(test.causes(&CauseFilter::default())[0].title, "no currency");
}

#[test]
fn a_cause_keeps_its_label_when_its_job_types_are_past_the_cap() {
    let mut test = TestEngine::new(with_small_caps);
    for number in 0..3000 {
        test.fail(1, &word(number), "no currency");
    }
    let cause = test.causes(&CauseFilter::default()).remove(0);
    assert_eq!(test.metric(ERRORS, &format!(r#"job_type="other",cause="{}""#, cause.cause)), [2990.0]);
    assert_eq!(cause.dead_letters, 3000);
}

#[test]
fn what_alerts_or_repeats_has_its_own_totals_and_sample_after_a_flood_of_names() {
    let mut test = TestEngine::new(|config| {
        with_small_caps(config);
        let rule = serde_json::json!({ "rules": { "money": { "job_type": "charge", "critical": true } } });
        config.detect = serde_json::from_value(rule).unwrap();
    });
    fail_with_distinct_names(&mut test, 3000);
    test.fail(1, "charge", "no currency");
    test.fail(1, "rare", "no luck");
    test.fail(50, "ship", "no address");
    test.pass(Span::from_secs(1));
    test.crash();

    assert_eq!(["charge", "ship", "rare"].map(|job_type| count_of(&mut test, job_type)), [Some(1), Some(48), None]);
    let alerts = test.engine().alerts();
    let cause = alerts.iter().find(|view| view.alert.job_type == Some("charge".into())).unwrap().alert.cause.clone();
    let samples: Vec<SampleView> = test.engine().ledger.read().samples(cause.as_ref().unwrap(), 9, |_| true).unwrap();
    assert_eq!(samples[0].error, "no currency");
    assert_eq!(test.causes(&CauseFilter { cause, ..CauseFilter::default() })[0].last_hour, 1);
    assert_eq!(test.metric(DEAD_LETTERS, r#"job_type="other""#), [3042.0]);
}

#[test]
fn queues_past_the_cap_exist_and_their_depths_add_up() {
    let mut test = TestEngine::new(|config| config.metrics.max_queues = 1);
    let state = |queue: &str, depth| QueueState { queue: queue.into(), depth, ..QueueState::default() };
    test.report(state("second", Some(3)));
    test.report(state("third", Some(4)));
    let third = QueueView::new(test.engine().totals().find("main", "third").unwrap(), Time::EPOCH);
    assert_eq!((third.depth, third.has_label), (Some(4), false));
    assert_eq!(test.metric("dlqd_depth", r#"queue="other""#), [7.0]);
    assert_eq!(test.metric("dlqd_depth", "").len(), 2);

    test.report(state("third", None));
    assert_eq!(test.metric("dlqd_depth", r#"queue="other""#), [0.0; 0], "a sum with an unknown part is unknown");
}

#[test]
fn the_registry_of_queues_is_bounded() {
    let mut totals = Totals::new(&Config::default().metrics);
    for number in 0..30_000 {
        totals.queue(&"push".into(), &word(number).into()).missed += 1;
    }
    assert_eq!(totals.queues(Time::EPOCH).count(), 20_001);
    assert_eq!(totals.queues(Time::EPOCH).map(|queue| queue.missed).sum::<u64>(), 30_000);
}

#[test]
fn no_counter_of_other_falls_while_names_come_and_go() {
    let mut test = TestEngine::new(|config| {
        config.metrics.max_job_types = 3;
        config.metrics.max_causes = 4;
    });
    let mut random = fastrand::Rng::with_seed(1);
    let mut other_before = [0.0; 2];
    for deaths in 1..=400 {
        test.fail(1, &word(random.usize(..8)), &format!("{} is broken", word(random.usize(..4))));
        test.pass(Span::from_mins(random.i64(0..30)));
        if deaths % 100 == 0 {
            test.crash();
        }
        let other: [f64; 2] = [
            test.metric(DEAD_LETTERS, r#"job_type="other""#).iter().sum(),
            test.metric(ERRORS, r#"job_type="other",cause="other""#).iter().sum(),
        ];
        assert!(other[0] >= other_before[0] && other[1] >= other_before[1], "{other_before:?} fell to {other:?}");
        other_before = other;
        assert_eq!(test.metric(ERRORS, "").iter().sum::<f64>(), f64::from(deaths));
        assert_eq!(test.queue().dead_letters, deaths as u64);
    }
}
