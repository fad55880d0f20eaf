//! A request that is let through has one reading: one `Host`, a path, and nothing that a second look would change.

#![no_main]

#[path = "../../proxy/src/checkpoint"]
mod checkpoint {
    mod fault;
    mod names;

    pub(crate) use self::fault::{Fault, PASS_THROUGH};
    pub(crate) use self::names::HostHeader;
}
#[path = "../../proxy/src/protocol/http/head.rs"]
mod head;

use cellgate_policy_lang::Origin;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some(request) = cellgate_fuzz::request(&[b"GET ", input].concat()) else { return };
    let (mut head, origin) = (request.into_parts().0, Origin { host: "api.test".parse().unwrap(), port: 443 });
    let Ok((_, upgrade)) = head::normalize(&mut head, &origin) else { return };

    let hosts: Vec<_> = head.headers.get_all("host").iter().collect();
    assert!(hosts.len() == 1 && hosts[0].as_bytes().to_ascii_lowercase().starts_with(b"api.test"));
    assert!(head.uri.authority().is_none() && head.uri.path().starts_with('/'));
    assert!(!head.headers.contains_key("transfer-encoding"));
    let mut again = head.clone();
    assert_eq!(head::normalize(&mut again, &origin).ok().map(|(_, again)| again), Some(upgrade));
    assert_eq!((again.uri, again.headers), (head.uri, head.headers));
});
