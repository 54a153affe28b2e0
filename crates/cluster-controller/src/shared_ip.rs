//! The ControlPlaneVirtualSharedIP reconciler. The site's load balancer announces the address, and kube-proxy carries
//! the traffic, so it keeps flowing without us.

use std::collections::{BTreeSet, HashMap};
use std::net::Ipv4Addr;
use std::time::Duration;

use drover_api::clusters::SharedIp;
use drover_api::clusters::shared_ip::SharedIpStatus;
use drover_api::condition::Finding;
use drover_api::machines::{Machine, READY, RESOURCE_READY};
use drover_api::naming::{joined, some_of};
use drover_runtime::{Next, Problem, Reconciler, is_owned_by, key, key_in, owners};
use futures::future::join_all;
use futures::{StreamExt, stream};
use ipnet::Ipv4Net;
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use kube::api::ObjectMeta;
use parking_lot::Mutex;
use serde_json::json;
use tokio::net::TcpStream;

use crate::context::{Context, Result, invalid};

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn run(context: &Context) {
    let held =
        |it: &std::sync::Arc<SharedIp>| Some((it.status.as_ref()?.ip_address.as_ref()?.parse().ok()?, key(&**it)));
    let reconciler =
        SharedIps { context, holders: Mutex::new(context.shared_ips.all().iter().filter_map(held).collect()) };
    let services = context.services.changes().flat_map(|service| stream::iter(owners::<SharedIp>(&*service)));
    context.runtime.reconcile(&reconciler, &context.shared_ips, services).await;
}

struct SharedIps<'a> {
    context: &'a Context,
    /// The key of each address's holder, whose status may not say so yet.
    holders: Mutex<HashMap<Ipv4Addr, String>>,
}

fn within(ranges: &[Ipv4Net], text: &str, setting: &str) -> Result<Ipv4Addr> {
    let address = text.parse().map_err(|_| invalid(format!("{text} is not an address")))?;
    let allowed = ranges.iter().any(|range| range.contains(&address)).then_some(address);
    allowed.ok_or_else(|| {
        Problem::new("NotAllowed", format!("{text} is outside the operator's {setting}, which are {ranges:?}"))
    })
}

impl Reconciler for SharedIps<'_> {
    type Object = SharedIp;
    type Error = Problem;

    const HEADLINE: &'static str = READY;
    const ROUTINE: &'static [&'static str] = &[RESOURCE_READY];

    async fn reconcile(&self, shared: &SharedIp, status: &mut SharedIpStatus) -> Result<Next> {
        let (limits, port) = (&self.context.limits, shared.spec.port);
        if shared.metadata.deletion_timestamp.is_some() {
            return Ok(Next::OnChange);
        }
        let address = self.hold(shared, status)?.to_string();
        if status.ip_address.replace(address.clone()).as_ref() != Some(&address) {
            return Ok(Next::OnChange);
        }

        let foreign = self.foreign_members(shared);
        // A member that is refused must not stop the others from being checked.
        let admit = |text: &String| {
            let member = within(&limits.member_range, text, "memberRanges")?;
            if foreign.contains(text) {
                return Err(Problem::new(
                    "NotAllowed",
                    format!("{text} is the address of another namespace's Machine"),
                ));
            }
            limits.egress.objection(member.into()).map_or(Ok(member), |objection| Err(invalid(objection)))
        };
        let members: BTreeSet<_> = shared.spec.pool_members.iter().flat_map(admit).collect();
        let answers = async |member: Ipv4Addr| {
            matches!(tokio::time::timeout(PROBE_TIMEOUT, TcpStream::connect((member, port))).await, Ok(Ok(_)))
        };
        let health = join_all(members.iter().map(|member| answers(*member))).await;
        let names = |wanted| {
            members.iter().zip(&health).filter(|it| *it.1 == wanted).map(|it| it.0.to_string()).collect::<Vec<_>>()
        };
        status.healthy_members = names(true);

        let service = self.keep_service(shared, &address).await?;
        // If none answers, it may be we who are cut off.
        self.keep_slice(shared, &service, &names(!status.healthy_members.is_empty())).await?;
        let mut announced =
            service.status.iter().flat_map(|it| &it.load_balancer).flat_map(|it| it.ingress.iter().flatten());
        let ready = match shared.spec.pool_members.iter().find_map(|member| admit(member).err()) {
            Some(refusal) => refusal.into(),
            None if !announced.any(|it| it.ip.as_ref() == Some(&address)) => Finding::no(
                "NotAnnounced",
                format!("No load balancer has given {address} to the Service {}", service.name_any()),
            ),
            None if status.healthy_members.is_empty() => {
                Finding::no("NoHealthyMember", format!("No member accepts connections on port {port}"))
            }
            None if health.contains(&false) => {
                Finding::yes("Degraded", format!("Not answering: {}", some_of(&names(false))))
            }
            None => Finding::yes(RESOURCE_READY, "Every member answers"),
        };
        status.conditions.set(READY, ready);
        Ok(Next::After(PROBE_INTERVAL))
    }
}

