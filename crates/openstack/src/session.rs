//! One login to one cloud, shared by all that use it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use reqwest::header::{HeaderMap, HeaderValue};
use reqwest::{Method, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::cloud::with_v3;
use crate::http::{Answer, Http, Policy};
use crate::{Cloud, Error, Result, Token};

/// A failed login stands for this long, so that a hundred waiting objects do not lock the account.
const LOGIN_PAUSE: Duration = Duration::from_secs(2);

pub struct Session {
    pub cloud: Cloud,
    http: Http,
    /// Held during a login, which the others then share.
    last_login: tokio::sync::Mutex<Option<(Instant, Result<Pass>)>>,
    latest: parking_lot::Mutex<Option<Arc<Token>>>,
}

#[derive(Clone)]
struct Pass {
    key: HeaderValue,
    token: Arc<Token>,
}

/// One of the cloud's services, as the catalogue names it.
#[derive(Clone, Copy)]
pub struct Service<'a> {
    session: &'a Session,
    type_: &'static str,
    /// The value of the header that asks for a microversion.
    version: Option<&'static str>,
}

impl Session {
    pub fn new(cloud: Cloud, policy: Policy) -> Result<Self> {
        let (last_login, latest) = Default::default();
        Ok(Self { http: Http::new(&cloud, policy)?, cloud, last_login, latest })
    }

    pub fn identity(&self) -> Service<'_> {
        self.service("identity", None)
    }

    pub(crate) fn service(&self, type_: &'static str, version: Option<&'static str>) -> Service<'_> {
        Service { session: self, type_, version }
    }

    pub async fn token(&self) -> Result<Arc<Token>> {
        Ok(self.login(None).await?.token)
    }

    /// The last token that it got, without asking for one.
    pub fn latest_token(&self) -> Option<Arc<Token>> {
        self.latest.lock().clone()
    }

    /// Whether the user's password is this one. Unlike setting it, asking revokes nothing.
    pub async fn accepts_password(&self, user_id: &str, password: &str) -> Result<bool> {
        self.accepts(&self.cloud.as_user(user_id, password, None).login).await
    }

    pub async fn accepts_credential(&self, id: &str, secret: &str) -> Result<bool> {
        let identity =
            json!({"methods": ["application_credential"], "application_credential": {"id": id, "secret": secret}});
        self.accepts(&json!({"auth": {"identity": identity}})).await
    }

    async fn accepts(&self, login: &Value) -> Result<bool> {
        let answer = self.authenticate(login).await?;
        match answer.status {
            // A receipt means that the password was right and a second factor is wanted.
            401 => Ok(answer.headers.contains_key("openstack-auth-receipt")),
            _ if answer.is_success() => Ok(true),
            status => Err(Error::Refused { status, message: "cannot try a login".into() }),
        }
    }

    async fn authenticate(&self, body: &Value) -> Result<Answer> {
        let mut body = body.clone();
        body["auth"].as_object_mut().into_iter().for_each(|auth| auth.retain(|_, value| !value.is_null()));
        let url = join(self.cloud.auth_url.clone(), &["auth", "tokens"], &[])?;
        self.http.send(Method::POST, &url, HeaderMap::new(), Some(&body)).await
    }

    /// Logs in anew if half of the token's life is over, or if it is the one that was just `rejected`.
    async fn login(&self, rejected: Option<&HeaderValue>) -> Result<Pass> {
        let mut last = self.last_login.lock().await;
        let still_stands = |(at, result): &&(Instant, Result<Pass>)| match result {
            Ok(login) => at.elapsed() < login.token.lifetime() / 2 && Some(&login.key) != rejected,
            Err(_) => at.elapsed() < LOGIN_PAUSE,
        };
        if let Some((_, result)) = last.as_ref().filter(still_stands) {
            return result.clone();
        }
        let result = self.authenticate(&self.cloud.login).await.and_then(|answer| {
            match (answer.headers.get("x-subject-token"), Token::deserialize(&answer.body["token"])) {
                (Some(key), Ok(token)) => {
                    Ok(Pass { key: key.clone(), token: self.latest.lock().insert(token.into()).clone() })
                }
                _ => Err(Error::Login { status: answer.status, message: answer.complaint(Some(&self.cloud.login)) }),
            }
        });
        last.insert((Instant::now(), result)).1.clone()
    }
}

