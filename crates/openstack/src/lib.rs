//! A small OpenStack client. A [`Cloud`] names no file and reads no variable, because tenants write them.
//!
//! ```text
//! clouds.yaml -> Cloud -> Session (one token, shared) -> Service (from the catalogue) -> calls
//! the operator's flags -> Login -> Nova, Placement
//! ```

mod cloud;
mod error;
mod http;
mod login;
pub mod nova;
pub mod placement;
mod recent;
mod session;
mod token;

pub use reqwest::Method;

pub use crate::cloud::Cloud;
pub use crate::error::{Error, Result};
pub use crate::http::Policy;
pub use crate::login::{Login, LoginFlags};
pub use crate::recent::Recent;
pub use crate::session::{Service, Session};
pub use crate::token::Token;
