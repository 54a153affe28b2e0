//! Where the cloud's services are.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Ref, kind, sparse};

kind!(
    "Region", RegionSpec, "RegionStatus" = RegionStatus(RegionResource, RegionResource, RegionObserved),
    "A Keystone region.",
    fixed: ["name"]
);

sparse! {
    RegionResource {
        /// Its ID in Keystone. In `resource` it is immutable, and defaults to this object's name.
        #[schemars(length(min = 1, max = 255))]
        #[schemars(regex(pattern = "^[^,/]+$"))]
        name: String,
        /// Free text.
        #[schemars(length(min = 1, max = 255))]
        description: String,
    }
}

sparse! {
    RegionObserved {
        /// Its ID.
        #[serde(alias = "id")]
        name: String,
        /// Its description.
        description: String,
    }
}

kind!(
    "Service", ServiceSpec, "ServiceStatus" = ServiceStatus(ServiceResource, ServiceFilter, ServiceObserved),
    "A service in the catalogue. It is deleted only once it has no endpoints.",
    fixed: []
);

sparse! {
    ServiceResource {
        /// Its name in Keystone. Defaults to this object's.
        #[schemars(length(min = 1, max = 255))]
        #[schemars(regex(pattern = "^[^,]+$"))]
        name: String,
        /// Free text. Unset clears it.
        #[schemars(length(min = 1, max = 255))]
        description: String,
        /// Defaults to true.
        enabled: bool,
    } required {
        /// Such as `compute`.
        #[schemars(length(min = 1, max = 255))]
        r#type: String,
    }
}

sparse! {
    ServiceFilter {
        /// Its name in Keystone.
        #[schemars(length(min = 1, max = 255))]
        name: String,
        /// Such as `compute`.
        #[schemars(length(min = 1, max = 255))]
        r#type: String,
    }
}

sparse! {
    ServiceObserved {
        /// Its name.
        name: String,
        /// Its description.
        description: String,
        /// Its type.
        r#type: String,
        /// Whether it is enabled.
        enabled: bool,
    }
}

kind!(
    "Endpoint", EndpointSpec, "EndpointStatus" = EndpointStatus(EndpointResource, EndpointFilter, EndpointObserved),
    "One of a service's addresses.",
    fixed: ["serviceRef"]
);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Interface {
    Admin,
    Internal,
    Public,
}

sparse! {
    #[x_kube(validation = Rule::new("!(has(self.region) && has(self.regionRef))")
        .message("give only one of region and regionRef"))]
    EndpointResource {
        /// Free text. Unset clears it.
        #[schemars(length(min = 1, max = 255))]
        description: String,
        /// Unset, a new endpoint is enabled and an existing one is left as it is.
        enabled: bool,
        /// A region's ID. Keystone creates the region if it is missing.
        #[schemars(length(min = 1, max = 255))]
        region: String,
        /// A Region object.
        region_ref: Ref,
    } required {
        /// A Service object. Immutable.
        service_ref: Ref,
        /// Who it is for.
        interface: Interface,
        /// The address.
        #[schemars(length(min = 1, max = 1024))]
        url: String,
    }
}

sparse! {
    EndpointFilter {
        /// Who it is for.
        interface: Interface,
        /// A Service object.
        service_ref: Ref,
        /// The address.
        #[schemars(length(min = 1, max = 1024))]
        url: String,
    }
}

sparse! {
    EndpointObserved {
        /// Its description.
        description: String,
        /// Whether it is enabled.
        enabled: bool,
        /// Who it is for.
        interface: String,
        /// The address.
        url: String,
        /// The service's ID.
        #[serde(rename = "serviceID", alias = "service_id")]
        service_id: String,
        /// The region's ID.
        #[serde(rename = "regionID", alias = "region_id")]
        region_id: String,
    }
}
