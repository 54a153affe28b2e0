//! Nova and Placement through curl, as an administrator.

use serde_json::{Value, json};

use crate::keystone::Keystone;
use crate::lab::{HOSTS, Lab};
use crate::shell::{becomes, run, until};
use crate::{attempt, sh};

pub struct Nova {
    pub lab: Lab,
    pub keystone: Keystone,
    image: String,
}

/// What Nova calls one of the lab's hosts.
pub fn in_nova(host: &str) -> &str {
    if host == "hv3" { "hv3.lab" } else { host }
}

pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

impl Nova {
    /// Three hosts in service with the fake driver, no servers, and Drover only observing.
    pub fn clean() -> Self {
        sh!("lab pid nova-api || lab start nova-api");
        let mut this = Self { lab: Lab::running(), keystone: Keystone::admin(), image: String::new() };
        this.image = text(&this.call("GET", ":9292/v2/images", &Value::Null)["images"][0]["id"]);
        let spec = json!({"lifecycleEnabled": false, "skipTests": false, "customTraits": [], "aggregates": [], "allowedProjects": [], "bmc": null});
        for host in HOSTS {
            this.lab.patch(&format!("hypervisor/{host}"), &json!({"spec": spec}));
            sh!("lab pid {host} || lab start {host}; lab pid {host}/nova || lab start {host}/nova");
        }
        sh!("kubectl delete evictions --all --wait=false");
        this.delete_servers();
        sh!("e2e/reset");
        for host in HOSTS {
            this.await_registered(host);
            this.set_service(host, &json!({"status": "enabled"}));
        }
        this
    }

