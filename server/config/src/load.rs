//! Decides which of the flags, the variables and the file apply, and sets their values over the table's
//! defaults.
//!
//! Any settings that start some etcd from 3.4 on must start retcd. So a setting that etcd has dropped keeps
//! the meaning that it had. A bad value for it fails the start only if it is a flag, because newer etcd
//! ignores the variable and the key.

use std::path::PathBuf;

use crate::kind::{self, Syntax};
use crate::names::{GivenValue, KnownFlag, ValueSource};
use crate::retired::RetiredFlag;
use crate::{Error, MemberConfig, ParsedArgs, ProgramAction, Url, args, env, file};

/// Reads the arguments after the program's name, the environment, and the file that they may name.
pub fn parse(args: &[String], env: &[(String, String)]) -> Result<ParsedArgs, Error> {
    let mut warnings = Vec::new();
    let Some(flags) = args::read(args)? else {
        return Ok(ParsedArgs { command: ProgramAction::Help, warnings });
    };
    // The command line must be well formed even if a file then causes it to be ignored.
    let mut from_flags = MemberConfig::unresolved();
    for flag in &flags {
        apply(&mut from_flags, flag, &mut Vec::new()).map_err(|cause| Error::Usage(invalid(flag, &cause)))?;
    }
    if from_flags.version {
        return Ok(ParsedArgs { command: ProgramAction::Version, warnings });
    }

    let variables = env::read(env, &mut warnings);
    let named_file = variables.iter().find(|variable| variable.place == "ETCD_CONFIG_FILE");
    let path = from_flags.config_file.or(named_file.map(|variable| PathBuf::from(&variable.text)));
    let mut entries: Vec<GivenValue> = variables.into_iter().chain(flags).collect();
    if path.is_some() {
        warn_of_ignored(&entries, &mut warnings);
        entries.retain(|entry| entry.target.is_own());
    }
    refuse_shadowing(&entries)?;
    refuse_v2_proxy(&entries)?;

    let mut sources = ConfigSources { path, file: file::FileValues::default(), entries };
    if let Some(path) = &sources.path {
        sources.file = file::read(path, &mut warnings)?;
    }
    let config = sources.config(&mut warnings)?;
    warnings.dedup();
    let config = Box::new(config);
    let command =
        if config.preflight { ProgramAction::Preflight(config) } else { ProgramAction::Serve(config) };
    Ok(ParsedArgs { command, warnings })
}

/// The flags, variables and keys of the file that apply.
struct ConfigSources {
    path: Option<PathBuf>,
    file: file::FileValues,
    /// The variables and flags, which take precedence over the file.
    entries: Vec<GivenValue>,
}

impl ConfigSources {
    /// Builds the settings from all values. If that fails, tries again without those that the newest etcd
    /// ignores.
    fn config(&self, warnings: &mut Vec<String>) -> Result<MemberConfig, Error> {
        let all = Vec::from_iter(self.file.entries.iter().chain(&self.entries));
        let error = match self.config_from(all.clone()) {
            Ok((config, more_warnings)) => {
                warnings.extend(more_warnings);
                return Ok(config);
            }
            Err(error) => error,
        };
        // The old settings may conflict, which would not stop the newest etcd, since it ignores them.
        let (old, current): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|entry| entry.is_ignored_by_newest_etcd());
        let Ok((config, more_warnings)) = self.config_from(current) else { return Err(error) };
        let places = Vec::from_iter(old.iter().map(|entry| entry.place.as_str()));
        warnings.push(format!(
            "as in etcd 3.7, these old names are ignored: {}. With them, {error}",
            places.join(", ")
        ));
        warnings.extend(more_warnings);
        Ok(config)
    }

    fn config_from(&self, mut entries: Vec<&GivenValue>) -> Result<(MemberConfig, Vec<String>), Error> {
        let mut config = MemberConfig::unresolved();
        let mut warnings = Vec::new();
        // Old names are applied first, so that a current name overrides them.
        entries.sort_by_key(|entry| !entry.target.is_retired());
        for entry in entries {
            match apply(&mut config, entry, &mut warnings) {
                Ok(()) => {}
                Err(cause) if entry.is_ignored_by_newest_etcd() => {
                    warnings.push(format!("{}; as in etcd 3.7, it is ignored", invalid(entry, &cause)));
                }
                Err(cause) => return Err(Error::Invalid(invalid(entry, &cause))),
            }
        }
        self.apply_misplaced_keys(&mut config, &mut warnings)?;
        config.client_allowed_cns.clone_from(&self.file.client_allowed_cns);
        config.config_file.clone_from(&self.path);
        if self.path.is_some() {
            config.given.insert("config-file".into());
        }
        config.resolve(&mut warnings, crate::default_route::address);
        config.validate()?;
        Ok((config, warnings))
    }

    /// etcd ignores a key that is not nested as it should be, so a leftover one must change nothing. The
    /// exception is a TLS port that has no certificate without those keys. etcd could not start with such a
    /// file, so the keys must be intended, and are applied.
    fn apply_misplaced_keys(
        &self,
        config: &mut MemberConfig,
        warnings: &mut Vec<String>,
    ) -> Result<(), Error> {
        let clients_lack_certificate =
            config.client_side_urls().any(Url::is_tls) && config.cert_file.is_none() && !config.auto_tls;
        let peers_lack_certificate = config.listen_peer_urls.iter().any(Url::is_tls)
            && config.peer_cert_file.is_none()
            && !config.peer_auto_tls;
        for (entry, proper_place) in &self.file.misplaced {
            let is_needed = match proper_place.split('.').next() {
                Some("client-transport-security") => clients_lack_certificate,
                Some("peer-transport-security") => peers_lack_certificate,
                _ => false,
            };
            let place = &entry.place;
            if is_needed {
                apply(config, entry, warnings).map_err(|cause| Error::Invalid(invalid(entry, &cause)))?;
                warnings.push(format!(
                    "{place} is used, but etcd would ignore it; both read it as {proper_place}"
                ));
            } else {
                warnings
                    .push(format!("{place} is ignored, as in etcd; to use it, write it as {proper_place}"));
            }
        }
        Ok(())
    }
}

