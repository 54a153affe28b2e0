//! Standard Kubernetes conditions, and the one way in which they are set.

use std::borrow::Cow;

use jiff::Timestamp;
pub use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// What a reconciler has found out, before it is stamped with a time and a generation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    /// `None` is `Unknown`.
    pub holds: Option<bool>,
    pub reason: String,
    pub message: String,
}

impl Finding {
    pub fn yes(reason: impl Into<String>, message: impl Into<String>) -> Self {
        Self { holds: Some(true), reason: reason.into(), message: message.into() }
    }

    pub fn no(reason: impl Into<String>, message: impl Into<String>) -> Self {
        Self { holds: Some(false), reason: reason.into(), message: message.into() }
    }

    pub fn unknown(reason: impl Into<String>, message: impl Into<String>) -> Self {
        Self { holds: None, reason: reason.into(), message: message.into() }
    }
}

impl From<&Condition> for Finding {
    fn from(condition: &Condition) -> Self {
        let holds = (condition.status != "Unknown").then(|| condition.status == "True");
        Self { holds, reason: condition.reason.clone(), message: condition.message.clone() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Conditions(Vec<Condition>);

impl Conditions {
    pub fn get(&self, type_: &str) -> Option<&Condition> {
        self.0.iter().find(|condition| condition.type_ == type_)
    }

    /// Only if it is about this generation of its object.
    pub fn current(&self, type_: &str, generation: Option<i64>) -> Option<&Condition> {
        self.get(type_).filter(|condition| condition.observed_generation == generation)
    }

    /// Sets `SpecSupported` to False with the `remarks`, or removes it if there are none.
    pub fn set_unsupported(&mut self, remarks: &[String]) {
        const SPEC_SUPPORTED: &str = "SpecSupported";
        match remarks {
            [] => self.remove(SPEC_SUPPORTED),
            remarks => self.set(SPEC_SUPPORTED, Finding::no("Unsupported", remarks.join(". "))),
        }
    }

    pub fn is_true(&self, type_: &str) -> bool {
        self.get(type_).is_some_and(|condition| condition.status == "True")
    }

    pub fn reason(&self, type_: &str) -> Option<&str> {
        self.get(type_).map(|condition| condition.reason.as_str())
    }

    pub fn iter(&self) -> impl Iterator<Item = &Condition> {
        self.0.iter()
    }

    /// Records a finding. [`Self::stamp`] fills in its time and generation.
    pub fn set(&mut self, type_: &str, finding: Finding) {
        let status = match finding.holds {
            Some(true) => "True",
            Some(false) => "False",
            None => "Unknown",
        };
        let condition = Condition {
            type_: type_.into(),
            status: status.into(),
            reason: finding.reason,
            message: finding.message,
            observed_generation: None,
            last_transition_time: Time(Timestamp::UNIX_EPOCH),
        };
        match self.0.iter_mut().find(|old| old.type_ == type_) {
            Some(old) => *old = condition,
            None => self.0.push(condition),
        }
    }

    pub fn remove(&mut self, type_: &str) {
        self.0.retain(|condition| condition.type_ != type_);
    }

    /// Stamps what was set since `before`. A transition time moves only when the status does.
    pub fn stamp(&mut self, before: &Self, generation: Option<i64>, now: Timestamp) {
        for condition in self.0.iter_mut().filter(|condition| condition.observed_generation.is_none()) {
            let unchanged = before.get(&condition.type_).filter(|old| old.status == condition.status);
            condition.last_transition_time = unchanged.map_or(Time(now), |old| old.last_transition_time.clone());
            condition.observed_generation = generation;
        }
    }
}

impl JsonSchema for Conditions {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "Conditions".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "type": "array",
            "x-kubernetes-list-type": "map",
            "x-kubernetes-list-map-keys": ["type"],
            "items": {
                "type": "object",
                "required": ["type", "status"],
                "properties": {
                    "type": {"type": "string"},
                    "status": {"type": "string", "enum": ["True", "False", "Unknown"]},
                    "reason": {"type": "string"},
                    "message": {"type": "string"},
                    "observedGeneration": {"type": "integer", "format": "int64"},
                    "lastTransitionTime": {"type": "string", "format": "date-time"},
                },
            },
        })
    }
}

/// A status that carries conditions.
pub trait HasConditions {
    fn conditions(&self) -> &Conditions;
    fn conditions_mut(&mut self) -> &mut Conditions;
}

macro_rules! has_conditions {
    ($status:ty) => {
        impl $crate::condition::HasConditions for $status {
            fn conditions(&self) -> &$crate::condition::Conditions {
                &self.conditions
            }

            fn conditions_mut(&mut self) -> &mut $crate::condition::Conditions {
                &mut self.conditions
            }
        }
    };
}
pub(crate) use has_conditions;

#[cfg(test)]
mod tests {
    use super::*;

    fn after(before: &Conditions, finding: Finding, second: i64) -> Conditions {
        let mut conditions = before.clone();
        conditions.set("Ready", finding);
        conditions.stamp(before, Some(1), Timestamp::from_second(second).unwrap());
        conditions
    }

    #[test]
    fn the_transition_time_moves_only_with_the_status() {
        let since = |conditions: &Conditions| conditions.get("Ready").unwrap().last_transition_time.0.as_second();
        let first = after(&Conditions::default(), Finding::no("A", ""), 10);
        assert_eq!(after(&first, Finding::no("A", ""), 20), first);
        assert_eq!(since(&after(&first, Finding::no("B", "other"), 20)), 10);
        assert_eq!(since(&after(&first, Finding::yes("A", ""), 20)), 20);
    }
}
