//! Sets of argument values, in the one form that a profile can state: for each argument, a mask and a value.

use std::collections::BTreeMap;

use crate::seccomp::Test;

/// The values whose low 32 bits have `value` under `mask`.
#[derive(Clone, Copy, Default)]
pub(super) struct Bits {
    pub(super) mask: u32,
    pub(super) value: u32,
}

/// By argument. One that is absent may have any value.
#[derive(Clone, Default)]
pub(super) struct Region(pub(super) BTreeMap<u32, Bits>);

impl Region {
    /// The calls that pass all of `tests`.
    pub(super) fn passing(tests: &[(u32, Test)]) -> Vec<Self> {
        tests.iter().fold(vec![Self::default()], |regions, &(argument, test)| {
            let only = |mask: i32, value: i32| {
                Self([(argument, Bits { mask: mask.cast_unsigned(), value: value.cast_unsigned() })].into())
            };
            let within = |other: Self| regions.iter().filter_map(|region| region.split(&other).0).collect();
            match test {
                Test::Is(value) => within(only(-1, value)),
                Test::HasNone(bits) => within(only(bits, 0)),
                Test::HasAny(bits) => Self::subtract(regions, &[only(bits, 0)]),
                Test::IsNoneOf(values) => {
                    Self::subtract(regions, &values.iter().map(|&value| only(-1, value)).collect::<Vec<_>>())
                }
            }
        })
    }

    pub(super) fn subtract(regions: Vec<Self>, others: &[Self]) -> Vec<Self> {
        others
            .iter()
            .fold(regions, |rest, other| rest.iter().flat_map(|region| region.split(other).1).collect())
    }

    /// The part that is in `other`, and the rest in pieces.
    fn split(&self, other: &Self) -> (Option<Self>, Vec<Self>) {
        let (mut inside, mut outside) = (self.clone(), Vec::new());
        for (&argument, theirs) in &other.0 {
            let mut ours = inside.0.get(&argument).copied().unwrap_or_default();
            if (ours.value ^ theirs.value) & ours.mask & theirs.mask != 0 {
                return (None, vec![self.clone()]);
            }
            let open = theirs.mask & !ours.mask;
            for bit in (0..u32::BITS).rev().map(|place| 1 << place).filter(|bit| open & bit != 0) {
                ours = Bits { mask: ours.mask | bit, value: ours.value | theirs.value & bit };
                inside.0.insert(argument, Bits { value: ours.value ^ bit, ..ours });
                outside.push(inside.clone());
                inside.0.insert(argument, ours);
            }
        }
        (Some(inside), outside)
    }
}
