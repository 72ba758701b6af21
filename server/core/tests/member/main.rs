mod cluster;
mod contested;
mod crashes;
mod damage;
mod fixtures;
mod forced;
mod holes;
mod rig;
