//! Tests what is masked, and what must stay readable.

use super::{check, classifier};
use crate::model::Failure;

#[track_caller]
fn check_masked(table: &str) {
    check(table, |text| classifier().mask(text).into_owned());
}

#[test]
fn hides_what_was_typed_in_full_width() {
    let typed = "ｊａｎｅ＠ｅｘａｍｐｌｅ．ｃｏｍ，０９０－１２３４－５６７８";
    assert_eq!(
        classifier().classify(&Failure { message: Some(typed), ..Failure::default() }).error,
        "<email>，<phone>"
    );
    assert_eq!(classifier().mask(typed), "<email>，<phone>");
    assert_eq!(classifier().mask("請求ＰＤＦ"), "請求ＰＤＦ");
}

#[test]
fn hides_emails() {
    check_masked(
        r#"
        no mailbox for jane.o'neil+x@mail.example.co.uk.  =>  no mailbox for <email>.
        welcome:jane@example.com:17  =>  welcome:<email>:17
        welcome:jane@example.com  =>  welcome:<email>
        to jane@example.com-2026  =>  to <email>-2026
        /users/jane%2Bx%40example.com/orders  =>  /users/<email>/orders
        next=%252Fu%253Fto%253Djane%2540example.com  =>  next=%252Fu%253Fto%253D<email>
        {"to":"jane\u0040example.com"}  =>  {"to":"<email>"}
        jürgen@bücher.example ist ungültig  =>  <email> ist ungültig
        홍길동@example.com으로 발송 실패  =>  <email>으로 발송 실패
        无法发送到jane@example.com请重试  =>  无法发送到<email>请重试
        bad address 'jane@example'  =>  bad address '<email>'
        sent to jane.doe@exa...  =>  sent to <email>
        to jane(at)example.com failed  =>  to <email> failed
        to jane.doe [at] example [dot] com failed  =>  to <email> failed
        Some(at).filter(it) or list[at].name, text[at]
        jane@163.com bounced  =>  <email> bounced
        "#,
    );
}

#[test]
fn hides_phone_card_account_and_national_numbers() {
    check_masked(
        r#"
        call +1 (415) 555-0151 or (415) 555-0152 or 415.555.0153  =>  call <phone> or <phone> or <phone>
        +44 (0)20 7946 0958, 020 7946 0958, 07700900123  =>  <phone>, <phone>, <phone>
        06 12 34 56 78 et 0044 20 7946 0958  =>  <phone> et <phone>
        010-0123-4567, 01001234567, 02-123-4567, 821001234567  =>  <phone>, <phone>, <phone>, <phone>
        Anruf an 0151/23456789 am 01/02/2026  =>  Anruf an <phone> am 01/02/2026
        sms-17-010-0123-4567-1700000000  =>  sms-17-<phone>-1700000000
        otp_01001234567  =>  otp_<phone>
        sms:+14155550151  =>  sms:<phone>
        to=%2B82%2010%200123%204567&x=1  =>  to=<phone>&x=1
        to=%2B1+415+555+0151  =>  to=<phone>
        phone number 4155550151 is invalid  =>  phone number <phone> is invalid
        SMS to 4155550151 failed  =>  SMS to <phone> failed
        4242424242424242, 4000 0566 5566 5556, 3782-822463-10005  =>  <card>, <card>, <card>
        charge-4242424242424242  =>  charge-<card>
        card 4242424242424241 fails its check  =>  card <card> fails its check
        DE89 3704 0044 0532 0130 00 and GB82WEST12345698765432  =>  <account> and <account>
        계좌번호 110-123-456789 오류  =>  계좌번호 <account> 오류
        078-05-1120, 900101-1234567, 111.444.777-35  =>  <national-id>, <national-id>, <national-id>
        11010519491231002X  =>  <national-id>
        ssn=078051120  =>  ssn=<national-id>
        "#,
    );
}

