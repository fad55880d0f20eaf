//! The CNI plugin, in the chain that `prepare-node` makes of the reference plugins `bridge` and `tuning`.

use cellgate_lab::{Finished, KEY, Lab, allow};
use serde_json::{Value, json};

use super::{Host, STATE, assert_nothing_is_left, assert_refused, copy_deploy, decisions, status};

/// Calls plugins as a container runtime does. Each pod's network namespace is named after it.
struct Node<'a> {
    lab: &'a Lab,
    host: Host,
    network: Value,
}

/// Its name, its Kubernetes namespace, and the policy that it names.
type Pod<'a> = (&'a str, &'a str, Option<&'a str>);

const AGENT: Pod<'_> = ("agent", "agents", Some("model"));
const PLAIN: Pod<'_> = ("plain", "other", None);

impl<'a> Node<'a> {
    fn new(lab: &'a Lab) -> Self {
        copy_deploy(lab);
        let addresses = json!({"type": "host-local", "subnet": "10.244.0.0/24"});
        let plugins =
            json!([{"type": "bridge", "isDefaultGateway": true, "ipam": addresses}, {"type": "tuning"}]);
        lab.write(
            "work/networks/10-pods.conflist",
            json!({"cniVersion": "1.0.0", "name": "pods", "plugins": plugins}).to_string(),
        );
        lab.policy(&allow("programs = ['*']\nhosts = ['api.test']\nsecret = 'key'"));
        let script = format!(
            "mkdir plugins policies; ln -s /usr/lib/cni/* plugins; mv policy.toml policies/agents.model.toml
            CELLGATE_HOME={:?} POLICIES=$PWD/policies REQUIRED_NAMESPACES=agents deploy/prepare-node plugins networks
            cat networks/00-*",
            lab.path(STATE)
        );
        let host = Host::new(lab);
        let network = serde_json::from_str(&host.sh(lab, &script).ok()).unwrap();
        Self { lab, host, network }
    }

    /// Stops at the first plugin that fails. `result` is that of the pod's ADD.
    fn chain(&self, command: &str, pod: Pod<'_>, mut result: Value) -> Finished {
        let mut plugins: Vec<&Value> = self.network["plugins"].as_array().unwrap().iter().collect();
        if command == "DEL" {
            plugins.reverse();
        }
        let mut last = None;
        for plugin in plugins {
            let answer = last.insert(self.call(command, pod, plugin.clone(), &result));
            match (answer.code, command) {
                (Some(0), "ADD") => result = serde_json::from_str(&answer.stdout).unwrap(),
                (Some(0), _) => {}
                _ => break,
            }
        }
        last.unwrap()
    }

    fn call(
        &self,
        command: &str,
        (name, namespace, policy): Pod<'_>,
        mut plugin: Value,
        result: &Value,
    ) -> Finished {
        let annotations = policy.map_or(json!({}), |policy| json!({"cellgate.policy": policy}));
        for (key, value) in [
            ("name", self.network["name"].clone()),
            ("cniVersion", self.network["cniVersion"].clone()),
            ("prevResult", result.clone()),
            ("runtimeConfig", json!({"io.kubernetes.cri.pod-annotations": annotations})),
        ] {
            plugin.as_object_mut().unwrap().entry(key).or_insert(value);
        }
        self.lab.write("work/plugin.json", plugin.to_string());
        self.sh(&format!(
            "CNI_COMMAND={command} CNI_CONTAINERID={name}-id CNI_NETNS=/run/netns/{name} CNI_IFNAME=eth0 \
             CNI_ARGS='IgnoreUnknown=1;K8S_POD_NAMESPACE={namespace};K8S_POD_NAME={name};K8S_POD_UID={name}' \
             CNI_PATH=$PWD/plugins plugins/{} < plugin.json",
            plugin["type"]
        ))
    }

    /// The last plugin alone, with these settings changed.
    fn call_cellgate(&self, command: &str, pod: Pod<'_>, changes: &Value) -> Finished {
        let mut plugin = self.network["plugins"][2].clone();
        plugin.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        self.call(command, pod, plugin, &json!({}))
    }

    fn try_to_add(&self, pod: Pod<'_>) -> Finished {
        self.sh(&format!("ip netns add {0}; mkdir -p {1}", pod.0, volume(pod))).ok();
        self.chain("ADD", pod, Value::Null)
    }

    fn add(&self, pod: Pod<'_>) -> Value {
        serde_json::from_str(&self.try_to_add(pod).ok()).unwrap()
    }

    fn fetch(&self, pod: Pod<'_>) -> Finished {
        self.sh(&format!(
            ". {volume}/env; nsenter --net=/run/netns/{} unshare --mount sh -c 'mount --bind /dev/null /etc/hosts
            curl -sS --cacert {volume}/ca.pem -H \"Authorization: Bearer $API_KEY\" https://api.test/'",
            pod.0,
            volume = volume(pod)
        ))
    }

