//! The share of selections that a budget of experts serves, if it holds those with the most
//! selections for each byte.

/// One expert's size, and its selections in two halves of the requests.
#[derive(Clone, Copy, Debug)]
pub struct ExpertUse {
    /// Positive.
    pub bytes: u64,
    /// Each half's.
    pub selections: [u64; 2],
}

/// The hottest few experts.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CoveragePoint {
    /// How many they are.
    pub experts: usize,
    /// Their size.
    pub bytes: u64,
    /// Their share of the selections that ranked them, which flatters.
    pub coverage: f64,
    /// What this budget serves of one half of the requests when the other half fills it, as a mean
    /// over both ways round. Absent until both halves have selections.
    pub held_out: Option<f64>,
}

/// A history's curve.
#[derive(Clone, Debug)]
pub struct Coverage {
    /// For each number of experts, from none to all.
    pub points: Vec<CoveragePoint>,
    /// Over all experts.
    pub selections: f64,
    /// 0 when all experts are selected alike, and near 1 when one has every selection.
    pub gini: f64,
    /// The number of experts that would be this concentrated if they were selected alike.
    pub effective_experts: f64,
}

impl Coverage {
    /// There is none until something has been selected.
    pub fn new(experts: &[ExpertUse]) -> Option<Self> {
        let both = |expert: &ExpertUse| expert.selections.iter().map(|&count| count as f64).sum();
        let [first, second] = [0, 1].map(|half| move |it: &ExpertUse| it.selections[half] as f64);
        let curve = running(experts, both, both)?;
        let crossed = running(experts, first, second).zip(running(experts, second, first));
        let point = |(count, &(bytes, coverage)): (usize, &(u64, f64))| {
            let at = |curve: &[(u64, f64)]| curve[curve.partition_point(|it| it.0 <= bytes) - 1].1;
            let held_out = crossed.as_ref().map(|(one, other)| at(one).midpoint(at(other)));
            CoveragePoint { experts: count, bytes, coverage, held_out }
        };

        let mut counts: Vec<f64> = experts.iter().map(both).collect();
        counts.sort_by(f64::total_cmp);
        let selections = counts.iter().sum::<f64>();
        let len = counts.len() as f64;
        let ranked: f64 = counts.iter().zip(1..).map(|(count, rank)| count * f64::from(rank)).sum();
        Some(Self {
            points: curve.iter().enumerate().map(point).collect(),
            selections,
            gini: 2.0 * ranked / (len * selections) - (len + 1.0) / len,
            effective_experts: selections.powi(2) / counts.iter().map(|it| it * it).sum::<f64>(),
        })
    }

    /// All experts.
    pub fn whole(&self) -> CoveragePoint {
        self.points[self.points.len() - 1]
    }

    /// The least budget that serves this share.
    pub fn budget_for(&self, coverage: f64) -> CoveragePoint {
        self.points.iter().copied().find(|it| it.coverage >= coverage).unwrap_or(self.whole())
    }

    /// This share of the experts, rounded up.
    pub fn top(&self, share: f64) -> CoveragePoint {
        let count = (share * self.whole().experts as f64).ceil() as usize;
        self.points.get(count).copied().unwrap_or(self.whole())
    }

    /// Where coverage is furthest ahead of the share of the bytes.
    pub fn knee(&self) -> CoveragePoint {
        let lead = |it: &CoveragePoint| it.coverage - it.bytes as f64 / self.whole().bytes as f64;
        self.points.iter().copied().max_by(|a, b| lead(a).total_cmp(&lead(b))).unwrap_or_default()
    }
}

/// The bytes and the share of `score` so far, from no expert to all, in the order of `rank`.
fn running(
    experts: &[ExpertUse],
    rank: impl Fn(&ExpertUse) -> f64,
    score: impl Fn(&ExpertUse) -> f64,
) -> Option<Vec<(u64, f64)>> {
    let total = Some(experts.iter().map(&score).sum::<f64>()).filter(|&total| total > 0.0)?;
    let heat = |expert: &ExpertUse| rank(expert) / expert.bytes as f64;
    let mut sorted = experts.to_vec();
    sorted.sort_by(|a, b| heat(b).total_cmp(&heat(a)));
    let sums = sorted.iter().scan((0_u64, 0.0), |(bytes, sum), expert| {
        *bytes = bytes.saturating_add(expert.bytes);
        *sum = *sum + score(expert);
        Some((*bytes, *sum / total))
    });
    Some([(0, 0.0)].into_iter().chain(sums).collect())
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
