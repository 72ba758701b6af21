//! Checks that the TLS files load, and that clients and peers will accept the certificates.

use retcd_config::{MemberConfig, Url};
use retcd_tls::{Audit, RemoteKind};

use super::PreflightReport;
use crate::listeners::{MemberTls, TlsSide};

const RENEWAL_DAYS: i32 = 30;

/// Returns the loaded TLS contexts, or `None` if the files do not load.
pub fn check(config: &MemberConfig, report: &mut PreflightReport) -> Option<MemberTls> {
    let tls = report.expect("tls", MemberTls::load(config))?;
    for side in TlsSide::both(config) {
        let topic = if side.remote_kind == RemoteKind::Peers { "peer tls" } else { "client tls" };
        if !side.listens_with_tls() {
            report.pass(topic, "not in use");
            continue;
        }
        if side.settings.cert_file.is_none() {
            report.pass(topic, "a self-signed certificate will be made");
        }
        let hosts: Vec<_> =
            side.advertised.iter().filter(|url| url.is_tls() && !url.is_unix()).map(Url::host).collect();
        let audits = report.expect(topic, retcd_tls::audit(&side.settings, side.remote_kind, &hosts));
        for audit in audits.into_iter().flatten() {
            describe(audit, topic, report);
        }
    }
    Some(tls)
}

fn describe(
    Audit { file, role, days_left, fault, doubts }: Audit,
    topic: &str,
    report: &mut PreflightReport,
) {
    let file = format_args!("{}, as a {role}", file.display());
    match fault {
        Some(fault) => report.fail(topic, format_args!("{file}: {fault}")),
        None if days_left < RENEWAL_DAYS => {
            report.warn(topic, format_args!("{file}: {} days are left; renew it", days_left.max(0)))
        }
        None => report
            .pass(topic, format_args!("{file}: matches its key, and is valid for {days_left} more days")),
    }
    for doubt in &doubts {
        report.warn(topic, format_args!("{file}: {doubt}"));
    }
}
