//! A namespace of Keystone objects, and Keystone itself through curl.

use serde_json::{Value, json};

use crate::lab::{Lab, condition};
use crate::shell::{becomes, run};
use crate::{attempt, sh};

pub const URL: &str = "https://10.77.0.62:5000/v3";
pub const KINDS: &str = "openstack";
const CURL: &str =
    "curl --silent --max-time 120 --cacert $DROVER_LAB/keystone/ca.crt --header 'Content-Type: application/json'";

/// A token, or `None` if the login is refused.
pub fn log_in(identity: &Value, scope: &Value) -> Option<String> {
    let mut body = json!({"auth": {"identity": identity}});
    if !scope.is_null() {
        body["auth"]["scope"] = scope.clone();
    }
    let script =
        format!("{CURL} --data @- --output /dev/null --write-out '%header{{x-subject-token}}' {URL}/auth/tokens");
    Some(run(&script, &body.to_string()).success()).filter(|token| !token.is_empty())
}

pub fn by_password(user: &str, password: &str) -> Value {
    json!({"methods": ["password"], "password": {"user": {"name": user, "domain": {"id": "default"}, "password": password}}})
}

pub struct Keystone {
    pub token: String,
}

impl Keystone {
    pub fn admin_password() -> String {
        sh!(r#"grep -oP 'password: "\K\w+' $DROVER_LAB/keystone/clouds.yaml"#)
    }

    pub fn admin() -> Self {
        let password = Self::admin_password();
        let scope = json!({"project": {"name": "admin", "domain": {"id": "default"}}});
        Self { token: log_in(&by_password("admin", &password), &scope).unwrap() }
    }

    pub fn call(&self, method: &str, path: &str, body: &Value) -> Value {
        let data = if body.is_null() { "" } else { "--data @-" };
        let script = format!("{CURL} --header 'X-Auth-Token: {}' --request {method} {data} '{URL}/{path}'", self.token);
        let answer: Value = serde_json::from_str(&run(&script, &body.to_string()).success()).unwrap_or_default();
        assert!(method == "GET" || answer["error"].is_null(), "{method} {path}: {answer}");
        answer
    }

    /// Such as `projects?name=a`.
    pub fn list(&self, query: &str) -> Vec<Value> {
        let collection = query.split('?').next().unwrap().rsplit('/').next().unwrap();
        let answer = self.call("GET", query, &Value::Null);
        answer[collection].as_array().unwrap_or_else(|| panic!("{query}: {answer}")).clone()
    }

    /// Null if there is none.
    pub fn named(&self, collection: &str, name: &str) -> Value {
        self.list(&format!("{collection}?name={name}")).pop().unwrap_or_default()
    }

    pub fn create(&self, singular: &str, fields: &Value) -> String {
        self.call("POST", &format!("{singular}s"), &json!({singular: fields}))[singular]["id"].as_str().unwrap().into()
    }

    pub fn accepts(&self, token: &str) -> bool {
        let headers = format!("--header 'X-Auth-Token: {}' --header 'X-Subject-Token: {token}'", self.token);
        attempt!("{CURL} --fail {headers} {URL}/auth/tokens").code == 0
    }

    /// The requests so far, other than ours, as `METHOD /path`.
    pub fn requests() -> Vec<String> {
        attempt!(r#"grep '"drover"$' $DROVER_LAB/keystone/access.log | grep -oP '"\K[A-Z]+ \S+'"#)
            .stdout
            .lines()
            .map(str::to_owned)
            .collect()
    }
}

/// A namespace with the admin's credentials in the Secret `clouds`.
pub struct Tenant {
    pub name: String,
    pub lab: Lab,
}

pub fn manifest(kind: &str, name: &str, mut spec: Value) -> Value {
    if spec["cloudCredentialsRef"].is_null() {
        spec["cloudCredentialsRef"] = json!({"secretName": "clouds", "cloudName": "openstack"});
    }
    if !spec["import"].is_null() {
        spec["managementPolicy"] = json!("unmanaged");
    }
    json!({"apiVersion": "openstack.k-orc.cloud/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

pub fn managed(kind: &str, name: &str, resource: Value) -> Value {
    manifest(kind, name, Value::Object([("resource".into(), resource)].into_iter().collect()))
}

impl Tenant {
    pub fn new(name: &str) -> Self {
        sh!("for program in keystone keystone-controller; do lab pid $program || lab start $program; done
             kubectl create namespace {name}");
        let tenant = Self { name: name.into(), lab: Lab::running() };
        tenant.add_credentials("clouds");
        tenant
    }

    pub fn add_credentials(&self, name: &str) {
        let files = "--from-file $DROVER_LAB/keystone/clouds.yaml --from-file cacert=$DROVER_LAB/keystone/ca.crt";
        self.kubectl(&format!("create secret generic {name} {files}"));
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        sh!("kubectl --namespace {} {arguments}", self.name)
    }

    pub fn apply(&self, objects: &[Value]) {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        run(&format!("kubectl --namespace {} apply -f -", self.name), &list.to_string()).success();
    }

    pub fn secret(&self, name: &str, data: &Value) {
        self.apply(&[json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data})]);
    }

    pub fn read_secret(&self, name: &str, key: &str) -> String {
        self.kubectl(&format!("get secret {name} -o json | jq -r '.data[\"{key}\"] | @base64d'"))
    }

    /// By such a name as `project/web`.
    pub fn get(&self, object: &str) -> Value {
        self.lab.get(&format!("--namespace {} {}", self.name, qualified(object)))
    }

    pub fn id(&self, object: &str) -> String {
        self.get(object)["status"]["id"].as_str().unwrap().into()
    }

    pub fn delete(&self, object: &str) {
        self.kubectl(&format!("delete {} --timeout 2m", qualified(object)));
    }

    /// Waits until `Progressing` is about the present spec, and has this reason and these words.
    #[track_caller]
    pub fn await_state(&self, object: &str, reason: &str, words: &str) {
        becomes("so", || {
            let found = self.get(object);
            let now = condition(&found, "Progressing");
            let is_so = now["reason"] == reason
                && now["message"].as_str().is_some_and(|message| message.contains(words))
                && now["observedGeneration"] == found["metadata"]["generation"];
            if is_so { "so".into() } else { format!("{object}: {now}") }
        });
    }

    #[track_caller]
    pub fn await_success(&self, objects: &[&str]) {
        for object in objects {
            self.await_state(object, "Success", "OpenStack resource is up to date");
        }
    }

    pub fn remove(self) {
        sh!("kubectl delete namespace {} --timeout 2m", self.name);
    }
}

/// Kubernetes has a `service` and a `role` of its own.
pub fn qualified(object: &str) -> String {
    object.replacen('/', ".openstack.k-orc.cloud/", 1)
}
