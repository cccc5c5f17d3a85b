//! The admin calls, as the coordinator answers them.

use covey_proto::{
    Failure, FailureKind, NodeId,
    admin::{Done, RemoveRequest},
    peer::{
        AdminCall, LoadOptions, ModelSource, WantedModel, admin_call::Request, admin_reply::Reply,
    },
};

use super::{Leader, World, caller::Caller, drafts, pending_calls::Purpose, status::status};
use crate::{action::Outbox, catalog::Catalog, planning::DRAFT_SUFFIX};

const MAX_NAME_BYTES: usize = 256;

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
                return caller.answer(Reply::Status(status(world, &self.usage(&[]), models)), out);
            }
            None => return caller.fail(invalid("the coordinator does not know this call"), out),
        };
        let (source, options) = match catalog.get(&name).filter(|_| source.is_none()) {
            Some(loaded) => (loaded.source.clone(), loaded.options.clone()),
            None => (source, options),
        };
        let wanted = match name.ends_with(DRAFT_SUFFIX) {
            true => Err(invalid(format!(
                "names that end in {DRAFT_SUFFIX} are kept for draft models; choose another with --as"
            ))),
            false => check_pending_call(&name, source, options),
        };
        self.inquire(name, purpose, wanted, caller, world, out);
    }

    fn unload(
        &mut self,
        name: &str,
        caller: Caller,
        world: &World,
        catalog: &mut Catalog,
        out: &mut Outbox,
    ) {
        if let Err(failure) = drafts::check_not_in_use(&[name.into()], catalog) {
            return caller.fail(failure, out);
        }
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
        let mut names = vec![name.clone()];
        let mut done = Done::default();
        if catalog.get(&name).is_none() && (source.is_some() || catalog.source(&name).is_none()) {
            let Some(source) = &source else { return caller.fail(self.not_found(&name), out) };
            if let Err(failure) = check_pending_call(&name, Some(source.clone()), None) {
                return caller.fail(failure, out);
            }
            names = catalog.names_of(source);
            if names.is_empty() {
                done.notes.push(format!("No model was loaded as {name}, or from it."));
            }
            // This entry covers what was pulled, and the other types.
            names.push(name);
        }
        if let Err(failure) = drafts::check_not_in_use(&names, catalog) {
            return caller.fail(failure, out);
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

fn check_pending_call(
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
