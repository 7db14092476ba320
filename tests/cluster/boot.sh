#!/usr/bin/env bash
# boot.sh DIST TOOLS [PART...]
# Boots a Debian 12 guest under QEMU's software emulation, with no network device. The guest installs
# the .deb, the image and the chart from DIST, runs the parts beside this file, and powers off.
set -euo pipefail
cd "$(dirname "$0")/../.."
dist=$1 tools=$2
shift 2
work=$(mktemp -d -p "${TMPDIR:-/var/tmp}")
trap 'rm -rf --one-file-system "$work"' EXIT

packages="systemd-sysv, dbus, linux-image-cloud-amd64, docker.io, apparmor, containernetworking-plugins"
packages+=", iproute2, conntrack, procps, busybox-static, curl, jq, openssl, prometheus"
packages+=", $(dpkg-deb --field "$dist"/normd_*.deb Depends)"
base=$tools/guest
if [[ $(cat "$base/installed.txt" 2>/dev/null) != "$packages" ]]; then
  echo "Making the guest's system in $base" >&2
  rm -rf --one-file-system "$base"
  debootstrap --variant=minbase bookworm "$base" >/dev/null
  # No service may start on this machine.
  install /dev/stdin "$base/usr/sbin/policy-rc.d" <<<$'#!/bin/sh\nexit 101'
  DEBIAN_FRONTEND=noninteractive chroot "$base" apt-get satisfy -y -qq --no-install-recommends "$packages" >/dev/null
  rm "$base/usr/sbin/policy-rc.d"
  chroot "$base" apt-get clean
  echo "$packages" >"$base/installed.txt"
fi

root=$work/root
cp -a --reflink=auto "$base" "$root"
mkdir "$root/test"
cp -r tests/cluster/* deploy docs/deployment.md "$dist"/{normd_*.deb,normd-image.tar,normd-*.tgz} "$root/test"
cp "$tools"/cluster/bin/{docker-compose,etcd,helm,kubectl,kubelet,kube-{apiserver,controller-manager,proxy,scheduler}} \
  "$tools/dns/bin/coredns" "$root/usr/local/bin"
echo guest >"$root/etc/hostname"
echo '127.0.0.1 localhost guest' >"$root/etc/hosts"
: >"$root/etc/resolv.conf"
cat >"$root/etc/systemd/system/test.service" <<UNIT
[Unit]
After=multi-user.target
SuccessAction=poweroff-immediate
FailureAction=poweroff-immediate
[Service]
ExecStart=/test/guest.sh ${*:-docker systemd kubernetes}
Environment=HOME=/root
StandardOutput=file:/dev/ttyS0
UNIT
mkfs.ext4 -q -d "$root" "$work/disk" 12G

options="root=/dev/vda rw console=ttyS0 loglevel=1 systemd.show_status=no systemd.wants=test.service"
options+=" systemd.mask=prometheus.service systemd.mask=serial-getty@ttyS0.service"
timeout 1h qemu-system-x86_64 -accel tcg -cpu max -smp "$(nproc)" -m 6G -nic none -no-reboot \
  -display none -serial stdio -drive "file=$work/disk,format=raw,if=virtio,cache=unsafe" \
  -kernel "$root"/boot/vmlinuz-* -initrd "$root"/boot/initrd.img-* -append "$options" </dev/null | tee "$work/log"
grep -q '^cluster passed' "$work/log"
