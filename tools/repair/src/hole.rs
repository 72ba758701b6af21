//! A range of revisions whose rows a damaged db may have lost.

use std::fmt;
use std::ops::Range;

use retcd_formats::{Revision, RowRevision};

/// A bound above every revision.
pub(crate) const END: RowRevision = RowRevision::first_of(Revision::MAX);

/// Revisions whose rows may be missing.
#[derive(Clone)]
pub(crate) struct Hole {
    pub rows: Range<RowRevision>,
    /// Whether there surely was a row at its start.
    pub begins_with_row: bool,
}

impl Hole {
    pub fn over(rows: Range<RowRevision>) -> Hole {
        Hole { rows, begins_with_row: false }
    }

    /// The hole of a lost page. Its parent names the page's first row, so there was a row at the start,
    /// unless the hole begins before all revisions.
    pub fn of_page(rows: Range<RowRevision>) -> Hole {
        Hole { begins_with_row: rows.start != RowRevision::default(), rows }
    }

    /// Whether the hole runs to the end of the bucket.
    pub fn is_open(&self) -> bool {
        self.rows.end == END
    }

    pub fn overlaps(&self, other: &Hole) -> bool {
        self.rows.start < other.rows.end && other.rows.start < self.rows.end
    }

    /// The position of the hole that contains `revision`. `holes` must be ascending.
    pub fn containing(holes: &[Hole], revision: RowRevision) -> Option<usize> {
        let number = holes.partition_point(|hole| hole.rows.end <= revision);
        holes.get(number).is_some_and(|hole| hole.rows.contains(&revision)).then_some(number)
    }
}

impl fmt::Display for Hole {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Range { start, end } = self.rows;
        if self.is_open() {
            write!(f, "revision {} and later", start.main.max(Revision::FIRST))
        } else {
            write!(
                f,
                "revisions {} to {}",
                start.main.max(Revision::FIRST),
                end.main - i64::from(end.sub == 0)
            )
        }
    }
}
