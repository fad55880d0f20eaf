//! What the owner is shown of a whole fleet. What is on this gateway is read from memory, so it is never behind.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use cellgate_audit::{CursorError, FeedReader, Moment, UsageBy, UsageRow};
use cellgate_fleet::{DatabaseError, Page, Selection, ShownCell, ShownMachine};
use serde::de::DeserializeOwned;
use tokio::task::block_in_place;

use super::{Fleet, FleetWide, Result};
use crate::error::{Problem, failed_to};
use crate::labels::Labels;
use crate::name::CellName;
use crate::status::{CellState, CellStatus, JoinRequest, MachineState, MachineStatus, Question, Status};

/// One reader's place among the records of a gateway, or of its fleet.
pub struct RecordStream(Source);

enum Source {
    Logs(FeedReader),
    Database(Arc<Fleet>, u64),
}

impl FleetWide<'_> {
    /// Every cell and machine. While the database is away, those that are here, and a warning.
    pub async fn status(self) -> Status {
        let Some(fleet) = self.fleet else { return self.service.status().await };
        let whole = async {
            let mut status = fleet.widen(self.service.status().await, Selection::default()).await?;
            let joins = fleet.database().joins::<JoinRequest>(None).await?;
            status.machines.extend(joins.into_iter().map(|(_, request)| request.into()));
            Result::Ok(status)
        };
        match whole.await {
            Ok(status) => status,
            Err(error) => {
                let warnings = vec![format!("only this gateway's cells are shown, since {error}")];
                Status { warnings, ..fleet.label(self.service.status().await) }
            }
        }
    }

    /// The cells and approved machines that have each of `labels`, by name. It is all of them, or an error.
    pub async fn cells(self, labels: &Labels) -> Result<Vec<CellStatus>> {
        let mut status = self.service.status().await;
        if let Some(fleet) = self.fleet {
            status = fleet.widen(status, Selection { name: None, labels: Some(labels) }).await?;
        }
        let mut cells: Vec<_> = traffic_of(status).filter(|cell| cell.labels.include(labels)).collect();
        cells.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(cells)
    }

    /// One cell, or the traffic of one machine. Of namesakes, this gateway's comes first.
    pub async fn cell(self, name: &str) -> Result<CellStatus> {
        let Some(fleet) = self.fleet.filter(|_| name.parse::<CellName>().is_ok()) else {
            return self.service.cell(name).await;
        };
        let mut here = Status::default();
        if let Some(cell) = self.service.named(name) {
            let Some(key) = cell.paired_key() else { return Ok(fleet.cell_here(cell.status().await)) };
            here.machines.push(self.service.machines.status(&key, &cell).await);
        }
        let found = traffic_of(fleet.widen(here, Selection { name: Some(name), labels: None }).await?);
        Ok(found
            .min_by_key(|cell| cell.state == CellState::Closed)
            .ok_or_else(|| Problem::NoSuchCell(name.to_owned()))?)
    }

    /// Every question that awaits the owner. While the database is away, only those that are here can be answered.
    pub async fn pending(self) -> Vec<Question> {
        let mut questions = self.service.pending();
        if let Some(fleet) = self.fleet {
            questions.extend(
                fleet.questions_elsewhere().await.into_iter().flatten().map(|(_, question)| question),
            );
            questions.extend(
                fleet.database().joins(None).await.into_iter().flatten().map(|it| Question::Machine(it.1)),
            );
        }
        questions
    }

    /// Reads on from the record with the number `after`: 0 is the start, and `None` the present.
    pub async fn records(self, after: Option<u64>) -> std::result::Result<RecordStream, CursorError> {
        let Some(fleet) = self.fleet else {
            return block_in_place(|| self.service.feed.reader(after))
                .map(|it| RecordStream(Source::Logs(it)));
        };
        let (first, last) = fleet.database().records_kept().await.map_err(unreachable)?;
        match after.unwrap_or(last) {
            after if after > last => Err(CursorError::Unknown(after)),
            after if after > 0 && after + 1 < first => Err(CursorError::Forgotten(after)),
            after => Ok(RecordStream(Source::Database(Arc::clone(fleet), after))),
        }
    }

    /// The fleet's totals, from the minute that `since` is in. `None` without a fleet.
    pub async fn usage(self, by: &UsageBy, since: Option<Moment>) -> Result<Option<Vec<UsageRow>>> {
        let Some(fleet) = self.fleet else { return Ok(None) };
        // No label has a NUL, and the database takes none.
        let label = if let UsageBy::Label(key) = by { Some(key.replace('\0', " ")) } else { None };
        Ok(Some(fleet.database().usage(label.as_deref(), since.map(Moment::millisecond)).await?))
    }

    /// Whether it takes new cells and machines, and every declared cell is open.
    pub fn is_ready(self) -> bool {
        self.service.is_ready() && self.fleet.is_none_or(|fleet| fleet.is_in_touch())
    }
}

