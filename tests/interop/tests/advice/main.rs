//! Shows that what the tools tell an operator is true, and that the commands which they recommend work.

#[macro_use]
mod operator;

mod check;
mod doctor;
mod first_starts;
mod migrating;
mod preflight;
mod reclaim;
