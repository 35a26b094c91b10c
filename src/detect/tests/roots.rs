//! Tests that the errors of one outage get roots that match, and that unrelated errors do not.

use crate::causes::{CausesConfig, Classifier};
use crate::detect::root_of;
use crate::model::{Failure, Root};

fn root_in(function: &str, error: &str) -> Root {
    let stack = format!("Error: {error}\n    at {function} (/app/src/jobs.js:10:5)");
    let failure = Failure { class: None, message: Some(error), stack: Some(&stack) };
    let classified = Classifier::new(&CausesConfig::default()).unwrap().classify(&failure);
    root_of(&classified.cause, &classified.error).unwrap()
}

fn root(error: &str) -> Root {
    root_in("run", error)
}

#[test]
fn an_error_names_its_dependency_as_exactly_as_it_can() {
    for (error, expected) in [
        ("connect ECONNREFUSED 127.0.0.1:5432", "product:PostgreSQL"),
        ("terminating connection due to administrator command", "product:PostgreSQL"),
        ("the database system is not yet accepting connections", "product:PostgreSQL"),
        (r#"connection to server at "db" (10.0.0.5), port 5432 failed: Connection refused"#, "product:PostgreSQL"),
        ("dial tcp 10.0.0.5:5432: connect: connection refused", "product:PostgreSQL"),
        ("Can't reach database server at `db.internal`:`5432`", "product:PostgreSQL"),
        ("Error 111 connecting to cache:6379. Connection refused.", "product:Redis"),
        ("Lost connection to MySQL server during query", "product:MySQL"),
        ("connect ECONNREFUSED 10.1.2.3:41234", "port:41234"),
        ("connect ECONNREFUSED ::1:41234", "port:41234"),
        ("[Errno 111] Connect call failed ('127.0.0.1', 41234)", "port:41234"),
        ("getaddrinfo ENOTFOUND db.internal", "host:db.internal"),
        ("503 Service Unavailable from https://api.stripe.com/v1/charges", "host:api.stripe.com"),
        ("connect ETIMEDOUT api.stripe.com:443", "host:api.stripe.com"),
        ("Connection terminated unexpectedly", "connection:unknown"),
        ("read ECONNRESET", "connection:unknown"),
    ] {
        assert_eq!(root(error).as_str(), expected, "{error}");
    }
}

#[test]
fn the_errors_of_a_database_on_any_port_match_each_other_and_nothing_else() {
    let outage = ["connect ECONNREFUSED 127.0.0.1:41234", "the database system is shutting down", "write EPIPE"];
    let outage = outage.map(root);
    assert!(outage.iter().all(|a| outage.iter().all(|b| a.matches(b))));
    for error in [
        "connect ECONNREFUSED 127.0.0.1:41235",
        "connect ECONNREFUSED 127.0.0.1:6379",
        "connect ETIMEDOUT 52.1.2.3:443",
        "Request failed with status code 503",
        "deadlock detected",
        r#"password authentication failed for user "app""#,
    ] {
        assert!(!outage.iter().all(|known| known.matches(&root(error))), "{error}");
    }
}

#[test]
fn any_other_error_has_one_root_whichever_function_met_it() {
    let error = r#"column "vat" does not exist"#;
    assert_eq!(root_in("charge", error), root_in("refund", error));
    assert!(!root(error).is_dependency());
    assert!(!root(error).matches(&root("Unknown currency")));
}
