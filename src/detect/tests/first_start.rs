//! What pages, and what does not, when little is known: at first start and after blind time.

use super::*;

#[test]
fn a_steady_flow_never_pages_without_history() {
    for (seed, rate) in (1..).zip([0.02, 0.2, 1.0, 5.0, 50.0, 500.0].repeat(4)) {
        let mut history = History::seeded(seed);
        history.flow(0.0..(5000.0_f64 / rate).min(3.0 * HOUR), rate, &death("timeout")).run().none();
        // A plain file has no word of sight.
        history.events.drain(..2);
        history.run().none();
    }
}

#[test]
fn a_steady_flow_in_bursts_never_pages() {
    for (period, size) in [(1.0, 100), (5.0, 200), (30.0, 40), (120.0, 50)] {
        let mut history = History::new();
        every(period, 0.5..40.0 * period).for_each(|at| (0..size).for_each(|_| _ = history.died(at, &death("x"))));
        history.run().none();
    }
}

#[test]
fn a_flow_that_was_running_at_first_start_never_pages_whatever_the_backlog_says() {
    for (seed, rate) in (1..).zip([0.2, 2.0, 50.0].repeat(3)) {
        for (running_for, complete_since, read_at) in
            [(20.0, Some(-9.0 * DAY), 0.2), (20.0, Some(-20.0), 3.0), (20.0, None, 0.2), (400.0, Some(-DAY), 5.0)]
        {
            let mut history = History::seeded(seed);
            let moments = history.moments(-running_for..0.0, rate);
            history.backlog(moments, read_at, &death("x")).backlog_read(read_at, complete_since);
            history.flow(0.0..(3000.0 / rate).min(2.0 * HOUR), rate, &death("x")).run().none();
        }
    }
}

#[test]
fn an_old_backlog_never_pages_and_does_not_hide_a_flood() {
    for ended in [-1.0, -HOUR, -40.0 * DAY] {
        let mut history = History::new();
        let moments = history.moments(ended - 2.0..ended, 500.0);
        history.backlog(moments, 0.1, &death("x")).backlog_read(0.1, Some(ended - 2.0)).depth(0.1, 1000);
        history.run().none();
        history.stream(4.0..6.0, 200.0, &death("x")).run().one(4.0..4.3);
    }
}

#[test]
fn a_pushed_old_backlog_never_pages() {
    let mut history = History::new();
    for at in every(0.01, -DAY..-DAY + 10.0).chain(every(0.01, -HOUR..-HOUR + 10.0)) {
        history.late(at, 1.0, Fact::DeadLetter(death("x")));
    }
    history.flow(1.0..600.0, 1.0, &death("x")).run().none();
}

#[test]
fn an_outage_soon_after_a_pushed_history_pages_for_every_job_type() {
    for (pause, deaths_per_push) in [(4.0, 1), (4.0, 3), (20.0, 3), (65.0, 1)] {
        let mut history = History::new();
        for job_type in 0..9 {
            let death = death_of(&format!("job{job_type}"), "x");
            history.late(-2.0 * HOUR, 0.1, Fact::DeadLetter(death.clone()));
            for _ in 0..deaths_per_push {
                history.stream(0.1 + pause..20.0 + pause, 3.0 / f64::from(deaths_per_push), &death);
            }
        }
        let changes = history.play(20.0 + pause).1;
        assert_eq!(changes.pages().len(), 9, "after {pause} s:\n{changes}");
    }
}

#[test]
fn with_no_history_an_outage_pages_if_the_quiet_before_it_would_have_held_forty_dead_letters() {
    for (quiet, rate) in [(4.0, 10.0), (14.0, 3.0), (40.0, 1.0), (200.0, 0.2)] {
        History::new().stream(quiet..quiet + 600.0, rate, &death("x")).run().one(quiet..quiet + 300.0);
    }
}

#[test]
fn a_queue_that_appears_after_a_fast_clock_was_corrected_pages() {
    let mut detector = Detector::new(&DetectConfig::default());
    let mut changes = Vec::new();
    let mut history = History::new();
    let corrected = 5.0 - 2.0 * HOUR;
    history.at(corrected, Fact::ClockJumped { by_millis: -7_200_000 });
    history.depth(corrected + 60.0, 0).stream(corrected + 61.0..corrected + 81.0, 3.0, &death("x"));
    for event in &history.events {
        detector.handle(event, &mut changes);
    }
    Changes(changes).one(corrected + 61.0..corrected + 81.0);
}

#[test]
fn a_flood_on_a_quiet_queue_pages_within_a_third_of_a_second() {
    let flood =
        |history: &mut History, at: f64| _ = history.stream(at..at + 2.0, 200.0, &death("x")).run().one(at..at + 0.3);
    flood(&mut History::new(), 3.0);
    flood(History::new().depth(0.05, 0), 0.1);
    flood(History::new().depth(0.05, 700), 3.0);
    flood(History::new().backlog_read(0.05, Some(-HOUR)), 0.1);
    flood(History::new().flow(0.0..2.0 * DAY, 1.0 / HOUR, &death("x")), 2.0 * DAY);
}

#[test]
fn a_flood_in_the_first_moments_pages_after_a_deploy_or_once_it_stops() {
    History::new().deploy(0.05, "v2").stream(0.1..9.0, 200.0, &death("x")).run().one(0.1..0.5);
    History::new().deploy(0.05, "v2").stream(0.1..HOUR, 2.0, &death("x")).run().none();
    let changes = History::new().stream(0.1..0.2, 3000.0, &death("x")).run();
    assert_eq!(changes.one(6.0..8.0).cause_title.as_deref(), Some("x"));
    changes.resolved(60.0..80.0);
}

