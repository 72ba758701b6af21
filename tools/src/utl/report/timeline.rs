//! Draws the report's timeline of the log: the bytes written, and lanes for terms, segments, snapshots and
//! damage. Entries hold no time, so the axis is the log index.

use std::ops::Range;

use retcd_formats::logpb::LoggedRequest;
use retcd_formats::logpb::logged_request::StoreRequest;
use retcd_formats::{LogIndex, Payload};
use retcd_repair::DirContents;

use super::{Escaped, legend};
use crate::layout::human_bytes;
use crate::{Failure, Result};

const LEFT: f64 = 80.0;
const WIDTH: f64 = 920.0;
const BARS_MAX: u64 = 115;
const BARS_HEIGHT: f64 = 110.0;
const LANE_HEIGHT: f64 = 22.0;
const MARKS_MAX: usize = 500;
/// The CSS class and the label of each kind of entry. `LogTimeline::bars` refers to them by position.
const KINDS: [(&str, &str); 4] =
    [("live", "puts and deletes"), ("history", "transactions"), ("other", "leases"), ("branch", "all else")];

struct LogTimeline {
    indexes: Range<LogIndex>,
    svg: String,
    lanes: usize,
}

pub(super) fn draw(dir_contents: &DirContents) -> Result<String> {
    let log = &dir_contents.log;
    let state = &dir_contents.log.state;
    let first = state.spans().next().map_or(state.last_index(), |span| span.start);
    let mut picture =
        LogTimeline { indexes: first..dir_contents.highest_known_index() + 1, svg: String::new(), lanes: 0 };
    let totals = picture.bars(dir_contents)?;

    let stripes = || ["odd", "even"].into_iter().cycle();
    let terms = state.terms().into_iter().zip(stripes());
    picture.lane("terms", terms.map(|((term, indexes), class)| (class, indexes, format!("term {term}"))));
    let segments = log.segments.iter().zip(stripes()).filter_map(|(segment, class)| {
        let entries = segment.entries.as_ref()?;
        let size = human_bytes(segment.used_bytes);
        Some((
            class,
            *entries.start()..entries.end().next(),
            format!("segment {}, {size}", segment.name.sequence),
        ))
    });
    picture.lane("segments", segments);
    let mark = |class, index: LogIndex, what: String| (class, index..index, what);
    let snapshots = state.snapshots.iter().map(|record| record.log_index()).filter(|index| *index >= first);
    picture.lane("snapshots", snapshots.map(|index| mark("mark", index, format!("snapshot at {index}"))));
    let committed = dir_contents.committed();
    picture.lane("committed", [("other", first..committed + 1, format!("through entry {committed}"))]);
    let applied = dir_contents
        .applied()
        .map(|applied| ("branch", first..applied + 1, format!("through entry {applied}")));
    picture.lane("in the db", applied);
    if !log.damages.is_empty() {
        picture.lane(
            "damage",
            log.damages.iter().map(|damage| mark("damage", damage.after_index + 1, damage.what.clone())),
        );
    }

    let LogTimeline { indexes, svg, lanes } = picture;
    let bottom = BARS_HEIGHT + LANE_HEIGHT * (lanes + 1) as f64;
    let right = LEFT + WIDTH;
    let last = indexes.end - 1;
    let totals = KINDS
        .into_iter()
        .zip(totals)
        .map(|((class, what), bytes)| (class, format!("{what}: {}", human_bytes(bytes))));
    Ok(format!(
        "{}<svg role=\"img\" aria-label=\"The log's timeline\" viewBox=\"0 0 {right} {}\">\n{svg}\
         <text x=\"{LEFT}\" y=\"{bottom}\">entry {first}</text>\
         <text x=\"{right}\" y=\"{bottom}\" text-anchor=\"end\">entry {last}</text></svg>\n",
        legend(totals),
        bottom + 5.0
    ))
}

