//! The vault through its public interface, with real policies.

#![cfg(test)]

mod commands;
mod embedded;
mod fixture;
mod minting;
mod owner_traffic;
mod placeholders;
mod rotation;
mod server;
mod signing;
mod slots;
mod sources;
