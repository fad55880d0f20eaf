//! Connections. One goes back only after work that ended well, so none is left in a transaction or behind a
//! statement that hangs.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Row, Statement};

use crate::{Address, DatabaseError, Result};

/// A gateway that is cut off in a transaction holds its locks for this long. Each statement of a transaction
/// must see what was committed before it began.
const SETTINGS: &str = "SET search_path = cellgate; SET idle_in_transaction_session_timeout = '4s'; \
    SET statement_timeout = '60s'; SET default_transaction_isolation = 'read committed'; SET jit = off";

type Values<'a> = &'a [&'a (dyn ToSql + Sync)];

pub(crate) struct Pool {
    address: Arc<Address>,
    /// For one use: the wait for a turn, and all of its statements.
    time_limit: Duration,
    turns: Arc<Semaphore>,
    idle: Arc<Mutex<Vec<Connection>>>,
}

struct Connection {
    client: Client,
    prepared: HashMap<&'static str, Statement>,
}

/// One use of a connection. Dropping it without [`Self::finish`] closes the connection, and so rolls back.
pub(crate) struct Work {
    connection: Connection,
    deadline: Instant,
    is_transaction: bool,
    home: Arc<Mutex<Vec<Connection>>>,
    _turn: OwnedSemaphorePermit,
}

impl Pool {
    pub(crate) fn new(address: &Arc<Address>, size: usize, time_limit: Duration) -> Self {
        Self {
            address: Arc::clone(address),
            time_limit,
            turns: Semaphore::new(size).into(),
            idle: Arc::default(),
        }
    }

    pub(crate) async fn work(&self) -> Result<Work> {
        let mut deadline = Instant::now() + self.time_limit;
        let turn = timeout_at(deadline, Arc::clone(&self.turns).acquire_owned()).await;
        let _turn = turn.ok().and_then(std::result::Result::ok).ok_or_else(late)?;
        let idle = std::iter::from_fn(|| self.idle.lock().pop()).find(|it| !it.client.is_closed());
        let connection = match idle {
            Some(connection) => connection,
            None => {
                let (began, address) = (Instant::now(), &self.address);
                let silent = |_| DatabaseError::Unreachable(address.to_string(), "no answer".to_owned());
                let client =
                    timeout_at(began + address.connect_time(), address.connect()).await.map_err(silent)??;
                deadline += began.elapsed();
                within(deadline, client.batch_execute(SETTINGS)).await?;
                Connection { client, prepared: HashMap::new() }
            }
        };
        Ok(Work { connection, deadline, is_transaction: false, home: Arc::clone(&self.idle), _turn })
    }

    /// They may lead nowhere.
    pub(crate) fn close_idle(&self) {
        self.idle.lock().clear();
    }
}

impl Work {
    pub(crate) async fn transaction(self) -> Result<Self> {
        self.script("BEGIN").await.map(|()| Self { is_transaction: true, ..self })
    }

    pub(crate) async fn script(&self, text: &str) -> Result<()> {
        within(self.deadline, self.connection.client.batch_execute(text)).await
    }

    pub(crate) async fn rows(&mut self, text: &'static str, values: Values<'_>) -> Result<Vec<Row>> {
        let Connection { client, prepared } = &mut self.connection;
        let statement = match prepared.get(text) {
            Some(statement) => statement.clone(),
            None => within(self.deadline, client.prepare(text)).await?,
        };
        prepared.insert(text, statement.clone());
        within(self.deadline, client.query(&statement, values)).await
    }

    pub(crate) async fn row(&mut self, text: &'static str, values: Values<'_>) -> Result<Option<Row>> {
        Ok(self.rows(text, values).await?.pop())
    }

    /// For a statement that always gives a row.
    pub(crate) async fn one(&mut self, text: &'static str, values: Values<'_>) -> Result<Row> {
        let missing = || DatabaseError::Failed("a row that it must have is gone. Restore it".to_owned());
        self.row(text, values).await?.ok_or_else(missing)
    }

    /// Runs a last statement, and finishes.
    pub(crate) async fn last(mut self, text: &'static str, values: Values<'_>) -> Result<Vec<Row>> {
        let rows = self.rows(text, values).await?;
        self.finish().await.map(|()| rows)
    }

    /// Commits, if it is a transaction.
    pub(crate) async fn finish(self) -> Result<()> {
        self.end("COMMIT").await
    }

    pub(crate) async fn undo(self) -> Result<()> {
        self.end("ROLLBACK").await
    }

    async fn end(self, word: &str) -> Result<()> {
        if self.is_transaction {
            self.script(word).await?;
        }
        self.home.lock().push(self.connection);
        Ok(())
    }
}

async fn within<T>(
    deadline: Instant,
    statement: impl Future<Output = std::result::Result<T, tokio_postgres::Error>>,
) -> Result<T> {
    Ok(timeout_at(deadline, statement).await.map_err(|_| late())??)
}

fn late() -> DatabaseError {
    DatabaseError::Failed("it did not answer in time".to_owned())
}
