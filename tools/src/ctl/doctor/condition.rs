//! Reads what a retcd member says of its fence, of damage and of its healing.
//!
//! Its status has the details. Its metrics have none, but they need no login, which a fenced member cannot
//! give.

use retcd_client::pb::StatusResponse;

use super::DoctorRemedy;
use crate::ctl::metrics::Metrics;

/// The beginnings of the lines in a status's `errors`.
const FENCED: &str = "retcd: fenced: ";
const DAMAGED: &str = "retcd: damaged: ";
const CANNOT_HEAL: &str = "retcd: cannot heal: ";

/// A member's condition. That of an etcd member, or of one that has said nothing, is sound.
pub(super) struct ReportedCondition {
    /// Why the member serves no clients.
    pub fence: Option<String>,
    damage: Option<String>,
    /// Why the last attempt to heal has failed.
    obstacle: Option<String>,
    is_healing: bool,
    /// The heals since the member's start.
    pub heals: u64,
    /// The old dbs that are kept as evidence.
    pub kept_dbs: u64,
}

impl ReportedCondition {
    pub fn of(status: Option<&StatusResponse>, metrics: Option<&Metrics>) -> ReportedCondition {
        let line = |beginning: &str| {
            let text = status?.errors.iter().find_map(|line| line.strip_prefix(beginning))?;
            Some(text.replace(char::is_control, " "))
        };
        let count = |name: &str| metrics.and_then(|metrics| metrics.value(name)).unwrap_or(0.0) as u64;
        let mut condition = ReportedCondition {
            fence: line(FENCED),
            damage: line(DAMAGED),
            obstacle: line(CANNOT_HEAL),
            is_healing: count("retcd_heal_in_progress") > 0,
            heals: count("retcd_heals_total"),
            kept_dbs: count("retcd_kept_dbs"),
        };
        if status.is_none() {
            condition.fence = metrics.and_then(fence_in);
            if count("retcd_heal_blocked") > 0 {
                condition.obstacle = Some("its log says why".to_owned());
            }
        }
        condition
    }

    /// Says what is wrong and how the healing goes, in words that follow the member's name.
    pub fn trouble(&self) -> Option<String> {
        let trouble = match (&self.fence, &self.damage) {
            (Some(fence), _) => format!("is fenced, and serves no clients, because {fence}"),
            (None, Some(damage)) => format!("has damage in its db, and serves its other keys: {damage}"),
            (None, None) => return None,
        };
        Some(match &self.obstacle {
            Some(obstacle) if self.is_healing => {
                format!("{trouble}. It is trying again to heal, after: {obstacle}")
            }
            Some(obstacle) => format!("{trouble}. It cannot heal: {obstacle}"),
            None if self.is_healing => format!("{trouble}. It is healing now"),
            None => format!("{trouble}. It is about to heal"),
        })
    }

    /// The next step, for a member that has trouble.
    pub fn remedy(&self) -> DoctorRemedy {
        if self.obstacle.is_some() { DoctorRemedy::UnblockHealing } else { DoctorRemedy::AwaitHealing }
    }
}

fn fence_in(metrics: &Metrics) -> Option<String> {
    let (cause, _) = metrics.by_label("retcd_fenced", "cause").find(|(_, is_fenced)| *is_fenced > 0.0)?;
    let why =
        if cause == "divergence" { "its data differs from the majority's" } else { "its db is damaged" };
    Some(why.to_owned())
}

#[test]
fn the_next_step_depends_on_whether_healing_has_met_an_obstacle() {
    let condition = |errors: &[&str]| {
        let errors = errors.iter().map(|line| (*line).to_owned()).collect();
        ReportedCondition::of(Some(&StatusResponse { errors, ..StatusResponse::default() }), None)
    };
    assert_eq!(condition(&["etcdserver: no leader"]).trouble(), None);

    let damaged = condition(&["retcd: damaged: page 7"]);
    assert_eq!(damaged.fence, None);
    assert!(damaged.trouble().unwrap().contains("page 7"));
    assert_eq!(damaged.remedy(), DoctorRemedy::AwaitHealing);

    let stuck = condition(&["retcd: fenced: its db is damaged", "retcd: cannot heal: no\x1broom"]);
    assert!(stuck.trouble().unwrap().ends_with("because its db is damaged. It cannot heal: no room"));
    assert_eq!(stuck.remedy(), DoctorRemedy::UnblockHealing);
}
