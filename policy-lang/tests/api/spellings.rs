//! Seeded random hosts and addresses, against plain models of what should match.

use std::net::{Ipv4Addr, Ipv6Addr};

use cellgate_policy_lang::{Host, Policy};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::properties::{joined, seeded};
use crate::support::{attempt, rules, summary};

fn decision(policy: &Policy, target: &str) -> String {
    summary(&policy.judge(&attempt(policy, &format!("curl {target}"))))
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_host_has_one_spelling(texts in vec(joined("a|A|é|É|ß|.|。|-|_|0|0x|7f|1|%2e|xn--|:|[|]|::ffff:", 7), 50)) {
        for host in texts.iter().filter_map(|text| text.parse::<Host>().ok()) {
            let spelling = host.to_string();
            prop_assert!(spelling.is_ascii() && spelling == spelling.to_lowercase() && !spelling.ends_with('.'));
            prop_assert_eq!(spelling.parse::<Host>().ok(), Some(host));
        }
    }

    #[test]
    fn a_wildcard_stands_for_whole_labels_however_the_name_is_written(
        labels in vec(select(&["a", "b", "ab", "xa", "test", "a-test"][..]), 1..5),
        shouts in any::<bool>(),
        end in select(&["", "."][..]),
    ) {
        let name = labels.join(".") + end;
        let name = if shouts { name.to_uppercase() } else { name };
        let above = labels.strip_suffix(&["a", "test"]).map(<[_]>::len);
        for (pattern, matches) in
            [("a.test", above == Some(0)), ("*.a.test", above == Some(1)), ("**.a.test", above > Some(0))]
        {
            let policy = rules(&[format!("allow programs = '*', hosts = '{pattern}'")]);
            prop_assert_eq!(decision(&policy, &format!("{name}:443")) == "allow", matches, "{}", pattern);
        }
    }

    #[test]
    fn a_range_covers_its_addresses_in_every_notation(base in any::<u32>(), flipped in 0..32_u32, length in 8..=32_u32) {
        let (mask, bits) = (u32::MAX << (32 - length), base ^ (1 << flipped));
        let range = format!("{}/{length}", Ipv4Addr::from_bits(base & mask));
        let policy = rules(&[format!("allow programs = '*', hosts = ['{range}', '**']")]);
        let address = Ipv4Addr::from_bits(bits);
        let expected = if bits & mask == base & mask { "allow" } else { "host_not_allowed" };
        for written in [address.to_string(), bits.to_string(), format!("{bits:#x}"), format!("[::ffff:{address}]")] {
            prop_assert_eq!(decision(&policy, &format!("{written}:443")), expected, "{}", written);
        }
    }

    /// The standard library is an independent classifier.
    #[test]
    fn a_private_address_is_refused_however_ipv6_wraps_it(
        first in select(&[0, 8, 10, 100, 127, 169, 172, 192, 198, 224][..]),
        second in select(&[0, 15, 16, 31, 32, 64, 168, 254][..]),
        rest in any::<[u8; 2]>(),
    ) {
        let policy = rules(&["allow programs = '*', hosts = 'a.test'"]);
        let address = Ipv4Addr::new(first, second, rest[0], rest[1]);
        let plain = decision(&policy, &format!("a.test:443 @{address}"));
        let is_private = address.is_private() || address.is_loopback() || address.is_link_local();
        prop_assert!(!(is_private || address.is_multicast()) || plain == "private_address");

        let translated = Ipv6Addr::from_bits(0x0064_ff9b << 96 | u128::from(address.to_bits()));
        for wrapped in [address.to_ipv6_mapped(), translated] {
            prop_assert_eq!(&decision(&policy, &format!("a.test:443 @{wrapped}")), &plain);
        }
    }
}
