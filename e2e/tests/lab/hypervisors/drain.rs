//! Evictions from beginning to end.

use drover_e2e::guest::{assert_unharmed, boot_all};
use drover_e2e::lab::condition;
use drover_e2e::{Guest, Lab, attempt, becomes, sh, until};
use serde_json::{Value, json};

#[test]
fn every_guest_leaves_as_it_was() {
    let lab = Lab::clean();
    let guests = ["plain", "autostart", "transient", "paused"].map(Guest::new);
    let stopped = Guest::new("stopped").with("START", "no");
    boot_all("hv1", &guests);
    stopped.boot("hv1");
    sh!("virsh -c hv1 'autostart autostart; autostart stopped; undefine transient; suspend paused'");
    let describe = |guest: &Guest| ["UUID", "State", "Persistent", "Autostart"].map(|field| guest.info(field));
    let all = || guests.iter().chain([&stopped]).map(describe).collect::<Vec<_>>();
    let before = all();

    let printed = sh!("kubectl drover drain hv1");
    assert!(printed.contains("hv1 is empty: 5 moved") && !printed.contains('\u{1b}'), "{printed}");
    assert_eq!(lab.domains("hv1"), [""; 0]);
    assert_eq!(all(), before);
    assert!(!lab.domains("hv2").is_empty() && !lab.domains("hv3").is_empty(), "the guests are spread");

    let eviction = lab.get("eviction/drain-hv1");
    let types =
        ["Evicting", "PreflightChecksSucceeded", "MigratingInstance", "HypervisorDisabled", "HypervisorReEnabled"];
    assert_eq!(
        types.map(|type_| condition(&eviction, type_)["status"].clone()),
        ["False", "True", "False", "True", "False"]
    );
    assert_eq!(eviction["status"]["outstandingRamMb"], 0);
    lab.await_reason("hypervisor/hv1", "Ready", "Evicted");

    attempt!("kubectl drover migrate plain --to hv1").fails_with("closed by an Eviction");
    sh!("kubectl drover undrain hv1 && kubectl drover migrate plain --to hv1");
    assert_eq!(guests[0].host(), "hv1");
    sh!("virsh -c {} resume paused", guests[3].host());
    assert_unharmed(&guests);
    lab.await_settled();
}

#[test]
fn a_dry_run_plans_and_changes_nothing() {
    let lab = Lab::clean();
    boot_all("hv1", &Guest::several(2));
    let plan: Value = serde_json::from_str(&sh!("kubectl drover drain hv1 --dry-run -o json")).unwrap();
    assert_eq!(plan["status"]["outstandingInstances"], json!(["guest1", "guest2"]));
    assert_eq!(plan["status"]["outstandingRamMb"], 16);
    assert_ne!(plan["status"]["plan"][0]["destination"], plan["status"]["plan"][1]["destination"]);
    assert!(plan["status"]["predictedDuration"].is_string());

    assert_eq!(sh!("kubectl drover check | grep -c ' yes$'"), "3");
    assert_eq!((lab.domains("hv1").len(), lab.list("evictions,migrations").len()), (2, 0));
    lab.await_settled();
}

#[test]
fn cancelling_aborts_what_is_in_flight_and_starts_nothing_more() {
    let lab = Lab::clean();
    let guests: Vec<_> = Guest::several(3).into_iter().map(|guest| guest.sized(32, 16).with("DISK", "local")).collect();
    boot_all("hv1", &guests);
    lab.cap_link("hv1", 16);
    let eviction = lab.evict("hv1");
    lab.await_transfer("hv1");

    sh!("kubectl delete {eviction}");
    assert_eq!(lab.domains("hv1").len(), 3);
    assert!(lab.list("migrations").iter().all(|migration| migration["status"]["operation"] == "cancelled"));
    assert_unharmed(&guests);
    lab.await_settled();
    assert_eq!(sh!("find $DROVER_LAB/hv[23]/var/lib/libvirt/images -type f"), "");
    lab.await_ready();
}

#[test]
fn an_unknown_or_silent_host_is_named_and_never_reported_empty() {
    let lab = Lab::clean();
    attempt!("kubectl drover drain hv9").fails_with("there is no Hypervisor \"hv9\"");
    let eviction = lab.evict("hv9");
    lab.await_reason(&eviction, "Evicting", "UnknownHypervisor");
    assert_eq!(lab.condition(&eviction, "Evicting")["status"], "Unknown");

    // It has no guest, but it must say so itself.
    sh!("lab kill hv1/agent");
    let silent = lab.evict("hv1");
    lab.await_reason(&silent, "Evicting", "HostUnavailable");
    sh!("lab start hv1/agent");
    lab.await_reason(&silent, "Evicting", "Succeeded");
}

#[test]
fn maintenance_drains_and_the_last_eviction_reopens() {
    let lab = Lab::clean();
    let guests = Guest::several(1);
    boot_all("hv1", &guests);
    let maintain = |mode: &str| sh!(r#"kubectl patch hv hv1 --type merge -p '{{"spec":{{"maintenance":"{mode}"}}}}'"#);
    for mode in ["manual", "auto", "termination"] {
        maintain(mode);
        lab.await_reason("hypervisor/hv1", "Ready", "Evicted");
        assert_eq!((lab.domains("hv1").len(), lab.list("evictions").len()), (0, 1));
        maintain("");
        until("no Eviction", || lab.list("evictions").is_empty());
        lab.await_ready();
    }

    maintain("manual");
    let other = lab.evict("hv1");
    becomes(&2, || lab.list("evictions").len());
    maintain("");
    becomes(&1, || lab.list("evictions").len());
    attempt!("kubectl drover undrain hv1").fails_with("stays closed");
    sh!("kubectl delete {other}");
    lab.await_ready();
    assert_unharmed(&guests);
}
