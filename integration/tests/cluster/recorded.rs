//! A new build gives the same bits as the release, whose answers `recorded.txt` holds.
//!
//! `compare record --baseline PROGRAM` prints that file. A line whose third column differs means that
//! the seeded model has changed, and one whose fourth alone differs means that the arithmetic has.

use covey_formats::BlockType;
use covey_integration::{Launch, answer_line, every_family_and_weight_type};
use covey_model::Synthetic;

const RECORDED: &str = include_str!("recorded.txt");

async fn assert_answers_are_recorded(recipes: impl Iterator<Item = Synthetic>) {
    let node = Launch::named("a").start().await.unwrap();
    let mut checked = 0;
    for recipe in recipes {
        let line = answer_line(&node, &recipe).await.unwrap();
        assert!(RECORDED.lines().any(|recorded| recorded == line), "{line} is not recorded");
        checked += 1;
    }
    assert!(checked >= Synthetic::every_family().count());
}

#[tokio::test]
async fn every_family_gives_the_releases_bits() {
    let recipes = every_family_and_weight_type().filter(|recipe| recipe.weights == BlockType::Q4_0);
    assert_answers_are_recorded(recipes).await;
}

#[tokio::test]
#[ignore = "it loads several hundred models, which takes minutes"]
async fn every_family_gives_the_releases_bits_in_every_weight_type() {
    assert_answers_are_recorded(every_family_and_weight_type()).await;
}
