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
fn reads_php() {
    check(
        r#"
        Error: Call to total() on null in /app/Jobs/Charge.php:4␤Stack trace:␤#0 /app/worker.php(5): App\Jobs\Charge->handle(NULL)␤#1 {main}  =>  Call to total() on null in Charge::handle
        PHP Fatal error:  Uncaught TypeError: no in /app/a.php:4␤Stack trace:␤#0 /app/worker.php(7): charge()␤#1 {main}␤  thrown in /app/a.php on line 4  =>  TypeError: no in charge
        UnexpectedValueException: gone away in /app/vendor/db/Db.php:9␤Stack trace:␤#0 /app/Jobs/Charge.php(5): Acme\Db->run('select 1')␤#1 /app/worker.php(5): App\Jobs\Charge->save()␤#2 {main}␤␤Next Acme\QueryException: query failed in /app/vendor/db/Db.php:7␤Stack trace:␤#0 {main}  =>  UnexpectedValueException: gone away in Charge::save
        DivisionByZeroError: Division by zero in /app/Charge.php:6␤Stack trace:␤#0 /app/Charge.php(6): intdiv(1, 0)␤#1 [internal function]: App\Jobs\Charge->App\Jobs\{closure}(0)␤#2 {main}  =>  DivisionByZeroError: Division by zero in Charge::{closure}
        Exception: no in /app/Charge.php:6␤Stack trace:␤#0 [internal function]: App\Charge->{closure:App\Charge::lines():6}(0)␤#1 {main}  =>  Exception: no in Charge::{closure}
        #0 /app/Jobs/Charge.php(5): Acme\Db->run()␤#1 /app/worker.php(5): App\Jobs\Charge->save()␤#2 {main}  =>  No error recorded in Charge::save
        "#,
        |stack| cause_of_stack(stack).title.clone(),
    );
}

#[test]
fn reads_elixir() {
    check(
        r#"
        ** (KeyError) key :total not found in: %{name: "Ann"}␤    lib/shop/charge.ex:3: Shop.Workers.Charge.total/1␤    r.exs:5: (file)  =>  KeyError: key :total not found in: %… in Charge.total
        ** (ArithmeticError) bad argument␤    :erlang.div(1, 0)␤    (shop 0.1.0) lib/charge.ex:4: anonymous fn/1 in Shop.Charge.lines/1  =>  ArithmeticError: bad argument in Charge.lines
        ** (Protocol.UndefinedError) not implemented␤    (elixir 1.14.0) lib/enum.ex:690: Enum.count/1␤    (shop) lib/charge.ex:13: Shop.Charge.count(%{"a" => 1})  =>  UndefinedError: not implemented in Charge.count
        ** (exit) exited in: GenServer.call(#PID<0.104.0>, {:charge, "Ann"}, 10)␤    ** (EXIT) time out␤    (elixir 1.14.0) lib/gen_server.ex:1038: GenServer.call/3␤    lib/charge.ex:10: Shop.Charge.call/1  =>  exit: exited in: GenServer.call(…) ** (EXIT) time out in Charge.call
        "#,
        |stack| cause_of_stack(stack).title.clone(),
    );
}

#[test]
fn reads_rust() {
    check(
        r#"
        thread 'worker-1' (22914) panicked at src/billing.rs:2:96:␤no total␤note: run with `RUST_BACKTRACE=1` to display a backtrace  =>  no total in billing
        thread 'main' panicked at 'no total', src/jobs/billing.rs:2:96  =>  no total in jobs/billing
        thread 'main' panicked at src/main.rs:2:96:␤no total␤stack backtrace:␤   0: __rustc::rust_begin_unwind␤             at /rustc/5980761/library/std/src/panicking.rs:689:5␤   4: core::option::Option<T>::unwrap␤   5: <shop::billing::Job as shop::Run>::run::{{closure}}␤             at ./src/main.rs:2:96  =>  no total in Job::run
        thread 'main' panicked at src/main.rs:2:96:␤no total␤stack backtrace:␤  16:     0x55611bd72972 - core[c1f1a4ba060b9bfa]::panicking::panic␤  17:     0x55611bd358b6 - shop::billing::parse::ha3a088fd2a4d3ff5  =>  no total in billing::parse
        cannot charge␤␤Caused by:␤    0: no card␤    1: empty wallet␤␤Stack backtrace:␤   0: anyhow::error::<impl anyhow::Error>::msg␤   1: shop::charge  =>  cannot charge Caused by: …: no card …: empty wallet in shop::charge
        "#,
        |stack| cause_of_stack(stack).title.clone(),
    );
}

#[test]
fn a_recovered_panic_of_go_is_blamed_on_the_function_that_panicked() {
    let stack = "goroutine 1 [running]:\nruntime/debug.Stack()\n\t/usr/local/go/src/runtime/debug/stack.go:26 +0x5e\n\
                 main.report()\n\t/app/w.go:4 +0x2b\npanic({0x4af520?, 0x5802f0?})\n\t/usr/local/go/src/runtime/panic.go:860\n\
                 main.again()\n\t/app/w.go:5 +0x25\npanic({0x4af520?, 0x5802f0?})\n\t/usr/local/go/src/runtime/panic.go:860\n\
                 main.charge(...)\n\t/app/w.go:6\nmain.run()\n\t/app/w.go:7 +0x3d";
    assert_eq!(cause_of_stack(stack).function.as_deref(), Some("main.charge"));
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
