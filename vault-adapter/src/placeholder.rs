//! What a cell holds in place of a secret.

use cellgate_policy_lang::Secret;

/// Depends on the policy alone, so it reveals nothing and a client may save it.
pub(crate) fn text(secret: &Secret) -> String {
    format!("cellgate-placeholder-{}", secret.name())
}
