//! Works out the share of a model's expert selections that a memory budget would serve, if it held
//! the experts with the most selections for each byte. Reports use it; the search does not.

/// One expert's size, and its selections in two halves of the requests.
#[derive(Clone, Copy, Debug)]
pub struct ExpertUse {
    /// Its size, which is positive.
    pub bytes: u64,
    /// Its selections in each half.
    pub selections: [u64; 2],
}

/// What a budget achieves that holds the hottest few experts.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CoveragePoint {
    /// How many they are.
    pub experts: usize,
    /// Their size.
    pub bytes: u64,
    /// Their share of the selections by which they were ranked. This overstates future coverage.
    pub coverage: f64,
    /// What this budget serves of one half of the requests when the other half fills it, as a mean
    /// over both ways round. It is absent until both halves have selections.
    pub held_out: Option<f64>,
}

/// The curve of coverage against memory for one history of selections.
#[derive(Clone, Debug)]
pub struct Coverage {
    /// A point for each number of experts, from none to all.
    pub points: Vec<CoveragePoint>,
    /// The selections of all experts.
    pub selections: f64,
    /// The Gini coefficient: 0 when all experts are selected alike, and near 1 when one has every
    /// selection.
    pub gini: f64,
    /// The number of experts that would be this concentrated if they were selected alike.
    pub effective_experts: f64,
}

impl Coverage {
    /// Returns the curve, unless no expert has been selected yet.
    pub fn new(experts: &[ExpertUse]) -> Option<Self> {
        let both = |expert: &ExpertUse| expert.selections.iter().map(|&count| count as f64).sum();
        let first = |expert: &ExpertUse| expert.selections[0] as f64;
        let second = |expert: &ExpertUse| expert.selections[1] as f64;
        let curve = running(experts, both, both)?;
        let crossed = running(experts, first, second).zip(running(experts, second, first));
        let point = |(count, &Served { bytes, share: coverage }): (usize, &Served)| {
            let at = |curve: &[Served]| {
                curve[curve.partition_point(|served| served.bytes <= bytes) - 1].share
            };
            let held_out = crossed.as_ref().map(|(one, other)| at(one).midpoint(at(other)));
            CoveragePoint { experts: count, bytes, coverage, held_out }
        };

        let mut counts: Vec<f64> = experts.iter().map(both).collect();
        counts.sort_by(f64::total_cmp);
        let selections = counts.iter().sum::<f64>();
        let len = counts.len() as f64;
        let ranked: f64 = counts.iter().zip(1..).map(|(count, rank)| count * f64::from(rank)).sum();
        let squares: f64 = counts.iter().map(|count| count * count).sum();
        Some(Self {
            points: curve.iter().enumerate().map(point).collect(),
            selections,
            gini: 2.0 * ranked / (len * selections) - (len + 1.0) / len,
            effective_experts: selections.powi(2) / squares,
        })
    }

    /// Returns the point at which all experts are held.
    pub fn whole(&self) -> CoveragePoint {
        self.points[self.points.len() - 1]
    }

    /// Returns the least budget that serves this share of the selections.
    pub fn budget_for(&self, coverage: f64) -> CoveragePoint {
        self.points.iter().copied().find(|point| point.coverage >= coverage).unwrap_or(self.whole())
    }

    /// Returns the point at which this share of the experts is held, rounded up.
    pub fn top(&self, share: f64) -> CoveragePoint {
        let count = (share * self.whole().experts as f64).ceil() as usize;
        self.points.get(count).copied().unwrap_or(self.whole())
    }

    /// Returns the point at which coverage is furthest ahead of the share of the bytes.
    pub fn knee(&self) -> CoveragePoint {
        let lead =
            |point: &CoveragePoint| point.coverage - point.bytes as f64 / self.whole().bytes as f64;
        self.points.iter().copied().max_by(|a, b| lead(a).total_cmp(&lead(b))).unwrap_or_default()
    }
}

/// The size of some experts, and the share of the selections that they serve.
#[derive(Clone, Copy, Default)]
struct Served {
    bytes: u64,
    share: f64,
}

/// Adds up the experts' sizes and their shares of `score`, from no expert to all, in the order of
/// `rank`. There is no curve if every score is 0.
fn running(
    experts: &[ExpertUse],
    rank: impl Fn(&ExpertUse) -> f64,
    score: impl Fn(&ExpertUse) -> f64,
) -> Option<Vec<Served>> {
    let total: f64 = experts.iter().map(&score).sum();
    if total <= 0.0 {
        return None;
    }
    let heat = |expert: &ExpertUse| rank(expert) / expert.bytes as f64;
    let mut sorted = experts.to_vec();
    sorted.sort_by(|a, b| heat(b).total_cmp(&heat(a)));
    let mut curve = vec![Served::default()];
    let mut bytes: u64 = 0;
    let mut sum = 0.0;
    for expert in &sorted {
        bytes = bytes.saturating_add(expert.bytes);
        sum += score(expert);
        curve.push(Served { bytes, share: sum / total });
    }
    Some(curve)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn coverage(experts: &[(u64, [u64; 2])]) -> Option<Coverage> {
        let each = experts.iter().map(|&(bytes, selections)| ExpertUse { bytes, selections });
        Coverage::new(&each.collect::<Vec<_>>())
    }

    #[test]
    fn a_skewed_history_has_the_figures_worked_out_by_hand() {
        let curve =
            coverage(&[(10, [0, 10]), (10, [40, 20]), (10, [0, 0]), (10, [10, 20])]).unwrap();
        let budgets = [0.6, 0.7, 0.95].map(|share| curve.budget_for(share).bytes);
        assert_eq!(budgets, [10, 20, 30]);
        assert_eq!((curve.knee().experts, curve.top(0.1).coverage), (2, 0.6));
        assert!((curve.gini - 0.5).abs() < 1e-12);
        assert!((curve.effective_experts - 1.0 / 0.46).abs() < 1e-12);
        assert_eq!(curve.points[2].held_out, Some(0.9));
    }

    #[test]
    fn a_small_expert_goes_first_and_halves_that_disagree_score_badly() {
        let curve = coverage(&[(30, [20, 0]), (10, [0, 10])]).unwrap();
        assert_eq!((curve.points[1].bytes, curve.points[1].held_out), (10, Some(0.0)));
    }

    #[test]
    fn one_half_has_no_held_out_score_and_no_selection_has_no_curve() {
        assert_eq!(coverage(&[(1, [3, 0])]).unwrap().whole().held_out, None);
        assert!(coverage(&[(1, [0, 0])]).is_none());
    }
}
