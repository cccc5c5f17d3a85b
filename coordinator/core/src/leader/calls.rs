//! The admin calls, as the coordinator answers them.
//!
//! A `load` changes nothing until it has a plan, and is undone if that plan never serves.

use covey_proto::{
    Failure, FailureKind, NodeId,
    admin::{self, Done, RemoveRequest},
    peer::{
        AdminCall, LoadOptions, ModelSource, WantedModel, admin_call::Request, admin_reply::Reply,
    },
};

use super::{
    Leader, World,
    caller::Caller,
    deployment::{Deployment, plan_input},
    status::status,
    survey::Survey,
};
use crate::{action::Outbox, catalog::Catalog, planning};

/// More `plan` and `load` calls than this at once are refused.
const MAX_INQUIRIES: usize = 64;

const MAX_NAME_BYTES: usize = 256;

/// A call whose survey is under way.
pub struct Inquiry {
    name: String,
    purpose: Purpose,
    caller: Caller,
    pub survey: Survey,
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Plan,
    Load,
    ExpertUsage,
}

impl Leader {
    /// Takes an admin call that `from` relays.
    pub fn handle_call(
        &mut self,
        from: NodeId,
        call: AdminCall,
        world: &World,
        catalog: &mut Catalog,
        out: &mut Outbox,
    ) {
        let caller = Caller::new(from, call.id);
        let (purpose, name, source, options) = match call.request {
            Some(Request::Plan(it)) => (Purpose::Plan, it.name, it.source, it.options),
            Some(Request::Load(it)) => (Purpose::Load, it.name, it.source, it.options),
            Some(Request::ExpertUsage(it)) => match catalog.get(&it.name).cloned() {
                Some(wanted) => {
                    return self.inquire(
                        it.name,
                        Purpose::ExpertUsage,
                        Ok(wanted),
                        caller,
                        world,
                        out,
                    );
                }
                None => return caller.fail(self.not_found(&it.name), out),
            },
            Some(Request::Unload(it)) => return self.unload(&it.name, caller, world, catalog, out),
            Some(Request::Remove(it)) => return self.remove(it, caller, world, catalog, out),
            Some(Request::Forget(it)) => return self.forget(&it.name, caller, world, out),
            Some(Request::Status(_)) => {
                let models = self.deployments.values().map(|it| it.summary(world)).collect();
                return caller.answer(Reply::Status(status(world, &self.usage(None), models)), out);
            }
            None => return caller.fail(invalid("the coordinator does not know this call"), out),
        };
        let wanted = check_inquiry(&name, source, options);
        self.inquire(name, purpose, wanted, caller, world, out);
    }

    fn inquire(
        &mut self,
        name: String,
        purpose: Purpose,
        wanted: Result<WantedModel, Failure>,
        caller: Caller,
        world: &World,
        out: &mut Outbox,
    ) {
        match wanted {
            Ok(_) if self.inquiries.len() >= MAX_INQUIRIES => {
                let message =
                    format!("{MAX_INQUIRIES} models are being planned already; try again");
                caller.fail(Failure::new(FailureKind::Overloaded, message), out);
            }
            Ok(wanted) => {
                let survey = Survey::new(self.counter.next(), wanted, caller.node, world.now);
                self.inquiries.push(Inquiry { name, purpose, caller, survey });
            }
            Err(failure) => caller.fail(failure, out),
        }
    }

    /// Moves each inquiry's survey along, and acts on those that are over.
    pub(super) fn advance_inquiries(
        &mut self,
        world: &World,
        catalog: &mut Catalog,
        out: &mut Outbox,
    ) {
        for mut inquiry in std::mem::take(&mut self.inquiries) {
            // Until the models loaded before have plans, the memory that they leave is unknown.
            let mut others = self.deployments.iter().filter(|(name, _)| **name != inquiry.name);
            let has_turn = others.all(|(_, other)| !other.is_unplaced());
            if inquiry.survey.advance(world, out) && has_turn {
                self.conclude(inquiry, world, catalog, out);
            } else {
                inquiry.caller.tell(&inquiry.survey.progress(world), out);
                self.inquiries.push(inquiry);
            }
        }
    }

