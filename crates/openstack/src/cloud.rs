//! One entry of a clouds.yaml.

use std::collections::BTreeMap;

use reqwest::Url;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{Error, Result};

/// Far above any file that people write.
const MAX_FILE_BYTES: usize = 256 << 10;

/// Not `Debug`, so that a password cannot reach a log.
#[derive(Clone, PartialEq)]
pub struct Cloud {
    /// Ends in `/v3`.
    pub(crate) auth_url: Url,
    /// The body of a login.
    pub(crate) login: Value,
    pub(crate) region: Option<String>,
    pub(crate) interface: String,
    pub(crate) identity_interface: String,
    pub(crate) verify: bool,
    pub(crate) ca: Option<Vec<u8>>,
}

#[derive(Deserialize)]
struct File {
    clouds: BTreeMap<String, Entry>,
}

#[derive(Deserialize)]
struct Entry {
    #[serde(default)]
    auth: BTreeMap<String, Option<String>>,
    auth_type: Option<String>,
    region_name: Option<String>,
    #[serde(alias = "endpoint_type")]
    interface: Option<String>,
    identity_interface: Option<String>,
    verify: Option<String>,
    insecure: Option<String>,
}

fn invalid(message: impl std::fmt::Display) -> Error {
    Error::Configuration(format!("clouds.yaml: {message}"))
}

fn flag(name: &str, text: Option<&String>) -> Result<Option<bool>> {
    match text.map(|text| text.to_lowercase()).as_deref() {
        None => Ok(None),
        Some("true" | "yes") => Ok(Some(true)),
        Some("false" | "no") => Ok(Some(false)),
        Some(_) => Err(invalid(format!("{name} must be true or false"))),
    }
}

/// Catalogues and people give Keystone's address with and without its version.
pub(crate) fn with_v3(mut url: Url) -> Url {
    let root = url.path().trim_end_matches('/').trim_end_matches("/v3").trim_end_matches("/v2.0").to_owned();
    url.set_path(&format!("{root}/v3"));
    url
}

pub(crate) fn http_url(text: &str) -> Option<Url> {
    let url: Url = text.trim().parse().ok()?;
    (matches!(url.scheme(), "http" | "https") && url.password().is_none()).then_some(url)
}

impl Cloud {
    /// `ca` is PEM. The file's own `cacert` is a path, and is never read.
    pub fn parse(yaml: &[u8], name: &str, ca: Option<Vec<u8>>) -> Result<Self> {
        if yaml.len() > MAX_FILE_BYTES {
            return Err(invalid(format!("it is over {} KiB", MAX_FILE_BYTES >> 10)));
        }
        // The parser's own message quotes the text around a mistake, which may be a password.
        let mut file: File = serde_saphyr::from_slice(yaml).map_err(|error| {
            let place = error.location().map(|at| format!(" (line {}, column {})", at.line(), at.column()));
            invalid(format!("it is not UTF-8 YAML with a map of clouds under `clouds`{}", place.unwrap_or_default()))
        })?;
        let entry = file.clouds.remove(name).ok_or_else(|| {
            invalid(format!("there is no cloud {name:?}, only {:?}", file.clouds.keys().collect::<Vec<_>>()))
        })?;

        let auth_url = entry.get("auth_url").and_then(http_url);
        let interface = |given: Option<&String>| {
            given
                .or(entry.interface.as_ref())
                .map_or("public", String::as_str)
                .to_lowercase()
                .trim_end_matches("url")
                .into()
        };
        Ok(Self {
            auth_url: with_v3(auth_url.ok_or_else(|| invalid("auth.auth_url must be an http or https URL"))?),
            login: json!({"auth": entry.login()?}),
            interface: interface(None),
            identity_interface: interface(entry.identity_interface.as_ref()),
            verify: flag("verify", entry.verify.as_ref())? != Some(false)
                && flag("insecure", entry.insecure.as_ref())? != Some(true),
            region: entry.region_name.filter(|region| !region.is_empty()),
            ca,
        })
    }

    /// The same cloud, as another user.
    #[must_use]
    pub fn as_user(&self, id: &str, password: &str, project_id: Option<&str>) -> Self {
        let identity = json!({"methods": ["password"], "password": {"user": {"id": id, "password": password}}});
        let scope = project_id.map_or(json!("unscoped"), |id| json!({"project": {"id": id}}));
        Self { login: json!({"auth": {"identity": identity, "scope": scope}}), ..self.clone() }
    }

    /// A clouds.yaml for the same cloud that logs in with an application credential.
    pub fn file_for_credential(&self, name: &str, id: &str, secret: &str) -> String {
        let auth = json!({
            "auth_url": self.auth_url.as_str(),
            "application_credential_id": id,
            "application_credential_secret": secret,
        });
        let mut entry = json!({"auth_type": "v3applicationcredential", "auth": auth, "interface": self.interface});
        if let Some(region) = &self.region {
            entry["region_name"] = json!(region);
        }
        if self.identity_interface != self.interface {
            entry["identity_interface"] = json!(self.identity_interface);
        }
        if !self.verify {
            entry["verify"] = json!(false);
        }
        // JSON is YAML, and every reader agrees on its quoting.
        format!("{:#}\n", json!({"clouds": {name: entry}}))
    }

