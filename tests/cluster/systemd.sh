# shellcheck shell=bash disable=SC2154  # guest.sh sets the variables.

say "the unit starts, and asks for the GPU's device files as root"
for tool in nvidia-smi nvidia-modprobe; do
  install /dev/stdin "/usr/bin/$tool" <<<$'#!/bin/sh\necho "$(id -u) ${0##*/} $*" >>/run/asked'
done
systemctl enable -q --now normd
normctl "${verified[@]}" --retries 0
[[ $(</run/asked) == $'0 nvidia-smi -L\n0 nvidia-modprobe -u -c 0' ]]
unit() { systemctl show --value -p "$1" normd; }
[[ $(ps -o uid= -p "$(unit MainPID)") -gt 0 ]]
[[ $(</sys/fs/cgroup/system.slice/normd.service/memory.max) != max ]]

say "it comes back after a crash, and survives a reload and a restart"
kill -KILL "$(unit MainPID)"
is_back() { [[ $(unit NRestarts) == 1 && $(unit SubState) == running ]]; }
eventually 90 is_back
normctl "${verified[@]}" --retries 0
systemctl reload normd
normctl "${verified[@]}" --retries 0
is_back
systemctl restart normd
normctl "${verified[@]}" --retries 0
systemctl stop normd
[[ $(unit Result) == success ]]
