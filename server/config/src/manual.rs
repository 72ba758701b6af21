//! Generates `--help` and the reference page `docs/configuration.md` from the table of settings, so that
//! neither can differ from what the program accepts.

use crate::keys::{CLIENT_ALLOWED_CN, GO_FIELDS, NESTED};
use crate::retired::{self, RetiredFlag};
use crate::table::{SETTINGS, Setting};
use crate::{Gate, GateStage};

const WIDTH: usize = 100;

pub fn help() -> String {
    let mut lines = vec![
        "Usage: retcd [flags]".to_owned(),
        "       retcd gateway start | grpc-proxy start | discovery-service [--help]\n".to_owned(),
        "Runs one member of an etcd cluster. Each flag is also a variable: --data-dir is ETCD_DATA_DIR,"
            .into(),
        "and retcd's own --etcd-version is RETCD_ETCD_VERSION. A TIME has a unit, as in 500ms or 1h30m."
            .into(),
    ];
    for section in sections() {
        lines.push(format!("\n{}:", section[0].section));
        for setting in section {
            lines.push(format!("  {}", usage(setting)));
            lines.extend(wrap(&match setting.default {
                "" | "false" => setting.help.to_owned(),
                default => format!("{} Default: {default}", setting.help),
            }));
        }
    }
    lines.push("\nFeature gates (AllAlpha and AllBeta set a whole stage):".into());
    for gate in Gate::ALL {
        lines.push(format!("  {} ({})", gate.name(), default_of(gate)));
        lines.extend(wrap(gate.help()));
    }
    lines.join("\n") + "\n"
}

/// The text of `docs/configuration.md`.
pub fn reference_page() -> String {
    let mut lines = vec![include_str!("preface.md").trim_end().to_owned()];
    let mut table = |title: &str, columns: &[&str], rows: Vec<String>| {
        lines.push(format!("\n## {title}\n\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len())));
        lines.extend(rows.iter().map(|row| format!("| {row} |")));
    };
    for section in sections() {
        let row = |setting: &Setting| {
            let default =
                if setting.default.is_empty() { String::new() } else { format!("`{}`", setting.default) };
            format!("`{}` | {default} | {}", usage(setting), setting.help)
        };
        table(section[0].section, &["Flag", "Default", "Meaning"], section.iter().map(row).collect());
    }
    let gates = Gate::ALL.map(|gate| format!("`{}` | {} | {}", gate.name(), default_of(gate), gate.help()));
    table("Feature gates", &["Gate", "Default", "Meaning"], gates.into());
    let nested = NESTED.iter().chain(GO_FIELDS).map(|(key, flag)| format!("`{key}` | `--{flag}`"));
    let flagless =
        format!("`{CLIENT_ALLOWED_CN}` | None. Admits only clients whose certificate has one of these CNs.");
    table("Nested keys", &["Key", "Flag"], nested.chain([flagless]).collect());
    let old = retired::all().map(|(name, handling)| format!("`--{name}` | {}", explain(handling)));
    table("Old flags", &["Flag", "Taken, with a warning, as"], old.collect());
    lines.join("\n") + "\n"
}

fn sections() -> impl Iterator<Item = &'static [Setting]> {
    SETTINGS.chunk_by(|a, b| a.section == b.section)
}

fn usage(setting: &Setting) -> String {
    format!("--{} {}", setting.name(), setting.placeholder).trim_end().into()
}

fn default_of(gate: Gate) -> &'static str {
    match gate.stage() {
        GateStage::Alpha => "alpha, off",
        GateStage::Beta => "beta, on",
    }
}

fn explain(handling: RetiredFlag) -> String {
    match handling {
        RetiredFlag::Renamed(new) => format!("`--{new}`"),
        RetiredFlag::Gate(gate) => format!("The gate `{}`", gate.name()),
        RetiredFlag::Debug => "`--log-level=debug`".into(),
        RetiredFlag::V2Api { .. } => "Nothing: there is no v2 API.".into(),
        RetiredFlag::V2Proxy => {
            "Nothing. The flag is refused unless it is `off`: there is no v2 proxy.".into()
        }
        RetiredFlag::Ignored { .. } => "Nothing".into(),
    }
}

fn wrap(text: &str) -> Vec<String> {
    let mut lines = Vec::<String>::new();
    for word in text.split(' ') {
        match lines.last_mut() {
            Some(line) if line.len() + word.len() < WIDTH => line.extend([" ", word]),
            _ => lines.push(format!("      {word}")),
        }
    }
    lines
}