impl SharedIps<'_> {
    fn hold(&self, shared: &SharedIp, status: &SharedIpStatus) -> Result<Ipv4Addr> {
        let (ranges, own, mut holders) = (&self.context.limits.shared_ip_range, key(shared), self.holders.lock());
        let is_free = |address: &Ipv4Addr| {
            holders.get(address).is_none_or(|holder| *holder == own || self.context.shared_ips.get(holder).is_none())
        };
        let address =
            match shared.spec.ip_address.as_ref().or(status.ip_address.as_ref()) {
                Some(text) => Some(within(ranges, text, "sharedIPRanges")?)
                    .filter(is_free)
                    .ok_or_else(|| Problem::new("AddressInUse", format!("Another shared IP has {text}"))),
                None => ranges.iter().flat_map(Ipv4Net::hosts).find(is_free).ok_or_else(|| {
                    Problem::new("Exhausted", "No address is free in the controller's --shared-ip-range")
                }),
            }?;
        if holders.insert(address, own.clone()).as_ref() != Some(&own) {
            holders.retain(|held, holder| *holder != own || *held == address);
        }
        Ok(address)
    }

    /// Those that are Machines, but none of this namespace's.
    fn foreign_members(&self, shared: &SharedIp) -> BTreeSet<String> {
        let addresses = |machine: &Machine| {
            let all = machine.status.iter().flat_map(|status| &status.ip_addresses);
            all.filter(|it| shared.spec.pool_members.contains(it)).cloned().collect::<Vec<_>>()
        };
        let members = self.context.machines.filter(|machine| !addresses(machine).is_empty());
        let of = |is_own: bool| -> BTreeSet<_> {
            let chosen = members.iter().filter(|it| (it.metadata.namespace == shared.metadata.namespace) == is_own);
            chosen.flat_map(|machine| addresses(machine)).collect()
        };
        &of(false) - &of(true)
    }

    fn metadata(&self, shared: &SharedIp) -> ObjectMeta {
        let [name, _] = joined(&["shared", &shared.name_any()]);
        self.context
            .runtime
            .scope
            .child_of(shared, ObjectMeta { name: Some(name), namespace: shared.namespace(), ..ObjectMeta::default() })
    }

    async fn keep_service(&self, shared: &SharedIp, address: &str) -> Result<Service> {
        let (metadata, services, port) = (self.metadata(shared), &self.context.services, shared.spec.port);
        let spec = json!({"type": "LoadBalancer", "loadBalancerIP": address, "allocateLoadBalancerNodePorts": false, "ports": [{"port": port, "targetPort": port}]});
        match services
            .get(&key_in(&shared.namespace().unwrap_or_default(), metadata.name.as_deref().unwrap_or_default()))
        {
            Some(ours) if is_owned_by(&*ours, shared) => {
                let now = json!(ours.spec);
                let is_current =
                    ["type", "loadBalancerIP"].iter().all(|it| now[it] == spec[it]) && now["ports"][0]["port"] == port;
                Ok(if is_current {
                    Service::clone(&ours)
                } else {
                    services.patch(&ours, json!({"spec": spec})).await?
                })
            }
            _ => {
                let service = Service { metadata, spec: serde_json::from_value(spec).ok(), status: None };
                services
                    .create(&service)
                    .await
                    .map_err(|error| Problem::new("ServiceRefused", Problem::from(error).message))
            }
        }
    }

    async fn keep_slice(&self, shared: &SharedIp, service: &Service, members: &[String]) -> Result<()> {
        let (mut metadata, slices) = (self.metadata(shared), &self.context.slices);
        let labels = [
            ("kubernetes.io/service-name", service.name_any()),
            ("endpointslice.kubernetes.io/managed-by", "drover".into()),
        ];
        metadata.labels.get_or_insert_default().extend(labels.map(|(key, value)| (key.into(), value)));
        let endpoints: Vec<_> =
            members.iter().map(|member| json!({"addresses": [member], "conditions": {"ready": true}})).collect();
        let wanted = json!({
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata, "addressType": "IPv4",
            "ports": [{"name": "", "protocol": "TCP", "port": shared.spec.port}], "endpoints": endpoints,
        });
        let now = json!(slices.get(&key(service)).as_deref());
        if now["ports"] != wanted["ports"] || now["endpoints"].as_array().map_or(&[][..], Vec::as_slice) != endpoints {
            slices.apply(&wanted).await?;
        }
        Ok(())
    }
}
