//! The policy language, through its public API.

#![cfg(test)]

mod addresses;
mod advice;
mod asking;
mod decisions;
mod diagnostics;
mod diff;
mod files;
mod logins;
mod paths;
mod presets;
mod properties;
mod schema;
mod spellings;
mod ssh;
mod support;
mod warnings;
