//! The chart in `deploy/helm` and the examples, against Kubernetes' schemas and in a cluster of one node.

use cellgate_lab::{Finished, KEY, Lab, Net, allow};
use serde_json::{Value, json};

use super::{Daemon, Host, assert_refused, copy_deploy, prepare, relay_to_lab, sh, write_runc_for_one_id};
use crate::fleet::{FLEET_KEY, PASSWORD, Postgres};

const FETCH: &str = r#"curl -sS -H "Authorization: Bearer $OPENAI_API_KEY""#;
const CHART: &str = "cellgate deploy/helm/cellgate -n cellgate";
/// The lab's API server is not on its service's port, and its cluster has one user id.
const VALUES: &str = "
database: {secret: database}
nodes: {requiredNamespaces: [agents], env: [{name: KUBERNETES_SERVICE_PORT, value: '6443'}]}
pairing:
  enabled: true
  replicas: 2
  securityContext: {runAsNonRoot: false, runAsUser: null, runAsGroup: null, fsGroup: null}
";

struct Cluster<'a> {
    lab: &'a Lab,
    host: Host,
    _programs: Daemon,
}

impl<'a> Cluster<'a> {
    fn start(lab: &'a Lab) -> Self {
        prepare(lab);
        copy_deploy(lab);
        write_runc_for_one_id(lab);
        lab.write("bin/cluster", include_str!("cluster.sh"));
        let host = Host::new(lab);
        let programs =
            host.start(lab, "unshare --pid --kill-child --mount-proc cluster", "test -e cluster-is-up");
        Self { lab, host, _programs: programs }
    }

    fn kubectl(&self, line: &str) -> Finished {
        self.host.sh(self.lab, &format!("kubectl {line}"))
    }

    fn until(&self, line: &str) -> String {
        self.host.until(self.lab, &format!("kubectl {line}"))
    }

    /// Makes a pod that waits, from one of the examples.
    fn create(&self, example: &str, namespace: &str, name: &str, edit: impl FnOnce(&mut Value)) -> Finished {
        let read = format!(
            "create --dry-run=client -o json -f deploy/kubernetes/example/pods.yaml | jq 'select(.metadata.name == \"{example}\")'"
        );
        let mut pod: Value = serde_json::from_str(&self.kubectl(&read).ok()).unwrap();
        (pod["metadata"]["namespace"], pod["metadata"]["name"]) = (json!(namespace), json!(name));
        pod["spec"]["containers"][0]["command"] = json!(["sleep", "170"]);
        pod["spec"]["terminationGracePeriodSeconds"] = json!(1);
        pod["spec"]["restartPolicy"] = json!("Always");
        edit(&mut pod);
        self.lab.write("work/pod.json", pod.to_string());
        self.kubectl("create -f pod.json")
    }

    fn exec(&self, pod: &str, script: &str) -> Finished {
        self.kubectl(&format!("-n agents exec {pod} -- sh -c '{script}'"))
    }

    fn order(&self, line: &str) -> String {
        self.kubectl(&format!("-n cellgate exec daemonset/cellgate -- {line}")).ok()
    }

    fn await_gateway(&self) {
        self.until(
            "-n cellgate exec daemonset/cellgate -- cellgate status --json | jq .serving | grep -x true",
        );
    }

    fn await_start(&self, pod: &str) {
        self.until(&format!("-n agents exec {pod} -- true"));
    }

    #[track_caller]
    fn assert_unstarted(&self, namespace: &str, pod: &str, why: &str) {
        self.until(&format!("-n {namespace} events --for pod/{pod} | grep 'cellgate: .*{why}'"));
        let phase = self.kubectl(&format!("-n {namespace} get pod {pod} -o jsonpath={{.status.phase}}")).ok();
        assert_eq!(phase, "Pending");
        self.kubectl(&format!("-n {namespace} delete pod {pod} --wait=false")).ok();
    }
}

