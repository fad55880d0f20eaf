//! Merges a cell's system-call filter into a container's seccomp profile. It never allows more.
//!
//! A profile has no order, and a rule without conditions hides the others for its call. So refusing
//! some uses of a call means rewriting each rule that allows it.

use std::path::Path;

use libc::{EAFNOSUPPORT, EINVAL, ENOSYS, EPERM, c_int};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::attach::error::Problem;

const ALLOW: &str = "SCMP_ACT_ALLOW";
const NOTIFY: &str = "SCMP_ACT_NOTIFY";

const WATCHED: &[&str] = &["connect", "execve", "execveat", "set_tid_address"];
/// Ways to drive another program or to hide its start, and calls whose arguments a filter cannot read.
const REFUSED: &[(&str, c_int)] = &[
    ("clone3", ENOSYS),
    ("io_uring_setup", ENOSYS),
    ("pidfd_getfd", EPERM),
    ("process_vm_writev", EPERM),
    ("ptrace", EPERM),
    ("seccomp", EINVAL),
];
/// Others, such as vsock, are not contained by a network namespace.
const FAMILIES: [c_int; 4] = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK];

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Profile {
    default_action: String,
    syscalls: Option<Vec<Rule>>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Rule {
    names: Vec<String>,
    action: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    errno_ret: Option<c_int>,
    args: Option<Vec<Condition>>,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Condition {
    index: u32,
    op: String,
    value: u64,
    #[serde(default)]
    value_two: u64,
}

/// A call that is refused for some values of its first argument.
struct Guard {
    call: &'static str,
    errno: c_int,
    /// Any one of these refuses it; any one of `allowed` holds otherwise.
    refused: Vec<Condition>,
    allowed: Vec<Condition>,
    /// Refused values. A rule that matches none needs no change.
    samples: Vec<u64>,
}

pub(super) fn confine(json: &mut Value, socket: &Path, metadata: &str) -> Result<(), Problem> {
    let given = if json.is_null() { json!({"defaultAction": ALLOW}) } else { json.take() };
    let mut profile: Profile =
        serde_json::from_value(given).map_err(|it| Problem::Profile(it.to_string()))?;
    let mut rules = profile.syscalls.take().unwrap_or_default();
    if rules.iter().any(|rule| rule.action == NOTIFY) {
        return Err(Problem::Profile("it has a listener of its own".into()));
    }
    let allows_by_default = permits(&profile.default_action);
    for call in WATCHED {
        let earlier = extract(&mut rules, call);
        let is_allowed = earlier.iter().all(|rule| permits(&rule.action) && rule.conditions().is_empty());
        if is_allowed && (allows_by_default || !earlier.is_empty()) {
            rules.push(Rule { action: NOTIFY.into(), errno_ret: None, ..Rule::refusing(call, 0, None) });
        } else {
            return Err(Problem::Profile(format!("it restricts `{call}`, which cellgate must watch")));
        }
    }
    for &(call, errno) in REFUSED {
        extract(&mut rules, call);
        rules.push(Rule::refusing(call, errno, None));
    }
    for guard in guards() {
        let earlier = extract(&mut rules, guard.call);
        rules.extend(earlier.into_iter().flat_map(|rule| guard.narrow(rule)));
        rules.extend(
            guard.refused.into_iter().map(|when| Rule::refusing(guard.call, guard.errno, Some(when))),
        );
    }
    profile.syscalls = Some(rules);
    // Only this machine's own calls are understood. With no list, the others kill the process.
    profile.rest.remove("architectures");
    profile
        .rest
        .extend([("listenerPath".into(), json!(socket)), ("listenerMetadata".into(), json!(metadata))]);
    *json = json!(profile);
    Ok(())
}

fn guards() -> [Guard; 4] {
    const PAST_ALL_FAMILIES: u64 = 64;
    let families = FAMILIES.map(|family| u64::from(family.unsigned_abs()));
    let other_families: Vec<u64> = (0..=PAST_ALL_FAMILIES).filter(|it| !families.contains(it)).collect();
    let compared = |op, value| Condition { index: 0, op: format!("SCMP_CMP_{op}"), value, value_two: 0 };
    let masked = |mask, value_two| Condition { value_two, ..compared("MASKED_EQ", mask) };
    let new_user = u64::from(libc::CLONE_NEWUSER.unsigned_abs());
    let options @ [one, other] =
        [libc::PR_SET_MM, libc::PR_SET_SECCOMP].map(|it| u64::from(it.unsigned_abs()));
    // A value is neither if it differs from both in one bit, or from each in a bit where they differ.
    let (agreed, split): (Vec<u64>, Vec<u64>) =
        (0..32).map(|bit| 1 << bit).partition(|bit| (one ^ other) & bit == 0);
    let mut neither: Vec<_> = agreed.iter().map(|&bit| masked(bit, !one & bit)).collect();
    if let [first, rest @ ..] = split.as_slice() {
        let unlike =
            |option: u64| rest.iter().map(move |bit| masked(first | bit, option & first | !option & bit));
        neither.extend(options.into_iter().flat_map(unlike));
    }
    let user_namespaces = |call| Guard {
        call,
        errno: EPERM,
        refused: vec![masked(new_user, new_user)],
        allowed: vec![masked(new_user, 0)],
        samples: vec![new_user],
    };
    let each_other = other_families.iter().map(|&family| compared("EQ", family));
    [
        user_namespaces("clone"),
        user_namespaces("unshare"),
        // The kernel reads 32 bits and a profile compares 64, so "not equal" would let this by.
        Guard {
            call: "prctl",
            errno: EPERM,
            refused: options.map(|option| masked(u32::MAX.into(), option)).into(),
            allowed: neither,
            samples: options.into_iter().flat_map(|option| [option, option | 1 << 32]).collect(),
        },
        Guard {
            call: "socket",
            errno: EAFNOSUPPORT,
            refused: each_other.chain([compared("GT", PAST_ALL_FAMILIES)]).collect(),
            allowed: families.map(|family| compared("EQ", family)).into(),
            samples: other_families,
        },
    ]
}

impl Guard {
    /// Rules that allow what `rule` does, less what is refused.
    fn narrow(&self, rule: Rule) -> Vec<Rule> {
        let (on_first, others): (Vec<_>, Vec<_>) = rule.conditions().iter().partition(|it| it.index == 0);
        // The runtime takes several conditions on one argument as alternatives.
        let matches = |value| on_first.is_empty() || on_first.iter().any(|condition| condition.holds(value));
        if !permits(&rule.action) || !self.samples.iter().any(|&sample| matches(sample)) {
            return vec![rule];
        }
        let kept = self
            .allowed
            .iter()
            .filter(|it| on_first.is_empty() || (it.op == "SCMP_CMP_EQ" && matches(it.value)));
        kept.map(|it| Rule {
            args: Some(others.iter().copied().chain([it]).cloned().collect()),
            ..rule.clone()
        })
        .collect()
    }
}

impl Rule {
    fn refusing(call: &str, errno: c_int, when: Option<Condition>) -> Self {
        let args = Some(when.into_iter().collect());
        Self { names: vec![call.into()], action: "SCMP_ACT_ERRNO".into(), errno_ret: Some(errno), args }
    }

    fn conditions(&self) -> &[Condition] {
        self.args.as_deref().unwrap_or_default()
    }
}

impl Condition {
    fn holds(&self, argument: u64) -> bool {
        match self.op.trim_start_matches("SCMP_CMP_") {
            "EQ" => argument == self.value,
            "NE" => argument != self.value,
            "LT" => argument < self.value,
            "LE" => argument <= self.value,
            "GT" => argument > self.value,
            "GE" => argument >= self.value,
            _ => argument & self.value == self.value_two,
        }
    }
}

fn permits(action: &str) -> bool {
    action == ALLOW || action == "SCMP_ACT_LOG"
}

/// Takes `call` out of every rule, and returns what each said about it.
fn extract(rules: &mut Vec<Rule>, call: &str) -> Vec<Rule> {
    let naming = rules.iter().filter(|rule| rule.names.iter().any(|name| name == call));
    let extracted = naming.map(|rule| Rule { names: vec![call.into()], ..rule.clone() }).collect();
    rules.retain_mut(|rule| {
        rule.names.retain(|name| name != call);
        !rule.names.is_empty()
    });
    extracted
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The one action that the merged profile has for a call with this first argument.
    fn action(mut profile: Value, call: &str, argument: u64) -> String {
        confine(&mut profile, "/socket".as_ref(), "").unwrap();
        let profile: Profile = serde_json::from_value(profile).unwrap();
        let rules = extract(&mut profile.syscalls.unwrap(), call);
        let matching = rules.iter().filter(|rule| rule.conditions().iter().all(|it| it.holds(argument)));
        let mut actions: Vec<&String> = matching.map(|rule| &rule.action).collect();
        actions.dedup();
        assert!(actions.len() <= 1, "rules disagree on {call}({argument})");
        actions.pop().unwrap_or(&profile.default_action).trim_start_matches("SCMP_ACT_").to_owned()
    }

    #[test]
    fn the_merged_profile_allows_only_what_both_do() {
        let usual = [WATCHED, &["ptrace", "prctl", "unshare", "read"]].concat();
        let strict = json!({"defaultAction": "SCMP_ACT_ERRNO", "syscalls": [
            {"names": usual, "action": ALLOW},
            {"names": ["socket"], "action": ALLOW, "args": [{"index": 0, "op": "SCMP_CMP_NE", "value": 10}]},
        ]});
        for (call, argument, if_strict, if_absent) in [
            ("connect", 3, "NOTIFY", "NOTIFY"),
            ("read", 0, "ALLOW", "ALLOW"),
            ("write", 0, "ERRNO", "ALLOW"),
            ("ptrace", 0, "ERRNO", "ERRNO"),
            ("socket", 2, "ALLOW", "ALLOW"),
            ("socket", 10, "ERRNO", "ALLOW"),
            ("socket", 40, "ERRNO", "ERRNO"),
            ("socket", 40 | 1 << 32, "ERRNO", "ERRNO"),
            ("prctl", 15, "ALLOW", "ALLOW"),
            ("prctl", 35, "ERRNO", "ERRNO"),
            ("prctl", 22, "ERRNO", "ERRNO"),
            ("seccomp", 1, "ERRNO", "ERRNO"),
            ("prctl", 35 | 1 << 32, "ERRNO", "ERRNO"),
            ("unshare", 0x200, "ALLOW", "ALLOW"),
            ("unshare", 0x1000_0200, "ERRNO", "ERRNO"),
            ("clone", 0x11, "ERRNO", "ALLOW"),
        ] {
            let actions = [strict.clone(), Value::Null].map(|profile| action(profile, call, argument));
            assert_eq!(actions, [if_strict, if_absent], "{call}({argument:#x})");
        }
    }

    #[test]
    fn no_other_option_of_prctl_is_lost() {
        let names = [WATCHED, &["prctl"]].concat();
        let strict =
            json!({"defaultAction": "SCMP_ACT_ERRNO", "syscalls": [{"names": names, "action": ALLOW}]});
        let refused = (0..128).filter(|&option| action(strict.clone(), "prctl", option) != "ALLOW");
        assert_eq!(refused.collect::<Vec<_>>(), [22, 35]);
    }

    #[test]
    fn a_profile_that_cannot_be_watched_is_refused() {
        let listening = json!({"defaultAction": ALLOW, "syscalls": [{"names": ["mknod"], "action": NOTIFY}]});
        for mut profile in [listening, json!({"defaultAction": "SCMP_ACT_ERRNO"}), json!("unconfined")] {
            assert!(confine(&mut profile, "/socket".as_ref(), "").is_err());
        }
    }
}
