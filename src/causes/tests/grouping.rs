//! Tests which errors share a cause, and what their titles say.

use super::{cause, check, classifier};
use crate::model::Failure;

#[test]
fn titles_keep_what_tells_causes_apart() {
    check(
        r#"
        Order ORD-2026-1 of Jean-Luc van Dijk (cus_twMOz) failed on Tue, 3 March 2026  =>  Order … of … (…) failed on …
        Cannot read properties of undefined (reading 'invoice_total')
        duplicate key value violates unique constraint "uk_6dotkott2kjsp8vw4d0m25fb7"  =>  duplicate key value violates unique constraint 'uk_6dotkott2kjsp8vw4d0m25fb7'
        "items[3].price" must be a number  =>  'items[…].price' must be a number
        data/items/3/price must be number  =>  …/price must be number
        connect ECONNREFUSED 10.0.0.1:5432  =>  connect ECONNREFUSED …:5432
        connect ECONNREFUSED ::1:5432  =>  connect ECONNREFUSED …:5432
        dial tcp [::1]:6379: i/o timeout  =>  dial tcp […]:6379: i/o timeout
        GET https://api.example.com/v2/orders/17?x=1 returned 503  =>  GET …/orders returned 503
        order 503 has 404 lines  =>  order … has … lines
        SQLite Error 8: 'attempt to write a readonly database'  =>  SQLite Error 8: attempt to write a readonly database
        Class "App\Billing\Ledger" not found  =>  Class 'App\Billing\Ledger' not found
        cannot open C:\Users\Ann\Report  =>  cannot open …
        SQLSTATE 40P01, ORA-00060, error 21211
        coupon code 1234 is used up  =>  coupon code … is used up
        tenant acme has no plan for KRW  =>  tenant … has no plan for …
        invoice address 123456 has no coupon  =>  invoice address … has no coupon
        failed with {"id":"a1","error":{"code":"card_declined","message":"Card of Jane Doe failed"}}  =>  failed with error: code:card_declined, message:Card of … failed
        502 Bad Gateway: <html><body>anything</body></html>  =>  502 Bad Gateway: …
        김민준님의 주문 17은 3초 후 취소되었습니다  =>  …님의 주문 …은 … 후 취소되었습니다
        java.util.concurrent.ExecutionException: java.net.ConnectException: refused  =>  ConnectException: refused
        could not save; nested exception is a.b.LockException: busy  =>  LockException: busy
        "#,
        |message| cause(message).title.clone(),
    );
}

#[test]
fn values_do_not_split_a_cause() {
    for messages in [
        ["Cannot read upload a17.csv: bad header", "Cannot read upload Spring price list.csv: bad header"],
        ["(SQL: insert into `t` (`a`) values (book, Ann Lee))", "(SQL: insert into `t` (`a`) values (lamp, Joe))"],
        ["** (KeyError) key :a not found in: %{b: 1}", "** (KeyError) key :a not found in: %{c: true, d: nil}"],
        [
            "run() must be an array, called in /app/Charge.php on line 8",
            "run() must be an array, called in /app/Order.php on line 9",
        ],
        [r#"copy failed: {"path":"sales/north.csv"}"#, r#"copy failed: {"path":"stock/items/winter.csv"}"#],
        ["1 item failed", "12 items failed"],
        ["need $1.50", "need 1,000.00 EUR"],
        ["Unknown date format: next Tuesday", "Unknown date format: unknown"],
        ["Cannot convert large to a BigInt", "Cannot convert 1.5 to a BigInt"],
        ["olga_park is no member in acme", "wei.chen is no member in globex"],
        ["최유진 회원의 포인트가 부족합니다", "남궁민수 회원의 포인트가 부족합니다"],
        ["부산 지역은 배송하지 않습니다", "제주 지역은 배송하지 않습니다"],
        ["用户张伟的余额不足", "用户李小龙的余额不足"],
        ["no \u{1b}[1;31mcurrency\u{1b}[0m is set", "no\u{a0}currency is set"],
        ["Prüfung fehlgeschlagen", "Pru\u{308}fung fehlgeschlagen"],
        ["사용자 김민준님의 주문 없음", "사용자 \u{110b}\u{1175}서연\u{1102}\u{1175}\u{11b7}의 주문 없음"],
        ["bad value ''", "bad value 'two words'"],
        ["line 1: sku is required", "line 1: sku is required, line 7: sku is required"],
        ["주문 17은 없습니다", "주문 12는 없습니다"],
        ["no user jane@example.com", "no user +14155550151"],
        ["Unterminated string in JSON at position 9", "Unexpected end of JSON input"],
        ["read tcp 10.0.0.1:50001->10.0.0.2:5432: reset", "read tcp 10.0.0.3:50002->10.0.0.4:5432: reset"],
    ] {
        assert_eq!(cause(messages[0]).id, cause(messages[1]).id, "{messages:?}");
    }
}

#[test]
fn near_misses_stay_apart() {
    for messages in [
        ["cURL error 6: see the manual", "cURL error 7: see the manual"],
        ["App\\Jobs\\Charge has been attempted too many times", "App\\Jobs\\Ship has been attempted too many times"],
        ["function Shop.Tax.rate/1 is undefined", "function Shop.Mail.send/2 is undefined"],
        ["status code 404", "status code 410"],
        ["failed with error 21211", "failed with error 21610"],
        ["connect ECONNREFUSED 10.0.0.1:5432", "connect ECONNREFUSED 10.0.0.1:6379"],
        ["expected number, received string", "expected string, received number"],
        ["link invoice to order: order is missing", "link invoice to order: invoice is missing"],
        ["lacks permission billing:read", "lacks permission billing:write"],
        ["{'a@example.com': (451, b'Greylisted')}", "{'a@example.com': (552, b'Mailbox full')}"],
        ["Periode ist geschlossen", "Konto ist geschlossen"],
        ["load user: connection refused", "load user: permission denied"],
        ["Failed to call Stripe", "Failed to call Twilio"],
        ["open '/app/config/rates.json'", "open '/app/config/zones.json'"],
    ] {
        assert_ne!(cause(messages[0]).id, cause(messages[1]).id, "{messages:?}");
    }
}

#[test]
fn an_empty_failure_has_one_cause() {
    let nothing = classifier().classify(&Failure::default());
    let blanks = classifier().classify(&Failure { class: Some(""), message: Some(" "), stack: Some("\n") });
    assert_eq!((nothing.cause.title.as_str(), nothing.error.as_str()), ("No error recorded", ""));
    assert_eq!(nothing.cause, blanks.cause);
}

/// Stored ids outlive upgrades. When this fails, raise `METHOD_VERSION` and then update it.
#[test]
fn ids_change_only_with_the_method() {
    let mut classifier = classifier();
    let mut ids = String::new();
    for line in super::properties::fixture().lines() {
        let record: serde_json::Value = serde_json::from_str(line).unwrap();
        let [class, message, stack] = ["error_class", "error", "stack"].map(|field| record[field].as_str());
        ids += &classifier.classify(&Failure { class, message, stack }).cause.id;
    }
    let digest = siphasher::sip::SipHasher13::new().hash(ids.as_bytes());
    assert_eq!(format!("{} {digest:x}", classifier.method()), "3-7d144956 2b967fd8cea1a4de");
}
