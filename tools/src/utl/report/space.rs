//! Draws the report's treemap of the space that each prefix takes, and its table of the keys that are
//! rewritten most.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use retcd_mvcc::{KeyMap, OfflineStore};

use super::{Escaped, legend};
use crate::Result;
use crate::layout::human_bytes;
use crate::quote::Quoted;
use crate::utl::du::row_bytes;

const TILES_MAX: usize = 80;
const BUSIEST_MAX: usize = 20;
/// A prefix with more than this share of all is split into the prefixes below it.
const SPLIT_SHARE: f64 = 0.25;
const DEPTH_MAX: usize = 5;
/// The picture's width over its height, as in the style sheet.
const ASPECT: f64 = 2.0;

pub(super) struct KeyUsage {
    /// Each key with its counts, sorted by key.
    keys: Vec<(Vec<u8>, SpaceCounts)>,
}

#[derive(Clone, Copy, Default)]
struct SpaceCounts {
    live_bytes: u64,
    history_bytes: u64,
    rows: u64,
    /// The version in the key's last row. Unlike `rows`, it also counts the writes that were compacted.
    version: i64,
}

/// A rectangle, measured in fractions of the picture's height.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Area {
    left: f64,
    top: f64,
    width: f64,
    height: f64,
}

impl KeyUsage {
    pub fn of(offline_store: &OfflineStore) -> Result<KeyUsage> {
        let mut keys = KeyMap::<SpaceCounts>::default();
        offline_store.for_each_row_with_liveness(offline_store.revision(), |row, is_live| {
            let mut counts = keys.get(row.fields.key).copied().unwrap_or_default();
            if is_live {
                counts.live_bytes += row_bytes(row);
            } else {
                counts.history_bytes += row_bytes(row);
            }
            counts.rows += 1;
            counts.version = row.fields.version;
            keys.insert(row.fields.key, counts);
        })?;
        let keys = keys.iter().filter(|(key, _)| !key.is_empty());
        let mut keys = Vec::from_iter(keys.map(|(key, counts)| (key.to_vec(), *counts)));
        keys.sort_unstable_by(|(a, _), (b, _)| a.cmp(b));
        Ok(KeyUsage { keys })
    }

    pub fn treemap(&self) -> String {
        let mut tiles = Vec::new();
        let all = sum(self.keys.iter().map(|(_, counts)| counts));
        split(&self.keys, 0, 0, all.bytes(), &mut tiles);
        tiles.sort_by_key(|(_, counts)| Reverse(counts.bytes()));
        let rest = tiles.split_off(tiles.len().min(TILES_MAX));
        let mut tiles =
            Vec::from_iter(tiles.into_iter().map(|(prefix, counts)| (Quoted(prefix).to_string(), counts)));
        if !rest.is_empty() {
            tiles.push((format!("{} more prefixes", rest.len()), sum(rest.iter().map(|(_, counts)| counts))));
            tiles.sort_by_key(|(_, counts)| Reverse(counts.bytes()));
        }
        let areas = squarify(&Vec::from_iter(tiles.iter().map(|(_, counts)| counts.bytes() as f64)));
        let tiles = tiles.iter().zip(areas).map(|((name, counts), area)| draw_tile(name, counts, area));
        let kinds = [
            ("live", "live data", all.live_bytes),
            ("history", "history that a compaction would drop", all.history_bytes),
        ];
        let legend =
            legend(kinds.map(|(class, what, bytes)| (class, format!("{what}: {}", human_bytes(bytes)))));
        format!("{legend}<div class=\"treemap\">\n{}</div>\n", String::from_iter(tiles))
    }

    pub fn busiest(&self) -> String {
        let mut keys =
            Vec::from_iter(self.keys.iter().filter(|(_, counts)| counts.rows > 1 || counts.version > 1));
        keys.sort_by_key(|(_, counts)| Reverse((counts.rows, counts.version, counts.history_bytes)));
        let rows =
            keys.iter().take(BUSIEST_MAX).map(|(key, SpaceCounts { rows, version, history_bytes, .. })| {
                let history = human_bytes(*history_bytes);
                let key = Escaped(Quoted(key));
                let version = if *version == 0 { "deleted".to_owned() } else { version.to_string() };
                format!("<tr><td>{rows}<td>{version}<td>{history}<td><code>{key}</code>\n")
            });
        let rows = String::from_iter(rows);
        if rows.is_empty() {
            return "<p>No key has been written twice.</p>\n".to_owned();
        }
        format!("<table><tr><th>Stored writes<th>Version<th>History<th>Key\n{rows}</table>\n")
    }
}

impl SpaceCounts {
    fn bytes(&self) -> u64 {
        self.live_bytes + self.history_bytes
    }
}

