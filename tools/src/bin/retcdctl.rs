//! The `retcdctl` program. Its commands are in `retcd_tools::ctl`.

fn main() -> std::process::ExitCode {
    retcd_tools::ctl::main(std::env::args_os().collect())
}
