//! Shows that retcd's programs accept the flags, variables and files that any etcd from 3.4 on accepts, with
//! the same meaning. docs/compatibility.md lists the exceptions, which these tests do not generate.

mod help;
mod known;
mod member;
mod proxies;
mod settings;
mod spelling;
mod table;
mod tools;
