//! Whatever a query holds, an address that is given out stands for a name that reads back as itself.

#![no_main]

use cellgate_policy_lang::Host;
use cellgate_proxy::Dns;

libfuzzer_sys::fuzz_target!(|question: &[u8]| {
    const ONE_QUESTION: [u8; 12] = [0, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    let dns = Dns::new("198.18.0.0/24".parse().unwrap(), "198.18.0.1".parse().unwrap());
    dns.answer(question);
    dns.answer(&[&ONE_QUESTION, question, &[0, 0, 1, 0, 1]].concat());

    if let host @ Host::Name(_) = dns.origin_at("198.18.0.2:443".parse().unwrap()).host {
        assert_eq!(host.to_string().parse().ok(), Some(host));
    }
});
