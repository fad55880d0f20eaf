//! The one thing to change on this host when a step fails.

use std::{env, fs, io, path::Path};

use crate::Step;

const APPARMOR_PROFILE: &str = include_str!("../apparmor/cellgate");
/// The binary that the shipped profile names.
const PACKAGED_BINARY: &str = "/usr/local/bin/cellgate";

const CONTAINER: &str = "A container's default confinement forbids this. Start the container with\n  \
    --security-opt seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined";

/// For a host where programs cannot be told apart.
pub(crate) const LISTENER_TAKEN: &str = "programs will be unknown, so only rules with programs = [\"*\"] \
    apply: something around cellgate already holds the one seccomp listener that a process can have. \
    Before Linux 7.1, or with `nested_sandbox`, the cell then has no named Unix sockets either. \
    On WSL2, set networkingMode=nat in .wslconfig and run `wsl --shutdown`";

pub(crate) const CANNOT_INSPECT: &str = "The kernel does not let cellgate look at the cell's programs. \
    Set kernel.yama.ptrace_scope to 2 or less in /etc/sysctl.d, and reboot.";

pub(crate) fn for_failure(step: Step, cause: &io::Error) -> Option<String> {
    Host::observe().remedy(step, cause.kind())
}

/// The settings that commonly stand in a cell's way.
#[derive(Default)]
struct Host {
    apparmor_restricts: bool,
    unprivileged_namespaces_off: bool,
    in_container: bool,
    kernel_is_too_old: bool,
    lacks_seccomp_filters: bool,
    binary: String,
}

impl Host {
    fn observe() -> Self {
        let setting_is = |name: &str, value: &str| {
            fs::read_to_string(Path::new("/proc/sys/kernel").join(name))
                .is_ok_and(|text| text.trim() == value)
        };
        let unprivileged = !rustix::process::geteuid().is_root();
        Self {
            apparmor_restricts: unprivileged && setting_is("apparmor_restrict_unprivileged_userns", "1"),
            unprivileged_namespaces_off: unprivileged && setting_is("unprivileged_userns_clone", "0"),
            in_container: ["/.dockerenv", "/run/.containerenv"].iter().any(|file| Path::new(file).exists()),
            kernel_is_too_old: is_too_old(&rustix::system::uname().release().to_string_lossy()),
            lacks_seccomp_filters: !Path::new("/proc/sys/kernel/seccomp").exists(),
            binary: env::current_exe().map_or(PACKAGED_BINARY.into(), |path| path.display().to_string()),
        }
    }

    fn remedy(&self, step: Step, cause: io::ErrorKind) -> Option<String> {
        let denied = cause == io::ErrorKind::PermissionDenied;
        // AppArmor lets the namespace be made, then withholds the capabilities in it.
        let first_use_of_namespace = matches!(step, Step::Namespaces | Step::StartInit | Step::Addresses);
        if denied && first_use_of_namespace && self.apparmor_restricts {
            return Some(self.apparmor_remedy());
        }
        let remedy = match step {
            _ if self.kernel_is_too_old => "Use Linux 5.14 or later.",
            Step::Namespaces if cause == io::ErrorKind::StorageFull => {
                "The limit on namespaces is reached, or is zero. Raise it:\n  \
                 sudo sysctl -w user.max_user_namespaces=16384 user.max_net_namespaces=16384"
            }
            Step::Namespaces if denied && self.unprivileged_namespaces_off => {
                "User namespaces are switched off for ordinary users. Switch them on:\n  \
                 sudo sysctl -w kernel.unprivileged_userns_clone=1"
            }
            Step::Namespaces | Step::Proc | Step::Addresses if denied && self.in_container => CONTAINER,
            Step::Namespaces if denied => {
                "A chroot or sandbox around cellgate forbids user namespaces. Start cellgate outside it; \
                 for a cell inside a cell, set `[cell] nested_sandbox = true` in the outer policy."
            }
            Step::Namespaces => "Use a kernel built with CONFIG_USER_NS, CONFIG_NET_NS and CONFIG_PID_NS.",
            Step::Proc | Step::Addresses if denied || cause == io::ErrorKind::ReadOnlyFilesystem => {
                "Part of this /proc is read-only or covered by other mounts. \
                 In a systemd unit, turn off ProtectKernelTunables, ProtectKernelLogs and ProcSubset."
            }
            Step::Capture => {
                "The kernel could not load its nftables modules. Load them:\n  \
                 sudo modprobe -a nf_tables nft_tproxy nft_log nft_reject_inet nfnetlink_log"
            }
            Step::Addresses if cause == io::ErrorKind::ReadOnlyFilesystem && self.in_container => CONTAINER,
            Step::Identity if denied => CANNOT_INSPECT,
            Step::Filter if denied => {
                "A sandbox around cellgate forbids seccomp filters. Start cellgate outside it."
            }
            Step::Filter if self.lacks_seccomp_filters => "Use a kernel built with CONFIG_SECCOMP_FILTER.",
            _ if cause == io::ErrorKind::Unsupported && self.in_container => CONTAINER,
            _ if cause == io::ErrorKind::Unsupported => {
                "This kernel was built without that call, or a seccomp filter around cellgate hides it."
            }
            _ => return None,
        };
        Some(remedy.to_owned())
    }

