//! The policy language, through its public API.

#![cfg(test)]

mod addresses;
mod advice;
mod asking;
mod conditions;
mod decisions;
mod diagnostics;
mod diff;
mod files;
mod limits;
mod logins;
mod paths;
mod presets;
mod properties;
mod reactions;
mod readers;
mod schema;
mod spellings;
mod ssh;
mod support;
mod warnings;
