//! `version`, `options` and `completion`.

use std::path::Path;

use clap::Subcommand;
use clap_complete::Shell;
use retcd_formats::EtcdVersion;

use super::{Cli, print};
use crate::{Exit, Result, flags};

#[derive(Subcommand)]
pub(super) enum About {
    /// Prints this program's version, and that of the etcdctl it stands in for
    Version,
    /// Lists the flags that every command takes
    Options,
    /// Prints a completion script, as in `source <(retcdctl completion bash)`
    Completion {
        /// bash, zsh, fish, powershell or elvish
        shell: Option<String>,
    },
}

impl About {
    pub fn run(self, program: &Path) -> Result {
        match self {
            About::Version => {
                let (api, own) = (EtcdVersion::NEWEST, env!("CARGO_PKG_VERSION"));
                print::line(format_args!(
                    "etcdctl version: {}\nAPI version: {api}\nretcdctl version: {own}",
                    api.announced()
                ))
            }
            About::Options => {
                let template = "The following options can be passed to any command:\n\n{options}";
                let all = flags::command::<Cli>();
                let globals = all.get_arguments().map(|flag| flag.clone().help_heading(None));
                print::line(clap::Command::new("").args(globals).help_template(template).render_help())
            }
            About::Completion { shell } => {
                let shell = shell.and_then(|name| name.parse::<Shell>().ok());
                let shell = shell.ok_or_else(|| {
                    Exit::Error.because("name a shell: bash, zsh, fish, powershell or elvish")
                })?;
                // The script is for whichever name the program is linked as.
                let (name, mut script) = (program.file_name().unwrap_or("retcdctl".as_ref()), Vec::new());
                clap_complete::generate(
                    shell,
                    &mut flags::command::<Cli>(),
                    name.to_string_lossy(),
                    &mut script,
                );
                print::write(&script)
            }
        }
    }
}
