//! The events that wait to be sent to gateways.

use std::collections::VecDeque;

use covey_proto::{
    NodeId,
    peer::{Generated, generated::Event},
};

use super::sequence::Origin;

#[derive(Default)]
pub(super) struct Events(VecDeque<(Origin, Event)>);

impl Events {
    /// Queues an event. Tokens that continue those of the last event travel with them.
    pub fn push(&mut self, origin: Origin, event: Event) {
        if let Event::Tokens(more) = &event
            && let Some((last_origin, Event::Tokens(last))) = self.0.back_mut()
            && *last_origin == origin
            && last.position as usize + last.tokens.len() == more.position as usize
        {
            last.tokens.extend_from_slice(&more.tokens);
        } else {
            self.0.push_back((origin, event));
        }
    }

    /// The oldest event, and the gateway that it is for.
    pub fn pop(&mut self) -> Option<(NodeId, Generated)> {
        let (Origin { gateway, request }, event) = self.0.pop_front()?;
        Some((gateway, Generated { request, event: Some(event) }))
    }

    pub fn forget_gateway(&mut self, gateway: NodeId) {
        self.0.retain(|(origin, _)| origin.gateway != gateway);
    }
}
