//! What some etcd from 3.4 on accepts on its command line, in variables or in a file, retcd's programs
//! accept with the same meaning. docs/compatibility.md lists the exceptions, which no case here makes.

mod help;
mod known;
mod member;
mod proxies;
mod settings;
mod spelling;
mod table;
mod tools;
