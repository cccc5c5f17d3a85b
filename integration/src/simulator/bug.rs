//! The bugs that a trial can plant, to show that its checks would find them.

/// A bug that is planted in every node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Bug {
    /// A stage takes an assignment whatever its epoch.
    ForgottenEpochs,
    /// The blocks that a migration imports arrive empty.
    SkippedCopy,
    /// Catalogs travel without their tombstones.
    LostTombstones,
    /// A coordinator does not listen to another.
    DeafCoordinators,
    /// A coordinator takes any other for one that serves.
    OverratedRivals,
    /// A prefix cache arrives at the next coordinator with its pages mixed up.
    MisfiledCache,
    /// Loads carry no time of day.
    StoppedClocks,
    /// An expert worker's results arrive in the wrong order.
    ShuffledExpertResults,
    /// The rows of a rank's part of a gather arrive in the wrong order.
    ShuffledParts,
}
