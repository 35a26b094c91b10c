//! Queues that were stored before their names had to be masked, and cursors that hold such names.

use super::*;
use crate::model::Death;

const ADDRESS: &str = "ann@example.com";

#[test]
fn a_queue_that_was_stored_under_its_real_name_is_masked_and_keeps_its_totals() {
    let mut test = TestEngine::new(|_| {});
    let Fact::DeadLetter(death) = test.fact("charge", "no currency") else { unreachable!() };
    let unmasked = Death { queue: ADDRESS.into(), job_type: "a\u{1b}b".into(), ..death };
    test.engine().note(&"main".into(), Fact::DeadLetter(unmasked));
    test.pass(Span::from_secs(1));
    test.crash();
    test.crash();

    let queue = test.queue();
    assert_eq!(queue.queue, test.engine().queue_mask().name(ADDRESS));
    assert_eq!((queue.dead_letters, queue.gone), (1, false));
    let rows = test.engine().ledger.read().letters(&Default::default(), None, 10).unwrap().letters;
    assert!(rows.len() == 1 && rows[0].queue == queue.queue, "{rows:?}");
    for leak in [ADDRESS, "\u{1b}"] {
        assert!(test.metric("dlqd_dead_letters_total", leak).is_empty());
    }
}

#[test]
fn a_cursor_with_a_real_name_needs_the_key_file_and_the_others_do_not() {
    let mut test = TestEngine::new(|_| {});
    let source = Name::from("main");
    for key in ["position/jobs".to_owned(), format!("position/{ADDRESS}")] {
        test.engine().save_cursor(&source, key, Some("7".into()));
    }
    test.pass(Span::from_secs(1));
    test.crash();
    assert_eq!(test.engine().cursors_of(&source)[&format!("position/{ADDRESS}")], "7");

    std::fs::remove_file(test.folder.path().join("names.key")).unwrap();
    test.crash();
    assert_eq!(test.engine().cursors_of(&source).into_keys().collect::<Vec<_>>(), ["position/jobs"]);
}
