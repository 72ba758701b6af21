fn main() -> std::process::ExitCode {
    retcd_tools::conclude(retcd_tools::ctl::run(std::env::args_os().collect()))
}
