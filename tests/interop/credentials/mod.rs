//! Real secret stores, issuers and signature checkers.

mod aws;
mod forge;
mod oidc;
mod vault;

use cellgate_lab::{Cell, Origin, Test, allow};

pub(crate) fn tests() -> Vec<Test> {
    [aws::tests(), forge::tests(), oidc::tests(), vault::tests()].into_iter().flatten().collect()
}

/// A path among the programs that `install/credentials.sh` puts in place.
pub(crate) fn installed(relative: &str) -> String {
    format!("{}/{relative}", std::env::var("CELLGATE_TOOLS").unwrap())
}

/// Grants `api.test` a bearer secret that is fetched anew for each request.
fn granting(from: &str) -> String {
    let rule = allow("hosts = ['api.test']\nsecret = 'key'");
    format!("{rule}[secret.key]\nfrom = '{from}'\ninject = 'bearer'\nttl = '0s'\n")
}

/// The token that a request from the cell arrives with.
async fn token_sent(cell: &Cell, origin: &Origin) -> String {
    let answer = cell.fetch("GET https://api.test/").await;
    assert_eq!(answer.verdict(), "200", "{answer:?}");
    origin.seen().pop().unwrap().header("authorization").replace("Bearer ", "")
}
