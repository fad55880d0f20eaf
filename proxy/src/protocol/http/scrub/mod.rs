//! Takes echoes of a secret out of whatever an origin sends. The vault finds and masks them; this module
//! sees to it that every byte reaches the vault in a form that it can read.

mod body;
mod decode;
mod envelopes;
mod frames;
mod labels;
mod stored;

pub(super) use body::Scrubbed;
use cellgate_policy_lang::{Origin, Reason};
use cellgate_vault_adapter::Scrubber;
pub(super) use decode::{Coding, decode};
pub(super) use frames::Frames;
use http::header::{ACCEPT_ENCODING, RANGE, SEC_WEBSOCKET_EXTENSIONS};
use http::{HeaderMap, HeaderName, HeaderValue, Response};
use hyper::ext::ReasonPhrase;

use super::head::tokens;
use crate::checkpoint::{Fault, Width};

const IDENTITY: HeaderValue = HeaderValue::from_static("identity");
const GRPC_ACCEPT_ENCODING: HeaderName = HeaderName::from_static("grpc-accept-encoding");

/// The codings that a request accepts.
#[derive(Clone, Copy, Default)]
pub(super) struct Offered(u8);

impl Offered {
    fn includes(self, coding: Coding) -> bool {
        self.0 & 1 << coding as u8 != 0
    }
}

/// Withdraws a request's offers of compression that could not be undone here, or whose decoder might have to wait
/// for memory. Gives the codings that the client itself would take.
pub(super) fn ask_for_what_can_be_scanned(headers: &mut HeaderMap, width: Width, is_quiet: bool) -> Offered {
    let codings = tokens(headers, &ACCEPT_ENCODING).map(without_weight).filter_map(Coding::named);
    let offered = Offered(codings.fold(0, |offered, coding| offered | 1 << coding as u8));
    let is_affordable = |coding: Coding| width == Width::Wide && (is_quiet || !coding.has_large_window());
    headers.remove(SEC_WEBSOCKET_EXTENSIONS);
    if let Some(offer) = headers.get_mut(GRPC_ACCEPT_ENCODING) {
        *offer = IDENTITY;
    }
    // A range of a compressed body cannot be decoded by itself.
    let is_range = headers.contains_key(RANGE);
    let is_readable = |offer: &&[u8]| {
        let coding = without_weight(offer);
        coding.eq_ignore_ascii_case(b"identity")
            || (!is_range && Coding::named(coding).is_some_and(is_affordable))
    };
    if !tokens(headers, &ACCEPT_ENCODING).all(|offer| is_readable(&offer)) {
        let offers: Vec<&[u8]> = tokens(headers, &ACCEPT_ENCODING).filter(is_readable).collect();
        let offers =
            HeaderValue::from_bytes(&offers.join(b", ".as_slice())).ok().filter(|offers| !offers.is_empty());
        headers.insert(ACCEPT_ENCODING, offers.unwrap_or(IDENTITY));
    }
    if is_range { Offered::default() } else { offered }
}

fn without_weight(offer: &[u8]) -> &[u8] {
    offer.split(|&byte| byte == b';').next().unwrap_or_default().trim_ascii()
}

/// Scrubs a response's status line and headers, and counts the places.
pub(super) fn head<B>(scrubber: &Scrubber, response: &mut Response<B>) -> u64 {
    let phrase = response.extensions().get::<ReasonPhrase>();
    let in_phrase = phrase.is_some_and(|phrase| scrubber.mask(phrase.as_bytes()).is_some());
    if in_phrase {
        response.extensions_mut().remove::<ReasonPhrase>();
    }
    u64::from(in_phrase) + fields(scrubber, response.headers_mut())
}

fn fields(scrubber: &Scrubber, fields: &mut HeaderMap) -> u64 {
    let mut places = 0;
    for value in fields.values_mut() {
        if let Some(masked) = scrubber.mask(value.as_bytes()) {
            *value = HeaderValue::from_bytes(&masked).unwrap_or(HeaderValue::from_static("*"));
            places += 1;
        }
    }
    let named: Vec<HeaderName> =
        fields.keys().filter(|name| scrubber.mask(name.as_ref()).is_some()).cloned().collect();
    for name in named {
        fields.remove(name);
        places += 1;
    }
    places
}

/// Never quotes the origin, whose words could be the secret.
pub(super) fn unscannable(origin: &Origin, what: &str) -> Fault {
    let why = format!(
        "{origin} answered with {what}, which cannot be searched for an echo of its secret, so the answer was withheld."
    );
    Fault::new(Reason::UpstreamUnreachable, why)
}
