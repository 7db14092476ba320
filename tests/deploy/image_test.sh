#!/usr/bin/env bash
# Builds deploy/Dockerfile with buildah and its default arguments, and calls the server inside it.
# It needs root and micromamba, and no image registry: the two images that the Dockerfile names are
# made here, from debootstrap and from this machine's micromamba.
set -euo pipefail
cd "$(dirname "$0")/../.."
dist=${NORMD_BUILD_DIR:-build}/dist
work=$(mktemp -d -p "${TMPDIR:-/var/tmp}")
buildah=(buildah --root "$work/storage" --runroot "$work/run" --storage-driver vfs)
export BUILDAH_ISOLATION=chroot
trap 'rm -rf --one-file-system "$work"' EXIT

debootstrap --variant=minbase bookworm "$work/root" >"$work/debootstrap.log"
# As the distributions' slim images do.
rm -rf "$work"/root/{var/cache/apt/*,var/lib/apt/lists/*,usr/share/{doc,man,locale}/*}
# The build must trust the same package mirrors as this machine.
[[ ! -d /usr/local/share/ca-certificates ]] || cp -r /usr/local/share/ca-certificates "$work/root/usr/local/share"

# make_image ARGUMENT SOURCE DESTINATION makes the image that is that argument's default.
make_image() {
  local image
  image=$("${buildah[@]}" from scratch)
  "${buildah[@]}" add -q "$image" "$2" "$3"
  "${buildah[@]}" config --env PATH=/usr/sbin:/usr/bin:/sbin:/bin "$image"
  "${buildah[@]}" commit -q --rm "$image" "localhost/$(sed -n "s/^ARG $1=//p" deploy/Dockerfile)"
}
make_image BASE_IMAGE "$work/root" /
make_image MICROMAMBA_IMAGE "$(realpath "$(command -v micromamba)")" /bin/micromamba

"${buildah[@]}" build --pull-never -f deploy/Dockerfile -t localhost/normd \
  ${NORMD_CUDA_ARCHS:+--build-arg NORMD_CUDA_ARCHS="$NORMD_CUDA_ARCHS"} "$@" .

container=$("${buildah[@]}" from localhost/normd)
root=$("${buildah[@]}" mount "$container")
megabytes=$(du -sx --apparent-size --block-size=1000000 "$root" | cut -f1)
echo "The image holds $megabytes MB."
((megabytes < 250))
[[ -z $(find "$root" -xdev -name 'libcu[db]*') ]]
[[ $("${buildah[@]}" run "$container" id -u) == 65532 ]]

entry=$("${buildah[@]}" inspect --format '{{range .OCIv1.Config.Entrypoint}}{{.}} {{end}}' "$container")
"${buildah[@]}" run "$container" bash -ec "
  NORMD_LISTEN=unix:/tmp/normd.sock $entry --metrics-listen 127.0.0.1:0 &
  trap 'kill \$!' EXIT
  normctl bench --server unix:/tmp/normd.sock --retries 20 --sample 2x8x64 --kind instance --verify --seconds 0.2"
# The folder runs by itself, so the image's own programs can be tried on a GPU host.
mkdir -p "$dist"
tar -C "$root/opt" -czf "$dist/../normd-programs.tar.gz" normd
tests/client/programs_test.sh "$root/opt/normd/bin"
rm -f "$dist/normd-image.tar"
"${buildah[@]}" push -q localhost/normd "docker-archive:$dist/normd-image.tar:normd:latest"
echo 'image_test passed'
