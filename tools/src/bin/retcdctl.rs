fn main() -> std::process::ExitCode {
    retcd_tools::ctl::main(std::env::args_os().collect())
}
