# shellcheck shell=bash
# Starts a Kubernetes of one node in the guest. Its parts share one token, as nothing else can reach it.

node=192.168.99.1
ip link add node0 type bridge
ip address add $node/24 dev node0
ip link set node0 up
ip route add default dev node0
modprobe br_netfilter
sysctl -qw net.ipv4.ip_forward=1
iptables -P FORWARD ACCEPT

image_of localhost/pause:1 /bin/busybox '["/bin/busybox", "sleep", "86400"]'
version=$(helm show chart normd-*.tgz | sed -n 's/^appVersion: //p')
docker save localhost/pause:1 >pause.tar
systemctl stop docker.socket docker
cat >/etc/containerd/config.toml <<'TOML'
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
cni = { bin_dir = "/usr/lib/cni", conf_dir = "/etc/cni/net.d" }
containerd.runtimes.runc = { runtime_type = "io.containerd.runc.v2", options = { SystemdCgroup = true } }
TOML
mkdir -p /etc/cni/net.d
cat >/etc/cni/net.d/pods.conflist <<'JSON'
{"cniVersion": "0.4.0", "name": "pods", "plugins": [
  {"type": "bridge", "isDefaultGateway": true, "ipam": {"type": "host-local", "subnet": "10.88.0.0/24"}}]}
JSON
systemctl restart containerd
for archive in pause.tar normd-image.tar; do ctr -n k8s.io images import $archive >/dev/null; done
ctr -n k8s.io images tag docker.io/library/normd:{latest,"$version"} >/dev/null

token=$(openssl rand -hex 16)
echo "$token,admin,admin,system:masters" >users.csv
openssl genrsa -out accounts.key 2048
export KUBECONFIG=/test/kubeconfig
cat >$KUBECONFIG <<YAML
apiVersion: v1
kind: Config
current-context: guest
contexts: [{name: guest, context: {cluster: guest, user: admin, namespace: default}}]
clusters: [{name: guest, cluster: {server: "https://$node:6443", insecure-skip-tls-verify: true}}]
users: [{name: admin, user: {token: "$token"}}]
YAML
chmod 600 $KUBECONFIG
cat >kubelet.yaml <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: systemd
clusterDNS: [$node]
clusterDomain: cluster.local
syncFrequency: 15s
YAML
cat >Corefile <<DNS
cluster.local {
  bind $node
  kubernetes {
    kubeconfig $KUBECONFIG guest
  }
  loadbalance
}
DNS

start() { systemd-run -q --unit "$1" --working-directory /test -p Restart=always -E GOGC=400 "$@"; }
start etcd --data-dir /run/etcd --unsafe-no-fsync
start kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address $node --token-auth-file users.csv \
  --service-cluster-ip-range 10.96.0.0/24 --service-account-issuer https://guest \
  --service-account-key-file accounts.key --service-account-signing-key-file accounts.key \
  --kubelet-preferred-address-types InternalIP --disable-admission-plugins ServiceAccount
eventually 400 curl -fsSk -H "Authorization: Bearer $token" https://$node:6443/readyz
controllers=deployment,replicaset,endpointslice,endpoint,garbagecollector,disruption
start kube-controller-manager --kubeconfig $KUBECONFIG --leader-elect=false --controllers $controllers
start kube-scheduler --kubeconfig $KUBECONFIG --leader-elect=false
start kubelet --kubeconfig $KUBECONFIG --config kubelet.yaml --node-ip $node
start kube-proxy --kubeconfig $KUBECONFIG --cluster-cidr 10.88.0.0/24 --conntrack-max-per-core 0
start coredns
eventually 400 kubectl wait --for condition=Ready node/guest
# The controller that would do this is left out, to spare the emulator.
kubectl taint node guest node.kubernetes.io/not-ready-
