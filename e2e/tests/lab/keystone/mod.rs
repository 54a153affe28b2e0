mod credentials;
mod failures;
mod lifecycle;
mod ownership;
mod scoping;
