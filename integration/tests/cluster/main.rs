//! Real `covey` processes. Tests that are not ignored use small seeded models that they make.

#![cfg(test)]

mod bits;
mod clients;
mod described;
mod disruptions;
mod doctor;
mod drafts;
mod engines;
mod experts;
mod failover;
mod gpu;
mod in_process;
mod joining;
mod leadership;
mod leaving;
mod load;
mod networks;
mod pinning;
mod real_models;
mod recorded;
mod reloading;
mod serving;
mod speculation;
mod streams;
mod support;
mod tensor;
mod toy_device;
mod vocabularies;
mod watching;
#[cfg(target_os = "linux")]
mod weights;
mod wide;