/// Sets one value. An old name is translated to its replacement, with a warning.
fn apply(config: &mut MemberConfig, entry: &GivenValue, warnings: &mut Vec<String>) -> Result<(), String> {
    let GivenValue { text, place, .. } = entry;
    let syntax = entry.syntax();
    match entry.target {
        // Only a first start needs this flag, so an error in it is kept for `check_initial_cluster`.
        KnownFlag::Current(setting) if setting.name() == "initial-cluster" => {
            let outcome = set(config, "initial-cluster", text, syntax);
            config.initial_cluster_error = outcome.err().map(|cause| invalid(entry, &cause));
        }
        KnownFlag::Current(setting) => {
            set(config, &setting.name(), text, syntax)?;
            if !entry.items.is_empty()
                && let Some(list) = setting.list_in(config)
            {
                list.clone_from(&entry.items);
            }
        }
        KnownFlag::Retired(_, RetiredFlag::Renamed(new)) => {
            set(config, new, text, syntax)?;
            warnings.push(format!("{place} is an old name; etcd 3.7 knows it as --{new}"));
        }
        KnownFlag::Retired(_, RetiredFlag::Gate(gate)) => {
            let pair = format!("{}={}", gate.name(), kind::boolean(text, syntax)?);
            set(config, "feature-gates", &pair, Syntax::Go)?;
            warnings.push(format!("{place} is an old name; etcd 3.7 knows it as --feature-gates={pair}"));
        }
        KnownFlag::Retired(_, RetiredFlag::Debug) => {
            if kind::boolean(text, syntax)? {
                set(config, "log-level", "debug", Syntax::Go)?;
            }
            warnings.push(format!("{place} is an old name; etcd 3.7 has --log-level"));
        }
        KnownFlag::Retired(_, RetiredFlag::V2Api { is_switch }) => {
            let is_on = if is_switch { kind::boolean(text, syntax)? } else { !text.is_empty() };
            if is_on {
                warnings.push(format!(
                    "{place} has no effect: like etcd 3.6, retcd has no v2 API, so any client that uses it will fail"
                ));
            } else {
                warnings.push(format!("{place} can be removed: there is no v2 API to turn off"));
            }
        }
        KnownFlag::Retired(_, RetiredFlag::V2Proxy) => {
            warnings.push(format!("{place} has no effect: like etcd 3.6, retcd is never a v2 proxy"));
        }
        KnownFlag::Retired(_, RetiredFlag::Ignored { .. }) => {
            warnings.push(format!("{place} has no effect, and can be removed"));
        }
    }
    Ok(())
}

/// Parses and stores the value of a flag. It replaces any earlier value, except that feature gates
/// accumulate.
fn set(config: &mut MemberConfig, flag: &str, text: &str, syntax: Syntax) -> Result<(), String> {
    let Some(KnownFlag::Current(setting)) = KnownFlag::named(flag) else {
        unreachable!("{flag} is missing from the table");
    };
    let mut gates = config.feature_gates.clone();
    (setting.assign)(config, text, syntax)?;
    gates.extend(std::mem::take(&mut config.feature_gates));
    config.feature_gates = gates;
    config.given.insert(flag.into());
    Ok(())
}

fn invalid(entry: &GivenValue, cause: &str) -> String {
    format!("invalid value {:?} for {}: {cause}", entry.text, entry.place)
}

/// Refuses `--proxy` unless it is off. It asks for something other than a member, so starting one would be
/// wrong.
fn refuse_v2_proxy(entries: &[GivenValue]) -> Result<(), Error> {
    let is_proxy_flag = |entry: &&GivenValue| {
        entry.source == ValueSource::Flag
            && matches!(entry.target, KnownFlag::Retired(_, RetiredFlag::V2Proxy))
    };
    let is_off = |text: &str| text.is_empty() || kind::boolean(text, Syntax::Yaml) == Ok(false);
    match entries.iter().rfind(is_proxy_flag) {
        Some(flag) if !is_off(&flag.text) => Err(Error::Invalid(
            "--proxy asks for a proxy of the v2 API, which retcd, like etcd 3.6, does not have; \
             `retcd gateway` and `retcd grpc-proxy` serve v3 clients"
                .into(),
        )),
        _ => Ok(()),
    }
}

/// Refuses a setting that is given both as a flag and as a variable.
fn refuse_shadowing(entries: &[GivenValue]) -> Result<(), Error> {
    for flag in entries.iter().filter(|entry| entry.source == ValueSource::Flag) {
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

fn warn_of_ignored(entries: &[GivenValue], warnings: &mut Vec<String>) {
    let ignored =
        entries.iter().filter(|entry| !entry.target.is_own() && entry.target.name() != "config-file");
    let places: Vec<&str> = ignored.map(|entry| entry.place.as_str()).collect();
    if !places.is_empty() {
        warnings.push(format!("a configuration file is given, so these are ignored: {}", places.join(", ")));
    }
}
