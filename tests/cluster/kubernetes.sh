# shellcheck shell=bash disable=SC2154  # guest.sh and node.sh set the variables.

say "a control plane and a kubelet"
# shellcheck source=/dev/null
source node.sh
trap 'kubectl get pods -o wide; kubectl get events | tail -n 30; tail -n 20 /tmp/load.*' EXIT
kubectl label namespace default pod-security.kubernetes.io/enforce=restricted

say "the chart, with three replicas, TLS and tokens"
plain=normd.default.svc:50051 headless=dns:///normd-headless.default.svc:50051
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=normd -keyout tls.key -out tls.crt \
  -addext subjectAltName=DNS:normd.default.svc,DNS:normd-headless.default.svc 2>/dev/null
kubectl create secret tls tls --cert tls.crt --key tls.key
set_token() {
  kubectl create secret generic tokens --from-literal "tokens=team $1" --dry-run=client -o yaml | kubectl apply -f -
}
secret=$(openssl rand -hex 16)
set_token "$secret"
# Connections end often, so that each check also covers a caller that reconnects.
helm install normd normd-*.tgz --wait --timeout 10m -f deploy/helm/normd/values-cpu.yaml \
  --set replicas=3,tls.secretName=tls,tokens.secretName=tokens,maxConnectionAgeSeconds=10 \
  --set flags.host-memory=256MiB,resources.requests.cpu=100m,resources.requests.memory=256Mi >/dev/null

for caller in a b; do sed "s/NAME/$caller/; s/VERSION/$version/" caller.yaml | kubectl apply -f -; done
kubectl wait --for condition=Ready --timeout 5m pod/a pod/b
# from POD ADDRESS ARGUMENT... runs normctl.
from() { kubectl exec "$1" -- env NORMD_TOKEN="$secret" normctl "${@:3}" --server "$2" --tls-ca /tls/tls.crt; }
# Prints a metric of each replica.
metric() {
  local ip
  for ip in $(kubectl get pods -l app.kubernetes.io/name=normd -o 'jsonpath={..podIP}'); do
    curl -fsS "$ip:9464/metrics" | awk -v name="$1" '$1 == name { value = $2 } END { print value + 0 }'
  done
}
eventually 60 from a $plain health
secret=not-the-token-at-all says UNAUTHENTICATED from a $plain info

say "the headless Service reaches every replica"
from a $headless bench "${small[@]}" --verify --rate 10 --seconds 5
[[ $(metric normd_request_duration_seconds_count | grep -cvx 0) == 3 ]]

for address in $plain $headless; do
  say "handles and chunked calls through $address"
  from a "$address" bench "${small[@]}" --verify --rate 5 --seconds 25 --transport handle
  from a "$address" bench --sample 4x64x16384 --kind instance --verify --seconds 1 --transport chunked
done
[[ $(metric normd_handles | sort -u) == 0 ]]

say "ranks in two pods meet through the headless Service"
for group in one two three; do
  rank=(forward --sample 2x3 --kind batch --affinity "$group" --sync-group "$group" --sync-size 2 --sync-rank)
  from a $headless "${rank[@]}" 0 >/dev/null &
  from b $headless "${rank[@]}" 1 >/dev/null
  wait $!
done

say "a changed Secret takes effect with no restart"
old=$secret secret=$(openssl rand -hex 16)
set_token "$secret"
eventually 180 from a $headless bench "${small[@]}" --rate 10 --seconds 2
secret=$old says UNAUTHENTICATED from a $plain info
[[ $(kubectl get pods -o 'jsonpath={..restartCount}') == '0 0 0 0 0' ]]

# under_load FLAG COMMAND... keeps verified calls going through both Services while the command runs.
under_load() {
  local address load loads=()
  rm -f /tmp/done /tmp/load.*
  for address in $plain $headless; do
    while [[ ! -e /tmp/done ]]; do
      from b "$address" bench "${small[@]}" --verify --rate 5 --seconds 60 "$1"
    done >"/tmp/load.${#loads[@]}" 2>&1 &
    loads+=($!)
  done
  sleep 10
  "${@:2}"
  touch /tmp/done
  for load in "${loads[@]}"; do wait "$load"; done
  grep -hE '^(verified|failed|errors)' /tmp/load.*
}
pods() { kubectl get pods -l app.kubernetes.io/name=normd -o name; }
only_three() { [[ $(pods | wc -l) == 3 ]]; }

say "no call fails in a rolling upgrade"
before=$(pods)
upgrade() {
  helm upgrade normd normd-*.tgz --reuse-values --set flags.max-handles=1000 >/dev/null
  kubectl rollout status deployment/normd --timeout 10m
  eventually 120 only_three
}
under_load --seed=0 upgrade
[[ $(sort -u <<<"$before"$'\n'"$(pods)" | wc -l) == 6 ]]

say "no answer is wrong when a pod is killed"
kill_one() {
  local victim container
  victim=$(pods | sed -n 1p)
  container=$(kubectl get "$victim" -o 'jsonpath={.status.containerStatuses[0].containerID}')
  ctr -n k8s.io tasks kill -s KILL "${container#*//}"
  kubectl delete "$victim" --force 2>/dev/null
  kubectl rollout status deployment/normd --timeout 10m
}
under_load --allow-errors kill_one
helm uninstall normd

say "the sidecar, with shared memory"
sed 's/cuda:0/cpu/; s|limits: {memory: 8Gi, nvidia.com/gpu: 1}|requests: {memory: 1Gi}|' deploy/helm/sidecar.yaml |
  kubectl apply -f -
kubectl wait --for 'jsonpath={.status.phase}=Succeeded' --timeout 5m pod/normd-sidecar
says ' 0 wrong' kubectl logs normd-sidecar -c application
trap - EXIT
