//! Compiles rules to a seccomp program. The first rule that matches decides; the rest is allowed.

use std::io;

use libc::{c_int, c_long, sock_filter};

#[cfg(target_arch = "x86_64")]
const ARCHITECTURE: u32 = 0xc000_003e;
#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
const ARCHITECTURE: u32 = 0xc000_00b7;
/// x32 calls come under x86-64's name, with this bit in their number.
const X32: u32 = 0x4000_0000;

// Offsets in `seccomp_data`.
const NUMBER_AT: u32 = 0;
const ARCHITECTURE_AT: u32 = 4;
const ARGUMENTS_AT: u32 = 16;

const LOAD: u16 = 0x20;
const JUMP_IF_EQUAL: u16 = 0x15;
const JUMP_IF_ANY_BIT: u16 = 0x45;
const RETURN: u16 = 0x06;

/// A test of an argument's low 32 bits, which are all that the kernel reads of those tested.
#[derive(Clone, Copy)]
pub(super) enum Test {
    Is(c_int),
    IsNoneOf(&'static [c_int]),
    HasAny(c_int),
    HasNone(c_int),
}

#[derive(Clone)]
pub(super) struct Rule {
    call: c_long,
    tests: Vec<(u32, Test)>,
    action: u32,
}

impl Rule {
    pub(super) fn notify(call: c_long) -> Self {
        Self { call, tests: Vec::new(), action: libc::SECCOMP_RET_USER_NOTIF }
    }

    pub(super) fn refuse(call: c_long, errno: c_int) -> Self {
        Self { call, tests: Vec::new(), action: libc::SECCOMP_RET_ERRNO | errno.cast_unsigned() }
    }

    pub(super) fn when(mut self, argument: u32, test: Test) -> Self {
        self.tests.push((argument, test));
        self
    }

    /// Built backwards, so that each failed test knows how far away the next rule is.
    fn compile(&self) -> Result<Vec<sock_filter>, std::num::TryFromIntError> {
        let mut code = vec![statement(RETURN, self.action)];
        let call = (NUMBER_AT, Test::Is(self.call.try_into()?));
        let arguments = self.tests.iter().map(|&(argument, test)| (ARGUMENTS_AT + 8 * argument, test));
        for (offset, test) in arguments.chain([call]) {
            let past_rule = u8::try_from(code.len())?;
            match test {
                Test::Is(value) => code.push(jump(JUMP_IF_EQUAL, value.cast_unsigned(), 0, past_rule)),
                Test::HasAny(bits) => code.push(jump(JUMP_IF_ANY_BIT, bits.cast_unsigned(), 0, past_rule)),
                Test::HasNone(bits) => code.push(jump(JUMP_IF_ANY_BIT, bits.cast_unsigned(), past_rule, 0)),
                Test::IsNoneOf(values) => code.extend(
                    (past_rule..)
                        .zip(values)
                        .map(|(past, value)| jump(JUMP_IF_EQUAL, value.cast_unsigned(), past, 0)),
                ),
            }
            code.push(statement(LOAD, offset));
        }
        code.reverse();
        Ok(code)
    }
}

pub(super) fn compile(rules: &[Rule]) -> io::Result<Vec<sock_filter>> {
    // Under another architecture the same numbers mean other calls.
    let mut program = vec![
        statement(LOAD, ARCHITECTURE_AT),
        jump(JUMP_IF_EQUAL, ARCHITECTURE, 1, 0),
        statement(RETURN, libc::SECCOMP_RET_KILL_PROCESS),
        statement(LOAD, NUMBER_AT),
        jump(JUMP_IF_ANY_BIT, X32, 0, 1),
        statement(RETURN, libc::SECCOMP_RET_ERRNO | libc::ENOSYS.cast_unsigned()),
    ];
    for rule in rules {
        program.extend(rule.compile().map_err(io::Error::other)?);
    }
    program.push(statement(RETURN, libc::SECCOMP_RET_ALLOW));
    Ok(program)
}

fn statement(code: u16, k: u32) -> sock_filter {
    jump(code, k, 0, 0)
}

fn jump(code: u16, k: u32, if_true: u8, if_false: u8) -> sock_filter {
    sock_filter { code, jt: if_true, jf: if_false, k }
}
