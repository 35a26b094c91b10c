//! Tests of loading the config: a mistake gets a clear error, and values can come from the environment and from files.

use crate::support::{BINARY, dlqd};

#[tokio::test]
async fn a_mistake_gets_one_line_that_names_it_and_no_secret() {
    // Each config, with a text that its error must contain. The secrets are hunter2 and 2718281828.
    let cases = [
        ("[sources.main]\nurl = 'redis://:hunter2@127.0.0.1'\ninclud = 'a'", "includ"),
        ("[sources.main]\nurl = 'redis://:hunter2@127.0.0.1", "line 2"),
        ("[sources.main]\nurl = 'redis://:hunter2@127.0.0.1:x'", "port"),
        ("[sources.main]\nurl = 'mongodb://me:hunter2@127.0.0.1'", "mongodb://"),
        ("[sources.main]\nurl = { env = 'DLQD_TEST_UNSET' }", "DLQD_TEST_UNSET"),
        ("[sources.main]\nurl = 'redis://127.0.0.1'\npassword = 2718281828", "password"),
        ("[sources]\nmain = 'redis://:hunter2@127.0.0.1'", "main"),
        ("[receivers.oncall]\ntype = 'slack'\nurl = 'hooks/hunter2'", "receivers.oncall.url"),
        ("[receivers.oncall]\ntype = 'webhook'\nurl = 'http://127.0.0.1'\nsecret = 'hunter2'", "whsec_"),
        ("[receivers.oncall]\ntype = 'pagerduty'", "routing_key"),
        ("[http.tokens.me]\ntoken = 'hunter2'\nscope = 'admin'", "http.tokens.me.token"),
        ("[sources.main]\nurl = 'amqp://:hunter2@127.0.0.1'\nshow_payloads = true", "remove show_payloads"),
        ("[alerts]\nremind_every = 30", "remind_every"),
        ("[ledger]\nretension = '7d'", "retension"),
    ];
    let file = tempfile::NamedTempFile::new().unwrap();
    for (config, named) in cases {
        std::fs::write(&file, config).unwrap();
        let output = dlqd(&["check", "--offline", "--config", file.path().to_str().unwrap()]).await;
        assert_eq!(output.code, 2, "{config}: {output:?}");
        assert!(output.stderr.lines().count() == 1 && output.stderr.contains(named), "{config}: {output:?}");
        assert!(!output.stderr.contains("hunter2") && !output.stderr.contains("2718281828"), "{output:?}");
    }
}

#[test]
fn secrets_and_overrides_come_from_the_environment_and_from_files() {
    let folder = tempfile::TempDir::new().unwrap();
    std::fs::write(folder.path().join("key"), "whsec_a2V5\r\n").unwrap();
    let config = "\u{feff}[receivers.a]\r\ntype = 'webhook'\r\nurl = { env = 'HOOK' }\r\nsecret = { file = 'key' }\r\n";
    std::fs::write(folder.path().join("dlqd.toml"), config).unwrap();
    let check = |size: &str| {
        let variables = [
            ("DLQD_CONFIG", "dlqd.toml"),
            ("HOOK", "http://127.0.0.1"),
            // Kubernetes sets this for a service named dlqd. It must not be taken for a setting.
            ("DLQD_PORT", "tcp://x"),
            ("DLQD__LEDGER__MAX_SIZE_MIB", size),
        ];
        std::process::Command::new(BINARY)
            .args(["check", "--offline"])
            .envs(variables)
            .current_dir(&folder)
            .output()
            .unwrap()
    };
    assert!(check("64").status.success(), "{:?}", check("64"));
    assert!(String::from_utf8_lossy(&check("1").stderr).contains("max_size_mib"));
}
