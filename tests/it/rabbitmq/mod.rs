//! Tests against real RabbitMQ 3.10 and 4.2. Most have a vhost of their own on a node that they share.

/// Turns each `async fn(Release)` that it is given into two tests, one for each release. The one for 3.10 is
/// among the long tests.
macro_rules! on_both_releases {
    ($($test:ident),+ $(,)?) => {
        $(mod $test {
            mod long {
                #[tokio::test]
                #[ignore = "needs RabbitMQ 3.10"]
                async fn v3() {
                    super::super::$test(super::super::Release::V3).await;
                }
            }

            #[tokio::test]
            #[ignore = "needs RabbitMQ 4"]
            async fn v4() {
                super::$test(super::Release::V4).await;
            }
        })+
    };
}

mod audit;
mod broker;
mod cluster;
mod faults;
mod fixture;
mod formats;
mod frameworks;
mod harmless;
mod peeking;
mod plans;
mod relay;
mod replay;
mod vhost;
mod watching;

pub use broker::Release;
pub use fixture::RabbitFixture;
pub use vhost::TestVhost;

crate::contract::suite!(RabbitFixture, duplicates_per_crash = 20);
