//! Draws the ratios between retcd and etcd as a bar chart in SVG.

use std::fmt::Write;

const LABEL_WIDTH: f64 = 330.0;
const DECADE_WIDTH: f64 = 120.0;
const ROW_HEIGHT: usize = 20;

/// The scale is logarithmic, and a bar starts where both are equal.
pub fn draw(ratios: &[(String, f64)]) -> String {
    let decades = ratios.iter().map(|(_, ratio)| ratio.log10().ceil()).fold(1.0, f64::max);
    let width = LABEL_WIDTH + decades * DECADE_WIDTH + 60.0;
    let bottom = (ratios.len() + 1) * ROW_HEIGHT + 10;
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{}' font-family='sans-serif' font-size='12'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='{LABEL_WIDTH}' y='16' font-weight='bold'>Times better than etcd</text>\n",
        bottom + ROW_HEIGHT
    );
    for decade in 0..=decades as i32 {
        let x = LABEL_WIDTH + f64::from(decade) * DECADE_WIDTH;
        let ratio = 10f64.powi(decade);
        _ = writeln!(svg, "<path d='M{x} 22V{bottom}' stroke='#ccc'/>");
        _ = writeln!(svg, "<text x='{x}' y='{}' text-anchor='middle'>{ratio}x</text>", bottom + 14);
    }
    for (row, (name, ratio)) in ratios.iter().enumerate() {
        let y = (row + 2) * ROW_HEIGHT;
        let length = (ratio.log10() * DECADE_WIDTH).max(-LABEL_WIDTH);
        let (left, colour) = if length < 0.0 { (length, "#e8a09a") } else { (0.0, "#2b6cb0") };
        _ = writeln!(
            svg,
            "<rect x='{:.0}' y='{}' width='{:.0}' height='14' fill='{colour}'/>\
             <text x='{}' y='{y}' text-anchor='end'>{name}</text><text x='{:.0}' y='{y}'>{}</text>",
            LABEL_WIDTH + left,
            y - 11,
            length.abs(),
            LABEL_WIDTH - 8.0,
            LABEL_WIDTH + length.max(0.0) + 5.0,
            crate::report::rounded(*ratio),
        );
    }
    svg + "</svg>\n"
}