    fn reaches_the_node(&self, pod: Pod<'_>) -> bool {
        self.sh(&format!("nsenter --net=/run/netns/{} busybox arping -c 1 -w 1 -I eth0 10.244.0.1", pod.0))
            .code
            == Some(0)
    }

    fn sh(&self, script: &str) -> Finished {
        self.host.sh(self.lab, script)
    }
}

fn volume(pod: Pod<'_>) -> String {
    format!("/var/lib/kubelet/pods/{}/volumes/kubernetes.io~empty-dir/cellgate", pod.0)
}

async fn only_a_pod_that_names_a_policy_becomes_a_cell_and_del_undoes_it(lab: Lab) {
    let (api, node) = (lab.https(443).await, Node::new(&lab));
    let plain = node.add(PLAIN);
    let gateway = node.host.gateway(&lab);
    let agent = node.add(AGENT);

    assert_eq!(agent["ips"][0]["address"], "10.244.0.3/24");
    assert_eq!((node.reaches_the_node(PLAIN), node.reaches_the_node(AGENT)), (true, false));
    assert_eq!(node.fetch(AGENT).ok(), "ok");
    node.chain("CHECK", PLAIN, plain.clone()).ok();
    node.chain("CHECK", AGENT, agent.clone()).ok();

    drop(gateway);
    assert_ne!(node.fetch(AGENT).code, Some(0));
    assert_refused(&node.chain("CHECK", AGENT, agent.clone()), "is closed");
    let _gateway = node.host.gateway(&lab);
    assert_eq!(node.fetch(AGENT).ok(), "ok");
    assert_eq!(api.seen()[1].header("authorization"), format!("Bearer {KEY}"));
    assert_eq!(decisions(&lab), ["allow unknown api.test"; 2]);

    for (pod, result) in [(AGENT, &agent), (AGENT, &agent), (PLAIN, &plain)] {
        node.chain("DEL", pod, result.clone()).ok();
    }
    assert_nothing_is_left(&lab);
}

async fn a_pod_that_cannot_be_wired_gets_no_network(lab: Lab) {
    let node = Node::new(&lab);
    assert_refused(&node.try_to_add(("early", "agents", Some("model"))), "cellgate serve");
    let _gateway = node.host.gateway(&lab);
    lab.write("work/policies/agents.broken.toml", "version = 1\n[[allow]]\nhots = 1\n");

    for (pod, why) in [
        (("a", "other", Some("model")), "other.model.toml"),
        (("b", "other", Some("agents.model")), "no policy's name"),
        (("c", "other", Some("../policies/agents.model")), "no policy's name"),
        (("d", "agents", Some("")), "no policy's name"),
        (("e", "agents", Some("broken")), "hots"),
        (("f", "agents", None), "must name a policy"),
    ] {
        assert_refused(&node.try_to_add(pod), why);
        assert_nothing_is_left(&lab);
        node.chain("DEL", pod, Value::Null).ok();
    }
    for (changes, code) in [
        (json!({"cniVersion": "0.2.0"}), 1),
        (json!({"prevResult": null}), 7),
        (json!({"home": null}), 7),
        (json!({"runtimeConfig": {}}), 100),
    ] {
        assert_refused(&node.call_cellgate("ADD", AGENT, &changes), &format!("\"code\":{code},"));
    }
    node.add(AGENT);
}

async fn a_cell_is_forgotten_by_gc_and_by_del_while_there_is_no_gateway(lab: Lab) {
    let node = Node::new(&lab);
    let versions: Value =
        serde_json::from_str(&node.call_cellgate("VERSION", AGENT, &json!({})).ok()).unwrap();
    assert_eq!(versions["supportedVersions"], json!(["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"]));
    let gateway = node.host.gateway(&lab);
    let (result, _) = (node.add(AGENT), node.add(("leaked", "agents", Some("model"))));

    let valid = json!({"cniVersion": "1.1.0", "cni.dev/valid-attachments": [{"containerID": "agent-id"}]});
    node.call_cellgate("GC", AGENT, &valid).ok();
    assert_eq!(node.sh("cellgate status --json | jq -r .cells[].name").ok(), "agents.agent-agent-id\n");

    drop(gateway);
    node.chain("DEL", AGENT, result).ok();
    assert_eq!(status(&lab)["serving"], false);
    assert_nothing_is_left(&lab);
}

cellgate_lab::tests![
    only_a_pod_that_names_a_policy_becomes_a_cell_and_del_undoes_it,
    a_pod_that_cannot_be_wired_gets_no_network,
    a_cell_is_forgotten_by_gc_and_by_del_while_there_is_no_gateway,
];