impl LogTimeline {
    /// Draws the bytes written as bars, stacked by kind of entry. Returns the total of each kind.
    fn bars(&mut self, dir_contents: &DirContents) -> Result<[u64; KINDS.len()]> {
        let Range { start, end } = self.indexes;
        let per_bar = (end - start).div_ceil(BARS_MAX);
        let mut bars = vec![[0; KINDS.len()]; (end - start).div_ceil(per_bar) as usize];
        dir_contents.log.for_each_entry(start..end, |entry| {
            let kind = match Payload::decode(&entry) {
                Ok(Payload::Request(LoggedRequest { store_request: Some(request), .. })) => match request {
                    StoreRequest::Put(_) | StoreRequest::DeleteRange(_) => 0,
                    StoreRequest::Txn(_) => 1,
                    StoreRequest::LeaseGrant(_)
                    | StoreRequest::LeaseRevoke(_)
                    | StoreRequest::LeaseCheckpoint(_) => 2,
                    _ => 3,
                },
                _ => 3,
            };
            bars[((entry.log_index() - start) / per_bar) as usize][kind] += entry.data().len() as u64;
            Ok::<(), Failure>(())
        })?;
        let highest = bars.iter().map(|bar| bar.iter().sum::<u64>()).max().unwrap_or(0).max(1);
        self.svg += &format!(
            "<text y=\"10\">{}</text><text y=\"{BARS_HEIGHT}\">bytes</text>\n",
            human_bytes(highest)
        );
        for (number, bar) in (0..).zip(&bars) {
            let first = start + number * per_bar;
            let mut top = BARS_HEIGHT;
            let indexes = first..end.min(first + per_bar);
            for ((class, what), bytes) in KINDS.into_iter().zip(bar).filter(|(_, bytes)| **bytes > 0) {
                let height = BARS_HEIGHT * *bytes as f64 / highest as f64;
                top -= height;
                let title =
                    format!("entries {first} to {}: {} of {what}", indexes.end - 1, human_bytes(*bytes));
                self.rect(class, &indexes, top, height, &title);
            }
        }
        Ok(std::array::from_fn(|kind| bars.iter().map(|bar| bar[kind]).sum()))
    }

    /// Draws the next lane. Each span has a CSS class, the indexes that it covers, and a title.
    fn lane(&mut self, name: &str, spans: impl IntoIterator<Item = (&'static str, Range<LogIndex>, String)>) {
        let top = BARS_HEIGHT + 8.0 + LANE_HEIGHT * self.lanes as f64;
        let baseline = top + 13.0;
        self.svg += &format!("<text y=\"{baseline}\">{name}</text>\n");
        for (class, indexes, title) in spans.into_iter().take(MARKS_MAX) {
            let (left, width) = self.rect(class, &indexes, top, LANE_HEIGHT - 4.0, &title);
            if width > 7.0 * title.len() as f64 {
                self.svg += &format!(
                    "<text class=\"inside\" x=\"{:.1}\" y=\"{baseline}\">{}</text>\n",
                    left + 4.0,
                    Escaped(title)
                );
            }
        }
        self.lanes += 1;
    }

    /// Draws a rectangle over the indexes, and returns its left edge and its width.
    fn rect(
        &mut self,
        class: &str,
        indexes: &Range<LogIndex>,
        top: f64,
        height: f64,
        title: &str,
    ) -> (f64, f64) {
        let Range { start, end } = self.indexes;
        let x = |index: LogIndex| {
            LEFT + (WIDTH - 2.0) * (index.clamp(start, end) - start) as f64 / (end - start) as f64
        };
        let left = x(indexes.start);
        let title = Escaped(title);
        let width = (x(indexes.end) - left - 1.0).max(2.0);
        self.svg += &format!(
            "<rect class=\"{class}\" x=\"{left:.1}\" y=\"{top:.1}\" width=\"{width:.1}\" height=\"{height:.1}\">\
             <title>{title}</title></rect>\n"
        );
        (left, width)
    }
}
