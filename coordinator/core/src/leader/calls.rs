//! The admin calls, as the leader answers them.

use covey_actors::is_named;
use covey_proto::{
    Failure, FailureKind, NodeId, PipelineId,
    admin::{Done, RemoveRequest},
    peer::{
        AdminCall, LoadOptions, ModelSource, PipelineRole, WantedModel, admin_call::Request,
        admin_reply::Reply,
    },
};

use super::{
    Leader,
    caller::Caller,
    cluster_state::ClusterState,
    pending_calls::{ModelQuery, Purpose},
    status::status,
};
use crate::{action::Outbox, catalog::Catalog};

const MAX_NAME_BYTES: usize = 256;

/// A chat template travels in the catalog, and in every view.
const MAX_TEMPLATE_BYTES: usize = 64 << 10;

impl Leader {
    /// Takes an admin call that the node `from` relays.
    pub fn handle_call(
        &mut self,
        from: NodeId,
        call: AdminCall,
        cluster: &ClusterState,
        catalog: &mut Catalog,
        out: &mut Outbox,
    ) {
        let caller = Caller::new(from, call.id);
        let query = match call.request {
            Some(Request::Plan(plan)) => {
                wanted_model(&plan.name, plan.source, plan.options, catalog)
                    .map(|wanted| ModelQuery { purpose: Purpose::Plan, name: plan.name, wanted })
            }
            Some(Request::Load(load)) => {
                wanted_model(&load.name, load.source, load.options, catalog)
                    .map(|wanted| ModelQuery { purpose: Purpose::Load, name: load.name, wanted })
            }
            Some(Request::ExpertUsage(usage)) => {
                self.loaded_weights(&usage.name, catalog).map(|wanted| ModelQuery {
                    purpose: Purpose::ExpertUsage,
                    name: usage.name,
                    wanted,
                })
            }
            Some(Request::Unload(unload)) => {
                return self.unload(&unload.name, caller, cluster, catalog, out);
            }
            Some(Request::Remove(remove)) => {
                return self.remove(remove, caller, cluster, catalog, out);
            }
            Some(Request::Forget(forget)) => {
                return self.forget(&forget.name, caller, cluster, out);
            }
            Some(Request::Status(_)) => {
                let mut models: Vec<_> = self.pipelines().map(|own| own.summary(cluster)).collect();
                models.sort_by(|a, b| a.name.cmp(&b.name));
                let status = status(cluster, &self.usage(|_| true), models);
                return caller.answer(Reply::Status(status), out);
            }
            None => Err(invalid("the coordinator does not know this call")),
        };
        match query {
            Ok(query) => self.begin_pending_call(query, caller, cluster, out),
            Err(failure) => caller.fail(failure, out),
        }
    }

    /// The weights behind a name that status shows.
    fn loaded_weights(&self, name: &str, catalog: &Catalog) -> Result<WantedModel, Failure> {
        let pipeline = self.pipeline(&PipelineId::from_name(name));
        let wanted = catalog.get(name).or(pipeline.map(|pipeline| &pipeline.wanted));
        wanted.cloned().ok_or_else(|| self.not_found(name))
    }

    /// Refuses the name of a draft pipeline, which goes only with its model.
    fn check_is_no_draft(&self, name: &str) -> Result<(), Failure> {
        let id = PipelineId::from_name(name);
        if id.role() == PipelineRole::Draft && self.pipeline(&id).is_some() {
            return Err(drafts_for(&id.model));
        }
        Ok(())
    }

    /// Refuses to remove a source that drafts for a model, unless that model is among the `removed` names.
    fn check_drafts_for_none(
        &self,
        source: &ModelSource,
        removed: &[String],
    ) -> Result<(), Failure> {
        for pipeline in self.pipelines().filter(|own| own.id.role() == PipelineRole::Draft) {
            let uses_source =
                pipeline.wanted.source.as_ref().is_some_and(|own| is_named(own, source));
            if uses_source && !removed.contains(&pipeline.id.model) {
                return Err(drafts_for(&pipeline.id.model));
            }
        }
        Ok(())
    }

    fn unload(
        &mut self,
        name: &str,
        caller: Caller,
        cluster: &ClusterState,
        catalog: &mut Catalog,
        out: &mut Outbox,
    ) {
        if let Err(failure) = self.check_is_no_draft(name) {
            return caller.fail(failure, out);
        }
        let had_loads = self.abandon_loads(name, out);
        if catalog.get(name).is_none() && !had_loads {
            return caller.fail(self.not_found(name), out);
        }
        catalog.put(name, None, cluster.me);
        caller.answer(Reply::Done(Done::default()), out);
    }

    /// Unloads a model, and has the nodes delete its cached weights. The caller is answered once every
    /// node has heard.
    fn remove(
        &mut self,
        request: RemoveRequest,
        caller: Caller,
        cluster: &ClusterState,
        catalog: &mut Catalog,
        out: &mut Outbox,
    ) {
        let RemoveRequest { name, source } = request;
        if let Err(failure) = self.check_is_no_draft(&name) {
            return caller.fail(failure, out);
        }
        let mut names = vec![name.clone()];
        let mut done = Done::default();
        if catalog.get(&name).is_none() && (source.is_some() || catalog.source(&name).is_none()) {
            let Some(source) = &source else { return caller.fail(self.not_found(&name), out) };
            if let Err(failure) = check_model(&name, Some(source.clone()), None) {
                return caller.fail(failure, out);
            }
            names = catalog.names_of(source);
            if let Err(failure) = self.check_drafts_for_none(source, &names) {
                return caller.fail(failure, out);
            }
            if names.is_empty() {
                done.notes.push(format!("No model was loaded as {name}, or from it."));
            }
            // An entry under the name itself covers what was only pulled, and the other weight types.
            names.push(name);
        }
        let nodes = [cluster.members.known(cluster.now), vec![cluster.me]].concat();
        for name in names {
            self.abandon_loads(&name, out);
            if let Some(source) = catalog.source(&name).or(source.as_ref()).cloned() {
                catalog.remove(&name, source, nodes.clone(), cluster.me);
            }
        }
        self.removers.push((caller, done));
    }

    fn forget(&mut self, name: &str, caller: Caller, cluster: &ClusterState, out: &mut Outbox) {
        let found =
            cluster.members.all().map(|(node, _)| node).find(|&node| cluster.name(node) == name);
        match found {
            Some(node) if cluster.members.is_ready(node, cluster.now) => {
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

/// What a `plan` or a `load` asks for. One that names no source repeats the load that has its name.
fn wanted_model(
    name: &str,
    source: Option<ModelSource>,
    options: Option<LoadOptions>,
    catalog: &Catalog,
) -> Result<WantedModel, Failure> {
    // Status would show such a model under the name of another's draft pipeline.
    if PipelineId::from_name(name).role() != PipelineRole::Serve {
        return Err(invalid(
            "names that end in :draft are kept for draft models; choose another with --as",
        ));
    }
    match (source, catalog.get(name)) {
        (None, Some(loaded)) => check_model(name, loaded.source.clone(), loaded.options.clone()),
        (source, _) => check_model(name, source, options),
    }
}

fn check_model(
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

fn drafts_for(model: &str) -> Failure {
    invalid(format!("it drafts for {model:?}; unload that, or load it again without --draft"))
}

fn invalid(message: impl std::fmt::Display) -> Failure {
    Failure::new(FailureKind::Invalid, message)
}