/// As the operator would: the chart, its database, the namespace `agents`, its policies and their secret.
fn install(cluster: &Cluster<'_>) {
    let secret =
        "[secret.key]\nfrom = 'file:/etc/cellgate/secrets/key'\ninject = 'bearer'\nenv = 'OPENAI_API_KEY'";
    let head = format!(
        "version = 1\n{secret}\n[upstream]\nca_files = ['lab-ca.pem']\n\
         [log]\notlp = 'http://collector.monitoring.svc.cluster.local:4318'\n"
    );
    for (name, programs) in [("model", "*"), ("curl", "curl")] {
        let rules = [
            "hosts = ['api.test']\nsecret = 'key'",
            "hosts = ['search.tools.svc.cluster.local']\ninspect = true",
        ];
        let rules = rules.map(|rule| allow(&format!("programs = ['{programs}']\n{rule}"))).concat();
        cluster.lab.write(&format!("work/policies/agents.{name}.toml"), head.clone() + &rules);
    }
    give_it_a_database_and_disks(cluster);
    // At first for no node.
    cluster
        .host
        .sh(cluster.lab, &format!("helm install {CHART} -f values.yaml --set nodes.nodeSelector.pool=none"))
        .ok();
    a_pod_waits_for_a_node_that_has_the_plugin(cluster);
    for line in [
        "-n cellgate create secret generic secrets --from-literal key=$LAB_KEY",
        "-n cellgate create configmap policies --from-file policies --from-file ../etc/lab-ca.pem",
        "create namespace other",
    ] {
        cluster.kubectl(line).ok();
    }
    cluster.host.sh(cluster.lab, &format!("helm upgrade {CHART} -f values.yaml")).ok();
    cluster.await_gateway();
}

fn give_it_a_database_and_disks(cluster: &Cluster<'_>) {
    let listener = Net::of(cluster.host.pid).within(|| std::net::TcpListener::bind("0.0.0.0:5432").unwrap());
    listener.set_nonblocking(true).unwrap();
    tokio::spawn(relay_to_lab(tokio::net::TcpListener::from_std(listener).unwrap()));
    let password = PASSWORD.replace('@', "%40");
    // The pods have no DNS, and the name is only for the certificate.
    let url = format!(
        "postgres://cellgate:{password}@db.test/fleet?hostaddr=10.77.0.1&sslrootcert=/etc/cellgate/database/lab-ca.pem"
    );
    let disk = |name: &str| {
        let path = json!({"path": format!("/var/lib/{name}"), "type": "DirectoryOrCreate"});
        let spec =
            json!({"capacity": {"storage": "20Gi"}, "accessModes": ["ReadWriteOnce"], "hostPath": path});
        json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec})
            .to_string()
    };
    cluster.lab.write("work/disks.json", disk("disk-0") + &disk("disk-1"));
    cluster.lab.write("work/values.yaml", VALUES);
    let keys = format!(
        "--from-literal 'url={url}' --from-literal fleet-key={FLEET_KEY} --from-file ../etc/lab-ca.pem"
    );
    for line in [
        "create namespace cellgate",
        &format!("-n cellgate create secret generic database {keys}"),
        "create -f disks.json",
    ] {
        cluster.kubectl(line).ok();
    }
}

fn the_pairing_gateways_are_one_fleet_with_the_node(cluster: &Cluster<'_>) {
    cluster.until("-n cellgate wait --for condition=Ready pod --all");
    let order = |pod: u8, line: &str| {
        cluster.kubectl(&format!("-n cellgate exec cellgate-pairing-{pod} -- cellgate {line}")).ok()
    };
    let [first, second] =
        [0, 1].map(|pod| serde_json::from_str::<Value>(&order(pod, "status --json")).unwrap());
    assert_eq!(
        first["cells"].as_array().unwrap().iter().filter(|it| it["state"] == "running").count(),
        2,
        "{first}"
    );
    assert_ne!(first["pairing_url"], second["pairing_url"]);

    let code =
        cluster.host.sh(cluster.lab, &format!("cellgate pair {} --name runner", first["pairing_url"])).ok();
    let code = code.lines().next().unwrap().rsplit(' ').next().unwrap();
    order(1, &format!("approve {code} --preset pypi"));
    assert!(
        cluster
            .host
            .sh(cluster.lab, &format!("cellgate pair {}", second["pairing_url"]))
            .ok()
            .contains("already approved")
    );
}