impl Fleet {
    fn label(&self, here: Status) -> Status {
        let cells = here.cells.into_iter().map(|cell| self.cell_here(cell)).collect();
        Status {
            cells,
            machines: here.machines.into_iter().map(|it| self.machine_here(it)).collect(),
            ..here
        }
    }

    async fn widen(&self, here: Status, selection: Selection<'_>) -> Result<Status> {
        let mut status = self.label(here);
        for cell in self.database().cells_elsewhere(&self.name, selection).await? {
            status.cells.push(cell_elsewhere(&cell)?);
        }
        let mut own: HashMap<_, _> = status.machines.drain(..).map(|it| (it.name.clone(), it)).collect();
        for machine in self.database().list_machines(&self.name, selection).await? {
            status.machines.push(merged(&machine, &mut own)?);
        }
        Ok(status)
    }

    /// Each with its gateway.
    pub(super) async fn questions_elsewhere(&self) -> Result<Vec<(String, Question)>> {
        let mut questions = Vec::new();
        for (gateway, list) in self.database().questions_elsewhere(&self.name).await? {
            questions.extend(
                parse::<Vec<Question>>(&list)?.into_iter().map(|question| (gateway.clone(), question)),
            );
        }
        Ok(questions)
    }
}

impl RecordStream {
    /// The number of the last record that it has given, or that it was told to start after.
    pub fn cursor(&self) -> u64 {
        match &self.0 {
            Source::Logs(reader) => reader.cursor(),
            Source::Database(_, after) => *after,
        }
    }

    /// The next records, each with its number. Empty if there are none for now.
    pub async fn read(&mut self) -> std::result::Result<Vec<(u64, String)>, CursorError> {
        match &mut self.0 {
            Source::Logs(reader) => block_in_place(|| reader.read()),
            Source::Database(fleet, after) => {
                match fleet.database().records_after(*after).await.map_err(unreachable)? {
                    Page::Forgotten => Err(CursorError::Forgotten(*after)),
                    Page::Records(records) => {
                        *after = records.last().map_or(*after, |(number, _)| *number);
                        Ok(records)
                    }
                }
            }
        }
    }
}

fn traffic_of(status: Status) -> impl Iterator<Item = CellStatus> {
    status.cells.into_iter().chain(status.machines.into_iter().filter_map(|machine| machine.traffic))
}

fn cell_elsewhere(ShownCell { gateway, status, is_closed, is_silent }: &ShownCell) -> Result<CellStatus> {
    let mut cell: CellStatus = parse(status)?;
    if *is_closed && cell.state == CellState::Running {
        (cell.state, cell.connections, cell.pending) = (CellState::Closed, 0, 0);
        cell.message = Some(format!("its gateway, {gateway}, has stopped or is out of touch"));
    } else if *is_silent {
        cell.warning = Some(format!("its gateway, {gateway}, is out of touch, so this may be out of date"));
    }
    Ok(cell)
}

/// One status from those of each gateway that holds it. The one that serves it best gives its state.
fn merged(machine: &ShownMachine, own: &mut HashMap<String, MachineStatus>) -> Result<MachineStatus> {
    let summary: MachineStatus = parse(&machine.summary)?;
    let mut all = machine.statuses.iter().map(|it| parse(it)).collect::<Result<Vec<MachineStatus>>>()?;
    all.extend(own.remove(&summary.name));
    all.sort_by_key(|it| (it.state != MachineState::Online, it.state != MachineState::Closed));
    let mut all = all.into_iter();
    let mut whole = all.next().unwrap_or(summary);
    for other in all {
        whole.last_seen = whole.last_seen.max(other.last_seen);
        whole.cells.extend(other.cells);
        let (Some(total), Some(part)) = (&mut whole.traffic, other.traffic) else { continue };
        (total.connections, total.pending) =
            (total.connections + part.connections, total.pending + part.pending);
        total.counts += &part.counts;
        if let (Some(gateways), Some(more), MachineState::Online) =
            (&mut total.gateway, part.gateway, other.state)
        {
            *gateways = format!("{gateways},{more}");
        }
    }
    if let (true, Some(traffic)) = (machine.is_revoked, &mut whole.traffic) {
        (whole.state, traffic.state, traffic.message) = (MachineState::Revoked, CellState::Revoked, None);
    }
    Ok(whole)
}

fn parse<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json).map_err(failed_to("read what another gateway has shown"))
}

fn unreachable(error: DatabaseError) -> CursorError {
    io::Error::new(io::ErrorKind::NotConnected, error).into()
}
