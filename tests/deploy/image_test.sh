#!/usr/bin/env bash
# Builds deploy/Dockerfile with buildah on a debootstrap base, and calls the server inside it.
# It needs root and no registry. If this machine has CUDA, the build stage borrows it.
set -euo pipefail
cd "$(dirname "$0")/../.."
work=$(mktemp -d -p "${TMPDIR:-/var/tmp}")
buildah=(buildah --root "$work/storage" --runroot "$work/run" --storage-driver vfs)
export BUILDAH_ISOLATION=chroot
trap 'rm -rf --one-file-system "$work"' EXIT

debootstrap --variant=minbase bookworm "$work/root" >"$work/debootstrap.log"
# As the distributions' slim images do.
rm -rf "$work"/root/{var/cache/apt/*,var/lib/apt/lists/*,usr/share/{doc,man,locale}/*}
base=$("${buildah[@]}" from scratch)
"${buildah[@]}" add -q "$base" "$work/root" /
"${buildah[@]}" config --env PATH=/usr/sbin:/usr/bin:/sbin:/bin "$base"
"${buildah[@]}" commit -q --rm "$base" localhost/base

cuda=()
[[ ! -x /usr/local/cuda/bin/nvcc ]] || cuda=(--volume "$(realpath /usr/local/cuda):/usr/local/cuda:ro")
"${buildah[@]}" build -f deploy/Dockerfile -t localhost/normd "${cuda[@]}" \
  --build-arg BUILD_IMAGE=localhost/base --build-arg BASE_IMAGE=localhost/base \
  --build-arg NORMD_CUDA_ARCHS="${NORMD_CUDA_ARCHS:-release}" .

container=$("${buildah[@]}" from localhost/normd)
root=$("${buildah[@]}" mount "$container")
megabytes=$(du -sx --apparent-size --block-size=1000000 "$root" | cut -f1)
echo "The image holds $megabytes MB."
((megabytes < 250))
[[ -z $(find "$root" -xdev -name 'libcu[db]*') ]]
[[ $("${buildah[@]}" run "$container" id -u) == 65532 ]]

entry=$("${buildah[@]}" inspect --format '{{range .OCIv1.Config.Entrypoint}}{{.}} {{end}}' "$container")
"${buildah[@]}" run "$container" bash -ec "
  $entry --listen unix:/tmp/normd.sock --metrics-listen 127.0.0.1:0 &
  trap 'kill \$!' EXIT
  normctl bench --server unix:/tmp/normd.sock --retries 20 --sample 2x8x64 --kind instance --verify --seconds 0.2"
echo 'image_test passed'
