//! Chooses among the sources, and applies their values to the table's defaults.

use std::path::PathBuf;

use crate::kind::{self, Syntax};
use crate::names::{Entry, Target};
use crate::retired::Fate;
use crate::{Command, Config, Error, Parsed, args, env, file};

/// Reads the arguments after the program's name, the environment, and the file that they may name.
pub fn parse(args: &[String], env: &[(String, String)]) -> Result<Parsed, Error> {
    let mut warnings = Vec::new();
    let Some(flags) = args::read(args)? else {
        return Ok(Parsed { command: Command::Help, warnings });
    };
    // The command line must be well formed even if a file then makes it void.
    let mut from_flags = Config::unresolved();
    for flag in flags.iter().filter(|flag| flag.target.name() != "initial-cluster") {
        apply(&mut from_flags, flag, &mut Vec::new()).map_err(|cause| Error::Usage(invalid(flag, &cause)))?;
    }
    if from_flags.version {
        return Ok(Parsed { command: Command::Version, warnings });
    }

    let variables = env::read(env, &mut warnings);
    let named_file = variables.iter().find(|variable| variable.place == "ETCD_CONFIG_FILE");
    let path = from_flags.config_file.or(named_file.map(|variable| PathBuf::from(&variable.text)));
    let mut config = Config::unresolved();
    let mut entries: Vec<Entry> = variables.into_iter().chain(flags).collect();
    if path.is_some() {
        warn_of_void(&entries, &mut warnings);
        entries.retain(|entry| entry.target.is_own());
    }
    refuse_shadowing(&entries)?;
    if let Some(path) = &path {
        let contents = file::read(path, &mut warnings)?;
        entries.splice(..0, contents.entries);
        config.client_allowed_cns = contents.client_allowed_cns;
        config.given.insert("config-file".into());
    }

    // Old names go first, so that a current name outranks them.
    entries.sort_by_key(|entry| matches!(entry.target, Target::Current(_)));
    for entry in &entries {
        refuse_v2(entry)?;
        apply(&mut config, entry, &mut warnings).map_err(|cause| Error::Invalid(invalid(entry, &cause)))?;
    }
    config.config_file = path;
    config.resolve(&mut warnings, crate::default_route::address);
    config.validate()?;
    warnings.dedup();
    let command = if config.preflight { Command::Preflight } else { Command::Serve };
    Ok(Parsed { command: command(Box::new(config)), warnings })
}

fn apply(config: &mut Config, entry: &Entry, warnings: &mut Vec<String>) -> Result<(), String> {
    let Entry { text, syntax, place, .. } = entry;
    match entry.target {
        Target::Current(setting) => set(config, &setting.name(), text, *syntax)?,
        Target::Retired(_, Fate::Renamed(new)) => {
            set(config, new, text, *syntax)?;
            warnings.push(format!("{place} is an old name; etcd 3.7 knows it as --{new}"));
        }
        Target::Retired(_, Fate::Gate(gate)) => {
            let pair = format!("{}={}", gate.name(), kind::boolean(text, *syntax)?);
            set(config, "feature-gates", &pair, Syntax::Go)?;
            warnings.push(format!("{place} is an old name; etcd 3.7 knows it as --feature-gates={pair}"));
        }
        Target::Retired(_, Fate::Debug) => {
            if kind::boolean(text, *syntax)? {
                set(config, "log-level", "debug", Syntax::Go)?;
            }
            warnings.push(format!("{place} is an old name; etcd 3.7 has --log-level"));
        }
        Target::Retired(_, Fate::V2 { is_switch }) => {
            if is_switch {
                kind::boolean(text, *syntax)?;
            }
            warnings.push(format!("{place} can be removed: there is no v2 API to turn off"));
        }
        Target::Retired(_, Fate::Ignored { .. }) => {
            warnings.push(format!("{place} has no effect, and can be removed"));
        }
    }
    Ok(())
}

/// The last value wins, except that gates add up.
fn set(config: &mut Config, flag: &str, text: &str, syntax: Syntax) -> Result<(), String> {
    let Some(Target::Current(setting)) = Target::named(flag) else {
        unreachable!("{flag} is missing from the table");
    };
    let mut gates = std::mem::take(&mut config.feature_gates);
    (setting.assign)(config, text, syntax)?;
    gates.extend(std::mem::take(&mut config.feature_gates));
    config.feature_gates = gates;
    config.given.insert(flag.into());
    Ok(())
}

fn invalid(entry: &Entry, cause: &str) -> String {
    format!("invalid value {:?} for {}: {cause}", entry.text, entry.place)
}

fn refuse_v2(entry: &Entry) -> Result<(), Error> {
    let is_off = || entry.text.is_empty() || kind::boolean(&entry.text, Syntax::Yaml) == Ok(false);
    if matches!(entry.target, Target::Retired(_, Fate::V2 { .. })) && !is_off() {
        return Err(Error::Invalid(format!(
            "{} asks for the v2 API or its proxy, which retcd, like etcd 3.6, does not have; \
             remove it once no client uses v2",
            entry.place
        )));
    }
    Ok(())
}

fn refuse_shadowing(entries: &[Entry]) -> Result<(), Error> {
    for flag in entries.iter().filter(|entry| entry.place.starts_with('-')) {
        let variable = flag.target.variable();
        if entries.iter().any(|entry| entry.place == variable) {
            return Err(Error::Invalid(format!(
                "conflicting environment variable {variable} is shadowed by the flag {}; remove one of them",
                flag.place
            )));
        }
    }
    Ok(())
}

fn warn_of_void(entries: &[Entry], warnings: &mut Vec<String>) {
    let void = entries.iter().filter(|entry| !entry.target.is_own() && entry.target.name() != "config-file");
    let places: Vec<&str> = void.map(|entry| entry.place.as_str()).collect();
    if !places.is_empty() {
        warnings.push(format!("a configuration file is given, so these are ignored: {}", places.join(", ")));
    }
}
