//! The ranks of a tensor group, and how anything is cut among them.

use std::ops::Range;
use std::sync::Arc;

/// The most ranks in one group.
pub const MAX_RANKS: usize = 64;

/// The weight of each rank of a group. A rank gets that part of everything that is cut.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Shares(Arc<[u32]>);

/// Some weights are not those of a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a tensor group has 1 to {MAX_RANKS} ranks, each with a share above 0")]
pub struct InvalidShares;

/// One member of a group. The default is the only rank of a group of one, which holds everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Rank {
    index: usize,
    shares: Shares,
}

/// Things that are cut among ranks, and the pieces that a rank must hold for them.
///
/// Query heads are units, for example, and each `group` of them needs one KV head.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Units {
    /// The number of units.
    pub count: u32,
    /// The number of neighbouring units that need the same piece.
    pub group: u32,
}

impl Default for Shares {
    fn default() -> Self {
        Self(Arc::new([1]))
    }
}

impl Shares {
    /// Makes the shares of a group with a rank for each weight.
    ///
    /// # Errors
    ///
    /// If there are no weights or more than [`MAX_RANKS`], or one is 0.
    pub fn new(weights: Vec<u32>) -> Result<Self, InvalidShares> {
        let is_valid = (1..=MAX_RANKS).contains(&weights.len()) && !weights.contains(&0);
        if is_valid { Ok(Self(weights.into())) } else { Err(InvalidShares) }
    }

    /// The number of ranks.
    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// The weight of each rank.
    pub fn weights(&self) -> &[u32] {
        &self.0
    }

    /// The units that the rank at `index` owns. The ranks' ranges follow each other and cover all
    /// `units`. Each edge is the nearest to its exact place, so a range may be empty.
    pub fn cut(&self, index: usize, units: usize) -> Range<usize> {
        let sum = |ranks| self.0.iter().take(ranks).map(|&weight| u128::from(weight)).sum::<u128>();
        let total = sum(self.count());
        let edge = |ranks| ((sum(ranks) * units as u128 + total / 2) / total) as usize;
        edge(index)..edge(index.saturating_add(1))
    }

    /// The rank at `index`, if the group has one.
    pub fn rank(&self, index: usize) -> Option<Rank> {
        (index < self.count()).then(|| Rank { index, shares: self.clone() })
    }

    /// All ranks, in order.
    pub fn ranks(&self) -> impl Iterator<Item = Rank> {
        (0..self.count()).filter_map(|index| self.rank(index))
    }
}

impl Rank {
    /// The rank's place in its group. Rank 0 is the one that samples.
    pub fn index(&self) -> usize {
        self.index
    }

    /// The shares of the whole group.
    pub fn shares(&self) -> &Shares {
        &self.shares
    }

    /// The number of ranks in the group.
    pub fn count(&self) -> usize {
        self.shares.count()
    }

    /// Whether the group has no other rank.
    pub fn is_alone(&self) -> bool {
        self.count() == 1
    }
}

impl Units {
    /// Returns `count` units, each of which is a piece of its own.
    pub(crate) fn each(count: usize) -> Self {
        Self { count: count as u32, group: 1 }
    }

    /// The number of pieces. It is at least 1.
    pub fn pieces(self) -> usize {
        self.count.max(1).div_ceil(self.group.max(1)) as usize
    }

    /// The pieces that a rank holds. The ranks' ranges may overlap, and together cover all pieces.
    ///
    /// The range is never empty. A rank that owns no unit repeats one of a neighbour's and sends
    /// nothing of it, so that every rank runs the same operations on matrices that have rows.
    pub fn held(self, rank: &Rank) -> Range<usize> {
        let count = self.count.max(1) as usize;
        let group = self.group.max(1) as usize;
        let owned = rank.shares.cut(rank.index, count);
        let start = owned.start.min(count - 1);
        start / group..owned.end.max(start + 1).div_ceil(group)
    }

    /// Whether a rank owns any unit.
    pub(crate) fn has_any_for(self, rank: &Rank) -> bool {
        !rank.shares.cut(rank.index, self.count as usize).is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cuts_tile_the_units_in_proportion_and_every_rank_holds_a_piece() {
        for weights in [&[1][..], &[1, 1], &[3, 1, 2], &[1, 900, 1, 1, 7], &[u32::MAX; MAX_RANKS]] {
            let shares = Shares::new(weights.to_vec()).unwrap();
            let total: f64 = weights.iter().map(|&weight| f64::from(weight)).sum();
            for count in [1, 2, 6, 64, 1000] {
                let units = Units { count, group: 2 };
                let mut next = 0;
                for (rank, &weight) in shares.ranks().zip(weights) {
                    let cut = shares.cut(rank.index(), count as usize);
                    let exact = f64::from(count) * f64::from(weight) / total;
                    assert!(cut.start == next && (cut.len() as f64 - exact).abs() <= 1.0);
                    next = cut.end;
                    let held = units.held(&rank);
                    assert!(!held.is_empty() && held.end <= units.pieces());
                    assert!(cut.into_iter().all(|unit| held.contains(&(unit / 2))));
                }
                assert_eq!(next, count as usize);
            }
        }
    }

    #[test]
    fn a_group_needs_a_rank_and_every_rank_a_share() {
        for weights in [vec![], vec![1, 0], vec![1; MAX_RANKS + 1]] {
            assert_eq!(Shares::new(weights), Err(InvalidShares));
        }
    }
}
