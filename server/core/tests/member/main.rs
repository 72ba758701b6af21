mod cluster;
mod crashes;
mod damage;
mod fixtures;
mod rig;
