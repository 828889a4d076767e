#!/busybox sh
# The guest's first process: assembles its root, runs /job in it, and powers off.
set -e
/busybox mkdir -p /bin /machine /scratch /root
/busybox --install -s /bin
for module in /modules/*; do insmod "$module"; done

mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=262144 machine /machine
mount -t tmpfs scratch /scratch
mkdir /scratch/upper /scratch/work
mount -t overlay -o lowerdir=/machine,upperdir=/scratch/upper,workdir=/scratch/work root /root

mkdir -p /root/usr/lib/modules
mount -o bind "/machine$(cat /modules-path)" /root/usr/lib/modules
for pair in proc:proc sysfs:sys devtmpfs:dev tmpfs:run securityfs:sys/kernel/security \
    tracefs:sys/kernel/tracing debugfs:sys/kernel/debug bpf:sys/fs/bpf cgroup2:sys/fs/cgroup; do
    mount -t "${pair%:*}" none "/root/${pair#*:}"
done
ln -s /proc/self/fd /root/dev/fd
cp /job /busybox /root/run/
stty -F /root/dev/ttyS0 -onlcr

# The second serial port carries the exit status. Closing a port waits until it has drained.
exec switch_root /root /bin/sh -c '
    export HOME=/root PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
    { sh /run/job </dev/null 2>&1; echo $? >/dev/ttyS1; } | cat
    /run/busybox stty -onlcr
    /run/busybox poweroff -f'
