//! Prometheus metrics that every controller has, and the registry for its own.

use std::fmt::{self, Debug};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use axum::http::{Request, Response};
use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};
use tower::Service;
use tower::layer::layer_fn;

pub type Labels = Vec<(&'static str, String)>;
pub type Histograms = Family<Labels, Histogram, fn() -> Histogram>;

/// Buckets from a millisecond to about an hour.
pub fn durations() -> Histograms {
    Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 4.0, 12)))
}

pub struct Metrics {
    registry: Mutex<Registry>,
    reconciles: Histograms,
    calls: Histograms,
    pub(crate) leader: Gauge,
}

impl Metrics {
    pub(crate) fn new(controller: &str, instance: Option<&str>) -> Self {
        let labels = [("controller", Some(controller)), ("controller_instance", instance)];
        let labels = labels.into_iter().filter_map(|(name, value)| Some((name.into(), value?.to_owned().into())));
        let registry = Mutex::new(Registry::with_prefix_and_labels("drover", labels));
        let metrics = Self { registry, reconciles: durations(), calls: durations(), leader: Gauge::default() };
        metrics.register("reconcile_duration_seconds", "Reconciles, by kind and result", &metrics.reconciles);
        metrics.register("call_duration_seconds", "Calls to other systems, by method and result", &metrics.calls);
        metrics.register("leader", "Whether this replica holds the lease", &metrics.leader);
        metrics
    }

    pub fn register<M: Metric + Clone>(&self, name: &str, help: &str, metric: &M) {
        self.registry.lock().register(name, help, metric.clone());
    }

    /// Registers a gauge that is worked out at each scrape, so a deleted object leaves no series behind.
    pub fn gauge(&self, name: &'static str, help: &'static str, read: impl Fn() -> Samples + Send + Sync + 'static) {
        self.registry.lock().register_collector(Box::new(Computed { name, help, read: Box::new(read) }));
    }

    pub fn record_call(&self, system: &str, method: &str, result: &str, took: Duration) {
        let labels = vec![("system", system.into()), ("method", method.into()), ("result", result.into())];
        self.calls.get_or_create(&labels).observe(took.as_secs_f64());
    }

    /// For a client that reports each call's method, result and duration.
    pub fn call_recorder(self: &Arc<Self>, system: &'static str) -> impl Fn(&str, &str, Duration) + use<> {
        let metrics = self.clone();
        move |method, result, took| metrics.record_call(system, method, result, took)
    }

    pub(crate) fn record_reconcile(&self, kind: &str, result: &str, took: Duration) {
        let labels = vec![("kind", kind.into()), ("result", result.into())];
        self.reconciles.get_or_create(&labels).observe(took.as_secs_f64());
    }

    pub(crate) fn encode(&self) -> String {
        let mut text = String::new();
        // Writing to a String cannot fail.
        _ = prometheus_client::encoding::text::encode(&mut text, &self.registry.lock());
        text
    }

    pub(crate) fn kubernetes_layer<S>(
        self: &Arc<Self>,
        system: &'static str,
    ) -> impl tower::Layer<S, Service = Timed<S>> + use<S> {
        let metrics = self.clone();
        layer_fn(move |inner| Timed { inner, system, metrics: metrics.clone() })
    }
}

pub type Samples = Vec<(Labels, f64)>;

struct Computed {
    name: &'static str,
    help: &'static str,
    read: Box<dyn Fn() -> Samples + Send + Sync>,
}

impl Debug for Computed {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.name)
    }
}

impl Collector for Computed {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let mut family = encoder.encode_descriptor(self.name, self.help, None, MetricType::Gauge)?;
        (self.read)()
            .iter()
            .try_for_each(|(labels, value)| ConstGauge::new(*value).encode(family.encode_family(labels)?))
    }
}

/// Times each request to an API server, up to the response's headers.
pub(crate) struct Timed<S> {
    inner: S,
    system: &'static str,
    metrics: Arc<Metrics>,
}

impl<S, In, Out> Service<Request<In>> for Timed<S>
where
    S: Service<Request<In>, Response = Response<Out>, Future: Send + 'static>,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<S::Response, S::Error>>;

    fn poll_ready(&mut self, context: &mut Context) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (metrics, system, method, start) =
            (self.metrics.clone(), self.system, request.method().clone(), Instant::now());
        let record = move |response: &Result<S::Response, S::Error>| {
            let status = response.as_ref().ok().map(Response::status);
            let result = status.as_ref().map_or("unreachable", |status| status.as_str());
            metrics.record_call(system, method.as_str(), result, start.elapsed());
        };
        self.inner.call(request).inspect(record).boxed()
    }
}
