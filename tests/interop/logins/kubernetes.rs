use std::fs;

use cellgate_lab::{Lab, allow};

use super::places::in_each;
use super::{assert_says, certify, driver, outside};

const KUBECONFIG: &str = "
current-context: lab
contexts: [{name: lab, context: {cluster: lab, user: agent}}]
clusters: [{name: lab, cluster: {server: 'https://cluster.test:6443'}}]
users: [{name: agent, user: {token: cellgate-placeholder-cluster}}]
";
/// As in the manual: the key and the certificate of the owner's present context.
const FROM_KUBECONFIG: &str = r#"command:kubectl config view --raw --minify --flatten -o 'go-template={{range .users}}{{index .user "client-key-data" | base64decode}}{{index .user "client-certificate-data" | base64decode}}{{end}}'"#;

async fn kubectl_and_the_python_client_with_a_kubeconfig_that_holds_no_key(lab: Lab) {
    certify(&lab, &["cluster.test", "localhost"]);
    lab.write("work/config", KUBECONFIG);
    let ca = lab.path("etc/lab-ca.pem");
    outside(
        &lab,
        &format!(
            "cd; openssl ecparam -name prime256v1 -genkey -noout -out accounts.key
             openssl req -x509 -key accounts.key -subj /CN=clients -out clients.pem
             openssl req -newkey rsa:2048 -nodes -keyout agent.key -subj /O=system:masters/CN=agent |
                 openssl x509 -req -CA clients.pem -CAkey accounts.key -out agent.crt
             cat agent.key agent.crt >agent.pem
             kubectl config set-cluster lab --server https://localhost:6443 --certificate-authority {ca:?}
             kubectl config set-credentials agent --client-key agent.key --client-certificate agent.crt
             kubectl config set-context lab --cluster lab --user agent; kubectl config use-context lab"
        ),
    );
    let _etcd =
        lab.serve(lab.command("sh").args(["-c", "cd; exec etcd --unsafe-no-fsync 2>etcd.log"]), 2379).await;
    let start = "cd; exec kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address 10.77.0.1 \
        --tls-cert-file server.crt --tls-private-key-file server.key --client-ca-file clients.pem \
        --authorization-mode RBAC --service-cluster-ip-range 10.96.0.0/16 --service-account-issuer https://cluster.test \
        --service-account-key-file accounts.key --service-account-signing-key-file accounts.key 2>log";
    let _server = lab.serve(lab.command("sh").args(["-c", start]), 6443).await;
    outside(
        &lab,
        "until kubectl create configmap note --from-literal text=from-the-server; do sleep 0.3; done",
    );
    let key = fs::read_to_string(lab.path("home/agent.key")).unwrap();

    let rule = |rest: &str| {
        allow(&format!("programs = ['*']\nhosts = ['cluster.test', 'impostor.test']\nports = [6443]\n{rest}"))
    };
    let secret = |from: &str| format!("[secret.cluster]\nfrom = {from:?}\ninject = 'client-certificate'\n");
    let policy = rule("secret = 'cluster'\npaths = ['/api', '/api/**', '/apis', '/apis/**']")
        + &rule("paths = ['/metrics']")
        + &secret("file:~/agent.pem");
    in_each(&lab, &policy, async |place| {
        let kubectl = |words: &str| {
            place.sh(&format!(
                "kubectl --kubeconfig config --cache-dir cache --certificate-authority $CA {words}"
            ))
        };
        assert_eq!(kubectl("auth whoami -o jsonpath={.status.userInfo.username}"), "agent");
        assert_says(&kubectl("get configmap note --watch --request-timeout 1s"), "note");
        // The certificate's connections serve no other rule.
        assert_says(&place.sh("curl -s --cacert $CA https://cluster.test:6443/metrics"), "system:anonymous");
        assert_says(&kubectl("--token stolen get --raw /api"), "foreign_credential");
        assert_says(&place.sh("curl -s --cacert $CA https://impostor.test:6443/api"), "upstream_untrusted");

        let printed =
            place.search_memory_during(&lab, &driver(&lab, "kubernetes"), key.lines().nth(10).unwrap()).await;
        assert_eq!(printed, "agent\nfrom-the-server\n");
    })
    .await;

    // A kept connection does not go on as a certificate that has been replaced.
    let cell = lab.start(&(policy + "ttl = '1s'\n"));
    let who = || cell.sh("kubectl --kubeconfig config auth whoami -o jsonpath={.status.userInfo.username}");
    assert_eq!(who(), "agent");
    outside(
        &lab,
        "cd; openssl req -new -key agent.key -subj /CN=second | openssl x509 -req -CA clients.pem -CAkey accounts.key |
             cat agent.key - >agent.pem; sleep 1.1",
    );
    assert_eq!(who(), "second");
    cell.finish();

    let local = "[[allow]]\nprograms = ['kubectl']\nhosts = ['host.cellgate.internal']\nports = [6443]\nsecret = 'cluster'\n\
        [cell]\nforward = [6443]\n";
    let script =
        "kubectl --kubeconfig config -s https://127.0.0.1:6443 get configmap note -o jsonpath={.data.text}";
    assert_eq!(
        lab.run(&(local.to_owned() + &secret(FROM_KUBECONFIG)), &["sh", "-c", script]).ok(),
        "from-the-server"
    );
}

cellgate_lab::tests![kubectl_and_the_python_client_with_a_kubeconfig_that_holds_no_key];