#[test]
fn hides_credentials_and_tokens() {
    check_masked(
        r#"
        postgres://svc:p@ss/w#rd!@db:5432/shop?x=1 refused  =>  postgres://<secret>@db:5432/shop?x=1 refused
        redis://:hunter2@10.0.0.1:6379  =>  redis://<secret>@10.0.0.1:6379
        amqp://app:a/34@mq/prod  =>  amqp://<secret>@mq/prod
        https://abcdef@sentry.example.com/1  =>  https://<secret>@sentry.example.com/1
        root:hunter2@tcp(db:3306)/shop  =>  root:<secret>@tcp(db:3306)/shop
        jdbc:oracle:thin:scott/tiger@db:1521:orcl  =>  jdbc:oracle:thin:scott/<secret>@db:1521:orcl
        Server=db;Password=two words;Pooling=true  =>  Server=db;Password=<secret>;Pooling=true
        host=db password=a&b,c) dbname=shop  =>  host=db password=<secret>) dbname=shop
        PGPASSWORD=secret psql --password hunter2  =>  PGPASSWORD=<secret> psql --password <secret>
        password: dragon  =>  password: <secret>
        password: correct horse battery staple  =>  password: <secret>
        the password is 'open sesame'  =>  the password is '<secret>'
        login with password dragon failed  =>  login with password <secret> failed
        비밀번호 abc123!이 틀렸습니다  =>  비밀번호 <secret>이 틀렸습니다
        {"clientSecret": "a\"b", "apiKey":"k", "n":1}  =>  {"clientSecret": "<secret>", "apiKey":"<secret>", "n":1}
        "{\"access_token\":\"abc\",\"n\":1}"  =>  "{\"access_token\":\"<secret>\",\"n\":1}"
        {:password=>"abc"} <token>abc</token>  =>  {:password=>"<secret>"} <token><secret></token>
        {"password":␤  "abc"}  =>  {"password":␤  "<secret>"}
        ?X-Amz-CauseSignature=0a1b&key=abcdefgh&page=2  =>  ?X-Amz-CauseSignature=<secret>&key=<secret>&page=2
        body%3Dx%26password%3Dhunter2%26page%3D2  =>  body%3Dx%26password%3D<secret>%26page%3D2
        (Authorization: Bearer abc.def) failed  =>  (Authorization: Bearer <secret>) failed
        {'Authorization': 'Basic dXNlcjpwdw=='}  =>  {'Authorization': 'Basic <secret>'}
        Authorization: Digest username="a", response="b"  =>  Authorization: Digest <secret>
        Cookie: a=1; session=xyz␤next  =>  Cookie: <secret>␤next
        Invalid API Key provided: abc123def  =>  Invalid API Key provided: <secret>
        token 0123456789abcdef0123 was revoked  =>  token <secret> was revoked
        used sk_test_FAKE0123456789 and AKIAFAKEFAKEFAKE0123.  =>  used <secret> and <secret>.
        got eyJhbGciOiJub25lIn0.eyJhIjoxfQ.c2ln.  =>  got <secret>.
        got fAk3xQ9zLm2Pq8Rt/5Vw1Yb7Nc4Hd6Jg0Ks+3Ue== back  =>  got <secret> back
        GET /password-reset/3f2a9c1b7d4e5f60718293a4b5c6d7e8?a=1  =>  GET /password-reset/<secret>?a=1
        https://a.example/invite/0b5e7c52-8f3d-4c1a-9d27-6a1f0e4b7c33 bounced  =>  https://a.example/invite/<secret> bounced
        GET /orders/0b5e7c52-8f3d-4c1a-9d27-6a1f0e4b7c33/confirm/17  =>  GET /orders/0b5e7c52-8f3d-4c1a-9d27-6a1f0e4b7c33/confirm/17
        Command # 1 (AUTH default s3cr3tvalue) of pipeline  =>  Command # 1 (AUTH <secret>) of pipeline
        args beginning with: '3' 'AUTH' 'app' 'hunter22'  =>  args beginning with: '3' 'AUTH' '<secret>'
        AUTH hunter22 was refused  =>  AUTH <secret> was refused
        ERR AUTH <password> called without any password  =>  ERR AUTH <password> called without any password
        AUTH PLAIN failed: 535  =>  AUTH PLAIN failed: 535
        POST https://chat.example/bot/v2/hook/0b5e7c52-8f3d-4c1a-9d27-6a1f0e4b7c33 failed  =>  POST https://chat.example/bot/v2/hook/<secret> failed
        POST https://hooks.slack.com/services/T0/B0/abc failed  =>  POST https://hooks.slack.com/<secret> failed
        -----BEGIN PRIVATE KEY-----␤abc␤-----END PRIVATE KEY----- is bad  =>  -----BEGIN PRIVATE KEY-----<secret>-----END PRIVATE KEY----- is bad
        "#,
    );
}

