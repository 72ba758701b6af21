//! The configuration through its public API, as one test program.

mod file;
mod flags;
mod login;
mod manual;
mod values;

use retcd_config::{Error, MemberConfig, ParsedArgs, ProgramAction};

/// Parses a shell-like line: `VARIABLE=value ... --flag ...`.
fn parse(line: &str) -> Result<ParsedArgs, Error> {
    let words: Vec<&str> = line.split_whitespace().collect();
    let variables = words.iter().take_while(|word| word.starts_with(char::is_uppercase));
    let env: Vec<_> =
        variables.map(|word| word.split_once('=').unwrap()).map(|(k, v)| (k.into(), v.into())).collect();
    let args: Vec<String> = words[env.len()..].iter().map(|word| word.to_string()).collect();
    retcd_config::parse(&args, &env)
}

#[track_caller]
fn served(line: &str) -> (MemberConfig, Vec<String>) {
    match parse(line) {
        Ok(ParsedArgs { command: ProgramAction::Serve(config), warnings }) => (*config, warnings),
        other => panic!("{line}: {other:?}"),
    }
}

#[track_caller]
fn assert_refused(line: &str, exit_code: u8, cause: &str) {
    let error = parse(line).expect_err(line);
    assert!(error.exit_code() == exit_code && error.to_string().contains(cause), "{line}: {error:?}");
}

#[track_caller]
fn assert_warnings(warnings: &[String], expected: &[&str]) {
    let matches = warnings.iter().zip(expected).all(|(warning, part)| warning.contains(part));
    assert!(matches && warnings.len() == expected.len(), "{warnings:#?}");
}
