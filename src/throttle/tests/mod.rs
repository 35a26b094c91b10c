//! Tests of the throttle controller. They run in the simulation of `test_bed`, on a virtual clock.

mod control;
mod effects;
mod leases;
mod policies;
mod test_bed;
