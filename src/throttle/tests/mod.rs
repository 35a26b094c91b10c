mod control;
mod leases;
mod policies;
mod world;