/// As on a new node: the pod `plugin` is there before the DaemonSet's.
fn a_pod_waits_for_a_node_that_has_the_plugin(cluster: &Cluster<'_>) {
    cluster.kubectl("apply -f deploy/kubernetes/example/namespace.yaml").ok();
    cluster.until("-n agents get serviceaccount default");
    cluster.until("wait --for condition=Ready node/node");
    let anywhere = "s/cellgate.plugin: installed/any: node/";
    let create = format!(
        "sed '{anywhere}' deploy/kubernetes/example/pods.yaml | kubectl create --dry-run=server -f - 2>&1"
    );
    cluster.host.until(cluster.lab, &format!("{create} | grep 'Give it the nodeSelector'"));

    cluster.create("with-the-plugin", "agents", "plugin", |_| ()).ok();
    cluster.until("-n agents events --for pod/plugin | grep 'match Pod.s node affinity/selector'");
}

fn the_gateway_can_only_label_its_own_node(cluster: &Cluster<'_>) {
    // With the token that the gateway's pod really has.
    let by_gateway = |node: &str, change: &str| {
        let account = "/var/run/secrets/kubernetes.io/serviceaccount";
        cluster.lab.write("work/change.json", change);
        cluster.order(&format!(
            "sh -c 'curl -sS --cacert {account}/ca.crt -X PATCH -H \"Authorization: Bearer $(cat {account}/token)\" \
             -H Content-Type:application/merge-patch+json -d \"$0\" https://10.96.0.1:6443/api/v1/nodes/{node}' \"$(cat change.json)\""
        ))
    };
    let labels = json!({"kubernetes.io/arch": "none"});
    cluster.lab.write(
        "work/node.json",
        json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "another", "labels": labels}})
            .to_string(),
    );
    cluster.kubectl("create -f node.json").ok();
    let label = |key: &str| json!({"metadata": {"labels": {key: "other"}}}).to_string();
    let cordon = json!({"spec": {"unschedulable": true}}).to_string();
    for (node, change) in [("another", label("cellgate.plugin")), ("node", label("pool")), ("node", cordon)] {
        let answer = by_gateway(node, &change);
        assert!(answer.contains("may set only"), "{node} {change}: {answer}");
    }
    cluster.kubectl("delete node another").ok();
}

/// One test, because a cluster takes most of a minute to start.
async fn pods_are_cells_in_a_real_cluster_and_outlast_the_daemon_sets_restart(lab: Lab) {
    let (api, collector, cluster) = (lab.https(443).await, lab.http(4318).await, Cluster::start(&lab));
    let _postgres = Postgres::new(&lab);
    install(&cluster);
    let by_curl = |pod: &mut Value| pod["metadata"]["annotations"]["cellgate.policy"] = json!("curl");
    the_gateway_can_only_label_its_own_node(&cluster);
    cluster.create("with-the-runtime", "agents", "runtime", by_curl).ok();
    only_pods_that_can_be_confined_start(&cluster);

    let by_plugin = |url: &str| cluster.exec("plugin", &format!(". /run/cellgate/env; {FETCH} {url}"));
    let by_runtime = || cluster.exec("runtime", &format!("{FETCH} https://api.test/"));
    ["plugin", "runtime"].iter().for_each(|pod| cluster.await_start(pod));
    assert_eq!([by_plugin("https://api.test/").ok(), by_runtime().ok()], ["ok"; 2]);
    assert_eq!(cluster.exec("runtime", "curl -sS https://search.tools.svc.cluster.local/").ok(), "ok");
    assert!(by_plugin("https://other.test/").ok().contains("host_not_allowed"));
    assert!(by_plugin("https://10.77.0.1:6443/").ok().contains("host_not_allowed"));
    assert!(cluster.exec("runtime", "stranger -sS https://api.test/").ok().contains("program_not_allowed"));

    the_pairing_gateways_are_one_fleet_with_the_node(&cluster);

    // A node with cgroups ends these with the DaemonSet's container. Only this test's processes are in its /proc.
    let watchers = "grep -ls '^cellgate-identity' /proc/[0-9]*/cmdline | cut -d/ -f3";
    cluster.host.sh(&lab, &format!("kill -KILL $({watchers})")).ok();
    cluster.kubectl("-n cellgate delete pod -l app.kubernetes.io/name=cellgate").ok();
    cluster.await_gateway();
    assert_eq!(by_plugin("https://api.test/").ok(), "ok");
    assert_ne!(by_runtime().code, Some(0), "its programs can no longer be told apart");
    let script = "ctr -n k8s.io task kill --signal KILL $(kubectl -n agents get pod runtime -o json \
                  | jq -r '.status.containerStatuses[0].containerID | ltrimstr(\"containerd://\")')";
    cluster.host.sh(&lab, script).ok();
    cluster.await_start("runtime");
    assert_eq!(by_runtime().ok(), "ok");

    cluster.kubectl("-n agents delete pod --all").ok();
    cluster.until(
        "-n cellgate exec daemonset/cellgate -- cellgate status --json | jq '.cells == []' | grep -x true",
    );
    let keys: Vec<String> = api.seen().iter().map(|seen| seen.header("authorization")).collect();
    assert_eq!(keys.iter().filter(|key| **key == format!("Bearer {KEY}")).count(), 4, "{keys:?}");
    let denied = cluster.order("cellgate log show --denied");
    assert!(denied.contains("other.test") && denied.contains("/bin/stranger"), "{denied}");
    assert!(collector.lines().contains(&"POST /v1/logs".to_owned()));
}

