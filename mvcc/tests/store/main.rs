mod leases;
mod model;
mod rig;
mod upkeep;
mod watches;
