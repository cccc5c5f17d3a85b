//! Aligned columns with no borders, which `awk` and `grep` can read as well as people.

use std::fmt;

use comfy_table::{CellAlignment, presets};

use super::text;

/// A table whose cells are escaped, and aligned by their width on screen.
pub struct Table(comfy_table::Table);

impl Table {
    /// A table with these column titles.
    pub fn new(titles: &[&str]) -> Self {
        let mut table = comfy_table::Table::new();
        table.load_preset(presets::NOTHING).set_header(titles);
        for column in table.column_iter_mut() {
            column.set_padding((0, 2));
        }
        Self(table)
    }

    /// Aligns these columns to the right.
    pub fn figures(mut self, columns: impl IntoIterator<Item = usize>) -> Self {
        for index in columns {
            if let Some(column) = self.0.column_mut(index) {
                column.set_cell_alignment(CellAlignment::Right);
            }
        }
        self
    }

    /// Adds a row.
    pub fn row(&mut self, cells: &[&dyn fmt::Display]) {
        self.0.add_row(cells.iter().map(|cell| text::line(&cell.to_string())));
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.0.trim_fmt())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_align_by_screen_width_and_cells_stay_on_their_line() {
        let mut table = Table::new(&["NODE", "MS"]).figures([1]);
        table.row(&[&"机器", &7]);
        table.row(&[&"a\nb\x07", &1250]);
        let expected = ["NODE         MS", "机器          7", r"a\nb\u{7}  1250"];
        assert_eq!(table.to_string().lines().collect::<Vec<_>>(), expected);
    }
}
