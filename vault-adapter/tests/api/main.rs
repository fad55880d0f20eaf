//! The vault through its public interface, with real policies.

#![cfg(test)]

mod fixture;
mod rotation;
mod slots;
mod sources;
