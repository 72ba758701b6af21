mod catching_up;
mod leases;
mod model;
mod rig;
mod statistics;
mod upkeep;
mod watches;