#[test]
fn hides_echoed_payloads() {
    check_masked(
        r#"
        Failing row contains (1, Jane (Inc). Doe,␤Elm St, null).␤next  =>  Failing row contains (<data>).␤next
        Failing row contains (1, Jane D  =>  Failing row contains (<data>
        Key (a, b)=(Jane (x), 2) already exists.  =>  Key (a, b)=(<data>) already exists.
        [parameters: {'a': ['Jane']}]␤(Background)  =>  [parameters: <data>]␤(Background)
        at [Source: (String)"{"a":"Jane"}"; line: 1, column: 2]  =>  at [Source: <data>; line: 1, column: 2]
        [type=missing, input_value={'a': 'jan...e.net'}, input_type=dict]  =>  [type=missing, input_value=<data>, input_type=dict]
        Duplicate entry 'Jane O'Neil' for key 'name'  =>  Duplicate entry '<data>' for key 'name'
        dup key: { name: "Jane" }  =>  dup key: {<data>}
        Unexpected token 'j', ..."to": jane.doe@e"... is not valid JSON  =>  Unexpected token 'j', <data> is not valid JSON
        insert into t (a) values ('Jane'), ('Joe') - failed  =>  insert into t (a) values (<data>) - failed
        GenericMessage [payload=Order(a=Jane), headers={id=1}]  =>  GenericMessage [payload=<data>, headers={id=1}]
        Can't deserialize data [[123, 34]] from topic [a]  =>  Can't deserialize data [<data>] from topic [a]
        bad payload {"a":"}Jane"}: no id  =>  bad payload {<data>}: no id
        {"name":"Jane Doe","firstName":"Jane","dob":"1990-01-01"}  =>  {"name":"<data>","firstName":"<data>","dob":"<data>"}
        User(last_name=van Dijk, age=3)  =>  User(last_name=<data>, age=3)
        rejected value [Jane]; codes  =>  rejected value [<data>]; codes
        "#,
    );
}

#[test]
fn hides_the_values_in_sql_statements() {
    check_masked(
        r#"
        UPDATE `people` SET `profile` = '{\"given\":\"Ann\"}' WHERE `id` = 4  =>  UPDATE `people` SET `profile` = '<data>' WHERE `id` = 4
        select * from t where a = 'O''Neil' and b like N'%Ann%' or c in ('x', lower('y'))  =>  select * from t where a = '<data>' and b like N'<data>' or c in ('<data>', lower('<data>'))
        DELETE FROM t␤WHERE city = "Leeds"; no column 'town'  =>  DELETE FROM t␤WHERE city = "<data>"; no column 'town'
        (SQL: insert into `t` (`a`, `b`) values (Ann O'Neil, 14 Mill Lane), (Joe, ?))  =>  (SQL: insert into `t` (`a`, `b`) values (<data>))
        (SQL: update `t` set `a` = Ann and Joe, `b` = 14 Mill Lane where `id` = 4 limit 1)  =>  (SQL: update `t` set `a` = <data>, `b` = <data> where `id` = 4 limit 1)
        (SQL: select * from "t" where "a" in (Ann, Joe) and "b" like %Lee%)  =>  (SQL: select * from "t" where "a" in (<data>) and "b" like <data>)
        Batch entry 0 INSERT INTO t (a) VALUES ('Ann, Leeds') was aborted: no type 'x'  =>  Batch entry 0 INSERT INTO t (a) VALUES (<data>) was aborted: no type 'x'
        update "t" set "a" = $1 where "t"."id" = "u"."id" - column 'a' is too long
        insert into `t` (`a`, `b`, `c`) values (?, :b, NULL)
        insert into `t` (`a`) values (Guns N' Roses) failed  =>  insert into `t` (`a`) values (<data>) failed
        update `t` set `a` = 'Ann' where `id` = 4 - Unknown column 'a'  =>  update `t` set `a` = '<data>' where `id` = 4 - Unknown column 'a'
        cannot insert into view 'totals'
        could not select a plan from the list: 'gold' is not one of the allowed values (a, b)
        "#,
    );
}

#[test]
fn hides_values_in_xml_yaml_and_pairs() {
    check_masked(
        r#"
        <wsse:Password Type="x">two words</wsse:Password>  =>  <wsse:Password Type="x"><secret></wsse:Password>
        <FirstName>ann lee</FirstName><token><![CDATA[a<b]]></token>  =>  <FirstName><data></FirstName><token><secret></token>
        {"name":"password","value":"abc"},{"name":"page","value":"2"}  =>  {"name":"password","value":"<secret>"},{"name":"page","value":"2"}
        {"Value": "abc", "Key": "db_password"}  =>  {"Value": "<secret>", "Key": "db_password"}
        {"field":"dob","code":"past","rejectedValue":"2988-04-02"}  =>  {"field":"dob","code":"past","rejectedValue":"<data>"}
        <add key="ApiKey" value="abc"/>  =>  <add key="ApiKey" value="<secret>"/>
        <name>password</name><value>a b</value>  =>  <name>password</name><value><secret></value>
        - name: DB_PASSWORD␤  value: abc  =>  - name: DB_PASSWORD␤  value: <secret>
        password: |␤  one␤␤  two␤user: app  =>  password: |␤  <secret>␤user: app
        db:␤  secret: >-␤    one␤  port: 1  =>  db:␤  secret: >-␤    <secret>␤  port: 1
        {"field":"password","message":"is too short"}
        "#,
    );
}

#[test]
fn hides_all_the_words_of_a_passphrase() {
    check_masked(
        "
        login failed password=correct tulip29 staple  =>  login failed password=<secret>
        passphrase=horse and battery was refused  =>  passphrase=<secret> was refused
        password=abc for user app  =>  password=<secret> for user app
        GET /login?password=abc took too long  =>  GET /login?password=<secret> took too long
        ",
    );
}

#[test]
fn hides_numbers_with_special_spaces_and_hyphens() {
    for separator in ["\u{a0}", "\u{2009}", "\u{202f}", "\u{3000}", "\u{2011}", "\u{2013}"] {
        assert_eq!(classifier().mask(&["5555", "5555", "5555", "4444"].join(separator)), "<card>", "{separator:?}");
    }
}

#[test]
fn hides_the_arguments_in_frames() {
    check_masked(
        r#"
        #0 /app/a.php(5): Auth->login('ann', 'hunter2')␤#1 [internal function]: run(Array, 7)  =>  #0 /app/a.php(5): Auth->login(<data>)␤#1 [internal function]: run(Array, 7)
        ** (ArgumentError) no␤    :erlang.binary_to_integer("Ann")␤    (shop 0.1.0) lib/a.ex:2: Shop.run(%{"to" => "Ann"})  =>  ** (ArgumentError) no␤    :erlang.binary_to_integer(<data>)␤    (shop 0.1.0) lib/a.ex:2: Shop.run(<data>)
        ** (FunctionClauseError) no␤␤    # 1␤    %{"to" => "Ann"}␤␤    lib/a.ex:2: Shop.run/1  =>  ** (FunctionClauseError) no␤␤    # 1␤    <data>␤␤    lib/a.ex:2: Shop.run/1
        "#,
    );
}

#[test]
fn leaves_ids_versions_and_names_of_jobs() {
    check_masked(
        "
        1 42 1234567890 1700000000000 1541815603606036480 2026030212345678 20260302091544 000000012345
        01012345-0101-4234-8123-010123456789 01ARZ3NDEKTSV4RRFFQ69G5FAV 507f1f77bcf86cd799439011 V1StGXR8_Z5jdHi6B-myT
        ORD-2026-467316 123-1234567-1234567 INV-0001-0002 2026-0302-1234-5678 20260302-0930-1234 1700000000000-0
        pi_3MtwBwLkdIwHu7ix28a3tqPa cus_NffrFeUfNV2Hib 0ujtsYcgvSTl8PAuAdqWYSMnLOv repeat:a1b2c3:1700000000000
        9f3c1ab 4242424 e83c5163316f89bfbde7d9ab23ca2e25604af290 v1.2.3 1.2.3-rc.1+20260302091544 2026.03.02.1234
        2026-03-02T09:15:44+09:00 02.03.2026 2026-03-02-0915 api@1.2.3 web@9f3c1ab web@canary release-2026.03.02-1234
        send-email:12345 reset-password:send auth:login token:refresh email.send password-reset sms:17 card:12
        reset-password:12345 refresh-token:42 send-otp:12345 gift-card-1700000000000 com.shop.PasswordResetRequested
        https://github.com/acme/shop/commit/e83c5163316f89bfbde7d9ab23ca2e25604af290
        https://ci.example.com:8443/job/deploy/1234567890?branch=main
        ",
    );
}

#[test]
fn leaves_sentences_and_frames_readable() {
    check_masked(
        r#"
        password authentication failed for user "app" (using password: YES)
        invalid token: expired; token is missing; Bearer token required; basic authentication failed
        failed to refresh token: ECONNRESET
        {"password":"is required","token":null,"name":"ValidationError","error":"token_revoked"}
        Unexpected token '<' at position 12
        Signature verification failed; payload too large (1048577 bytes)
        connect ECONNREFUSED 192.168.100.200:5432 after 1500.250 ms, 1,234,567.89 EUR
        INSERT INTO t (a) VALUES ($1)
        at x (/app/node_modules/.pnpm/@aws-sdk+client-s3@3.500.0/node_modules/@aws-sdk/a.js:1:2)
        at java.base@17.0.2/java.util.concurrent.FutureTask@2d3379b4 AbstractAutowireCapableBeanFactory2Impl
        "#,
    );
}

#[test]
fn a_shorter_random_word_is_a_token_in_an_error_and_an_id_elsewhere() {
    check(
        "
        refused fAk3xQ9zLm2Pq8Rt5Vw1Yb  =>  refused <secret>
        no payment pi_3MtwBwLkdIwHu7ix28a3tqPa in HTTPSConnectionPoolXMLHttpRequest
        ",
        |text| classifier().mask_stack(text),
    );
    check_masked("fAk3xQ9zLm2Pq8Rt5Vw1Yb");
}

#[test]
fn a_long_stack_keeps_its_start_its_root_and_its_end() {
    let frames = "\tat org.springframework.Proxy.invoke(Proxy.java:1)\n".repeat(2000);
    let stack =
        format!("a.Outer: x\n{frames}Caused by: a.Root: jane@example.com\n\tat a.B.c(B.java:1)\n{frames}\t... 9 more");
    let masked = classifier().mask_stack(&stack);
    assert!(masked.len() <= 16 << 10);
    assert!(masked.starts_with("a.Outer: x\n") && masked.ends_with("... 9 more"));
    assert!(masked.contains("Caused by: a.Root: <email>\n\tat a.B.c(B.java:1)"));
}

#[test]
fn a_secret_that_straddles_a_limit_leaves_no_part() {
    let mut classifier = classifier();
    let secrets = [
        "zqzqzq.zqzq@zqzq.com",
        "zqzqzq%40zqzq.com",
        "password=zqzqzqzqzq",
        "redis://a:zqzqzqzq@b",
        "4242 4242 4242 4242",
    ];
    // A long token shrinks to a placeholder, which brings later text within the limit.
    for lead in [String::new(), format!("token={} ", "x".repeat(9000)), format!("token%3D{} ", "x".repeat(9000))] {
        for limit in [1024, 4096, 4608] {
            for (padding, secret) in (limit - 45..limit + 2).flat_map(|padding| secrets.map(|secret| (padding, secret)))
            {
                let message = format!("{lead}{} {secret} and so on", ".".repeat(padding));
                let found = classifier.classify(&Failure { message: Some(&message), ..Failure::default() });
                assert!(found.error.len() <= 1024);
                let shown = format!("{} {}", found.error, found.cause.title);
                assert!(!shown.contains("zq") && !shown.contains("42"), "{secret} after {padding}: {shown}");
            }
        }
    }
}

#[test]
fn passwords_in_command_lines() {
    check_masked(
        "
        Command failed: curl -s -u admin:hunter2 https://example.com  =>  Command failed: curl -s -u <secret> https://example.com
        Command '['curl', '--user', 'admin:hunter2', '-v']' failed  =>  Command '['curl', '--user', '<secret>', '-v']' failed
        mysqldump -uroot -phunter2 --port 3306 shop  =>  mysqldump -uroot -p<secret> --port 3306 shop
        redis-cli -a hunter2 ping  =>  redis-cli -a <secret> ping
        mkdir -p exports && sort -u names
        ",
    );
}
