use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::pool::{Bands, Grid, Pool};

fn count_visits(pool: &mut Pool<()>, rows: usize) -> Vec<u8> {
    let mut visits = vec![0; rows * 7];
    let mut bands = Bands::default();
    let grid = Grid::new(&mut visits, 7, bands.even(rows, 2), 3);
    pool.run(grid.items(), &|item, ()| {
        let mut tile = grid.tile(item);
        for row in tile.rows() {
            for count in tile.row(row) {
                *count += 1;
            }
        }
    });
    visits
}

#[test]
fn every_element_is_in_one_tile_of_one_item() {
    let mut pool = Pool::new(4).unwrap();
    for rows in (0..20).cycle().take(5000) {
        assert_eq!(count_visits(&mut pool, rows), vec![1; rows * 7]);
    }
}

#[test]
fn a_panic_reaches_the_caller_and_leaves_the_pool_working() {
    let mut pool = Pool::new(3).unwrap();
    assert!(catch_unwind(AssertUnwindSafe(|| pool.run(9, &|_, ()| panic!("expected")))).is_err());
    assert_eq!(count_visits(&mut pool, 9), [1; 63]);
}
