mod control;
mod effects;
mod leases;
mod policies;
mod world;
