//! Which actor a message is for, and which stream it travels on.

use crate::{Body, peer};

/// The actor that receives a message on the node to which it is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Destination {
    /// The stage worker.
    Stage,
    /// The KV-cache owner.
    KvOwner,
    /// The coordinator actor, which every node runs whether or not it leads.
    Coordinator,
    /// The gateway.
    Gateway,
    /// The weight store.
    Weights,
    /// The prober.
    Prober,
    /// The mesh itself.
    Mesh,
}

/// One of the three QUIC streams that each direction of a connection has. Messages keep their order
/// within a stream, but not across streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StreamKind {
    /// Small messages that someone is waiting for.
    Control,
    /// Steps, with their activations and gathers, and expert calls.
    Step,
    /// Large transfers, which yield to the other streams.
    Bulk,
}

macro_rules! bodies {
    ($($message:ident => $destination:ident,)*) => {
        impl Body {
            /// The actor that this message is for.
            pub fn destination(&self) -> Destination {
                match self {
                    $(Body::$message(_) => Destination::$destination,)*
                }
            }
        }

        $(impl From<peer::$message> for Body {
            fn from(message: peer::$message) -> Self {
                Body::$message(message)
            }
        })*
    };
}

bodies! {
    Step => Stage,
    Gather => Stage,
    ExpertCall => Stage,
    ExpertReply => Stage,
    ProfileRequest => Stage,
    Assign => Stage,
    BlockRequest => KvOwner,
    BlockReply => KvOwner,
    StepResult => Coordinator,
    Submit => Coordinator,
    Cancel => Coordinator,
    ProfileReply => Coordinator,
    ClusterView => Coordinator,
    AdminCall => Coordinator,
    AdminReply => Coordinator,
    LeadershipTransfer => Coordinator,
    Generated => Gateway,
    HeaderRequest => Weights,
    HeaderReply => Weights,
    PieceRequest => Weights,
    PieceReply => Weights,
    Prefetch => Weights,
    NewSecret => Mesh,
    Ping => Prober,
    Pong => Prober,
}

impl Body {
    /// Whether the message shows that its receiver is working on a request or on a model's weights.
    pub fn is_work(&self) -> bool {
        self.stream_kind() == StreamKind::Step
            || matches!(
                self,
                Body::StepResult(_)
                    | Body::Generated(_)
                    | Body::PieceRequest(_)
                    | Body::PieceReply(_)
            )
    }

    /// The stream that this message travels on.
    pub fn stream_kind(&self) -> StreamKind {
        match self {
            Body::Step(_) | Body::Gather(_) | Body::ExpertCall(_) | Body::ExpertReply(_) => {
                StreamKind::Step
            }
            Body::HeaderReply(_) | Body::PieceReply(_) | Body::BlockReply(_) => StreamKind::Bulk,
            Body::Ping(ping) if !ping.padding.is_empty() => StreamKind::Bulk,
            _ => StreamKind::Control,
        }
    }
}
