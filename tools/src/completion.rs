//! The `completion` command, which both programs have. It prints a shell's completion script.

use std::path::Path;

use clap::{Args, Parser};
use clap_complete::Shell;

use crate::{Exit, Result, flags};

/// Prints a shell's completion script
#[derive(Args)]
pub(crate) struct Completion {
    /// bash, zsh, fish, powershell or elvish
    shell: Option<String>,
}

impl Completion {
    /// Generates the script for the name that the program was started under, which may be that of a link.
    pub fn script<Cli: Parser>(self, program: &Path) -> Result<Vec<u8>> {
        let shell = self.shell.and_then(|name| name.parse::<Shell>().ok());
        let shell = shell
            .ok_or_else(|| Exit::Error.because("name a shell: bash, zsh, fish, powershell or elvish"))?;
        let name = program.file_name().unwrap_or_default().to_string_lossy();
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut flags::command::<Cli>(), name, &mut script);
        Ok(script)
    }
}
