//! Real clients against real servers, through the built binary, in the sealed lab.
//! `tests/interop/run` installs the programs and runs these. There, a missing program is a failure.

#![forbid(unsafe_code)]
#![allow(clippy::indexing_slicing, clippy::panic, clippy::unwrap_used, reason = "a test fails by panicking")]

mod agents;
mod autoload;
mod cell;
mod conditions;
mod console;
mod containment;
mod credentials;
mod curl;
mod differential;
mod fleet;
mod git;
mod installing;
#[cfg(target_arch = "x86_64")]
mod linux_5;
mod log;
mod logins;
mod naming;
mod packages;
mod parent_proxy;
mod platform;
mod presets;
mod protocols;
mod sandboxes;
mod site;
mod ssh;
mod stand_in;
mod tools;
mod trust;
mod two_machines;
mod unix_sockets;

fn main() -> std::process::ExitCode {
    let modules = [
        autoload::tests(),
        cell::tests(),
        conditions::tests(),
        console::tests(),
        containment::tests(),
        agents::tests(),
        curl::tests(),
        differential::tests(),
        differential::tls::tests(),
        fleet::tests(),
        git::tests(),
        installing::tests(),
        #[cfg(target_arch = "x86_64")]
        linux_5::tests(),
        log::tests(),
        logins::tests(),
        naming::tests(),
        packages::tests(),
        parent_proxy::tests(),
        platform::tests(),
        presets::tests(),
        protocols::tests(),
        sandboxes::tests(),
        ssh::tests(),
        tools::tests(),
        trust::tests(),
        two_machines::tests(),
        unix_sockets::tests(),
        credentials::tests(),
    ];
    let suite = cellgate_lab::Suite {
        needs: "needs other programs: use tests/interop/run",
        run_alone: &[
            "fleet::faults::a_hundred_machines_outlast_a_kill_a_partition_and_a_restart_of_the_database",
            "sandboxes::kubernetes::pods_are_cells_in_a_real_cluster_and_outlast_the_daemon_sets_restart",
        ],
    };
    cellgate_lab::main(suite, env!("CARGO_BIN_EXE_cellgate"), modules)
}