fn draw_tile(name: &str, counts: &SpaceCounts, area: Area) -> String {
    let name = Escaped(name);
    let live = human_bytes(counts.live_bytes);
    let history = human_bytes(counts.history_bytes);
    let has_room_for_label = area.width > 0.16 && area.height > 0.1;
    let label = if has_room_for_label {
        format!("<span>{name}<br>{}</span>", human_bytes(counts.bytes()))
    } else {
        String::new()
    };
    // The style sheet takes percentages.
    let left = area.left / ASPECT * 100.0;
    let top = area.top * 100.0;
    let width = area.width / ASPECT * 100.0;
    let height = area.height * 100.0;
    let share = counts.history_bytes as f64 / counts.bytes() as f64 * 100.0;
    format!(
        "<div style=\"left:{left:.2}%;top:{top:.2}%;width:{width:.2}%;height:{height:.2}%;--history:{share:.1}%\" \
         title=\"{name}: {live} live, {history} of history\">{label}</div>\n"
    )
}

fn sum<'a>(counts: impl Iterator<Item = &'a SpaceCounts>) -> SpaceCounts {
    counts.fold(SpaceCounts::default(), |all, one| SpaceCounts {
        live_bytes: all.live_bytes + one.live_bytes,
        history_bytes: all.history_bytes + one.history_bytes,
        ..all
    })
}

/// Groups `keys`, which share their first `shared` bytes, by their next part. A key's last part never counts.
fn split<'a>(
    keys: &'a [(Vec<u8>, SpaceCounts)],
    shared: usize,
    depth: usize,
    all_bytes: u64,
    tiles: &mut Vec<(&'a [u8], SpaceCounts)>,
) {
    let prefix_of = |key: &'a [u8]| {
        &key[..key[shared..].iter().position(|byte| *byte == b'/').map_or(shared, |at| shared + at + 1)]
    };
    let mut groups = BTreeMap::<&[u8], SpaceCounts>::new();
    let mut rest = keys;
    while let Some((first, _)) = rest.first() {
        let prefix = prefix_of(first);
        let len = rest.iter().take_while(|(key, _)| prefix_of(key) == prefix).count();
        let group = rest.split_off(..len).expect("it was counted");
        let counts = sum(group.iter().map(|(_, counts)| counts));
        if prefix.len() > shared
            && depth < DEPTH_MAX
            && counts.bytes() as f64 > all_bytes as f64 * SPLIT_SHARE
        {
            split(group, prefix.len(), depth + 1, all_bytes, tiles);
        } else {
            groups.insert(prefix, sum([counts].iter().chain(groups.get(prefix))));
        }
    }
    tiles.extend(groups);
}

/// Lays out a squarified treemap of `weights`, which must be in descending order. The tiles are placed in
/// strips, and a strip grows for as long as that makes its tiles more nearly square.
fn squarify(weights: &[f64]) -> Vec<Area> {
    let scale = ASPECT / weights.iter().sum::<f64>();
    let mut free = Area { left: 0.0, top: 0.0, width: ASPECT, height: 1.0 };
    let mut areas = Vec::new();
    let mut rest = weights;
    while !rest.is_empty() {
        let side = free.width.min(free.height);
        let thickness = |len: usize| rest[..len].iter().sum::<f64>() * scale / side;
        let worst = |len: usize| {
            let square = thickness(len).powi(2);
            (rest[0] * scale / square).max(square / (rest[len - 1] * scale))
        };
        let len = (1..rest.len()).find(|&len| worst(len + 1) > worst(len)).unwrap_or(rest.len());
        let thickness = thickness(len);
        let is_upright = free.width >= free.height;
        let mut along = 0.0;
        for length in rest[..len].iter().map(|weight| weight * scale / thickness) {
            areas.push(if is_upright {
                Area { top: free.top + along, width: thickness, height: length, ..free }
            } else {
                Area { left: free.left + along, width: length, height: thickness, ..free }
            });
            along += length;
        }
        free = if is_upright {
            Area { left: free.left + thickness, width: free.width - thickness, ..free }
        } else {
            Area { top: free.top + thickness, height: free.height - thickness, ..free }
        };
        rest = &rest[len..];
    }
    areas
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiles_fill_the_picture_in_proportion() {
        let square = |left, top, side| Area { left, top, width: side, height: side };
        let quarters =
            [square(1.0, 0.0, 0.5), square(1.0, 0.5, 0.5), square(1.5, 0.0, 0.5), square(1.5, 0.5, 0.5)];
        let areas = squarify(&[4.0, 1.0, 1.0, 1.0, 1.0]);
        assert_eq!((areas[0], &areas[1..]), (square(0.0, 0.0, 1.0), &quarters[..]));
    }
}
