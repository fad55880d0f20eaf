//! The three kinds of cell, under one policy.

use std::fs;
use std::process::Command;
use std::time::Duration;

use cellgate_lab::{Cell, Finished, Lab, Net, descendants, writable_memory};
use serde_json::Value;

/// A cell, and the processes that must hold no secret.
pub(super) struct Place {
    pub(super) cell: Cell,
    /// Its first process is the proxy.
    is_rootless: bool,
}

/// Runs `scene` in a rootless cell, in an attached namespace, and on a paired machine.
pub(super) async fn in_each(lab: &Lab, policy: &str, scene: impl AsyncFn(&Place)) {
    let visit = async |name, cell| {
        println!("in {name}");
        let place = Place { cell, is_rootless: name == "a rootless cell" };
        scene(&place).await;
        place.cell.finish();
        fs::remove_file(lab.path("work/agent.socket")).unwrap_or_default();
    };
    visit("a rootless cell", lab.start(policy)).await;

    fs::rename(lab.path("work/policy.toml"), lab.path("home/policy.toml")).unwrap();
    let on_gateway = |words: &str| {
        let mut command = lab.cellgate(&words.split(' ').collect::<Vec<_>>());
        command.env("CELLGATE_HOME", lab.path("home/gateway"));
        command
    };
    let order = |words: &str| Finished::of(&mut on_gateway(words)).ok();
    let ask = |words: &str| serde_json::from_str::<Value>(&order(words)).unwrap();
    let _gateway = lab.serve(&mut on_gateway("serve --pairing 127.0.0.1:7443"), 7443).await;
    let url = loop {
        if let Some(url) = ask("status --json")["pairing_url"].as_str() {
            break url.to_owned();
        }
    };

    let guest = lab.guest("guest", "nameserver 127.0.0.53\n");
    Net::of(guest.pid()).raise_loopback();
    order(&format!("attach guest --policy ../home/policy.toml --netns /proc/{}/ns/net", guest.pid()));
    lab.write("home/guest.pem", order("ca guest"));
    visit("an attached namespace", guest).await;

    let on_machine = |words: &[&str]| -> Command {
        let mut command = lab.cellgate(words);
        command.env_remove("LAB_KEY");
        command
    };
    Finished::of(&mut on_machine(&["pair", &url, "--name", "runner"])).ok();
    order(&format!(
        "approve {} --policy ../home/policy.toml",
        ask("pending --json")[0]["id"].as_str().unwrap()
    ));
    visit("a paired machine", Cell::start(on_machine(&["run", "--gateway", &url, "--"]))).await;
}

impl Place {
    /// `$CA` is the file with the cell's authority.
    pub(super) fn sh(&self, script: &str) -> String {
        self.cell.sh(&format!("export CA=$NODE_EXTRA_CA_CERTS; {script}"))
    }

    /// Gives what `command` prints before `holding`. While it then stays connected, the cell's memory is searched:
    /// it must have that text, which came from the server, and not `secret`.
    pub(super) async fn search_memory_during(&self, lab: &Lab, command: &str, secret: &str) -> String {
        let output = lab.path("work/held");
        fs::remove_file(&output).unwrap_or_default();
        self.sh(&format!("({command} || echo holding nothing) >held 2>&1 &"));
        let printed = loop {
            if let Some((printed, _)) = fs::read_to_string(&output).unwrap_or_default().split_once("holding")
            {
                break printed.to_owned();
            }
            tokio::time::sleep(Duration::from_millis(25)).await;
        };
        let own = (!self.is_rootless).then(|| self.cell.pid());
        let processes = descendants(self.cell.pid()).into_iter().chain(own);
        let memories: Vec<_> = processes.chain(self.orphans()).map(writable_memory).collect();
        let holds =
            |text: &str| memories.iter().any(|it| memchr::memmem::find(it, text.as_bytes()).is_some());
        assert!(holds("from-the-server") && !holds(secret), "{printed}");
        fs::remove_file(&output).unwrap();
        printed
    }

    /// In an attached namespace, a background job's parent is the lab.
    fn orphans(&self) -> Vec<u32> {
        let network = |pid: u32| fs::read_link(format!("/proc/{pid}/ns/net")).ok();
        let own = network(self.cell.pid()).filter(|own| Some(own) != network(std::process::id()).as_ref());
        descendants(std::process::id())
            .into_iter()
            .filter(|&pid| own.is_some() && network(pid) == own)
            .collect()
    }
}
