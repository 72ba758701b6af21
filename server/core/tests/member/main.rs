mod cluster;
mod crashes;
mod damage;
mod fixtures;
mod holes;
mod rig;
