//! `cellgate status`, `reload` and `revoke`: the owner's hold on cells that are running.

use cellgate_api::Control;
use cellgate_gateway::{CellStatus, Labels, MachineStatus};
use cellgate_policy_lang::printable;

use crate::output::{Outcome, counted, print, print_json, print_table, say};

#[derive(clap::Args)]
pub(crate) struct StatusArgs {
    /// Print one JSON object
    #[arg(long)]
    pub(crate) json: bool,
    /// Only the cells that have this label
    #[arg(long, value_name = "KEY=VALUE")]
    label: Vec<String>,
}

#[derive(clap::Args)]
pub(crate) struct ReloadArgs {
    /// The name of a cell or of a paired machine
    #[arg(value_name = "CELL|MACHINE")]
    cell: String,
    /// Take a wider policy from a file that a cell could have written. The refusal gives this value
    #[arg(long, value_name = "FINGERPRINT")]
    accept: Option<String>,
    /// Print one JSON object
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(clap::Args)]
pub(crate) struct RevokeArgs {
    /// The name of a cell or of a paired machine
    #[arg(value_name = "CELL|MACHINE")]
    name: String,
    /// Print one JSON object
    #[arg(long)]
    pub(crate) json: bool,
}

pub(crate) fn status(args: &StatusArgs) -> Outcome {
    let (wanted, mut status) = (Labels::parse(&args.label)?, Control::new()?.status_of_fleet()?);
    status.cells.retain(|cell| cell.labels.include(&wanted));
    status
        .machines
        .retain(|it| it.traffic.as_ref().map_or(wanted.is_empty(), |it| it.labels.include(&wanted)));
    status.warnings.iter().for_each(|warning| say(format_args!("warning: {warning}")));
    if args.json {
        return print_json(&status);
    }
    if !status.cells.is_empty() {
        let heading = ["CELL", "STATE", "SOURCE", "OPEN", "ALLOWED", "REFUSED", "PENDING", "POLICY"];
        print_table(&[vec![heading.map(str::to_owned)], status.cells.iter().map(row).collect()].concat())?;
    } else if status.machines.is_empty() {
        let gateway = if status.serving { "The gateway is serving, and no" } else { "No" };
        print(format_args!("{gateway} cell is running.\n"))?;
    }
    if !status.machines.is_empty() {
        print(if status.cells.is_empty() { "" } else { "\n" })?;
        let heading = ["MACHINE", "STATE", "CELLS", "ALLOWED", "REFUSED", "LAST SEEN", "POLICY"];
        let rows = status.machines.iter().map(machine_row).collect();
        print_table(&[vec![heading.map(str::to_owned)], rows].concat())?;
    }
    for cell in status.cells.iter().chain(status.machines.iter().flat_map(|machine| &machine.traffic)) {
        cell.message.iter().try_for_each(|why| print(format_args!("\n{} is closed: {why}\n", cell.name)))?;
        cell.warning.iter().try_for_each(|warning| print(format_args!("\n{}: {warning}\n", cell.name)))?;
    }
    status.pairing_url.iter().try_for_each(|url| print(format_args!("\nMachines pair with {url}\n")))
}

fn machine_row(machine: &MachineStatus) -> [String; 7] {
    let [.., allowed, refused, _, policy] = machine.traffic.as_ref().map(row).unwrap_or_default();
    let (state, last_seen) =
        (machine.state.as_str().to_owned(), machine.last_seen.clone().unwrap_or_default());
    [machine.name.clone(), state, machine.cells.len().to_string(), allowed, refused, last_seen, policy]
}

fn row(cell: &CellStatus) -> [String; 8] {
    [
        cell.name.clone(),
        cell.state.as_str().to_owned(),
        printable(
            &[Some(&*cell.source), cell.gateway.as_deref()]
                .into_iter()
                .flatten()
                .collect::<Vec<_>>()
                .join(" at "),
        )
        .into_owned(),
        cell.connections.to_string(),
        cell.counts.allowed.to_string(),
        cell.counts.refused.values().sum::<u64>().to_string(),
        cell.pending.to_string(),
        printable(&cell.policy).into_owned(),
    ]
}

pub(crate) fn reload(args: ReloadArgs) -> Outcome {
    let reloaded = Control::new()?.reload(&args.cell, args.accept)?;
    reloaded.warnings.iter().for_each(|warning| say(format_args!("warning: {warning}")));
    if args.json {
        return print_json(&reloaded);
    }
    let cut = counted(reloaded.cut, "connection");
    print(format_args!("{}{} is reloaded; {cut} cut\n", reloaded.changes, args.cell))
}

pub(crate) fn revoke(args: &RevokeArgs) -> Outcome {
    let (cut, warnings) = Control::new()?.revoke(&args.name)?;
    warnings.iter().for_each(|warning| say(format_args!("warning: {warning}")));
    if args.json {
        return print_json(&serde_json::json!({"cut": cut}));
    }
    let cut = counted(cut, "connection");
    print(format_args!("{} is revoked; {cut} cut\n", args.name))
}
