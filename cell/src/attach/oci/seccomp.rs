//! Merges a cell's system-call filter into a container's seccomp profile. It never allows more.
//!
//! A profile has no order, and a rule without conditions hides the others for its call. So refusing
//! some uses of a call means rewriting each rule that allows it.

mod region;

use std::collections::BTreeMap;
use std::path::Path;

use libc::c_int;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use self::region::{Bits, Region};
use crate::attach::error::Problem;
use crate::seccomp::{self, Settings, Watched};

const ALLOW: &str = "SCMP_ACT_ALLOW";
const NOTIFY: &str = "SCMP_ACT_NOTIFY";
const EQUAL: &str = "SCMP_CMP_EQ";
const MASKED: &str = "SCMP_CMP_MASKED_EQ";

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

pub(super) fn confine(json: &mut Value, socket: &Path, metadata: &str) -> Result<(), Problem> {
    let given = if json.is_null() { json!({"defaultAction": ALLOW}) } else { json.take() };
    let mut profile: Profile =
        serde_json::from_value(given).map_err(|it| Problem::Profile(it.to_string()))?;
    let mut rules = profile.syscalls.take().unwrap_or_default();
    if rules.iter().any(|rule| rule.action == NOTIFY) {
        return Err(Problem::Profile("it has a listener of its own".into()));
    }
    let allows_by_default = permits(&profile.default_action);
    for call in Watched::ALL.map(|(call, _)| call.name()) {
        let earlier = extract(&mut rules, call);
        let is_allowed = earlier.iter().all(|rule| permits(&rule.action) && rule.conditions().is_empty());
        if is_allowed && (allows_by_default || !earlier.is_empty()) {
            rules.push(Rule {
                action: NOTIFY.into(),
                errno_ret: None,
                ..Rule::refusing(call, 0, &Region::default())
            });
        } else {
            return Err(Problem::Profile(format!("it restricts `{call}`, which cellgate must watch")));
        }
    }
    // For each call, what no refusal so far has taken.
    let mut allowed = BTreeMap::new();
    let mut refusals = Vec::new();
    for seccomp::Rule { tests, refusal, .. } in seccomp::refusals(Settings::default()) {
        let Some((call, errno)) = refusal else { continue };
        let (refused, rest) = (Region::passing(&tests), allowed.remove(call.name()));
        allowed.insert(call.name(), Region::subtract(rest.unwrap_or(vec![Region::default()]), &refused));
        refusals.extend(refused.iter().map(|region| Rule::refusing(call.name(), errno, region)));
    }
    for (call, regions) in allowed {
        let earlier = extract(&mut rules, call);
        rules.extend(earlier.into_iter().flat_map(|rule| rule.narrowed_to(&regions)));
    }
    rules.extend(refusals);
    profile.syscalls = Some(rules);
    // Only this machine's own calls are understood. With no list, the others kill the process.
    profile.rest.remove("architectures");
    profile
        .rest
        .extend([("listenerPath".into(), json!(socket)), ("listenerMetadata".into(), json!(metadata))]);
    *json = json!(profile);
    Ok(())
}

impl Rule {
    fn refusing(call: &str, errno: c_int, region: &Region) -> Self {
        let args = Some(region.0.iter().map(|(&index, &bits)| Condition::masked(index, bits)).collect());
        Self { names: vec![call.into()], action: "SCMP_ACT_ERRNO".into(), errno_ret: Some(errno), args }
    }

    /// Rules that allow what this one does, as far as it lies in `regions`.
    fn narrowed_to(self, regions: &[Region]) -> Vec<Self> {
        if !permits(&self.action) {
            return if regions.is_empty() { Vec::new() } else { vec![self] };
        }
        // If a rule has two conditions on one argument, the runtime takes each condition as a rule.
        let all = self.conditions();
        let repeats = all.iter().any(|one| all.iter().filter(|other| other.index == one.index).count() > 1);
        let alternatives: Vec<&[Condition]> = if repeats { all.chunks(1).collect() } else { vec![all] };
        let within = |conditions: &[Condition], region: &Region| {
            let mut merged: BTreeMap<_, _> = conditions.iter().map(|it| (it.index, it.clone())).collect();
            for (&index, &bits) in &region.0 {
                let both =
                    merged.get(&index).map_or(Some(Condition::masked(index, bits)), |it| it.and(bits))?;
                merged.insert(index, both);
            }
            Some(Self { args: Some(merged.into_values().collect()), ..self.clone() })
        };
        let pairs =
            alternatives.iter().flat_map(|conditions| regions.iter().map(move |region| (conditions, region)));
        pairs.filter_map(|(conditions, region)| within(conditions, region)).collect()
    }

