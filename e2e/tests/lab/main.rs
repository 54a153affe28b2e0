//! The end-to-end suites, one module for each part of the lab. They are one binary because linking is slow.
#![cfg(test)]

mod ceph;
mod clusters;
mod guest_cluster;
mod hypervisors;
mod keystone;
mod kubeadm;
mod machines;
mod nova;
mod pods;
