//! The makers' own agents, against stand-ins for their APIs.

mod day;
mod sign_ins;
mod terminal;
mod turns;
mod world;

use cellgate_lab::Test;

pub(crate) fn tests() -> Vec<Test> {
    [day::tests, sign_ins::tests, turns::tests].into_iter().flat_map(|tests| tests()).collect()
}
