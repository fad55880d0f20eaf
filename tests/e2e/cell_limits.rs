//! What a cell may run and use: `[cell] exec`, and its limits.

use std::fs;

use cellgate_lab::{Finished, Lab, Owner};

const OWNERS: [Owner; 2] = [Owner::Nobody, Owner::Root];

/// The loader of this very program.
fn loader() -> String {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    maps.split_whitespace().find(|word| word.contains("/ld-")).unwrap().to_owned()
}

fn bash(lab: &Lab, settings: &str, script: &str) -> Finished {
    lab.run(&format!("[cell]\n{settings}"), &["bash", "-c", script])
}

async fn only_declared_programs_start(mut lab: Lab) {
    let declared = "exec = ['bash', 'cp', 'ln', 'ls']";
    let ways = [
        "touch made".to_owned(),
        "cp /usr/bin/touch copy; ./copy made".to_owned(),
        "cp /usr/bin/touch /tmp/ls; /tmp/ls made".to_owned(),
        "ln -sf /usr/bin/touch link; ./link made".to_owned(),
        "exec 3< /usr/bin/touch; /proc/self/fd/3 made".to_owned(),
        format!("{} /usr/bin/touch made", loader()),
        format!("ln -sf {} loader; ./loader /usr/bin/touch made", loader()),
    ];
    for (owner, way) in OWNERS.into_iter().flat_map(|owner| ways.iter().map(move |way| (owner, way))) {
        lab.owner = owner;
        assert_eq!(bash(&lab, declared, way).code, Some(126), "{way}");
        assert!(!lab.path("work/made").exists(), "{way}");
        assert!(lab.log().iter().any(|record| record["change"] == "refused"), "{way}");

        bash(&lab, "", way).ok();
        fs::remove_file(lab.path("work/made")).unwrap();
        fs::remove_file(lab.path("home/cell.jsonl")).unwrap();
    }
    // Cellgate cannot follow these names, so here the kernel refuses, or the loader is killed as it starts.
    for (program, status) in [("/usr/bin/touch".to_owned(), "126\n"), (loader(), "137\n")] {
        let way = format!("exec 3< {program}; /proc/$$/fd/3 /usr/bin/touch made; echo $?");
        assert_eq!(bash(&lab, declared, &way).ok(), status);
        assert!(!lab.path("work/made").exists(), "{way}");
    }
    assert_eq!(bash(&lab, declared, "ls -d /; true").ok(), "/\n");

    let undeclared = lab.run("[cell]\nexec = ['absent']", &["true"]);
    assert_eq!(undeclared.code, Some(126));
    assert!(undeclared.stderr.contains("lists `absent`") && undeclared.stderr.contains("is it listed in"));
}

async fn a_declared_program_cannot_be_overwritten_or_given_a_library(mut lab: Lab) {
    fs::copy("/bin/ls", lab.write("work/tools/list", "")).unwrap();
    fs::hard_link(lab.path("work/tools/list"), lab.path("work/alias")).unwrap();
    lab.write("work/tools/greet", "#!/usr/bin/env sh\necho hello\n");
    let declared = "exec = ['bash', 'cp', 'mv', './tools/*']";
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let library = maps.split_whitespace().find(|word| word.contains("/libc.so")).unwrap();

    for owner in OWNERS {
        lab.owner = owner;
        assert_eq!(bash(&lab, declared, "tools/list -d /; tools/greet").ok(), "/\nhello\n");
        for change in ["cp /usr/bin/touch tools/list", "cp /usr/bin/touch alias", "mv tools old"] {
            assert_ne!(bash(&lab, declared, change).code, Some(0), "{change}");
        }
        for place in ["./x.so", "/tmp/x.so", "$HOME/x.so"] {
            let preload = format!("cp {library} {place}; LD_PRELOAD={place} tools/list -d /");
            assert!(bash(&lab, declared, &preload).stderr.contains("cannot be preloaded"), "{place}");
            assert_eq!(bash(&lab, "", &preload).stderr, "");
        }
    }
}

