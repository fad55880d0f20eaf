//! Questions that an author puts to a policy, answered by the evaluator that the proxy uses.

mod attempt;
mod explanation;
mod proposal;
mod target;
mod test_case;

pub use attempt::{Attempt, Identify, Verdict};
pub use explanation::Explanation;
pub use proposal::Proposal;
pub use target::{InvalidTarget, Target};
pub(crate) use test_case::TestCase;
pub use test_case::TestOutcome;
