//! A broker that hangs or restarts.

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use super::broker::Release;
use super::site::Site;
use crate::support::Daemon;

/// Forwards to a loopback port. While `frozen`, connections stay open and carry nothing, and they never recover.
async fn relay(port: u16, frozen: watch::Receiver<bool>) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let own = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let mut frozen = frozen.clone();
            let mut broker = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
            tokio::spawn(async move {
                tokio::select! {
                    biased;
                    _ = frozen.wait_for(|frozen| *frozen) => {}
                    _ = tokio::io::copy_bidirectional(&mut client, &mut broker) => return,
                }
                std::future::pending::<()>().await;
            });
        }
    });
    own
}

#[tokio::test]
#[ignore = "needs RabbitMQ 4"]
async fn a_broker_that_hangs_is_down_and_its_deaths_count_once_afterwards() {
    let site = Site::with_orders(Release::V4).await;
    let (freeze, frozen) = watch::channel(false);
    let mut url = site.url("&tap=durable");
    for port in [site.broker.amqp, site.broker.http] {
        url = url.replace(&format!(":{port}"), &format!(":{}", relay(port, frozen.clone()).await));
    }
    let daemon = Daemon::start(&[&url], "").await;
    daemon.wait_for_metric("dlqd_source_up", &[], 1.0).await;
    site.fail("orders.placed", 0..5).await;
    site.expect(&daemon, "orders.dlq", 5, 5).await;
    freeze.send_replace(true);
    site.fail("orders.placed", 5..30).await;
    daemon.wait_for_metric("dlqd_source_up", &[], 0.0).await;
    freeze.send_replace(false);
    site.expect(&daemon, "orders.dlq", 30, 30).await;
    assert_eq!(daemon.metrics().await.sum("dlqd_dead_letters_total", &[("job_type", "orders.placed")]), Some(30.0));
}

mod long {
    use std::time::Duration;

    use serde_json::json;

    use super::super::broker::{Broker, Release};
    use super::super::site::{Site, quorum};

    on_both_releases!(a_restart_of_the_broker_is_not_inflow, a_hundred_kills_under_load_count_nothing_twice);

    async fn a_restart_of_the_broker_is_not_inflow(release: Release) {
        let mut broker = Broker::new(release).await;
        broker.api("PUT", "vhosts/shop", &json!({})).await;
        let site = Site::join(&broker, "shop").await;
        site.pair("orders", json!({}), json!({})).await;
        site.pair("mail", quorum(), quorum()).await;
        let mut daemons = Vec::new();
        for tap in ["&tap=off", "&tap=on", "&tap=durable"] {
            daemons.push(site.watch(tap, "").await);
        }
        drop(site);
        for round in 0..3 {
            let site = Site::join(&broker, "shop").await;
            for name in ["orders", "mail"] {
                site.fail(&format!("{name}.job"), 0..500).await;
                for daemon in &daemons {
                    site.expect(daemon, &format!("{name}.dlq"), 500 * (round + 1), 500 * (round + 1)).await;
                }
            }
            drop(site);
            if round < 2 {
                broker.stop().await;
                daemons[0].wait_for_metric("dlqd_source_up", &[], 0.0).await;
                broker.start().await;
            }
        }
    }

    async fn a_hundred_kills_under_load_count_nothing_twice(release: Release) {
        let site = Site::with_orders(release).await;
        let mut daemons = <[_; 2]>::from(tokio::join!(site.watch("&tap=on", ""), site.watch("&tap=durable", "")));
        let mut random = fastrand::Rng::with_seed(3);
        for round in 0..100 {
            let pause = Duration::from_millis(random.u64(..300));
            let [first, second] = &mut daemons;
            tokio::join!(site.fail("orders.placed", round * 500..(round + 1) * 500), async {
                tokio::time::sleep(pause).await;
                tokio::join!(first.restart(), second.restart());
            });
        }
        for daemon in &daemons {
            site.expect(daemon, "orders.dlq", 50_000, 50_000).await;
        }
        let tapped = daemons[1].metrics().await.sum("dlqd_dead_letters_total", &[("job_type", "orders.placed")]);
        assert_eq!(tapped, Some(50_000.0));
    }
}
