fn main() -> std::process::ExitCode {
    retcd_tools::conclude(retcd_tools::utl::run(std::env::args_os().collect()))
}
