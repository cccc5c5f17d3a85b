//! Runs contenders in turn, so that a machine whose speed drifts affects them alike.

use anyhow::Result;

use crate::Arguments;

/// A rival that is this far behind the best in both measures runs only once.
const MIN_SHARE_OF_BEST: f64 = 0.75;

/// Speeds in tokens per second. A measure that was not taken is 0.
#[derive(Clone, Copy, Debug, Default)]
pub struct Speed {
    pub prefill: f64,
    pub decode: f64,
}

pub type Measure = fn(&Speed) -> f64;
pub const MEASURES: [Measure; 2] = [|speed| speed.prefill, |speed| speed.decode];

pub struct Rival<'a> {
    pub name: String,
    pub run: Box<dyn Fn() -> Result<Speed> + 'a>,
}

/// Each round's speeds.
#[derive(Default)]
pub struct Results {
    pub ours: Vec<Speed>,
    rivals: Vec<(String, Vec<Speed>)>,
}

/// How Covey did against the fastest rival, in one measure.
pub struct Verdict<'a> {
    pub rival: &'a str,
    pub theirs: f64,
    /// The median over the rounds of Covey's speed divided by the rival's.
    pub ratio: f64,
}

pub async fn race(
    arguments: &Arguments,
    mut ours: impl AsyncFnMut() -> Result<Speed>,
    mut rivals: Vec<Rival<'_>>,
) -> Result<Results> {
    let mut results = Results::default();
    results.rivals.extend(rivals.iter().map(|rival| (rival.name.clone(), Vec::new())));
    for round in 1.. {
        results.ours.push(ours().await?);
        for (rival, (_, speeds)) in rivals.iter().zip(&mut results.rivals) {
            speeds.push((rival.run)()?);
        }
        eprintln!("round {round}: ours {:.1?}, {:.1?}", results.ours.last(), results.rivals);
        let verdicts =
            MEASURES.map(|measure| results.verdict(measure).map(|v| (v.theirs, v.ratio)));
        let measured =
            || MEASURES.iter().zip(verdicts).filter_map(|(of, found)| Some((of, found?)));
        results.rivals.retain(|(_, speeds)| {
            measured()
                .any(|(of, (best, _))| median(speeds.iter().map(of)) >= MIN_SHARE_OF_BEST * best)
        });
        rivals.retain(|rival| results.rivals.iter().any(|(name, _)| *name == rival.name));
        let is_close = measured().any(|(_, (_, ratio))| (ratio - 1.0).abs() < 0.1);
        if round >= arguments.rounds && (!is_close || round >= arguments.close_rounds) {
            break;
        }
    }
    Ok(results)
}

impl Results {
    pub fn our(&self, measure: Measure) -> f64 {
        median(self.ours.iter().map(measure))
    }

    /// Returns the results of another contender of ours, which ran in the same rounds.
    pub fn of_other(&self, ours: Vec<Speed>) -> Self {
        Self { ours, rivals: self.rivals.clone() }
    }

    pub fn verdict(&self, measure: Measure) -> Option<Verdict<'_>> {
        let verdicts = self.rivals.iter().map(|(rival, speeds)| {
            let ratios = self.ours.iter().zip(speeds).map(|(a, b)| measure(a) / measure(b));
            Verdict { rival, theirs: median(speeds.iter().map(measure)), ratio: median(ratios) }
        });
        verdicts.filter(|v| v.theirs > 0.0).max_by(|a, b| a.theirs.total_cmp(&b.theirs))
    }

    /// Formats three table cells: Covey's speed, the fastest rival's and the ratio.
    pub fn cells(&self, measure: Measure) -> String {
        let ours = self.our(measure);
        match self.verdict(measure) {
            Some(Verdict { rival, theirs, ratio }) => {
                format!("{ours:.1} | {theirs:.1} ({rival}) | {ratio:.2}")
            }
            None if ours > 0.0 => format!("{ours:.1} | |"),
            None => "| |".into(),
        }
    }
}

/// The median of at least one value.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

/// Given rounds that each have two speeds, returns the median of each speed and that of their
/// ratio.
pub fn paired_medians(rounds: &[[f64; 2]]) -> [f64; 3] {
    let [first, second] = [0, 1].map(|way| median(rounds.iter().map(|round| round[way])));
    [first, second, median(rounds.iter().map(|[first, second]| first / second))]
}
