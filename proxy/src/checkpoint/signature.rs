//! Signatures with the owner's key. Each is on record before it is made.

use std::sync::Arc;

use cellgate_audit::NewRecord;
use cellgate_policy_lang::{Caller, Reason};

use super::{Checkpoint, Connection, Fault, Kind, Refusal};

impl Checkpoint {
    /// `object` is a git commit or tag, which `description` names.
    pub(crate) async fn sign(
        &self,
        connection: &Arc<Connection>,
        object: &[u8],
        description: String,
    ) -> Result<String, Refusal> {
        let refuse = |fault| self.refuse(connection, Kind::Connect, fault);
        let snapshot = self.in_force.read().snapshot().cloned().map_err(refuse)?;
        let signer = snapshot.injector.object_signer().await.map_err(|error| refuse(error.into()))?;
        let Some(signer) = signer.filter(|_| !matches!(connection.caller, Caller::Unmarked)) else {
            let why =
                "This cell may not sign. The owner could add `[cell] sign_commits = true` to its policy.";
            return Err(refuse(Fault::new(Reason::ProtocolNotAllowed, why)));
        };

        let detail =
            format!("{}, with key {}", snapshot.vault.loggable_path(&description), signer.fingerprint());
        let (connection, secret, signed) =
            (Arc::clone(connection), signer.secret().to_owned(), object.to_vec());
        let written = self.journal.write(move |log| {
            let record =
                NewRecord::signature(&connection.caller, &connection.origin, &secret, &signed, detail);
            log.defer(record.in_cell(connection.cell.as_deref()))
        });
        written.await.map_err(|_| Refusal::unrecorded())?;
        signer.sign(object).await.map_err(|error| refuse(error.into()))
    }
}