    fn conditions(&self) -> &[Condition] {
        self.args.as_deref().unwrap_or_default()
    }
}

impl Condition {
    /// The kernel reads 32 bits and a profile compares 64, so "equal" and "not equal" would let a call by.
    fn masked(index: u32, Bits { mask, value }: Bits) -> Self {
        Self { index, op: MASKED.into(), value: mask.into(), value_two: value.into() }
    }

    /// One condition that holds only where both do. `None` if they never do, or if no one condition says so.
    fn and(&self, bits: Bits) -> Option<Self> {
        let (other, equal) =
            (Self::masked(self.index, bits), |value| Self { op: EQUAL.into(), value, value_two: 0, ..*self });
        match self.op.as_str() {
            EQUAL => other.holds(self.value).then(|| self.clone()),
            MASKED => ((self.value_two ^ other.value_two) & self.value & other.value == 0).then_some(Self {
                value: self.value | other.value,
                value_two: self.value_two | other.value_two,
                ..other
            }),
            _ => (bits.mask == u32::MAX && self.holds(other.value_two)).then(|| equal(other.value_two)),
        }
    }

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

    const WATCHED: &[&str] = &["connect", "execve", "execveat", "set_tid_address"];

    /// The one action that the merged profile has for a call with this first argument, and zeros after it.
    fn action(mut profile: Value, call: &str, argument: u64) -> String {
        confine(&mut profile, "/socket".as_ref(), "").unwrap();
        let profile: Profile = serde_json::from_value(profile).unwrap();
        let rules = extract(&mut profile.syscalls.unwrap(), call);
        let matching = rules.iter().filter(|rule| {
            rule.conditions().iter().all(|it| it.holds(if it.index == 0 { argument } else { 0 }))
        });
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
    fn a_container_is_refused_just_what_run_is() {
        use seccomp::Test::{HasAny, HasNone, Is, IsNoneOf};
        let policy = seccomp::refusals(Settings::default());
        let names = policy.iter().map(|rule| rule.refusal.unwrap().0.name());
        let names: std::collections::BTreeSet<_> = names.chain(WATCHED.iter().copied()).collect();
        let mut profile =
            json!({"defaultAction": "SCMP_ACT_KILL", "syscalls": [{"names": names, "action": ALLOW}]});
        confine(&mut profile, "/socket".as_ref(), "").unwrap();
        let mut merged = serde_json::from_value::<Profile>(profile).unwrap().syscalls.unwrap();
        let values = [0, 1, 2, 6, 10, 16, 22, 35, 40, 132, 0x5412, 0x4_0000, 0x1000_0000, 0x2000_0000, -1];

        for call in names.into_iter().filter(|call| !WATCHED.contains(call)) {
            let rules = extract(&mut merged, call);
            let ours: Vec<_> = policy.iter().filter(|rule| rule.refusal.unwrap().0.name() == call).collect();
            for (first, rest) in values.into_iter().flat_map(|first| values.map(|rest| (first, rest))) {
                let argument = |index| if index == 0 { first } else { rest };
                let passes = |&(index, test): &(u32, _)| match test {
                    Is(value) => argument(index) == value,
                    IsNoneOf(values) => !values.contains(&argument(index)),
                    HasAny(bits) => argument(index) & bits != 0,
                    HasNone(bits) => argument(index) & bits == 0,
                };
                let expected = ours
                    .iter()
                    .find(|rule| rule.tests.iter().all(passes))
                    .map(|rule| rule.refusal.unwrap().1);
                let holds =
                    |it: &Condition| it.holds(u64::from(argument(it.index).cast_unsigned()) | 1 << 40);
                let matching = rules.iter().filter(|rule| rule.conditions().iter().all(holds));
                assert_eq!(
                    matching.map(|rule| rule.errno_ret).collect::<Vec<_>>(),
                    [expected],
                    "{call}({first}, {rest})"
                );
            }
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
