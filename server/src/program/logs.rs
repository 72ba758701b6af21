//! The process's log.

use retcd_config::Config;
use tracing::Level;

pub fn init(config: &Config) {
    let level = config.log_level.parse().unwrap_or(Level::ERROR);
    tracing_subscriber::fmt().with_max_level(level).with_writer(std::io::stderr).init();
}
