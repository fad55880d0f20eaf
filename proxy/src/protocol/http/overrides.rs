//! The methods that an origin could take a request for, in place of its own.

use cellgate_policy_lang::Reason;
use cellgate_vault_adapter::{decoded_parameters, headers_in_query};
use http::Method;
use http::request::Parts;

use crate::checkpoint::Fault;

const HEADERS: [&str; 3] = ["x-http-method", "x-http-method-override", "x-method-override"];

/// Google's, on a request of any method.
const PARAMETER: &str = "$httpMethod";

/// What Laravel, Symfony, Spring and Salesforce read on a POST.
const POST_PARAMETERS: [&str; 2] = ["-method", "-httpmethod"];

pub(super) fn other_methods(head: &Parts) -> Result<Vec<String>, Fault> {
    let is_header = |name: &str| HEADERS.iter().any(|known| reads_as(name, known));
    let (in_query, mut methods) = (headers_in_query(&head.uri), Vec::new());
    for (name, value) in head.headers.iter().chain(in_query.iter().map(|(name, value)| (name, value))) {
        if is_header(name.as_str()) {
            methods.push(method(value.as_bytes()).ok_or_else(|| not_one(&format!("{name} header")))?);
        }
    }
    for (name, value) in decoded_parameters(&head.uri) {
        if name.eq_ignore_ascii_case(PARAMETER) || is_header(&name) {
            methods.push(method(value.as_bytes()).ok_or_else(|| not_one("query's method override"))?);
        } else if head.method == Method::POST && POST_PARAMETERS.iter().any(|known| reads_as(&name, known)) {
            // These ignore what is not a method, and other sites use the name for something else.
            methods.extend(method(value.as_bytes()));
        }
    }
    methods.sort_unstable();
    methods.dedup();
    if methods.len() > HEADERS.len() { Err(not_one("method override")) } else { Ok(methods) }
}

fn method(text: &[u8]) -> Option<String> {
    Method::from_bytes(&text.trim_ascii().to_ascii_uppercase()).ok().map(|method| method.to_string())
}

/// CGI and its heirs turn a name into a variable, where no punctuation can be told from another.
fn reads_as(name: &str, known: &str) -> bool {
    let is_alike = |(sent, known): (u8, u8)| {
        sent.eq_ignore_ascii_case(&known) || (known == b'-' && !sent.is_ascii_alphanumeric())
    };
    name.len() == known.len() && name.bytes().zip(known.bytes()).all(is_alike)
}

fn not_one(place: &str) -> Fault {
    let why = format!(
        "Its {place} is not one method, so the origin might read the request otherwise than cellgate does."
    );
    Fault::new(Reason::AmbiguousRequest, why)
}
