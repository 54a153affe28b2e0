//! Guests that dirty memory faster than the link carries it.

use drover_e2e::guest::{assert_unharmed, boot_all};
use drover_e2e::{Guest, Lab, attempt, sh};

fn lab_with_a_busy_guest(policy: &str) -> (Lab, [Guest; 1]) {
    let lab = Lab::clean();
    let guests = [Guest::new("busy").sized(16, 64).with_policy(policy)];
    boot_all("hv1", &guests);
    lab.cap_link("hv1", 128);
    (lab, guests)
}

#[test]
fn it_is_throttled_or_paused_for_longer_until_it_moves() {
    let (lab, guests) = lab_with_a_busy_guest("");
    sh!("kubectl drover drain hv1");
    let status = &lab.list("migrations")[0]["status"];
    assert!(status["timeThrottled"] != "0s" && status["memPostcopyRequests"] == 0, "{status:#}");
    assert_unharmed(&guests);
}

#[test]
fn within_its_own_caps_it_is_given_up_on_unharmed() {
    let (lab, guests) = lab_with_a_busy_guest("maxThrottle='0' maxPause='50ms'");
    attempt!("kubectl drover drain hv1").fails_with("DidNotConverge");
    let attempts: Vec<_> = lab.list("migrations").into_iter().map(|migration| migration["status"].clone()).collect();
    assert!(attempts.len() == 2 && attempts[0]["destination"] != attempts[1]["destination"], "{attempts:#?}");
    assert!(attempts.iter().all(|status| status["timeThrottled"] == "0s" && status["errMsg"].is_string()));
    assert_eq!(guests[0].host(), "hv1");
    assert_unharmed(&guests);
}

#[test]
fn post_copy_moves_it_if_it_opted_in() {
    let (lab, guests) = lab_with_a_busy_guest("maxThrottle='0' maxPause='50ms' postCopy='yes'");
    sh!("kubectl drover drain hv1");
    assert!(lab.list("migrations")[0]["status"]["memPostcopyRequests"].as_u64() > Some(0));
    assert_unharmed(&guests);
}
