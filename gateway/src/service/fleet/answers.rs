//! The owner's answers about a machine. One that outlasts its question is kept in the database. A gateway at which
//! the machine asks the same gives that answer again, and so has it in its own log before anything passes.

use cellgate_proxy::{Answer, Lasts, Pending};

use super::orders::Order;
use super::{Fleet, Result};
use crate::process::tell_owner;
use crate::service::Service;
use crate::status::Question;

impl Fleet {
    /// Settles a question that was asked at this gateway.
    pub(super) async fn answer_here(&self, service: &Service, id: &str, answer: Answer) -> Result<Question> {
        let question = service.answer(id, answer.clone()).await?;
        if let Question::Traffic { cell, about } = &question
            && let Err(error) = self.share_answer(cell, about, &answer).await
        {
            tell_owner(format_args!("at other gateways, {cell} will ask question {id} again: {error}"));
        }
        Ok(question)
    }

    async fn share_answer(&self, machine: &str, about: &Pending, answer: &Answer) -> Result<()> {
        let Some(live) = self.held(machine).and_then(|held| held.cell.live()) else { return Ok(()) };
        let [once, lasting] = about.topics.each_ref().map(hex::encode);
        let (topic, life) = match answer.lasts {
            // It is kept in one place, so that only one attempt gets it.
            Lasts::Once if self.is_in_touch() && live.proxy.withdraw_answer(&about.id) => (once, None),
            Lasts::Once => return Ok(()),
            Lasts::For(time) => (lasting, Some(time)),
            Lasts::Always => (lasting, None),
        };
        self.database().add_answer((machine, &topic), answer.lasts == Lasts::Once, life, answer).await?;
        self.database().tell_holders(machine, &Order::MachineAnswered(machine.to_owned())).await?;
        Ok(())
    }

    /// Settles each of a machine's questions that the owner has answered at some gateway.
    pub(super) async fn recall_answers(&self, machine: &str) -> Result<()> {
        let Some(live) = self.held(machine).and_then(|held| held.cell.live()) else { return Ok(()) };
        for Pending { id, topics, waiting, .. } in live.proxy.pending() {
            let [once, lasting] = topics.map(hex::encode);
            let once = if waiting > 0 { &once } else { "" };
            if let Some((answer, left)) =
                self.database().take_answer::<Answer>(machine, once, &lasting).await?
            {
                live.answer(&id, Answer { lasts: left.map_or(answer.lasts, Lasts::For), ..answer }).await?;
            }
        }
        Ok(())
    }
}
