#!/usr/bin/env bash
# A Kubernetes cluster of one node, with no privilege beyond its own user, mount, network and pid namespaces.
# It runs in the lab's working folder, which has `rootfs` and `deploy`. Each program's output is in NAME.log.
set -euo pipefail
address=10.77.0.1
mount --make-rshared /

start() {
    "$@" >"$1.log" 2>&1 &
}

# import NAME ENTRYPOINT: `rootfs` as it now stands. The entry point is JSON.
import() {
    tar -C rootfs --owner 0 --group 0 -cf layer.tar .
    jq -n --arg layer "sha256:$(sha256sum <layer.tar | cut -d' ' -f1)" --argjson entry "$2" '{
        architecture: "amd64", os: "linux", rootfs: {type: "layers", diff_ids: [$layer]},
        config: {Entrypoint: $entry, Env: ["PATH=/bin", "CELLGATE_HOME=/var/lib/cellgate"]}}' >image.json
    echo "[{\"Config\": \"image.json\", \"RepoTags\": [\"$1\"], \"Layers\": [\"layer.tar\"]}]" >manifest.json
    tar -c manifest.json image.json layer.tar | ctr -n k8s.io images import --snapshotter native -
}

mkdir /run/opt
mount --rbind --make-rprivate /opt /run/opt
for folder in /opt /var/log /etc/cni; do mount -t tmpfs tmpfs "$folder"; done
ln -s /run/opt/* /opt
mkdir -p /opt/cni/bin /etc/cni/net.d
ln -s /usr/lib/cni/* /opt/cni/bin
hostname node
ip link add node type bridge
ip address add $address/24 dev node
# In place of kube-proxy, the API server listens at its service's own address.
ip address add 10.96.0.1/32 dev node
ip link set node up
echo '{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "isDefaultGateway": true,
    "ipam": {"type": "host-local", "subnet": "10.244.0.0/24"}}]}' >/etc/cni/net.d/10-pods.conflist

cat - <(sed 's/SystemdCgroup = true/SystemdCgroup = false/' deploy/containerd.toml) >containerd.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "docker.io/library/pause:1"
disable_apparmor = true
disable_cgroup = true
restrict_oom_score_adj = true
cni.bin_dir = "/opt/cni/bin"
containerd.snapshotter = "native"
containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
END
start containerd --config containerd.toml
start etcd --data-dir /run/etcd --unsafe-no-fsync

openssl ecparam -name prime256v1 -genkey -noout -out accounts.key
echo 'lab,admin,admin,system:masters' >tokens.csv
start kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address $address --cert-dir /run/apiserver \
    --token-auth-file tokens.csv --authorization-mode RBAC --allow-privileged \
    --service-cluster-ip-range 10.96.0.0/16 --kubelet-preferred-address-types InternalIP \
    --service-account-issuer https://cluster.test \
    --service-account-key-file accounts.key --service-account-signing-key-file accounts.key
kubectl config set-cluster lab --server https://$address:6443 --insecure-skip-tls-verify
kubectl config set-credentials admin --token lab
kubectl config set-context lab --cluster lab --user admin
kubectl config use-context lab

until ctr version; do sleep 0.2; done
mkdir -p rootfs/usr/bin rootfs/run rootfs/var
ln -s /bin/env rootfs/usr/bin/env
ln -s /run rootfs/var/run
import pause:1 '["sleep", "1d"]'
import buildpack-deps:bookworm-curl null
# What deploy/Containerfile makes, with BusyBox for the base image that only a registry has.
for program in bash jq cellgate; do
    cp --remove-destination "$(command -v $program)" rootfs/bin
    ldd rootfs/bin/$program | grep -o '/[^ ]*' | xargs cp -L --parents -t rootfs
done
install deploy/prepare-node rootfs/bin
import cellgate:0.1.0 '["cellgate"]'

cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
clusterDNS: [10.96.0.10]
clusterDomain: cluster.local
nodeStatusUpdateFrequency: 2s
# It may change nothing of the machine, and must not mind how full that is.
featureGates: {KubeletInUserNamespace: true}
cgroupsPerQOS: false
enforceNodeAllocatable: []
evictionHard: {memory.available: 1Mi}
failSwapOn: false
localStorageCapacityIsolation: false
makeIPTablesUtilChains: false
volumePluginDir: /run/volume-plugins
END
until kubectl get --raw /readyz; do sleep 0.5; done
client=(--kubeconfig "$HOME/.kube/config")
start kubelet "${client[@]}" --config "$PWD/kubelet.yaml" --node-ip $address
start kube-scheduler "${client[@]}" --leader-elect=false --secure-port 0
start kube-controller-manager "${client[@]}" --leader-elect=false --secure-port 0 \
    --root-ca-file /run/apiserver/apiserver.crt \
    --controllers daemonset,nodelifecycle,persistentvolume-binder,root-ca-cert-publisher,serviceaccount,statefulset
touch cluster-is-up
wait -n