    fn conclude(
        &mut self,
        inquiry: Inquiry,
        world: &World,
        catalog: &mut Catalog,
        out: &mut Outbox,
    ) {
        let Inquiry { name, purpose, caller, survey } = inquiry;
        if purpose == Purpose::ExpertUsage {
            let usage = survey.findings(&name, world).and_then(|it| planning::usage(&it.input));
            return caller.answer(usage.map_or_else(Reply::Failure, Reply::ExpertUsage), out);
        }
        let outcome = survey.findings(&name, world).and_then(|findings| {
            let wanted = findings.wanted.clone();
            let previous = self.deployments.get(&name).and_then(|it| it.previous_plan(world));
            let input = plan_input(findings, &self.usage(Some(&name)), previous);
            Ok((planning::plan(&input)?, wanted))
        });
        let (planned, wanted) = match outcome {
            Ok(outcome) => outcome,
            Err(failure) => return caller.fail(failure, out),
        };
        if purpose == Purpose::Plan {
            let model = admin::Model { name, source: wanted.source, ..planned.summary };
            return caller.answer(Reply::Model(model), out);
        }

        if catalog.get(&name) != Some(&wanted) {
            self.undo.entry(name.clone()).or_insert_with(|| catalog.get(&name).cloned());
            catalog.put(&name, Some(wanted.clone()), world.me);
        }
        self.drop_unwanted(catalog, out);
        let deployment =
            self.deployments.entry(name.clone()).or_insert_with(|| Deployment::new(&name, wanted));
        deployment.start_afresh();
        deployment.adopt(planned, world, &mut self.counter, out);
        deployment.add_caller(caller);
    }

    fn unload(
        &mut self,
        name: &str,
        caller: Caller,
        world: &World,
        catalog: &mut Catalog,
        out: &mut Outbox,
    ) {
        let had_loads = self.abandon_loads(name, out);
        if catalog.get(name).is_none() && !had_loads {
            return caller.fail(self.not_found(name), out);
        }
        catalog.put(name, None, world.me);
        caller.answer(Reply::Done(Done::default()), out);
    }

    /// The caller is answered once every node has heard.
    fn remove(
        &mut self,
        request: RemoveRequest,
        caller: Caller,
        world: &World,
        catalog: &mut Catalog,
        out: &mut Outbox,
    ) {
        let RemoveRequest { name, source } = request;
        let (mut names, mut done) = (vec![name.clone()], Done::default());
        if catalog.get(&name).is_none() && (source.is_some() || catalog.source(&name).is_none()) {
            let Some(source) = &source else { return caller.fail(self.not_found(&name), out) };
            if let Err(failure) = check_inquiry(&name, Some(source.clone()), None) {
                return caller.fail(failure, out);
            }
            names = catalog.names_of(source);
            if names.is_empty() {
                done.notes.push(format!("No model was loaded as {name}, or from it."));
            }
            // This entry covers what was pulled, and the other types.
            names.push(name);
        }
        let nodes = [world.members.known(world.now), vec![world.me]].concat();
        for name in names {
            self.abandon_loads(&name, out);
            if let Some(source) = catalog.source(&name).or(source.as_ref()).cloned() {
                catalog.remove(&name, source, nodes.clone(), world.me);
            }
        }
        self.removers.push((caller, done));
    }

    /// Ends the `load` calls for a name, and says whether there were any.
    fn abandon_loads(&mut self, name: &str, out: &mut Outbox) -> bool {
        self.undo.remove(name);
        let is_its_load = |it: &mut Inquiry| it.purpose == Purpose::Load && it.name == name;
        let loads = self.inquiries.extract_if(.., is_its_load);
        loads.map(|load| load.caller.fail(super::unloaded(name), out)).count() > 0
    }

    fn forget(&mut self, name: &str, caller: Caller, world: &World, out: &mut Outbox) {
        let found =
            world.members.all().map(|(node, _)| node).find(|&node| world.name(node) == name);
        match found {
            Some(node) if world.members.is_ready(node, world.now) => {
                let message = format!("{name} is running; run `covey node leave` on it instead");
                caller.fail(invalid(message), out);
            }
            Some(node) => {
                self.forgotten.insert(node);
                caller.answer(Reply::Done(Done::default()), out);
            }
            None => {
                let message = format!("no node is named {name:?}; `covey status` lists them");
                caller.fail(Failure::new(FailureKind::NotFound, message), out);
            }
        }
    }
}

/// A template travels in the catalog, and in every view.
const MAX_TEMPLATE_BYTES: usize = 64 << 10;

fn check_inquiry(
    name: &str,
    source: Option<ModelSource>,
    options: Option<LoadOptions>,
) -> Result<WantedModel, Failure> {
    if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains(char::is_control) {
        return Err(invalid(format!(
            "a model's name must have 1 to {MAX_NAME_BYTES} bytes and no control characters; \
             choose another with --as"
        )));
    }
    if source.as_ref().is_none_or(|source| source.place.is_none()) {
        return Err(invalid("the call names no source; give a path or a hub name"));
    }
    let manners = options.as_ref().and_then(|options| options.manners.as_ref());
    if manners.is_some_and(|manners| manners.chat_template.len() > MAX_TEMPLATE_BYTES) {
        let kibibytes = MAX_TEMPLATE_BYTES >> 10;
        return Err(invalid(format!("--chat-template may have {kibibytes} KiB at most")));
    }
    Ok(WantedModel { source, options: Some(options.unwrap_or_default()), ..Default::default() })
}

fn invalid(message: impl std::fmt::Display) -> Failure {
    Failure::new(FailureKind::Invalid, message)
}