    /// Gives each host its BMC, and waits until Drover has tried it.
    pub fn connect_bmcs(&self) {
        sh!("lab pid bmc || lab start bmc
             kubectl --namespace drover-system create secret generic bmc --from-literal username=admin --from-literal password=lab \
                 --from-file $DROVER_LAB/keystone/ca.crt --dry-run=client -o json | kubectl apply -f -");
        for host in HOSTS.map(|host| format!("hv/{host}")) {
            self.lab.patch(&host, &json!({"spec": {"bmc": {"address": "https://10.77.0.62:8443", "secret": "bmc"}}}));
            self.lab.await_reason(&host, "BmcReachable", "Reachable");
            self.lab.await_reason(&host, "HaEnabled", "Succeeded");
        }
    }

    /// Switches a fenced host on again, and clears it.
    pub fn bring_back(&self, host: &str, flags: &str) {
        sh!("lab start {host}");
        // A service that is enabled while it starts gets no server until its next report of resources.
        self.restart_compute(host, flags);
        self.lab.await_reason(&format!("hv/{host}"), "Fenced", "Returned");
        self.lab.await_reason(&format!("hv/{host}"), "LibVirtConnection", "Connected");
        assert_eq!(self.service(host)["forced_down"], true);
        sh!("kubectl drover unfence {host}");
        self.await_registered(host);
        becomes("enabled", || self.service(host)["status"].clone());
    }

    pub fn delete_servers(&self) {
        becomes(&0, || {
            let servers = self.servers("");
            for server in servers.iter().filter(|server| server["OS-EXT-STS:task_state"] != "deleting") {
                self.compute("DELETE", &format!("servers/{}", text(&server["id"])), &Value::Null);
            }
            servers.len()
        });
    }

    fn call(&self, method: &str, path: &str, body: &Value) -> Value {
        let data = if body.is_null() { "" } else { "--json @-" };
        let version = if path.starts_with(":8778") { "placement 1.36" } else { "compute 2.84" };
        let headers =
            format!("--header 'X-Auth-Token: {}' --header 'OpenStack-API-Version: {version}'", self.keystone.token);
        let script =
            format!("curl --silent --max-time 120 {headers} --request {method} {data} 'http://10.77.0.62{path}'");
        serde_json::from_str(&run(&script, &body.to_string()).success()).unwrap_or_default()
    }

    pub fn compute(&self, method: &str, path: &str, body: &Value) -> Value {
        self.call(method, &format!(":8774/v2.1/{path}"), body)
    }

    pub fn placement(&self, method: &str, path: &str, body: &Value) -> Value {
        self.call(method, &format!(":8778/{path}"), body)
    }

    #[track_caller]
    pub fn list(&self, path: &str, name: &str) -> Vec<Value> {
        let answer = self.compute("GET", path, &Value::Null);
        answer[name].as_array().unwrap_or_else(|| panic!("{path}: {answer}")).clone()
    }

    /// Of all projects, with a filter such as `host=hv1`.
    pub fn servers(&self, filter: &str) -> Vec<Value> {
        self.list(format!("servers/detail?all_tenants=1&{filter}").trim_end_matches('&'), "servers")
    }

    /// Null if there is none.
    pub fn service(&self, host: &str) -> Value {
        self.list(&format!("os-services?binary=nova-compute&host={}", in_nova(host)), "services")
            .pop()
            .unwrap_or_default()
    }

    pub fn set_service(&self, host: &str, change: &Value) {
        let answer = self.compute("PUT", &format!("os-services/{}", text(&self.service(host)["id"])), change);
        assert!(answer["service"].is_object(), "{answer}");
    }

    /// Until Nova can schedule to it and Drover knows its IDs.
    pub fn await_registered(&self, host: &str) {
        until("the host is in Nova", || {
            let (service, status) = (self.service(host), &self.lab.get(&format!("hypervisor/{host}"))["status"]);
            service["state"] == "up" && status["serviceId"] == service["id"]
        });
    }

    /// Restarts nova-compute with these flags, and waits until it has reported its resources.
    pub fn restart_compute(&self, host: &str, flags: &str) {
        sh!("lab kill {host}/nova || true; lab start {host}/nova {flags}");
        // Its first heartbeat comes seconds later, and after that report.
        let restarted = sh!("date --utc +%FT%T --date '2 seconds'");
        until("nova-compute has started", || text(&self.service(host)["updated_at"]) > restarted);
    }

    /// Takes a host out of Nova by hand.
    pub fn unregister(&self, host: &str) {
        sh!("lab kill {host}/nova");
        self.compute("DELETE", &format!("os-services/{}", text(&self.service(host)["id"])), &Value::Null);
        until("Drover notices", || self.lab.get(&format!("hypervisor/{host}"))["status"]["serviceId"].is_null());
    }

    /// Asks for a server, with `extra` over a request that works, and returns its ID.
    pub fn request(&self, host: &str, name: &str, extra: &Value) -> String {
        let server = json!({"name": name, "host": in_nova(host), "flavorRef": "tiny", "imageRef": self.image, "networks": "none"});
        let mut body = json!({"server": server});
        for (key, value) in extra.as_object().into_iter().flatten() {
            *if key.starts_with("os:") { &mut body[key] } else { &mut body["server"][key] } = value.clone();
        }
        let answer = self.compute("POST", "servers", &body);
        answer["server"]["id"].as_str().unwrap_or_else(|| panic!("{answer}")).into()
    }

    pub fn boot(&self, host: &str, name: &str, extra: &Value) -> String {
        let id = self.request(host, name, extra);
        assert_eq!(self.settled(&id), format!("ACTIVE on {}", in_nova(host)));
        id
    }

    pub fn server(&self, id: &str) -> Value {
        self.compute("GET", &format!("servers/{id}"), &Value::Null)["server"].take()
    }

    /// Waits until Nova is doing nothing to it, and returns such as `ACTIVE on hv1`.
    pub fn settled(&self, id: &str) -> String {
        let mut server = Value::Null;
        until("the server is at rest", || {
            server = self.server(id);
            server["OS-EXT-STS:task_state"].is_null() && server["status"] != "BUILD"
        });
        format!("{} on {}", text(&server["status"]), text(&server["OS-EXT-SRV-ATTR:host"]))
    }

    pub fn act(&self, id: &str, action: &Value) {
        assert_eq!(self.compute("POST", &format!("servers/{id}/action"), action), Value::Null);
    }

    pub fn migrate(&self, id: &str, to: Option<&str>) {
        self.act(id, &json!({"os-migrateLive": {"host": to, "block_migration": "auto"}}));
    }

    /// The status of each of a server's migrations, oldest first.
    pub fn migrations(&self, id: &str) -> Vec<String> {
        let all = self.list(&format!("os-migrations?instance_uuid={id}"), "migrations");
        all.iter().rev().map(|migration| text(&migration["status"])).collect()
    }

    /// Drover's requests so far that match `pattern`, by Nova's own log.
    pub fn requests(pattern: &str) -> usize {
        attempt!("grep -cE ' drover\\] .*\"{pattern}' $DROVER_LAB/nova-api.log").stdout.parse().unwrap()
    }
}
