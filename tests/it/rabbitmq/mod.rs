//! Against real RabbitMQ 3.10 and 4.2. Each test has a vhost of its own on a shared node.

/// Makes a test on each release of every `async fn(Release)` that it is given.
macro_rules! on_both_releases {
    ($($test:ident),+ $(,)?) => {
        $(mod $test {
            #[tokio::test]
            #[ignore = "needs RabbitMQ 3.10"]
            async fn v3() {
                super::$test(super::Release::V3).await;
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
mod faults;
mod frameworks;
mod harmless;
mod replay;
mod rig;
mod site;
mod watching;

pub use broker::Release;
pub use rig::RabbitRig;
pub use site::Site;

crate::contract::suite!(RabbitRig, duplicates_per_crash = 20);