async fn memory_is_limited(lab: Lab) {
    let hold = |size| format!("ulimit -d unlimited; dd if=/dev/zero of=/dev/null bs={size} count=1");
    let small = bash(&lab, "memory = '64 MiB'", &hold("16M"));
    assert!(
        small.code == Some(0) && small.stderr.contains("each process, and not the cell's total"),
        "{small:?}"
    );
    assert!(bash(&lab, "memory = '64 MiB'", &hold("128M")).stderr.contains("memory exhausted"));
    bash(&lab, "", &hold("128M")).ok();
}

async fn processes_are_limited(mut lab: Lab) {
    let start = |count| format!("for n in $(seq {count}); do sleep 600 & done; echo all");
    for owner in [Owner::Nobody]
        .into_iter()
        .chain(lab.has_real_root_for("the limit on root's cell").then_some(Owner::Root))
    {
        lab.owner = owner;
        let run = |count| lab.run("[cell]\nprocesses = 10", &["dash", "-c", &start(count)]);
        assert_eq!(run(9).ok(), "all\n");
        assert!(run(12).stderr.contains("Cannot fork"));
    }
}

async fn by_default_processes_are_limited_and_nothing_is_said(mut lab: Lab) {
    let limits = "ulimit -Hu; ulimit -d";
    for owner in OWNERS {
        lab.owner = owner;
        let under = |own: u32, policy: &str| {
            lab.policy(policy);
            let script =
                format!("ulimit -Su {own} && cellgate run --policy policy.toml -- bash -c '{limits}'");
            let run = Finished::of(lab.command("bash").args(["-c", &script]));
            assert_eq!(run.stderr, "");
            run.ok()
        };
        assert_eq!(under(4000, ""), "3000\nunlimited\n");
        assert!(bash(&lab, "", "ulimit -Hu").ok().trim().parse::<u32>().unwrap() <= 16_384);
        if owner == Owner::Nobody {
            assert_eq!(under(4000, "[cell]\nprocesses = 3500"), "3504\nunlimited\n");
        }
    }
}

async fn processors_are_limited(lab: Lab) {
    assert_eq!(bash(&lab, "cpus = 1", "taskset -p ffff $$ >/dev/null 2>&1; nproc").ok(), "1\n");
    assert_eq!(bash(&lab, "", "nproc").ok(), Finished::of(&mut lab.command("nproc")).ok());
}

async fn scratch_space_is_limited(lab: Lab) {
    for place in ["/tmp", "/var/tmp", "/dev/shm", "/run", "~"] {
        let fill = |size| bash(&lab, "scratch = '4 MiB'", &format!("head -c {size} /dev/zero > {place}/x"));
        fill("3M").ok();
        assert!(fill("5M").stderr.contains("No space left"), "{place}");
    }
    assert!(bash(&lab, "scratch = '1 MiB'", "touch /tmp/{1..2000}").stderr.contains("No space left"));
}

async fn a_cell_ends_with_its_lifetime(lab: Lab) {
    let endless = bash(&lab, "lifetime = '1s'", "trap '' TERM; kill -STOP 1; sleep 600");
    assert_eq!(endless.code, Some(137));
    assert!(endless.stderr.contains("`[cell] lifetime` of 1s"), "{endless:?}");
    assert_eq!(lab.log().last().unwrap()["exit"], 137);

    let brief = bash(&lab, "lifetime = '1h'", "kill -KILL $$");
    assert_eq!((brief.code, brief.stderr.as_str()), (Some(137), ""));
}

async fn doctor_says_which_limits_hold(lab: Lab) {
    let report = Finished::of(&mut lab.cellgate(&["doctor"])).ok();
    assert!(report.contains("note    limit memory: an rlimit holds each process"), "{report}");
    for subject in ["processes", "processors", "scratch space and lifetime", "which programs start"] {
        assert!(report.contains(&format!("ok      limit {subject}\n")), "{report}");
    }
}

cellgate_lab::tests![
    only_declared_programs_start,
    a_declared_program_cannot_be_overwritten_or_given_a_library,
    memory_is_limited,
    processes_are_limited,
    by_default_processes_are_limited_and_nothing_is_said,
    processors_are_limited,
    scratch_space_is_limited,
    a_cell_ends_with_its_lifetime,
    doctor_says_which_limits_hold,
];
