//! The `retcdutl` program. Its commands are in `retcd_tools::utl`.

fn main() -> std::process::ExitCode {
    retcd_tools::conclude(retcd_tools::utl::run(std::env::args_os().collect()))
}