    fn apparmor_remedy(&self) -> String {
        let profile = APPARMOR_PROFILE.replace(PACKAGED_BINARY, &self.binary);
        format!(
            "AppArmor withholds user namespaces from programs that have no profile. Install one:\n\n\
             sudo sh -c 'cat > /etc/apparmor.d/cellgate && apparmor_parser -r /etc/apparmor.d/cellgate' <<'END'\n\
             {profile}END"
        )
    }
}

fn is_too_old(release: &str) -> bool {
    let mut numbers = release.split(['.', '-']).map(|number| number.parse::<u32>().ok());
    numbers.next().flatten().zip(numbers.next().flatten()).is_some_and(|version| version < (5, 14))
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind::{NotFound, PermissionDenied};

    use super::*;

    #[test]
    fn apparmor_gets_a_profile_for_this_binary() {
        let host = Host { apparmor_restricts: true, binary: "/srv/bin/cellgate".into(), ..Host::default() };
        let remedy = host.remedy(Step::Addresses, PermissionDenied).unwrap();
        assert!(remedy.contains("profile cellgate \"/srv/bin/cellgate\" flags=(unconfined)"), "{remedy}");
        assert!(remedy.contains("  userns,\n") && remedy.ends_with("}\nEND"), "{remedy}");
    }

    #[test]
    fn a_kernel_is_blamed_only_for_what_it_lacks() {
        let releases = ["5.10.0-33-amd64", "4.18.0-553.el8", "5.14.0-427.el9", "5.15.0-91-generic", "6.1.0"];
        assert_eq!(releases.map(is_too_old), [true, true, false, false, false]);
        assert_eq!(Host::default().remedy(Step::Filter, io::ErrorKind::InvalidInput), None);
    }

    #[test]
    fn each_obstacle_has_its_own_remedy() {
        let container = Host { in_container: true, ..Host::default() };
        let switched_off = Host { unprivileged_namespaces_off: true, ..Host::default() };
        for (host, step, cause, expected) in [
            (&container, Step::Namespaces, PermissionDenied, "seccomp=unconfined"),
            (&container, Step::Proc, PermissionDenied, "systempaths=unconfined"),
            (&container, Step::Capture, NotFound, "modprobe"),
            (&switched_off, Step::Namespaces, PermissionDenied, "unprivileged_userns_clone=1"),
        ] {
            assert!(host.remedy(step, cause).unwrap().contains(expected), "{step}");
        }
        assert_eq!(container.remedy(Step::Mounts, NotFound), None);
    }
}
