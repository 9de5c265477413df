# shellcheck shell=bash
# Simulates hosts as network namespaces on one switch. Source it from the project's root.

# isolate SCRIPT ARGUMENT...: runs the script anew, apart from the machine's network and with its own
# processes and mounts. So it needs no root, and all that it makes ends with it.
isolate() {
  local flags=(--net --mount --uts --pid --fork --kill-child --mount-proc)
  ((EUID == 0)) || flags+=(--user --map-root-user)
  [[ -n ${DDP_IS_ISOLATED:-} ]] || DDP_IS_ISOLATED=1 PATH=$PATH:/usr/sbin exec unshare "${flags[@]}" "$@"
  mount -t tmpfs none /run
  ip link set lo up
  echo '127.0.0.1 localhost' >/run/hosts
  mount --bind /run/hosts /etc/hosts
}

# add_network DEVICE IPV4_PREFIX IPV6_PREFIX HOST...: the n-th host gets the addresses that end in n.
add_network() {
  local device=$1 number=0 host
  ip link add "switch-$device" up type bridge
  for host in "${@:4}"; do
    ((++number))
    [[ -e /run/netns/$host ]] || { ip netns add "$host" && ip -n "$host" link set lo up; }
    ip link add "$host-$device" up master "switch-$device" type veth peer name "$device" netns "$host"
    ip -n "$host" address add "$2.$number/24" dev "$device"
    ip -n "$host" address add "$3::$number/64" dev "$device" nodad
    ip -n "$host" link set "$device" up
  done
}

# on_host HOST COMMAND...: becomes the command, so call it in the background.
on_host() { exec ip netns exec "$1" unshare --uts bash -c 'hostname "$0" && exec "$@"' "$@"; }
