//! Asks a source what its guests need, and destinations whether they can supply it.

use std::collections::{BTreeSet, HashMap, HashSet};

use drover_rpc::v1::{DescribeRequest, Needs, ReserveRequest, ReserveResponse, Verdict};
use futures::future::join_all;

use crate::{Agent, AgentError};

/// One destination's verdicts by guest ID, or why it gave none.
pub type Answer = Result<HashMap<String, Verdict>, String>;

/// Returns the needs of the guests `ids` (all, if there are none), and each destination's answer in order.
pub async fn survey(
    source: &Agent,
    ids: Vec<String>,
    destinations: &[Agent],
) -> Result<(Vec<Needs>, Vec<Answer>), AgentError> {
    let mut request = DescribeRequest { ids, ..DescribeRequest::default() };
    loop {
        let description = source.describe(request.clone()).await?;
        let ask = async |destination: &Agent| {
            let verdicts = destination.check(description.guests.clone()).await.map_err(|error| error.to_string())?;
            Ok(verdicts.into_iter().map(|verdict| (verdict.instance_id.clone(), verdict)).collect())
        };
        let answers: Vec<Answer> = join_all(destinations.iter().map(ask)).await;
        // Digests are costly, so they are taken only of files that turn out not to be shared.
        let wanted: BTreeSet<_> =
            answers.iter().flatten().flat_map(HashMap::values).flat_map(|verdict| &verdict.digests_wanted).collect();
        if wanted.is_empty() || !request.digests.is_empty() {
            return Ok((description.guests, answers));
        }
        request.digests = wanted.into_iter().cloned().collect();
    }
}

/// Describes one guest afresh and asks `destination` to hold room for it, as the move `id`.
pub async fn reserve(
    source: &Agent,
    destination: &Agent,
    id: &str,
    instance_id: &str,
) -> Result<ReserveResponse, AgentError> {
    let mut request =
        DescribeRequest { ids: vec![instance_id.into()], digests: Vec::new(), contents: true, in_place: true };
    loop {
        let mut description = source.describe(request.clone()).await?;
        let needs = description
            .guests
            .pop()
            .ok_or_else(|| AgentError::Refused(format!("the guest is no longer on {}", source.host)))?;
        if !needs.blockers.is_empty() {
            return Ok(ReserveResponse { blockers: needs.blockers, ..ReserveResponse::default() });
        }
        let response = destination
            .reserve(ReserveRequest { id: id.into(), origin: source.host.clone(), needs: Some(needs) })
            .await?;
        // What is costly to find out is asked only once the destination turns out to need it.
        if request.digests.is_empty() && !response.digests_wanted.is_empty() {
            request.digests = response.digests_wanted;
        } else if request.in_place && response.blockers.iter().any(|blocker| blocker.reason == "FileMissing") {
            request.in_place = false;
        } else {
            return Ok(response);
        }
    }
}

/// For each of the `peers` that answers, the guests among `ids` whose written disks it is proved to have.
pub async fn shared_with(
    source: &Agent,
    ids: Vec<String>,
    peers: &[Agent],
) -> Result<HashMap<String, HashSet<String>>, AgentError> {
    let description = source.describe(DescribeRequest { ids, in_place: true, ..DescribeRequest::default() }).await?;
    let answers = join_all(peers.iter().map(|peer| peer.check(description.guests.clone()))).await;
    let shared =
        |verdicts: Vec<Verdict>| verdicts.into_iter().filter(|it| it.shares_disks).map(|it| it.instance_id).collect();
    Ok(peers.iter().zip(answers).filter_map(|(peer, answer)| Some((peer.host.clone(), shared(answer.ok()?)))).collect())
}
