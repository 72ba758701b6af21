//! Formats tables and byte sizes as etcd's tools do.

/// A boxed table with centred headings and right-aligned cells. It ends with a newline.
pub(crate) fn table(headings: &[&str], rows: &[Vec<String>]) -> String {
    let width = |column: usize| {
        let cells = rows.iter().map(|row| row[column].chars().count());
        cells.fold(headings[column].len(), usize::max)
    };
    let widths: Vec<_> = (0..headings.len()).map(width).collect();
    let line = |[left, between, right]: [&str; 3], cell: &dyn Fn(usize, usize) -> String| {
        let cells: Vec<_> = widths.iter().enumerate().map(|(column, width)| cell(column, *width)).collect();
        format!("{left}{}{right}\n", cells.join(between))
    };
    let rule = |_, width| "─".repeat(width + 2);
    let mut text = line(["┌", "┬", "┐"], &rule);
    text += &line(["│"; 3], &|column, width| format!(" {:^width$} ", headings[column]));
    if !rows.is_empty() {
        text += &line(["├", "┼", "┤"], &rule);
    }
    for row in rows {
        text += &line(["│"; 3], &|column, width| format!(" {:>width$} ", row[column]));
    }
    text + &line(["└", "┴", "┘"], &rule)
}

/// A size in powers of 1000. It is rounded as etcd's tools round: to tenths, and from 10 on again to a whole
/// number.
pub(crate) fn human_bytes(bytes: u64) -> String {
    if bytes < 1000 {
        return format!("{bytes} B");
    }
    let power = bytes.ilog(1000);
    let tenths = (bytes as f64 / 1000f64.powi(power as i32) * 10.0 + 0.5).floor();
    let unit = ["kB", "MB", "GB", "TB", "PB", "EB"][power as usize - 1];
    format!("{:.*} {unit}", usize::from(tenths < 100.0), tenths / 10.0)
}

#[cfg(test)]
mod tests {
    #[test]
    fn sizes_have_two_or_three_digits() {
        let sizes = [0, 999, 1000, 9949, 9950, 20_480, 856_064, 999_999, 2_147_483_648, u64::MAX];
        let shown =
            ["0 B", "999 B", "1.0 kB", "9.9 kB", "10 kB", "20 kB", "856 kB", "1000 kB", "2.1 GB", "18 EB"];
        assert_eq!(sizes.map(super::human_bytes), shown);
    }
}
