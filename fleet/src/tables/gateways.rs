//! Gateways check in, and find what the others have asked of them.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep};

use crate::Result;
use crate::database::{Database, Lane};
use crate::key::random;
use crate::pool::Work;

const REPLY_POLL: Duration = Duration::from_millis(50);
const LET_GO: &str = "WITH released AS (DELETE FROM holds WHERE gateway = $1 RETURNING machine)
    UPDATE machines SET left_at = now() FROM released WHERE name = machine";

/// A gateway, from one joining until the next.
#[derive(Clone)]
pub struct Member {
    pub(crate) name: String,
    session: i64,
}

/// An order whose reply can be waited for.
pub struct Sent {
    /// Whom it is for.
    pub gateway: String,
    id: i64,
    /// Whether that gateway has checked in lately.
    is_awaited: bool,
}

impl Database {
    /// Takes the place of any earlier gateway of this name, and holds nothing. Its cells close once it has been out
    /// of touch for `grace`, and it wants records kept for `keep`.
    pub async fn join(&self, name: &str, grace: Duration, keep: Duration) -> Result<Member> {
        let member = Member { name: name.to_owned(), session: i64::from_le_bytes(random()?) };
        let mut work = self.transaction(Lane::Background).await?;
        let insert = "INSERT INTO gateways VALUES ($1, $2, now(), make_interval(secs => $3), make_interval(secs => $4))
            ON CONFLICT (name) DO UPDATE SET session = $2, seen = now(), grace = excluded.grace, keep = excluded.keep";
        work.rows(insert, &[&name, &member.session, &grace.as_secs_f64(), &keep.as_secs_f64()]).await?;
        work.last(LET_GO, &[&name]).await.map(|_| member)
    }

    /// For a gateway that serves nothing more. Revocations of its own cells wait for its return.
    pub async fn leave(&self, member: &Member) -> Result<()> {
        let mut work = self.transaction(Lane::General).await?;
        let update =
            "UPDATE gateways SET session = NULL, seen = now() WHERE name = $1 AND session = $2 RETURNING 1";
        if work.row(update, &[&member.name, &member.session]).await?.is_some() {
            work.rows(LET_GO, &[&member.name]).await?;
        }
        work.finish().await
    }

    /// Gives the orders that have no reply, oldest first. One that cannot be read is an error in its place.
    /// `None` if the member has been given up or replaced, and may have missed some.
    pub async fn check_in<T: DeserializeOwned>(
        &self,
        member: &Member,
    ) -> Result<Option<Vec<(i64, Result<T>)>>> {
        let statement = "WITH beat AS (
                UPDATE gateways SET seen = now() WHERE name = $1 AND session = $2 AND seen < now() - interval '2s'
            ) SELECT id, sealed FROM gateways LEFT JOIN orders
                ON gateway = $1 AND sealed_reply IS NULL AND (expires IS NULL OR expires > now())
            WHERE name = $1 AND session = $2 ORDER BY id";
        let rows = self.work(Lane::CheckIn).await?.last(statement, &[&member.name, &member.session]).await?;
        let orders = rows.iter().filter_map(|row| {
            Some((row.get::<_, Option<i64>>(0)?, self.keys.open(&order_for(&member.name), row.get(1))))
        });
        Ok((!rows.is_empty()).then(|| orders.collect()))
    }

    /// Marks orders as carried out.
    pub async fn reply<T: Serialize>(&self, replies: &[(i64, T)]) -> Result<()> {
        let seal = |(id, reply): &(i64, T)| Ok((*id, self.keys.seal(&reply_to(*id), reply)?));
        let (ids, sealed): (Vec<_>, Vec<_>) = replies.iter().map(seal).collect::<Result<_>>()?;
        let update = "UPDATE orders SET sealed_reply = reply, expires = now() + interval '1 minute'
            FROM unnest($1::bigint[], $2::bytea[]) AS given (id, reply) WHERE orders.id = given.id";
        self.work(Lane::General).await?.last(update, &[&ids, &sealed]).await.map(drop)
    }

    /// The order is dropped unless it is taken within its `life`, if it has one.
    pub async fn send(
        &self,
        gateways: &[String],
        order: &impl Serialize,
        life: Option<Duration>,
    ) -> Result<Vec<Sent>> {
        let mut work = self.work(Lane::General).await?;
        let sent = self.send_in(&mut work, gateways, order, life).await?;
        work.finish().await.map(|()| sent)
    }

    pub(crate) async fn send_in(
        &self,
        work: &mut Work,
        gateways: &[String],
        order: &impl Serialize,
        life: Option<Duration>,
    ) -> Result<Vec<Sent>> {
        if gateways.is_empty() {
            return Ok(Vec::new());
        }
        let sealed: Vec<_> =
            gateways.iter().map(|it| self.keys.seal(&order_for(it), order)).collect::<Result<_>>()?;
        let insert = "WITH sent AS (
                INSERT INTO orders (gateway, sealed, expires)
                SELECT *, now() + make_interval(secs => $3) FROM unnest($1::text[], $2::bytea[])
                RETURNING gateway, id
            ) SELECT gateway, id, session IS NOT NULL AND seen > now() - interval '10s'
            FROM sent JOIN gateways ON name = gateway";
        let rows = work.rows(insert, &[&gateways, &sealed, &life.map(|it| it.as_secs_f64())]).await?;
        Ok(rows
            .iter()
            .map(|row| Sent { gateway: row.get(0), id: row.get(1), is_awaited: row.get(2) })
            .collect())
    }

    /// The reply to each, in their order, if it comes within `patience`.
    pub async fn replies<T: DeserializeOwned>(&self, sent: &[Sent], patience: Duration) -> Vec<Option<T>> {
        let (deadline, mut replies) = (Instant::now() + patience, Vec::from_iter(sent.iter().map(|_| None)));
        let mut awaited: Vec<_> = sent.iter().filter(|it| it.is_awaited).map(|it| it.id).collect();
        let take =
            "DELETE FROM orders WHERE id = ANY($1) AND sealed_reply IS NOT NULL RETURNING id, sealed_reply";
        while !awaited.is_empty() && Instant::now() < deadline {
            sleep(REPLY_POLL).await;
            let rows = async { self.work(Lane::General).await?.last(take, &[&awaited]).await }.await;
            for row in rows.unwrap_or_default() {
                let id = row.get(0);
                awaited.retain(|other| *other != id);
                if let Some((_, reply)) = sent.iter().zip(&mut replies).find(|(it, _)| it.id == id) {
                    *reply = self.keys.open(&reply_to(id), row.get(1)).ok();
                }
            }
        }
        replies
    }
}

fn order_for(gateway: &str) -> String {
    format!("an order for {gateway}")
}

fn reply_to(id: i64) -> String {
    format!("the reply to order {id}")
}