/// Each segment and value stays text, whatever is in it.
fn join(mut url: Url, path: &[&str], query: &[(&str, &str)]) -> Result<Url> {
    if let Some(segment) = path.iter().find(|segment| ["", ".", ".."].contains(segment) || segment.contains('/')) {
        return Err(Error::Configuration(format!("{segment:?} cannot be an ID")));
    }
    url.path_segments_mut().into_iter().for_each(|mut segments| _ = segments.pop_if_empty().extend(path));
    if !query.is_empty() {
        url.query_pairs_mut().extend_pairs(query);
    }
    Ok(url)
}

impl Service<'_> {
    fn root(&self, token: &Token) -> Result<Url> {
        let (cloud, type_) = (&self.session.cloud, self.type_);
        let listed = token.url(type_, cloud);
        if type_ == "identity" {
            // A cloud that is being bootstrapped has no endpoints yet.
            return Ok(listed.map_or_else(|| cloud.auth_url.clone(), with_v3));
        }
        let interface = &cloud.interface;
        listed.ok_or_else(|| Error::Configuration(format!("the catalogue has no {interface} endpoint for {type_}")))
    }

    pub async fn call(
        &self,
        method: Method,
        path: &[&str],
        query: &[(&str, &str)],
        body: Option<&Value>,
    ) -> Result<Value> {
        let mut rejected = None;
        loop {
            let Pass { key, token } = self.session.login(rejected.as_ref()).await?;
            let mut headers = HeaderMap::new();
            headers.insert("x-auth-token", key.clone());
            if let Some(version) = self.version {
                headers.insert("openstack-api-version", HeaderValue::from_static(version));
            }
            let url = join(self.root(&token)?, path, query)?;
            let answer = self.session.http.send(method.clone(), &url, headers, body).await?;
            match answer.status {
                _ if answer.is_success() => return Ok(answer.body),
                401 if rejected.is_none() => rejected = Some(key),
                // A proxy's 404 says nothing about the resource, and must not be taken for its absence.
                404 if !answer.body.is_object() => {
                    return Err(Error::Unreachable(format!("{} is not served by OpenStack (404)", url.path())));
                }
                status => return Err(Error::Refused { status, message: answer.complaint(body) }),
            }
        }
    }

    /// `None` if there is no such thing.
    pub async fn get(&self, path: &[&str]) -> Result<Option<Value>> {
        match self.call(Method::GET, path, &[], None).await {
            Err(error) if error.is(404) => Ok(None),
            result => result.map(Some),
        }
    }

    /// That it is gone already is no error.
    pub async fn delete(&self, path: &[&str]) -> Result<()> {
        match self.call(Method::DELETE, path, &[], None).await {
            Err(error) if !error.is(404) => Err(error),
            _ => Ok(()),
        }
    }
}

/// Reads one field of an answer.
pub(crate) fn field<T: DeserializeOwned>(answer: &Value, name: &str) -> Result<T> {
    T::deserialize(&answer[name])
        .map_err(|error| Error::Unreachable(format!("cannot read {name} in an answer: {error}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_reshape_the_url() {
        let root = || Url::parse("https://k/v3/").unwrap();
        let url = join(root(), &["regions", "a b?c#%2f"], &[("name", "x&y=z")]).unwrap();
        assert_eq!(url.as_str(), "https://k/v3/regions/a%20b%3Fc%23%252f?name=x%26y%3Dz");
        assert!(["..", "", "a/b"].iter().all(|id| join(root(), &["regions", id], &[]).is_err()));
    }
}
