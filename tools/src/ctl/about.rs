//! The commands that describe the program itself and need no cluster: `version`, `options` and `completion`.

use std::path::Path;

use clap::Subcommand;
use retcd_formats::EtcdVersion;

use super::{CtlCli, print};
use crate::completion::Completion;
use crate::{Result, flags};

#[derive(Subcommand)]
pub(super) enum About {
    /// Prints this program's version, and that of the etcdctl it stands in for
    #[command(arg = retcd_config::surplus_operands())]
    Version,
    /// Lists the flags that every command takes
    Options,
    Completion(Completion),
}

impl About {
    pub fn run(self, program: &Path) -> Result {
        match self {
            About::Version => {
                let api = EtcdVersion::NEWEST;
                let own = env!("CARGO_PKG_VERSION");
                print::line(format_args!(
                    "etcdctl version: {}\nAPI version: {api}\nretcdctl version: {own}",
                    api.announced()
                ))
            }
            About::Options => {
                let template = "The following options can be passed to any command:\n\n{options}";
                let all = flags::command::<CtlCli>();
                let globals = all.get_arguments().map(|flag| flag.clone().help_heading(None));
                print::line(clap::Command::new("").args(globals).help_template(template).render_help())
            }
            About::Completion(command) => print::write(&command.script::<CtlCli>(program)?),
        }
    }
}
