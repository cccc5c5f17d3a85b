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
fn helpers_that_are_kept_awake_still_join_jobs_and_end_with_the_pool() {
    let mut pool = Pool::<()>::new(3).unwrap();
    // No thread can take a second item before each has taken its first.
    let all_inside = std::sync::Barrier::new(3);
    for pause_us in [0, 700, 3000] {
        pool.keep_awake();
        std::thread::sleep(std::time::Duration::from_micros(pause_us));
        assert_eq!(count_visits(&mut pool, 9), [1; 63]);
        pool.run(3, &|_, ()| _ = all_inside.wait());
    }
    pool.keep_awake();
}

#[test]
fn a_panic_reaches_the_caller_and_leaves_the_pool_working() {
    let mut pool = Pool::new(3).unwrap();
    assert!(catch_unwind(AssertUnwindSafe(|| pool.run(9, &|_, ()| panic!("expected")))).is_err());
    assert_eq!(count_visits(&mut pool, 9), [1; 63]);
}
