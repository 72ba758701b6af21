//! `--preflight`: whether a start with these settings would work. It takes no lock and writes nothing,
//! so it can run beside the etcd that is to be replaced.

mod calls;
mod certificates;
mod cluster;
mod host;
mod links;
mod peers;
mod report;

use std::process::ExitCode;

use retcd_config::MemberConfig;

use self::report::PreflightReport;
use crate::auth::TokenProvider;

pub fn run(config: &MemberConfig, warnings: &[String]) -> ExitCode {
    let mut report = PreflightReport::default();
    check_settings(config, warnings, &mut report);
    let tls = certificates::check(config, &mut report);
    host::check(config, &mut report);
    match tokio::runtime::Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => {
            runtime.block_on(cluster::check(config, tls, &mut report));
            runtime.shutdown_background();
        }
        Err(cause) => report.fail("host", cause),
    }
    super::print(&report.to_string());
    if report.has_passed() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn check_settings(config: &MemberConfig, warnings: &[String], report: &mut PreflightReport) {
    const TOPIC: &str = "settings";
    report.pass(TOPIC, format_args!("valid, for the member {:?}", config.name));
    for warning in warnings {
        report.warn(TOPIC, warning);
    }
    report.expect(TOPIC, TokenProvider::load(config));
    report.expect(TOPIC, config.root_login());
    if let Err(warning) = super::system::lock_memory(config) {
        report.warn(TOPIC, warning);
    }
    if config.force_new_cluster {
        report.warn(
            TOPIC,
            "--force-new-cluster will remove every other member, and raise the revision if any is a voter",
        );
    }
}
