//! The kinds of object that are read, with only the fields that viptrace uses. The rest is skipped while parsing,
//! which keeps a page of pods small. k8s-openapi's types would hold every field, and take long to compile.

/// Declares structs in which every field is optional, as the API leaves out those that are empty. `strict` ones refuse a
/// field that they do not know.
macro_rules! structs {
    (strict $($rest:tt)*) => { structs!(@(deny_unknown_fields) $($rest)*); };
    (@$options:tt $($type:ident { $($(#[$attribute:meta])* $field:ident: $of:ty),* })*) => {$(
        #[derive(Clone, Debug, Default, serde::Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        #[serde $options]
        pub struct $type {
            $($(#[$attribute])* pub $field: $of),*
        }
    )*};
    ($($rest:tt)*) => { structs!(@() $($rest)*); };
}

pub mod admin_policy;
pub mod network_policy;
mod node;
mod pod;
mod policy_api;
mod selector;
mod service;

use std::net::IpAddr;

pub use admin_policy::ApiAdminPolicy;
use jiff::Timestamp;
pub use network_policy::ApiNetworkPolicy;
pub use node::ApiNode;
pub use pod::{ApiPod, PodSpec};
pub use policy_api::{POLICY_APIS, PolicyApi};
use serde::{Deserialize, Deserializer};
pub use service::{ApiService, EndpointSlice, Endpoints, SERVICE_NAME_LABEL};
use tracer_model::{
    cluster::{Labels, ObjectName, PortRef},
    net::Proto,
    time::Time,
};

/// Anything that the API server lists.
pub trait Object: serde::de::DeserializeOwned + Clone + std::fmt::Debug + Send + 'static {
    /// Only its metadata is wanted, so `PartialObjectMetadata` can be requested.
    const IS_METADATA: bool = false;

    fn metadata(&self) -> &Metadata;

    fn name(&self) -> ObjectName {
        ObjectName::new(&self.metadata().namespace, &self.metadata().name)
    }
}

macro_rules! objects {
    ($($type:ident)*) => {$(
        impl Object for $type {
            fn metadata(&self) -> &Metadata {
                &self.metadata
            }
        }
    )*};
}

objects!(ApiPod ApiNode ApiService EndpointSlice ApiNetworkPolicy ApiAdminPolicy);

impl Object for MetadataOnly {
    const IS_METADATA: bool = true;

    fn metadata(&self) -> &Metadata {
        &self.metadata
    }
}

structs! {
    MetadataOnly { metadata: Metadata }
    Metadata {
        name: String,
        namespace: String,
        labels: Labels,
        resource_version: Option<String>,
        creation_timestamp: Option<Timestamp>,
        deletion_timestamp: Option<Timestamp>,
        deletion_grace_period_seconds: u64,
        owner_references: Vec<OwnerReference>,
        managed_fields: Vec<ManagedFields>
    }
    OwnerReference { kind: String, name: String, controller: bool }
    ManagedFields { time: Option<Timestamp> }
    IpEntry { ip: String }
}

impl Metadata {
    /// The API server stamps a writer's entry in `managedFields` whenever that writer changes a field.
    pub fn changed(&self) -> Option<Time> {
        let writes = self.managed_fields.iter().filter_map(|it| it.time);
        writes.chain(self.creation_timestamp).max().map(time)
    }
}

/// One before the Unix epoch, which is what Go writes for no time, becomes the epoch.
fn time(at: Timestamp) -> Time {
    Time(at.as_nanosecond().try_into().unwrap_or(0))
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    #[default]
    #[serde(alias = "")]
    Tcp,
    Udp,
    Sctp,
}

impl From<Protocol> for Proto {
    fn from(protocol: Protocol) -> Self {
        match protocol {
            Protocol::Tcp => Self::TCP,
            Protocol::Udp => Self::UDP,
            Protocol::Sctp => Self::SCTP,
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "expected a port's number, from 1 to 65535, or its name")]
pub enum IntOrString {
    Int(u16),
    String(String),
}

impl From<IntOrString> for PortRef {
    /// No port's name is all digits, so one in quotes is a number.
    fn from(port: IntOrString) -> Self {
        match port {
            IntOrString::Int(number) => Self::Number(number),
            IntOrString::String(text) => text.parse().map_or(Self::Name(text), Self::Number),
        }
    }
}

/// Parses those of the texts that are addresses, in order and without duplicates.
pub fn addresses(texts: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<IpAddr> {
    let mut all = Vec::new();
    for address in texts.into_iter().filter_map(|text| text.as_ref().parse::<IpAddr>().ok()) {
        if !all.contains(&address) {
            all.push(address);
        }
    }
    all
}

/// Go writes an empty list as `null` unless its field is marked otherwise.
fn nullable<'de, D: Deserializer<'de>, T: Deserialize<'de>>(input: D) -> Result<Vec<T>, D::Error> {
    Ok(Option::deserialize(input)?.unwrap_or_default())
}
