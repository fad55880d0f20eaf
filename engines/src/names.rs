//! How a container or a pod names its policy.

/// Names the policy of a container or a pod.
pub(crate) const ANNOTATION: &str = "cellgate.policy";

/// The same as a variable, for engines that pass on no annotation.
pub(crate) const VARIABLE: &str = "CELLGATE_POLICY";

/// Safe as part of a file's name. It has no dot, since one divides a namespace from a policy's name.
pub(crate) fn is_plain_name(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|next| next.is_ascii_alphanumeric() || "-_".contains(next))
}
