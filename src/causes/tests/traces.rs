//! Tests that the root exception and the application's frame are found in the stack traces of each language.

use super::{cause, cause_of_stack, check};
use crate::model::Nature;

#[test]
fn finds_the_root_and_the_innermost_application_frame() {
    check(
        r#"
        Error: a␤    at f (/app/node_modules/x/i.js:1:2)␤    at async Object.charge [as run] (/app/pay.js:1:2)  =>  a in charge
        TypeError: a␤    at JSON.parse (<anonymous>)␤    at file:///app/billing/pay.mjs:1:2  =>  TypeError: a in billing/pay
        TypeError: fetch failed␤    at send (/app/a.js:1:2) {␤  [cause]: AggregateError␤      at x (node:net:1:2) {␤    [errors]: [␤      Error: connect ECONNREFUSED ::1:80␤          at y (node:net:1:2)  =>  connect ECONNREFUSED …:80 in send
        a.Outer: x␤	at com.shop.Job.run(Job.java:1)␤Caused by: a.b.Root: y␤	at java.base/java.util.Map.get(Map.java:1)␤	at com.shop.Pay$$SpringCGLIB$$0.go(<generated>)␤	at com.shop.Pay.lambda$go$3(Pay.java:1)␤	... 1 more  =>  Root: y in Pay.go
        a.b.Root: y␤	at org.postgresql.Driver.connect(Driver.java:1)␤	Suppressed: a.Other: z␤		at com.shop.Close.it(Close.java:1)␤	Caused by: a.Third: w  =>  Root: y
        a.b.Root: y␤	at org.unheard.Lib.call(Lib.java:1)␤	at com.shop.Pay.go(Pay.java:1)  =>  Root: y in Pay.go
        A.Outer: x ---> System.IO.IOException: y␤   at System.IO.File.Open()␤   at Shop.Pay.<GoAsync>d__4.MoveNext() in C:\Pay.cs:line 9␤   --- End of inner exception stack trace ---  =>  IOException: y in Pay.GoAsync
        System.Exception: y␤   위치: Shop.Pay.Go()  =>  Exception: y in Pay.Go
        Error: a␤    at f Authorization: Bearer zjjxjxzz (/app/pay.js:1:2)  =>  a in pay
        Traceback (most recent call last):␤  File "/app/a.py", line 1, in load␤    row["sku"]␤KeyError: 'sku'  =>  KeyError: 'sku' in load
        Traceback (most recent call last):␤  File "/app/a.py", line 1, in load␤    plans[name]␤KeyError: 'trial'  =>  KeyError in load
        "#,
        |stack| cause_of_stack(stack).title.clone(),
    );
}

#[test]
fn a_deploy_or_another_caller_keeps_the_id() {
    let stack = |release: &str, line: u32, caller: &str| {
        format!(
            "TypeError: no\r\n    at pay (/srv/{release}/main.{release}.js:{line}:2)\r\n    at {caller} (/srv/{release}/w.js:1:2)"
        )
    };
    assert_eq!(cause_of_stack(&stack("9f3c1ab", 1, "a")), cause_of_stack(&stack("20260302", 70, "b")));
}

#[test]
fn a_trace_in_the_message_is_read_as_one() {
    let stack = "a.b.Outer: x\n\tat com.shop.Job.run(Job.java:1)\nCaused by: a.b.Root: y\n\t... 1 more";
    assert_eq!(cause(stack), cause_of_stack(stack));
}

#[test]
fn a_wrapper_in_the_middle_may_declare_the_nature() {
    let stack =
        "a.Outer: x\nCaused by: a.NonRetryableException: y\nCaused by: a.TimeoutException: z\n\tat a.B.c(B.java:1)";
    assert_eq!(cause_of_stack(stack).nature, Nature::Persistent);
}
