//! Random settings for a member, written as flags and variables, or as a file.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::path::Path;

use fastrand::Rng;
use retcd_testkit::Port;

use super::spelling::{self, ValueKind, pick};
use super::table::Flag;

const RANDOM_SETTINGS: usize = 9;

pub struct Ports {
    pub client: Port,
    pub peer: Port,
    pub metrics: Port,
}

#[derive(Default)]
pub struct Settings {
    pub args: Vec<String>,
    pub variables: Vec<(String, String)>,
    pub file: Option<Vec<u8>>,
    pub is_tls: bool,
    /// Each flag that is set, with its plain value.
    pub values: Vec<(Flag, String)>,
}

impl Settings {
    /// `known` has the flags that the etcd under test takes. Any other can only be a variable or a key.
    pub fn random(
        rng: &mut Rng,
        table: &BTreeMap<String, Flag>,
        known: &BTreeSet<String>,
        ports: &Ports,
    ) -> Settings {
        let is_tls = rng.u8(..3) == 0;
        let scheme = if is_tls { "https" } else { "http" };
        let mut needed = vec![
            ("listen-client-urls", format!("{scheme}://{}", ports.client.address())),
            ("advertise-client-urls", format!("{scheme}://{}", ports.client.address())),
            ("listen-peer-urls", ports.peer.url()),
            ("listen-metrics-urls", ports.metrics.url()),
            ("heartbeat-interval", "10".into()),
            ("election-timeout", "100".into()),
            // The releases have different defaults for these.
            ("logger", "zap".into()),
            ("enable-grpc-gateway", "true".into()),
            ("auto-compaction-mode", "periodic".into()),
        ];
        if is_tls {
            needed.extend([("cert-file", "cert.pem".into()), ("key-file", "key.pem".into())]);
        }
        let mut values = Vec::from_iter(needed.into_iter().map(|(name, value)| (table[name].clone(), value)));
        for flag in rng.choose_multiple(table.values(), RANDOM_SETTINGS) {
            if !flag.name.starts_with("listen-") {
                values.retain(|(earlier, _)| earlier.current_name != flag.current_name);
                values.push((flag.clone(), pick(rng, &flag.values)));
            }
        }
        rng.shuffle(&mut values);
        let mut settings = Settings { is_tls, values, ..Settings::default() };
        if rng.bool() {
            settings.write_file(rng, table);
        } else {
            settings.write_flags_and_variables(rng, known);
        }
        settings
    }

    pub fn prepare(&self, dir: &Path, tls_files: &[(&str, &Path)]) {
        for (name, source) in tls_files {
            std::fs::copy(source, dir.join(name)).unwrap();
        }
        if let Some(bytes) = &self.file {
            std::fs::write(dir.join("etcd.yaml"), bytes).unwrap();
        }
    }

    fn write_flags_and_variables(&mut self, rng: &mut Rng, known: &BTreeSet<String>) {
        for (flag, value) in &self.values {
            let text = spelling::for_go(rng, flag.kind, value);
            if !known.contains(&flag.name) || rng.u8(..3) == 0 {
                self.variables.push((spelling::variable("ETCD", &flag.name), text));
                continue;
            }
            let name = format!("{}{}", pick(rng, &["--", "--", "-"]), flag.name);
            match flag.kind {
                ValueKind::Switch if value == "true" && rng.bool() => self.args.push(name.clone()),
                ValueKind::Switch => self.args.push(format!("{name}={text}")),
                _ if rng.bool() => self.args.push(format!("{name}={text}")),
                _ => self.args.extend([name.clone(), text]),
            }
            // A template's own, unset variable follows the flags that a user has put in front.
            if flag.name.ends_with("-urls") && rng.u8(..6) == 0 {
                self.args.push(format!("{name}="));
            }
        }
    }

    fn write_file(&mut self, rng: &mut Rng, table: &BTreeMap<String, Flag>) {
        let mut root = Section::default();
        for (flag, value) in &self.values {
            let key = flag.nested_key.as_deref().unwrap_or(&flag.name);
            root.insert(key, flag.kind, value);
        }
        // etcd ignores a key that is left at the top when it should be nested.
        let nested = Vec::from_iter(table.values().filter(|flag| is_only_read_nested(flag)));
        for leftover in rng.choose_multiple(nested, 2) {
            root.insert(&leftover.name, leftover.kind, &pick(rng, &leftover.values));
        }
        let mut text = String::new();
        let step = pick(rng, &[" ", "  ", "    "]);
        root.write(rng, "", step, &mut text);
        self.file = Some(spelling::saved(rng, &text));
        if rng.bool() {
            self.args.extend(["--config-file".into(), "etcd.yaml".into(), "--name=void".into()]);
        } else {
            self.variables.push(("ETCD_CONFIG_FILE".into(), "etcd.yaml".into()));
            self.variables.push(("ETCD_MAX_WALS".into(), "void".into()));
        }
    }
}

impl std::fmt::Display for Settings {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let file = String::from_utf8_lossy(self.file.as_deref().unwrap_or_default()).replace('\0', "");
        write!(f, "flags: {:?}\nvariables: {:?}\nfile:\n{file}", self.args, self.variables)
    }
}

fn is_only_read_nested(flag: &Flag) -> bool {
    flag.nested_key.as_ref().is_some_and(|key| key.starts_with(char::is_lowercase))
}

#[derive(Default)]
struct Section {
    values: Vec<(String, ValueKind, String)>,
    sections: BTreeMap<String, Section>,
}

impl Section {
    fn insert(&mut self, key: &str, kind: ValueKind, value: &str) {
        match key.split_once('.').filter(|_| !key.starts_with("test.")) {
            Some((section, rest)) => {
                self.sections.entry(section.into()).or_default().insert(rest, kind, value)
            }
            None => self.values.push((key.into(), kind, value.into())),
        }
    }

    fn write(&self, rng: &mut Rng, indent: &str, step: &str, text: &mut String) {
        for (key, kind, value) in &self.values {
            let gap = pick(rng, &["", "", "", " "]);
            writeln!(text, "{indent}{key}{gap}:{}", spelling::for_yaml(rng, *kind, value, indent)).unwrap();
        }
        for (key, section) in &self.sections {
            writeln!(text, "{indent}{key}:").unwrap();
            section.write(rng, &format!("{indent}{step}"), step, text);
        }
    }
}
