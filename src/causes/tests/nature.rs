//! Tests the nature of errors, and what it is based on.

use super::{cause, check};

/// Each row expects a nature and its basis, or only `unknown`.
#[track_caller]
fn check_nature(table: &str) {
    check(table, |message| {
        let cause = cause(message);
        match cause.nature_basis {
            Some(basis) => format!("{} by {}", cause.nature.as_str(), basis.as_str()),
            None => cause.nature.as_str().into(),
        }
    });
}

#[test]
fn a_class_may_declare_the_nature() {
    check_nature(
        "
        RetryableError: order not found  =>  transient by declared
        NonRetryableError: timed out  =>  persistent by declared
        UnrecoverableError: ECONNRESET  =>  persistent by declared
        SQLNonTransientConnectionException: No operations allowed after connection closed  =>  transient by wording
        UnrecoverableError: job stalled more than allowable limit  =>  transient by wording
        ",
    );
}

#[test]
fn a_class_whose_name_misleads_leaves_the_nature_to_the_message() {
    check_nature(
        "
        KafkaJSNonRetriableError: connect ECONNREFUSED 10.0.0.1:9092  =>  transient by code
        TransientObjectException: object references an unsaved transient instance  =>  persistent by wording
        InvalidOperationException: Another operation was started on this context  =>  unknown
        IllegalStateException: the amount must be positive  =>  persistent by wording
        ",
    );
}

#[test]
fn statuses_and_codes_decide() {
    check_nature(
        "
        Request failed with status code 429  =>  transient by code
        Request failed with status code 501  =>  persistent by code
        550 5.1.1 mailbox unavailable  =>  persistent by code
        451 4.7.1 greylisted  =>  transient by code
        connect ETIMEDOUT 10.0.0.1:443  =>  transient by code
        Aws::S3::Errors::Http503Error  =>  transient by code
        SQLSTATE[22001]: the timeout is too long  =>  persistent by code
        40001: не удалось сериализовать доступ  =>  transient by code
        cURL error 28: see the manual  =>  transient by code
        rpc error: code = InvalidArgument desc = server closed  =>  persistent by code
        ",
    );
}

#[test]
fn well_known_classes_decide() {
    check_nature(
        "
        SocketTimeoutException  =>  transient by class
        ClosedChannelException  =>  transient by class
        NullPointerException: connection closed  =>  persistent by class
        ConnectException: the sink table is missing fields  =>  persistent by wording
        ",
    );
}

#[test]
fn clear_wording_decides() {
    check_nature(
        "
        cannot connect: password authentication failed  =>  persistent by wording
        column 'timeout' does not exist  =>  persistent by wording
        요청이 3초 후 시간 초과되었습니다  =>  transient by wording
        Le délai de connexion au serveur est dépassé  =>  transient by wording
        Stream closed by the peer  =>  transient by wording
        Remote host terminated the handshake  =>  transient by wording
        SSL SYSCALL error: EOF detected  =>  transient by wording
        the accounting period is closed  =>  persistent by wording
        MongoServerError: E11000 duplicate key error  =>  persistent by wording
        MongoServerError: Document failed validation  =>  persistent by wording
        the partner answered with a server error  =>  transient by wording
        (1040, 'Too many connections')  =>  transient by wording
        cart is empty  =>  persistent by wording
        Expired before a consumer took it  =>  transient by wording
        Pushed out of a full queue  =>  transient by wording
        ",
    );
}

#[test]
fn a_word_of_infrastructure_does_not_make_a_business_error_transient() {
    check_nature(
        "
        Card network AMEX is not supported for this merchant  =>  persistent by wording
        Offline payments are disabled for this account  =>  persistent by wording
        Temporary password has expired  =>  persistent by wording
        Circuit id does not exist  =>  persistent by wording
        Lease agreement 88 was terminated  =>  unknown
        The application deadline has passed  =>  unknown
        ",
    );
}

#[test]
fn doubtful_wording_gives_no_nature() {
    check_nature(
        "
        invoice 17 is not finalized yet  =>  unknown
        Customer has not yet accepted the terms of service  =>  unknown
        The lock supplied is invalid  =>  unknown
        export failed  =>  unknown
        InterfaceError: cursor already closed  =>  unknown
        Cannot enqueue Query after fatal error  =>  unknown
        TypeError: terminated  =>  unknown
        corrupt archive: unexpected end of stream  =>  unknown
        the first import is not complete  =>  unknown
        [object Object]  =>  unknown
        null  =>  unknown
        Rejected by the consumer  =>  unknown
        Returned more often than the delivery limit allows  =>  unknown
        ",
    );
}
