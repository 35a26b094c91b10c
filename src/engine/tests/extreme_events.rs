//! Random events with extreme values must never crash the engine, or leave a ledger that it cannot load.

use super::*;
use crate::intake::Line;

/// A valid event in which some fields have extreme values. One line in ten also has a random byte.
fn mutated_line(random: &mut fastrand::Rng) -> Vec<u8> {
    let numbers = ["0", "1", "4294967295", "18446744073709551615", "1799999990", "1800000100000", "253402300799999"];
    let texts =
        [r#""""#, r#""other""#, r#""*""#, r#""\u0000\n\"\\""#, r#""\udc00결제""#, r#""a""#, "-1e999", "null", "[{}]"];
    let kind = random.choice(["dead_letter", "dead_letter", "dead_letter", "deploy", "replay", "throughput"]).unwrap();
    let mut line = format!(r#"{{"type":"{kind}","outcome":"{}""#, random.choice(["failed", "succeeded"]).unwrap());
    for name in ["queue", "job_type", "id", "error", "error_class", "stack", "service", "version"] {
        line += &format!(r#","{name}":{}"#, if random.u8(..8) == 0 { random.choice(texts).unwrap() } else { r#""q""# });
    }
    for name in ["at", "count", "attempts", "enqueued_at", "first_failed_at"] {
        line += &format!(r#","{name}":{}"#, if random.u8(..3) == 0 { random.choice(numbers).unwrap() } else { "null" });
    }
    let mut bytes = (line + "}").into_bytes();
    if random.u8(..10) == 0 {
        let index = random.usize(..bytes.len());
        bytes[index] = random.u8(..);
    }
    bytes
}

#[test]
fn extreme_events_are_refused_or_counted_and_always_load_again() {
    for seed in 0..4 {
        let mut test = TestEngine::new(|_| {});
        let mut random = fastrand::Rng::with_seed(seed);
        let mut deaths = 0;
        for _ in 0..60 {
            let mut events = Vec::new();
            for bytes in std::iter::repeat_with(|| mutated_line(&mut random)).take(100) {
                let Ok(Some(line)) = Line::parse(&bytes) else { continue };
                let fact = line.fact(&mut test.intake, line.at.unwrap_or(test.now).min(test.now));
                deaths += u64::from(matches!(fact, Ok(Fact::DeadLetter(_))));
                events.extend(fact.map(|fact| Pushed { at: line.at, fact }));
            }
            test.engine().push(events, None);
            test.pass(Span::from_millis(1 << random.u32(..24)));
        }
        test.crash();
        assert_eq!(test.queues().iter().map(|queue| queue.dead_letters).sum::<u64>(), deaths);
        assert!(deaths > 1000);
        for event in test.journal() {
            let json = serde_json::to_vec(&event).unwrap();
            let again = Line::parse(&json).and_then(|line| line.unwrap().event(&mut test.intake));
            assert_eq!(again.map(|again| (again.at, again.seen_at)).ok(), Some((event.at, event.seen_at)), "{event:?}");
        }
    }
}
