//! The built binary, end to end, in the sealed lab. These tests need no program beyond a shell and coreutils.

#![forbid(unsafe_code)]
#![allow(clippy::indexing_slicing, clippy::panic, clippy::unwrap_used, reason = "a test fails by panicking")]

mod agent_home;
mod allowing;
mod api;
mod asking;
mod attach;
mod attach_identity;
mod authoring;
mod bounds;
mod cell_files;
mod cell_limits;
mod cell_programs;
mod cell_streams;
mod cell_terminal;
mod checkpoint;
mod conditions;
mod console;
mod credentials;
mod doctor;
mod faults;
mod full_disk;
mod gateway;
mod init;
mod inspection;
mod invitations;
mod limits;
mod live;
mod local_services;
mod log;
mod log_shipping;
mod main_job;
mod masking;
mod networks;
mod obeyed_files;
mod one_reading;
#[expect(clippy::disallowed_methods, reason = "the tests are the visitors")]
mod owner_only;
mod pairing;
mod pass_through;
mod planted;
mod plumbing;
mod pool;
mod project_policy;
mod promises;
mod reasons;
mod run;
mod scrubbing;
mod secret_store;
mod secret_vault;
mod serve;
mod signs;
mod streams;
mod tenants;
mod trajectory;
mod unseen_policy;
mod upgrade;
mod wire;

fn main() -> std::process::ExitCode {
    let modules = [
        agent_home::tests(),
        allowing::tests(),
        api::tests(),
        asking::tests(),
        attach::tests(),
        attach_identity::tests(),
        authoring::tests(),
        bounds::tests(),
        cell_files::tests(),
        cell_limits::tests(),
        cell_programs::tests(),
        cell_streams::tests(),
        cell_terminal::tests(),
        checkpoint::tests(),
        conditions::tests(),
        console::tests(),
        credentials::tests(),
        doctor::tests(),
        faults::tests(),
        full_disk::tests(),
        init::tests(),
        inspection::tests(),
        limits::tests(),
        invitations::tests(),
        live::tests(),
        local_services::tests(),
        main_job::tests(),
        masking::tests(),
        networks::tests(),
        obeyed_files::tests(),
        one_reading::tests(),
        owner_only::tests(),
        pairing::tests(),
        planted::tests(),
        plumbing::tests(),
        log::tests(),
        log_shipping::tests(),
        pass_through::tests(),
        pool::tests(),
        project_policy::tests(),
        promises::tests(),
        reasons::tests(),
        run::tests(),
        scrubbing::tests(),
        secret_store::tests(),
        secret_vault::tests(),
        serve::tests(),
        signs::tests(),
        streams::tests(),
        tenants::tests(),
        trajectory::tests(),
        unseen_policy::tests(),
        upgrade::tests(),
    ];
    cellgate_lab::main(cellgate_lab::Suite::default(), env!("CARGO_BIN_EXE_cellgate"), modules)
}
