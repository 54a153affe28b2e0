//! One stream from each agent, and the views that they feed.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use drover_rpc::credentials::Credentials;
use drover_rpc::{HEARTBEAT, root_cause};
use futures::Stream;
use parking_lot::Mutex;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::{Agent, AgentError, CallObserver, Contact, HostView, Leader};

/// Several heartbeats, so that a link full of guest memory does not look like a dead host.
const SILENCE_LIMIT: Duration = HEARTBEAT.saturating_mul(4);
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(4);

#[derive(Clone, Debug)]
pub struct Change {
    pub host: String,
    /// False if only downloads or the statistics of running moves changed, which happens several times a second.
    pub is_structural: bool,
}

#[derive(Clone)]
pub struct Fleet {
    credentials: Credentials,
    leader: Leader,
    observer: CallObserver,
    inner: Arc<Mutex<Inner>>,
}

#[derive(Default)]
struct Inner {
    members: HashMap<String, Member>,
    subscribers: Vec<UnboundedSender<Change>>,
}

struct Member {
    address: String,
    view: Arc<HostView>,
    agent: Option<Agent>,
    task: AbortHandle,
}

impl Inner {
    fn announce(&mut self, host: &str, is_structural: bool) {
        self.subscribers.retain(|subscriber| subscriber.send(Change { host: host.into(), is_structural }).is_ok());
    }
}

impl Fleet {
    pub fn new(credentials: Credentials, leader: Leader, observer: CallObserver) -> Self {
        Self { credentials, leader, observer, inner: Arc::default() }
    }

    /// Starts following the agent at `address`, or forgets the host if there is none.
    pub fn set_address(&self, host: &str, address: Option<&str>) {
        let mut inner = self.inner.lock();
        if inner.members.get(host).map(|member| member.address.as_str()) == address {
            return;
        }
        inner.members.remove(host).inspect(|member| member.task.abort());
        if let Some(address) = address {
            let task = tokio::spawn(self.clone().keep_following(host.into(), address.into())).abort_handle();
            let view = Arc::new(HostView { name: host.into(), ..HostView::default() });
            inner.members.insert(host.into(), Member { address: address.into(), view, agent: None, task });
        }
        inner.announce(host, true);
    }

    pub fn view(&self, host: &str) -> Option<Arc<HostView>> {
        self.inner.lock().members.get(host).map(|member| member.view.clone())
    }

    pub fn views(&self) -> Vec<Arc<HostView>> {
        self.inner.lock().members.values().map(|member| member.view.clone()).collect()
    }

    /// The host's view, provided that it is current.
    pub fn live_view(&self, host: &str) -> Result<Arc<HostView>, AgentError> {
        let view = self.view(host).ok_or_else(|| unknown(host))?;
        view.fault().map_or(Ok(view), |fault| Err(AgentError::Unavailable(fault)))
    }

    pub fn agent(&self, host: &str) -> Result<Agent, AgentError> {
        let inner = self.inner.lock();
        let member = inner.members.get(host).ok_or_else(|| unknown(host))?;
        member.agent.clone().ok_or_else(|| AgentError::Unavailable(member.view.fault().unwrap_or_default()))
    }

    pub fn changes(&self) -> impl Stream<Item = Change> + use<> {
        let (sender, receiver) = unbounded_channel();
        self.inner.lock().subscribers.push(sender);
        UnboundedReceiverStream::new(receiver)
    }

    /// `change` returns `None` if it changed nothing, and otherwise whether the change is structural.
    fn update(&self, host: &str, change: impl FnOnce(&mut Member) -> Option<bool>) {
        let mut inner = self.inner.lock();
        // A task that was replaced may run on for a moment.
        let member = inner.members.get_mut(host).filter(|member| member.task.id() == tokio::task::id());
        if let Some(is_structural) = member.and_then(change) {
            inner.announce(host, is_structural);
        }
    }

    async fn keep_following(self, host: String, address: String) {
        let mut delay = FIRST_RETRY;
        loop {
            let Err(error) = self.follow(&host, &address).await;
            let contact = Contact::Lost(format!("{address}: {}", root_cause(&*error)));
            self.update(&host, |member| {
                delay = if member.agent.take().is_some() { FIRST_RETRY } else { (delay * 2).min(LONGEST_RETRY) };
                (member.view.contact != contact)
                    .then(|| Arc::make_mut(&mut member.view).contact = contact)
                    .map(|()| true)
            });
            sleep(delay).await;
        }
    }

    async fn follow(&self, host: &str, address: &str) -> Result<Infallible, Box<dyn std::error::Error + Send + Sync>> {
        let channel = self.credentials.current().connect(address, host).await?;
        let agent = Agent { host: host.into(), channel, leader: self.leader, observer: self.observer.clone() };
        let mut stream = timeout(SILENCE_LIMIT, Box::pin(agent.watch())).await.map_err(|_| "no answer")??;
        loop {
            let news =
                timeout(SILENCE_LIMIT, stream.message()).await.map_err(|_| "no heartbeat")??.ok_or("it hung up")?;
            self.update(host, |member| {
                if member.agent.is_none() {
                    // The first message with the host's facts is a whole snapshot.
                    news.host.as_ref()?;
                    member.agent = Some(agent.clone());
                    member.view =
                        Arc::new(HostView { name: host.into(), contact: Contact::Live, ..HostView::default() });
                }
                (news != drover_rpc::v1::WatchResponse::default()).then(|| Arc::make_mut(&mut member.view).apply(news))
            });
        }
    }
}

fn unknown(host: &str) -> AgentError {
    AgentError::Unavailable(format!("the address of the agent on {host} is not known; see its Hypervisor's status"))
}
