mod access;
mod healing;
mod lifecycle;

use drover_e2e::ceph::{listed_ids, monmap, path, quorum, remote_objects};
use drover_e2e::{Lab, becomes, until};

#[track_caller]
fn await_joined(lab: &Lab, name: &str, monitors: &str) {
    becomes(monitors, quorum);
    lab.await_reason(&path(name), "Ready", "Ready");
}

#[track_caller]
fn await_removed(lab: &Lab, object: &str) {
    until("the arbiter is gone", || lab.get(object).is_null());
    assert_eq!((remote_objects(), listed_ids()), (String::new(), String::new()));
    until("Ceph answers", || !monmap().is_empty());
    assert_eq!(monmap(), "a b c d");
}
