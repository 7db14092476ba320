# shellcheck shell=bash disable=SC2154  # guest.sh sets the variables.

say "the manual's docker run, on the CPU"
read -ra command < <(sed -n '/^docker run /{s/--gpus 1/-d/; s/cuda:0/cpu/; p}' deployment.md)
container=$("${command[@]}")
eventually 90 normctl health
normctl "${verified[@]}" --transport handle
docker stop "$container" >/dev/null
[[ $(docker wait "$container") == 0 ]]

say "Compose, with Prometheus and without Grafana"
image_of "$(grep -o 'prom/prometheus:.*' deploy/compose.yaml)" /usr/bin/prometheus \
  '["/usr/bin/prometheus", "--config.file=/etc/prometheus/prometheus.yml"]'
compose=(docker-compose --ansi never -f deploy/compose.yaml)
"${compose[@]}" up --wait --no-build normd prometheus
normctl "${verified[@]}"
[[ $(docker inspect -f '{{.HostConfig.Memory}}' normd-normd-1) -gt 0 ]]
is_scraped() {
  curl -fsS 127.0.0.1:9090/api/v1/query --data-urlencode 'query=sum(normd_requests_total{code="OK"}) > 0' |
    jq -e '.data.result | length == 1'
}
eventually 120 is_scraped
curl -fsS 127.0.0.1:9090/api/v1/rules | jq -e '.data.groups | length > 0' >/dev/null
"${compose[@]}" down
