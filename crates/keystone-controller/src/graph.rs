//! Which object refers to which, in both directions.

use std::collections::HashMap;

use parking_lot::Mutex;

pub const SECRET: &str = "Secret";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    pub kind: &'static str,
    /// `namespace/name`.
    pub key: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Reference {
    pub to: Node,
    /// The referent must outlive the object that refers to it.
    pub is_guarded: bool,
}

#[derive(Default)]
pub struct Graph(Mutex<Edges>);

#[derive(Default)]
struct Edges {
    outgoing: HashMap<Node, Vec<Reference>>,
    /// With whether each is guarded.
    incoming: HashMap<Node, HashMap<Node, bool>>,
}

impl Graph {
    /// Replaces a node's references, and returns those that it has dropped.
    pub fn link(&self, from: &Node, references: &[Reference]) -> Vec<Node> {
        let Edges { outgoing, incoming } = &mut *self.0.lock();
        if outgoing.get(from).map_or(&[][..], Vec::as_slice) == references {
            return Vec::new();
        }
        let before = outgoing.remove(from).unwrap_or_default();
        for Reference { to, .. } in &before {
            if incoming.get_mut(to).is_some_and(|users| users.remove(from).is_some() && users.is_empty()) {
                incoming.remove(to);
            }
        }
        for Reference { to, is_guarded } in references {
            *incoming.entry(to.clone()).or_default().entry(from.clone()).or_default() |= is_guarded;
        }
        outgoing.extend((!references.is_empty()).then(|| (from.clone(), references.into())));
        before
            .into_iter()
            .map(|old| old.to)
            .filter(|to| !incoming.get(to).is_some_and(|users| users.contains_key(from)))
            .collect()
    }

    pub fn users(&self, of: &Node) -> Vec<Node> {
        self.0.lock().incoming.get(of).map_or_default(|users| users.keys().cloned().collect())
    }

    pub fn is_used(&self, node: &Node) -> bool {
        self.0.lock().incoming.contains_key(node)
    }

    pub fn is_guarded_by(&self, node: &Node, kind: &str) -> bool {
        self.0
            .lock()
            .incoming
            .get(node)
            .is_some_and(|users| users.iter().any(|(user, guards)| *guards && user.kind == kind))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guard_holds_until_its_last_user_lets_go() {
        let node = |kind, key: &str| Node { kind, key: key.into() };
        let (graph, domain) = (Graph::default(), node("Domain", "d"));
        let refers = |is_guarded| [Reference { to: domain.clone(), is_guarded }];
        for (name, is_guarded) in [("a", true), ("b", true), ("c", false)] {
            graph.link(&node("User", name), &refers(is_guarded));
        }
        assert_eq!(graph.link(&node("User", "a"), &[]), std::slice::from_ref(&domain));
        assert!(graph.is_guarded_by(&domain, "User") && !graph.is_guarded_by(&domain, "Project"));
        graph.link(&node("User", "b"), &[]);
        assert!(graph.is_used(&domain) && !graph.is_guarded_by(&domain, "User"));
        graph.link(&node("User", "c"), &[]);
        assert!(!graph.is_used(&domain));
    }
}