#[test]
fn a_queue_that_is_found_in_mid_flood_pages() {
    for found in [8.0, HOUR] {
        let mut history = History::new();
        history.depth(found, 600).backlog_read(found, Some(found - 3.0));
        every(0.005, found - 3.0..found).for_each(|at| _ = history.late(at, found, Fact::DeadLetter(death("x"))));
        history.run().one(found..found + 0.1);
    }
}

#[test]
fn a_tap_that_attaches_late_to_a_steady_flow_does_not_page() {
    History::new().depth(6.0, 900).backlog_read(6.0, None).flow(6.0..100.0, 50.0, &death("x")).run().none();
}

#[test]
fn five_a_second_after_a_deploy_page_within_seconds() {
    for (at, within) in [(5.0, 20.0), (60.0, 5.0), (DAY, 5.0)] {
        let changes = History::new().deploy(at, "v2").stream(at + 0.5..at + 30.0, 5.0, &death("x")).run();
        assert_eq!(changes.one(at..at + within).version.as_deref(), Some("v2"));
    }
}

#[test]
fn a_flood_on_top_of_a_young_flow_pages() {
    let mut history = History::new();
    history.flow(0.0..100.0, 1.0, &death("x")).stream(20.0..25.0, 200.0, &death("x")).run().one(20.0..21.0);
}

#[test]
fn the_backlog_warms_the_baseline_as_far_as_it_is_complete() {
    let start = |complete_since: f64, rate: f64| {
        let mut history = History::new();
        let moments = history.moments(complete_since..0.0, rate);
        history.backlog(moments, 1.0, &death("x")).backlog_read(1.0, Some(complete_since));
        history.flow(0.0..HOUR, 0.05, &death("x")).run()
    };
    start(-5.0 * DAY, 1.0 / HOUR).one(0.0..5.0 * MINUTE);
    // removeOnFail has left only the last hundred.
    start(-2000.0, 0.05).none();
}

#[test]
fn rises_in_depth_are_judged_as_the_flow_that_they_stand_for() {
    let rises = |history: &mut History, during: Range<f64>, rate: f64| {
        for at in every(10.0, during) {
            let count = history.moments(0.0..10.0, rate).len() as u32;
            if count > 0 {
                history.died(at, &Death { count, ..death_of("unknown", "none") });
            }
        }
    };
    for rate in [0.1, 2.0, 50.0] {
        let mut history = History::new();
        rises(history.depth(0.1, 5000), 10.0..HOUR, rate);
        history.run().none();
        rises(&mut history, HOUR..HOUR + 300.0, 20.0 * rate);
        rises(&mut history, HOUR + 300.0..2.0 * HOUR, rate);
        let changes = history.run();
        changes.one(HOUR..HOUR + 31.0);
        changes.resolved(HOUR + 300.0..HOUR + 600.0);
    }
    let mut history = History::new();
    rises(history.depth(0.1, 0), 10.0..60.0, 200.0);
    history.run().one(10.0..10.1);
}

/// Blind from one hour until two, when everything that died meanwhile arrives.
fn caught_up(mut history: History, stamped_on_arrival: bool) -> Changes {
    history.sight(HOUR, SourceStatus::Starting).sight(2.0 * HOUR, SourceStatus::Up);
    for event in history.events.iter_mut().filter(|event| matches!(event.fact, Fact::DeadLetter(_))) {
        if (HOUR..2.0 * HOUR + 1.0).contains(&seconds(event.at)) {
            event.seen_at = time(2.0 * HOUR + 1.0);
            event.at = if stamped_on_arrival { event.seen_at } else { event.at };
        }
    }
    history.run()
}

#[test]
fn catching_up_is_no_burst_but_trouble_that_goes_on_pages() {
    let mut history = History::new();
    history.flow(0.0..3.0 * HOUR, 0.1, &death("x"));
    caught_up(history.clone(), false).none();
    caught_up(history.clone(), true).none();
    caught_up(history.clone().flow(1.2 * HOUR..1.4 * HOUR, 3.0, &death("y")).clone(), false).none();
    let changes = caught_up(history.flow(1.5 * HOUR..2.1 * HOUR, 3.0, &death("y")).clone(), false);
    let since = changes.one(2.0 * HOUR..2.0 * HOUR + 2.0).evidence.as_ref().unwrap().since;
    assert!((seconds(since) - 1.5 * HOUR).abs() < 15.0, "{changes}");
}

#[test]
fn blind_time_is_not_quiet_time() {
    let mut history = History::new();
    history.flow(0.0..20.0, 2.0, &death("x")).sight(20.0, SourceStatus::Starting).sight(DAY, SourceStatus::Up);
    history.flow(DAY..DAY + HOUR, 2.0, &death("x")).run().none();
}

#[test]
fn workers_with_a_slow_clock_or_none_still_page() {
    for stamp in [|at: f64| at - 20.0 * MINUTE, |_| -1.8e9] {
        let mut history = History::new();
        every(0.2, HOUR..HOUR + 300.0).for_each(|at| _ = history.late(stamp(at), at, Fact::DeadLetter(death("x"))));
        let changes = history.run();
        changes.one(HOUR..HOUR + 40.0);
        changes.resolved(HOUR + 300.0..HOUR + 400.0);
    }
}
