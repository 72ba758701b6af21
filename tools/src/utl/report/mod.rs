//! The `report` command, which writes one HTML page about a member's files. The page has no script, fetches
//! nothing, and holds no key's value.

mod pages;
mod space;
mod timeline;

use std::fmt::{self, Display};
use std::io::Write;
use std::path::PathBuf;

use clap::Args;
use retcd_disk::{Access, Disk, OsDisk};
use retcd_formats::LogIndex;

use super::Globals;
use super::check::{Examination, name_of, place_of, progress_record};
use super::input::InputPath;
use super::output::{Output, escape_controls};
use super::progress::with_progress;
use crate::value::Record;
use crate::{Exit, Result};

const FINDINGS_MAX: usize = 200;

/// Writes one HTML page: findings, space by prefix, the most rewritten keys, a page map and the log's timeline
#[derive(Args)]
pub(super) struct HtmlReport {
    /// A data dir, a db or a backup
    path: PathBuf,
    /// The file to write. One that exists is replaced only if it is an HTML page
    #[arg(long, value_name = "FILE")]
    html: PathBuf,
}

impl HtmlReport {
    pub fn run(self, globals: &Globals, out: &mut Output) -> Result {
        out.require_simple_or_json()?;
        self.refuse_other_file()?;
        let input = InputPath::recognise(&self.path, globals.wal_dir.as_deref())?;
        let examination = Examination::of(&input, globals, None)?;
        let sections = with_progress("Drawing", 4 * input.bytes(), || sections(&input, &examination))?;
        let title = Escaped(self.path.display());
        let style = include_str!("style.css");
        let page = format!(
            "{DOCTYPE}\n<html lang=\"en\"><head><meta charset=\"utf-8\">\
             <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\
             <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\
             <title>{title}</title><style>{style}</style></head>\n<body><h1>{title}</h1>\n{sections}</body></html>\n"
        );
        let written = std::fs::File::create(&self.html).and_then(|mut file| file.write_all(page.as_bytes()));
        written.map_err(|cause| {
            Exit::Io.because(format_args!("cannot write {}: {cause}", self.html.display()))
        })?;
        let path = self.html.display().to_string();
        out.done(format_args!("Wrote {path}."), Record::default().with("html", &*path))
    }

    /// Fails if `--html` names a file that holds something other than HTML, so that swapped arguments cannot
    /// overwrite a db.
    fn refuse_other_file(&self) -> Result {
        let mut start = [0; DOCTYPE.len()];
        if self.html.is_file()
            && OsDisk.open(&self.html, Access::Read)?.read_at(&mut start, 0)? > 0
            && !start.eq_ignore_ascii_case(DOCTYPE.as_bytes())
        {
            let path = self.html.display();
            return Err(Exit::BadArguments
                .because(format_args!("{path} exists, and is no HTML page; give another name")));
        }
        Ok(())
    }
}

const DOCTYPE: &str = "<!DOCTYPE html>";

fn sections(input: &InputPath, examination: &Examination) -> Result<String> {
    let section = |title: &str, body: String| format!("<section><h2>{title}</h2>\n{body}</section>\n");
    let mut html = section("Findings", findings(examination));
    match &examination.verdict.progress {
        Some(progress) => {
            let usage = space::KeyUsage::of(&progress.offline_store)?;
            let moment = format!("<p>At revision {}.</p>\n", progress.offline_store.revision());
            html += &section("Space by prefix", moment + &usage.treemap());
            html += &section("Most rewritten keys", usage.busiest());
        }
        None => {
            html +=
                &section("Keys", "<p>These files lead to no state whose keys could be shown.</p>".to_owned())
        }
    }
    if let Ok(db) = input.db() {
        html += &section("Pages", pages::map(&db)?);
    }
    if let Some(dir_contents) = examination
        .dir_contents
        .as_ref()
        .filter(|dir_contents| dir_contents.log.state.last_index() > LogIndex::ZERO)
    {
        html += &section("The log", timeline::draw(dir_contents)?);
    }
    Ok(html)
}

fn findings(examination: &Examination) -> String {
    let verdict = &examination.verdict;
    let mut conclusions = examination.conclusions();
    let class = if verdict.is_damaged() || verdict.has_alarm() {
        "damage"
    } else if verdict.findings.is_empty() {
        "sound"
    } else {
        "warning"
    };
    let mut html =
        format!("<p class=\"verdict {class}\">{}</p>\n", Escaped(conclusions.pop().unwrap_or_default()));
    html += &format!("<p>{}</p>\n", Escaped(conclusions.join(" ")));
    if let Some(progress) = &verdict.progress {
        html += &format!("<p><code>{}</code></p>\n", progress_record(progress));
    }
    html.extend(verdict.findings.iter().take(FINDINGS_MAX).map(|finding| {
        format!(
            "<div class=\"finding {}\"><b>{}</b> <code>{}</code><dl><dt>What<dd>{}<dt>Means<dd>{}<dt>Do<dd>{}</dl></div>\n",
            name_of(finding.severity),
            finding.code,
            Escaped(place_of(finding)),
            Escaped(&finding.what),
            Escaped(&finding.meaning),
            Escaped(examination.remedy(finding))
        )
    }));
    let more = verdict.findings.len().saturating_sub(FINDINGS_MAX);
    if more > 0 {
        html +=
            &format!("<p>There are {more} more; <code>retcdutl check -w json</code> lists them all.</p>\n");
    }
    html
}

/// A picture's legend, from the CSS class and the label of each colour.
fn legend(kinds: impl IntoIterator<Item = (&'static str, String)>) -> String {
    let items =
        kinds.into_iter().map(|(class, label)| format!("<span><i class=\"{class}\"></i>{label}</span>"));
    format!("<p class=\"legend\">{}</p>\n", String::from_iter(items))
}

/// Escapes text for HTML, so that it is safe in an element and in a quoted attribute.
struct Escaped<T>(T);

impl<T: Display> Display for Escaped<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        escape_controls(&self.0).chars().try_for_each(|c| match c {
            '&' | '<' | '>' | '"' | '\'' => write!(f, "&#{};", c as u32),
            _ => write!(f, "{c}"),
        })
    }
}
