#!/bin/bash
# Process 1 of the guest. Starts the NFS server, makes the nodes, runs its arguments, and powers off.
# A node is a set of network, mount and host-name namespaces, so each has an NFS client cache of its own.
set -eu
if [ $$ != 1 ]; then
    echo "This runs only inside the guest: use make test-nfs." >&2
    exit 1
fi
trap 'echo o > /proc/sysrq-trigger; sleep 10' EXIT

export PATH="$PATH:$TOOLS/bin:$TOOLS/sbin:$TOOLS/usr/sbin"
export LD_LIBRARY_PATH="$TOOLS/usr/lib/x86_64-linux-gnu:$TOOLS/lib/x86_64-linux-gnu"
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /run
mkdir -p /dev/shm /run/{export,nfs,local,nodes,rpcbind,state/{upper,work}}
mount -t tmpfs tmpfs /dev/shm
modprobe --dirname "$TOOLS/usr" --all nfsd nfsv3 nfsv4 bridge veth sch_netem overlay
mount -t overlay -o lowerdir=/var/lib,upperdir=/run/state/upper,workdir=/run/state/work overlay /var/lib

hostname server
ip link set lo up
ip link add switch type bridge
ip address add 10.0.0.1/24 dev switch
ip link set switch up

mount -t ext4 -o nobarrier /dev/ubda /run/export
mount -t nfsd nfsd /proc/fs/nfsd
mkdir -p /var/lib/nfs/v4recovery
touch /var/lib/nfs/{etab,rmtab}
{ cat /etc/passwd; echo _rpc:x:65533:65534::/run/rpcbind:/bin/false; } > /run/passwd  # rpcbind runs as this user.
mount --bind /run/passwd /etc/passwd
rpcbind
until rpcinfo -p 127.0.0.1 > /dev/null 2>&1; do sleep 0.1; done
exportfs -i -o rw,sync,no_subtree_check,no_root_squash,fsid=0 10.0.0.0/24:/run/export
rpc.mountd
rpc.nfsd --grace-time 10 --lease-time 90 8

for node in 0 1 2 3; do
    unshare --net --mount --uts sleep infinity &
    holder=$!
    until [ "$(cat /proc/$holder/comm)" = sleep ]; do sleep 0.1; done
    ln -s /proc/$holder/ns /run/nodes/$node
    ip link add port$node type veth peer name eth0 netns $holder
    ip link set port$node master switch up
    tc qdisc add dev port$node root netem delay 1ms
    nsenter --target $holder --net --mount --uts sh -ec "
        hostname node$node
        ip link set lo up
        ip address add 10.0.0.1$node/24 dev eth0
        ip link set eth0 up
        mount -t tmpfs tmpfs /run/local
        mount -t tmpfs tmpfs /dev/shm"
done

# A page fault is dear here, so memory that a process has touched is kept.
export PYTHONMALLOC=malloc MALLOC_ARENA_MAX=1 MALLOC_TRIM_THRESHOLD_=1000000000 MALLOC_MMAP_THRESHOLD_=33554432
cd /run
HOME=/run/local TMPDIR=/run/local PYTHONDONTWRITEBYTECODE=1 "$@"
