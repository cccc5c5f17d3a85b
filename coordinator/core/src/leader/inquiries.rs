//! The admin calls that need a survey: `plan`, `load` and the experts' usage.
//!
//! A `load` changes nothing until it has a plan, and is undone if that plan never serves.

use covey_proto::{
    Failure, FailureKind, admin,
    peer::{WantedModel, admin_reply::Reply},
};

use super::{
    Leader, World,
    caller::Caller,
    deployment::{Deployment, plan_input},
    drafts,
    survey::Survey,
};
use crate::{
    action::Outbox,
    catalog::Catalog,
    planning::{self, Planned},
};

/// More calls than this at once are refused.
const MAX_INQUIRIES: usize = 64;

/// A call whose surveys are under way.
pub struct Inquiry {
    name: String,
    purpose: Purpose,
    caller: Caller,
    survey: Survey,
    draft_survey: Option<Survey>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Plan,
    Load,
    ExpertUsage,
}

type Placed = (Planned, WantedModel);

impl Inquiry {
    pub fn surveys(&mut self) -> impl Iterator<Item = &mut Survey> {
        [&mut self.survey].into_iter().chain(&mut self.draft_survey)
    }
}

impl Leader {
    pub(super) fn inquire(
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
                let mut survey =
                    |wanted| Survey::new(self.counter.next(), wanted, caller.node, world.now);
                let draft = drafts::wanted_for(&wanted).filter(|_| purpose != Purpose::ExpertUsage);
                let (draft_survey, survey) = (draft.map(&mut survey), survey(wanted));
                self.inquiries.push(Inquiry { name, purpose, caller, survey, draft_survey });
            }
            Err(failure) => caller.fail(failure, out),
        }
    }

    /// Moves each inquiry's surveys along, and acts on those that are over.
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
            if inquiry.surveys().fold(has_turn, |all, survey| survey.advance(world, out) & all) {
                self.conclude(inquiry, world, catalog, out);
            } else {
                inquiry.caller.tell(&inquiry.survey.progress(world), out);
                self.inquiries.push(inquiry);
            }
        }
    }

    /// Ends the `load` calls for a name, and says whether there were any.
    pub(super) fn abandon_loads(&mut self, name: &str, out: &mut Outbox) -> bool {
        self.undo.remove(name);
        let is_its_load = |it: &mut Inquiry| it.purpose == Purpose::Load && it.name == name;
        let loads = self.inquiries.extract_if(.., is_its_load);
        loads.map(|load| load.caller.fail(super::unloaded(name), out)).count() > 0
    }

    fn conclude(
        &mut self,
        inquiry: Inquiry,
        world: &World,
        catalog: &mut Catalog,
        out: &mut Outbox,
    ) {
        if inquiry.purpose == Purpose::ExpertUsage {
            let usage = inquiry
                .survey
                .findings(&inquiry.name, world)
                .and_then(|it| planning::usage(&it.input));
            return inquiry
                .caller
                .answer(usage.map_or_else(Reply::Failure, Reply::ExpertUsage), out);
        }
        let (outcome, Inquiry { name, purpose, caller, .. }) =
            (self.plan(&inquiry, world), inquiry);
        match outcome {
            Err(failure) => caller.fail(failure, out),
            Ok(((planned, wanted), draft)) if purpose == Purpose::Plan => {
                let mut model = admin::Model { name, source: wanted.source, ..planned.summary };
                let stages = draft.iter().flat_map(|(planned, _)| &planned.summary.stages);
                model
                    .notes
                    .extend(stages.map(|it| format!("the draft model would be on {}", it.node)));
                caller.answer(Reply::Model(model), out);
            }
            Ok((placed, draft)) => {
                if let Some(draft) = draft {
                    self.deploy(&planning::draft_name(&name), draft, world, catalog, out);
                }
                self.deploy(&name, placed, world, catalog, out).add_caller(caller);
            }
        }
    }

    /// The model, and its draft model.
    fn plan(&self, inquiry: &Inquiry, world: &World) -> Result<(Placed, Option<Placed>), Failure> {
        let (name, draft_name) = (&inquiry.name, &planning::draft_name(&inquiry.name));
        let previous =
            |name: &str| self.deployments.get(name).and_then(|it| it.previous_plan(world));
        let (findings, others) =
            (inquiry.survey.findings(name, world)?, self.usage(&[name, draft_name]));
        let Some(survey) = &inquiry.draft_survey else {
            let wanted = findings.wanted.clone();
            return Ok((
                (planning::plan(&plan_input(findings, &others, previous(name)))?, wanted),
                None,
            ));
        };
        let draft = (survey.findings(draft_name, world)?, previous(draft_name));
        let [draft, model] = drafts::plan_both(draft, (findings, previous(name)), &others)?;
        Ok((model, Some(draft)))
    }

    fn deploy(
        &mut self,
        name: &str,
        (planned, wanted): Placed,
        world: &World,
        catalog: &mut Catalog,
        out: &mut Outbox,
    ) -> &mut Deployment {
        if catalog.get(name) != Some(&wanted) {
            self.undo.entry(name.into()).or_insert_with(|| catalog.load(name));
        }
        // A repeated load is written too, so that it outlives an unload which has not seen it.
        catalog.put(name, Some(wanted.clone()), world.me);
        self.drop_unwanted(catalog, out);
        let deployment =
            self.deployments.entry(name.into()).or_insert_with(|| Deployment::new(name, wanted));
        deployment.start_afresh();
        deployment.adopt(planned, world, &mut self.counter, out);
        deployment
    }
}
