//! Simulated clusters: chosen scenarios, and seeded runs of faults.

#![cfg(test)]

mod drafts;
mod groups;
mod leadership;
mod scenarios;
mod serving;
mod storage;

use clap::ValueEnum;
use covey_integration::simulator::{Bug, Tally, trial};

#[test]
fn seeded_faults_break_no_invariant() {
    let mut tally = Tally::default();
    for seed in 0..100 {
        trial(seed, None, &mut tally).unwrap();
    }
    assert!(tally.streams > 200 && tally.expert_calls > 200, "{tally:?}");
    assert!(tally.gathered_parts > 2000 && tally.stalled_ranks > 0, "{tally:?}");
}

#[test]
fn a_seed_replays_its_run() {
    let run = || {
        let mut tally = Tally::default();
        for seed in 0..5 {
            trial(seed, None, &mut tally).unwrap();
        }
        tally
    };
    assert_eq!(run(), run());
}

#[test]
fn each_planted_bug_is_caught() {
    for &bug in Bug::value_variants() {
        let symptom = match bug {
            Bug::ForgottenEpochs => "stale epoch",
            Bug::SkippedCopy
            | Bug::MisfiledCache
            | Bug::ShuffledExpertResults
            | Bug::ShuffledParts => "is wrong",
            Bug::OverratedRivals => "a bystander cost",
            Bug::StoppedClocks => "the latest load",
            Bug::LostTombstones => "the catalogs differ",
            Bug::DeafCoordinators => "the nodes follow",
        };
        let mut errors =
            (0..500).filter_map(|seed| trial(seed, Some(bug), &mut Tally::default()).err());
        assert!(errors.any(|error| format!("{error:#}").contains(symptom)), "{bug:?}");
    }
}
