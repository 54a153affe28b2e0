//! A small OpenStack client. It takes nothing from files or the environment, because tenants write its input.
//!
//! ```text
//! clouds.yaml -> Cloud -> Session (one token, shared) -> Service (from the catalogue) -> calls
//! ```

mod cloud;
mod error;
mod http;
mod session;
mod token;

pub use reqwest::Method;

pub use crate::cloud::Cloud;
pub use crate::error::{Error, Result};
pub use crate::http::Policy;
pub use crate::session::{Service, Session};
pub use crate::token::Token;
