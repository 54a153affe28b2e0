//! A live view of all hosts, fed by the agents' streams, and the pure functions that decide what moves where and when.
//!
//! ```text
//! Fleet (views) -> survey (asks the agents) -> placement (where) -> schedule (when, and how fast)
//! ```

mod agent;
mod fleet;
pub mod placement;
pub mod schedule;
pub mod survey;
mod view;

pub use crate::agent::{Agent, AgentError, CallObserver, Description, Leader};
pub use crate::fleet::{Change, Fleet};
pub use crate::view::{Contact, HostView};
