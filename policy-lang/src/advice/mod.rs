//! Questions that an author puts to a policy, answered by the evaluator that the proxy uses.

mod addition;
mod attempt;
mod exact;
mod explanation;
mod overview;
mod proposal;
mod test_case;
mod trial;

pub use addition::Addition;
pub use attempt::{Attempt, Identify, Verdict};
pub use explanation::Explanation;
pub use proposal::Proposal;
pub use test_case::TestOutcome;