fn only_pods_that_can_be_confined_start(cluster: &Cluster<'_>) {
    assert_refused(&cluster.create("with-the-plugin", "other", "any", |_| ()), "Label its namespace");
    cluster.kubectl("label namespace other pod-security.kubernetes.io/enforce=baseline").ok();
    let on_the_host = |pod: &mut Value| pod["spec"]["hostNetwork"] = json!(true);
    assert_refused(&cluster.create("with-the-plugin", "agents", "host", on_the_host), "hostNetwork");

    let lying = |pod: &mut Value| {
        pod["metadata"]["annotations"]["io.kubernetes.cri.sandbox-namespace"] = json!("agents")
    };
    cluster.until("-n other get serviceaccount default");
    cluster.create("with-the-plugin", "other", "borrower", |_| ()).ok();
    cluster.create("with-the-runtime", "other", "liar", lying).ok();
    cluster
        .create("with-the-plugin", "agents", "unnamed", |pod| pod["metadata"]["annotations"] = json!({}))
        .ok();
    cluster.assert_unstarted("other", "borrower", "other.model.toml");
    cluster.assert_unstarted("other", "liar", "other.model.toml");
    cluster.assert_unstarted("agents", "unnamed", "must name a policy");
}

async fn the_chart_and_the_examples_fit_kubernetes_schemas(lab: Lab) {
    copy_deploy(&lab);
    let validate = |files: &str| sh(&lab, &format!("kubernetes-validate --strict -k 1.34 {files}"));
    let render = |values: &str| {
        sh(&lab, &format!("helm template {CHART} --kube-version 1.34.0 --set {values} > chart.yaml"))
    };
    assert_refused(&render("node.enabled=false"), "node");
    assert_refused(&render("pairing.enabled=true"), "Set database.secret");
    render("pairing.enabled=true,database.secret=database,pairing.api.tlsSecret=api,policies.name=text").ok();
    sh(&lab, "helm lint --strict --kube-version 1.34.0 deploy/helm/cellgate").ok();
    let said = validate("chart.yaml deploy/kubernetes/example/*.yaml").ok();
    assert_eq!(said.matches(" passed ").count(), 19, "{said}");

    sh(&lab, "sed s/hostPID/hostPid/ chart.yaml > misspelt.yaml").ok();
    assert_refused(&validate("misspelt.yaml"), "hostPid");
    sh(&lab, "sed -n 's/^    //p' deploy/kubernetes/example/policies.yaml > policy.toml; cellgate policy check policy.toml").ok();
}

cellgate_lab::tests![
    pods_are_cells_in_a_real_cluster_and_outlast_the_daemon_sets_restart,
    the_chart_and_the_examples_fit_kubernetes_schemas,
];
