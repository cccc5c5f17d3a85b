//! Which actor a message is for, and which stream it travels on.

use std::mem;

use bytes::Bytes;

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
    /// Steps, with their activations, gathers and results, and expert calls.
    Step,
    /// Large transfers, which yield to the other streams.
    Bulk,
}

/// The bulk of a message, with its place in a frame.
#[derive(Debug)]
pub struct Payload {
    /// The number of the field of `Frame` that holds the message.
    pub frame_field: u32,
    /// The number of the message's field that holds the bytes.
    pub field: u32,
    /// The bytes.
    pub bytes: Bytes,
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
            || matches!(self, Body::Generated(_) | Body::PieceRequest(_) | Body::PieceReply(_))
    }

    /// Takes the activations out of a message, so that they can be sent without a copy. A ping's padding
    /// goes the same way, since it measures their bandwidth.
    pub fn take_payload(&mut self) -> Option<Payload> {
        let (frame_field, field, bytes) = match self {
            Body::Step(step) => (1, 5, &mut step.activations),
            Body::Gather(gather) => (26, 5, &mut gather.payload),
            Body::ExpertCall(call) => (16, 3, &mut call.rows),
            Body::ExpertReply(reply) => (17, 3, &mut reply.results),
            Body::Ping(ping) if !ping.padding.is_empty() => (12, 2, &mut ping.padding),
            _ => return None,
        };
        Some(Payload { frame_field, field, bytes: mem::take(bytes) })
    }

    /// The stream that this message travels on.
    pub fn stream_kind(&self) -> StreamKind {
        match self {
            Body::Step(_)
            | Body::Gather(_)
            | Body::StepResult(_)
            | Body::ExpertCall(_)
            | Body::ExpertReply(_) => StreamKind::Step,
            Body::HeaderReply(_) | Body::PieceReply(_) | Body::BlockReply(_) => StreamKind::Bulk,
            Body::Ping(ping) if !ping.padding.is_empty() => StreamKind::Bulk,
            _ => StreamKind::Control,
        }
    }
}
