//! What waits to be sent to gateways, and to the scheduler that calls this one for drafts.

use std::collections::VecDeque;

use covey_proto::{
    NodeId,
    peer::{Generated, generated::Event},
};

use super::{draft_calls::DraftReply, sequence::Origin};

#[derive(Default)]
pub(super) struct Events {
    for_gateways: VecDeque<(NodeId, Generated)>,
    draft_replies: VecDeque<DraftReply>,
}

impl Events {
    /// Queues an event. A call for drafts is told only of tokens.
    pub fn push(&mut self, origin: Origin, event: Event) {
        match (origin, event) {
            (Origin::Gateway { node, request }, event) => {
                self.push_for_gateway(node, request, event)
            }
            (Origin::Draft(id), Event::Tokens(run)) => {
                let tokens = run.tokens.iter().map(|token| token.id).collect();
                let position = run.position as usize;
                self.draft_replies.push_back(DraftReply::Tokens { id, position, tokens });
            }
            (Origin::Draft(_), _) => {}
        }
    }

    /// Queues a sequence's last event. A call for drafts gets back the `text` that it lent.
    pub fn push_last(&mut self, origin: Origin, event: Event, text: Vec<u32>) {
        match origin {
            Origin::Gateway { node, request } => self.push_for_gateway(node, request, event),
            Origin::Draft(id) => self.push_draft_reply(DraftReply::Ended { id, text }),
        }
    }

    pub fn push_draft_reply(&mut self, reply: DraftReply) {
        self.draft_replies.push_back(reply);
    }

    /// The oldest event, and the gateway that it is for.
    pub fn pop(&mut self) -> Option<(NodeId, Generated)> {
        self.for_gateways.pop_front()
    }

    pub fn pop_draft_reply(&mut self) -> Option<DraftReply> {
        self.draft_replies.pop_front()
    }

    pub fn forget_gateway(&mut self, gateway: NodeId) {
        self.for_gateways.retain(|(node, _)| *node != gateway);
    }

    /// Tokens that continue those of the last event travel with them.
    fn push_for_gateway(&mut self, gateway: NodeId, request: u64, event: Event) {
        if let Event::Tokens(more) = &event
            && let Some((last_gateway, last)) = self.for_gateways.back_mut()
            && *last_gateway == gateway
            && last.request == request
            && let Some(Event::Tokens(run)) = &mut last.event
            && run.position as usize + run.tokens.len() == more.position as usize
        {
            run.tokens.extend_from_slice(&more.tokens);
        } else {
            self.for_gateways.push_back((gateway, Generated { request, event: Some(event) }));
        }
    }
}
