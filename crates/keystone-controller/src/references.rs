//! Turns the names in a spec into Keystone's IDs, and notes what it had to look at or wait for.

use drover_api::keystone::{Domain, Ref};
use drover_runtime::key_in;
use kube::ResourceExt;

use crate::context::Context;
use crate::graph::{Node, Reference, SECRET};
use crate::kinds::{Kind, Plan};

pub struct Resolver<'a> {
    pub context: &'a Context,
    namespace: String,
    own_name: String,
    is_managed: bool,
    /// It has a resource, or is on its way out. Then a referent's ID will do, whatever state the referent is in.
    is_established: bool,
    pub found: Resolution,
}

#[derive(Default)]
pub struct Resolution {
    pub references: Vec<Reference>,
    /// What must happen before anything can be done.
    pub waits: Vec<Wait>,
    /// What leaves only a part undone.
    pub gaps: Vec<Wait>,
    /// Mistakes in the spec.
    pub faults: Vec<String>,
}

pub struct Wait {
    pub message: String,
    /// The referent is having its first pass, and will wake us in a moment whatever comes of it.
    pub is_brief: bool,
}

pub fn missing(kind: &str, name: &str) -> Wait {
    Wait { message: format!("Waiting for {kind}/{name} to be created"), is_brief: false }
}

pub fn resolve<K: Kind>(context: &Context, object: &K) -> (Plan, Resolution) {
    let mut refs = Resolver {
        context,
        namespace: object.namespace().unwrap_or_default(),
        own_name: object.name_any(),
        is_managed: object.resource().is_some(),
        is_established: object.record().is_some_and(|record| record.id.is_some())
            || object.meta().deletion_timestamp.is_some(),
        found: Resolution::default(),
    };
    refs.note(SECRET, &object.envelope().cloud_credentials_ref.secret_name, true);
    let plan = match (object.resource(), object.import().and_then(|import| import.filter.as_ref())) {
        (Some(resource), _) => K::wanted(resource, &mut refs),
        (_, Some(filter)) => K::filter(filter, &mut refs),
        _ => Plan::default(),
    };
    (plan, refs.found)
}

impl Resolver<'_> {
    pub fn name(&self, given: Option<&String>) -> String {
        given.unwrap_or(&self.own_name).clone()
    }

    pub fn key(&self, name: &str) -> String {
        key_in(&self.namespace, name)
    }

    pub fn fault(&mut self, message: String) {
        self.found.faults.push(message);
    }

    pub fn secret(&mut self, name: &str) {
        self.note(SECRET, name, false);
    }

    fn note(&mut self, kind: &'static str, name: &str, is_guarded: bool) {
        self.found.references.push(Reference { to: Node { kind, key: self.key(name) }, is_guarded });
    }

    fn look_up(&self, kind: &'static str, name: &str) -> Result<String, Wait> {
        let referent = self.context.shelves.of(kind).and_then(|shelf| shelf.summary(&self.key(name)));
        let referent = referent.ok_or_else(|| missing(kind, name))?;
        let is_usable = self.is_established || (referent.is_available && !referent.is_deleted);
        let wait = || Wait {
            message: format!("Waiting for {kind}/{name} to be ready"),
            is_brief: referent.is_new && !referent.is_deleted,
        };
        referent.id.clone().filter(|_| is_usable).ok_or_else(wait)
    }

    pub fn id<K: Kind>(&mut self, name: Option<&Ref>) -> Option<String> {
        let (kind, name) = (K::SHAPE.kind, &name?.0);
        self.note(kind, name, self.is_managed);
        self.look_up(kind, name).map_err(|wait| self.found.waits.push(wait)).ok()
    }

    /// Every Keystone has the domain `default`, so that name needs no object.
    pub fn domain(&mut self, name: Option<&Ref>) -> Option<String> {
        let (kind, given) = (Domain::SHAPE.kind, &name?.0);
        if given == "default" && self.context.shelves.domains.cache.get(&self.key(given)).is_none() {
            self.note(kind, given, false);
            return Some(given.clone());
        }
        self.id::<Domain>(name)
    }

    /// For a referent that we can do without, and that may be deleted at any time.
    pub fn if_there<K: Kind>(&mut self, name: &Ref) -> Option<String> {
        self.note(K::SHAPE.kind, &name.0, false);
        self.look_up(K::SHAPE.kind, &name.0).map_err(|wait| self.found.gaps.push(wait)).ok()
    }
}
