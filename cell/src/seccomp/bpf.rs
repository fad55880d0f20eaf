//! Compiles rules to a seccomp program. The first rule that matches decides; the rest is allowed.

use std::io;

use libc::sock_filter;

use super::{Rule, Test};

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

impl Rule {
    /// Built backwards, so that each failed test knows how far away the next rule is.
    fn compile(&self) -> Result<Vec<sock_filter>, std::num::TryFromIntError> {
        let action = self.refusal.map(|(_, errno)| libc::SECCOMP_RET_ERRNO | errno.cast_unsigned());
        let mut code = vec![statement(RETURN, action.unwrap_or(libc::SECCOMP_RET_USER_NOTIF))];
        let call = (NUMBER_AT, Test::Is(self.number.try_into()?));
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

pub(crate) fn compile(rules: &[Rule]) -> io::Result<Vec<sock_filter>> {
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