    pub fn ca(&self) -> Option<&[u8]> {
        self.ca.as_deref()
    }
}

impl Entry {
    fn get(&self, key: &str) -> Option<&str> {
        let found = self.auth.iter().find(|(name, _)| name.replace('-', "_").eq_ignore_ascii_case(key));
        found?.1.as_deref().filter(|value| !value.is_empty())
    }

    /// `{"id": ...}` or `{"name": ...}` from the keys with this prefix.
    fn named(&self, prefix: &str) -> Option<Value> {
        ["id", "name"].into_iter().find_map(|field| Some(json!({field: self.get(&format!("{prefix}_{field}"))?})))
    }

    /// A name means something only within a domain.
    fn in_domain(&self, mut named: Value, prefix: &str) -> Value {
        if named.get("id").is_none() {
            let domain = [&format!("{prefix}_domain"), "domain"].into_iter().find_map(|prefix| self.named(prefix));
            let default = || {
                self.named("default_domain").unwrap_or(json!({"id": self.get("default_domain").unwrap_or("default")}))
            };
            named["domain"] = domain.unwrap_or_else(default);
        }
        named
    }

    fn user(&self) -> Result<Value> {
        let user = self.named("user").or_else(|| Some(json!({"name": self.get("username")?})));
        Ok(self.in_domain(user.ok_or_else(|| invalid("auth needs username or user_id"))?, "user"))
    }

    fn login(&self) -> Result<Value> {
        let required = |key| self.get(key).ok_or_else(|| invalid(format!("auth.{key} is missing")));
        let implied = if self.named("application_credential").is_some() { "applicationcredential" } else { "password" };
        match self.auth_type.as_deref().unwrap_or(implied).to_lowercase().replace('_', "").trim_start_matches("v3") {
            "password" => {
                let mut user = self.user()?;
                user["password"] = json!(required("password")?);
                Ok(json!({"identity": {"methods": ["password"], "password": {"user": user}}, "scope": self.scope()}))
            }
            "applicationcredential" => {
                let named = self.named("application_credential");
                let mut credential = named.ok_or_else(|| invalid("auth.application_credential_id is missing"))?;
                if credential.get("id").is_none() {
                    credential["user"] = self.user()?;
                }
                credential["secret"] = json!(required("application_credential_secret")?);
                Ok(json!({"identity": {"methods": ["application_credential"], "application_credential": credential}}))
            }
            other => {
                Err(invalid(format!("auth_type {other:?} is not supported; use password or v3applicationcredential")))
            }
        }
    }

    /// Null leaves it to the user's default project.
    fn scope(&self) -> Value {
        if let Some(project) = self.named("project").or_else(|| self.named("tenant")) {
            json!({"project": self.in_domain(project, "project")})
        } else if self.get("system_scope").is_some() {
            json!({"system": {"all": true}})
        } else {
            self.named("domain").map_or(Value::Null, |domain| json!({"domain": domain}))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str =
        "clouds:\n  a:\n    auth: {auth_url: 'https://k/v3', username: me, password: '0123', project_name: p}\n";

    fn parse(yaml: &str) -> Result<Cloud> {
        Cloud::parse(yaml.as_bytes(), "a", None)
    }

    #[test]
    fn a_file_as_people_write_it_reads_the_same() {
        let messy = "\u{feff}# ours\r\nbase: &base\r\n  auth_url: https://k/\r\n  project-name: p\r\n\r\nclouds:\r\n  a:\r\n    \
                     auth_type: V3Password\r\n    identity_api_version: 3\r\n    endpoint_type: publicURL\r\n    \
                     verify: 'True'\r\n    cacert: /etc/shadow\r\n    auth:\r\n      <<: *base\r\n      username: me\r\n      \
                     password: 0123\r\n      user_domain_id: default\r\n      project_id:\r\n";
        assert!(parse(messy).unwrap() == parse(CLEAN).unwrap());
    }

    #[test]
    fn a_mistake_is_named_without_the_password() {
        for (from, to, named) in [
            ("  a:", "  b:", "only [\"b\"]"),
            ("username", "usrname", "username"),
            ("https", "file", "http or https"),
            ("'0123'", "'0123' x: [", "line 3"),
            ("    auth:", "    auth_type: v3oidcpassword\n    auth:", "not supported"),
        ] {
            let error = parse(&CLEAN.replace(from, to)).err().unwrap().to_string();
            assert!(error.contains(named) && !error.contains("0123"), "{error}");
        }
    }

    #[test]
    fn a_generated_file_reads_back() {
        let file = parse(CLEAN).unwrap().file_for_credential("a", "id", "se\"cret: #");
        let identity = &parse(&file).unwrap().login["auth"]["identity"];
        assert_eq!(identity["application_credential"], json!({"id": "id", "secret": "se\"cret: #"}));
    }
}
