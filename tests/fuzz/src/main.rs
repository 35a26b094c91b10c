//! The fuzzer's program. It compiles dlqd's parsers from their own files, and gives each input to the target that
//! `DLQD_FUZZ_TARGET` names. The modules have the same paths as in dlqd, so that their imports work unchanged.

#![no_main]

mod amqp_target;
mod causes_target;
mod format_target;

use std::sync::LazyLock;

#[allow(unused)]
#[path = "../../../src/causes/mod.rs"]
mod causes;

#[allow(unused)]
#[path = "../../../src/model"]
mod model {
    mod cause;
    mod glob;
    mod name;
    mod span;
    mod text;
    mod time;

    pub use self::{cause::*, glob::*, name::*, span::*, text::*, time::*};
}

#[allow(unused)]
#[path = "../../../src/sources"]
mod sources {
    pub mod format;
    mod payload;

    pub use self::payload::Lookup;
    pub use crate::stand_ins::SourceConfig;

    pub mod rabbitmq {
        pub mod amqp {
            pub mod message;
            pub mod methods;
            pub mod table;
            pub mod wire;
        }

        pub mod topology {
            pub use crate::stand_ins::{Binding, QueueType};
        }
    }
}

#[allow(unused)]
mod stand_ins;

static TARGET: LazyLock<fn(&[u8])> = LazyLock::new(|| match std::env::var("DLQD_FUZZ_TARGET").as_deref() {
    Ok("format") => format_target::check,
    Ok("amqp") => amqp_target::check,
    Ok("causes") => causes_target::check,
    _ => {
        eprintln!("set DLQD_FUZZ_TARGET to format, amqp or causes");
        std::process::exit(2)
    }
});

/// The byte between the parts of an input, such as a message and its stack trace. It is ASCII's record separator.
const SEPARATOR: u8 = 0x1e;

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input));
