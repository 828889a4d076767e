# Makes a guest into node number $n, from the files in the current directory.
modprobe --all virtio_net br_netfilter veth nf_conntrack nf_nat nf_tables nft_compat nft_chain_nat \
    sch_ingress cls_bpf
hostname "node$n"
ip link set lo up
ip address add "192.0.2.1$n/24" dev eth0
ip link set eth0 up
ip route add default via 192.0.2.1
for peer in $peers; do ip route add "10.244.$peer.0/24" via "192.0.2.1$peer"; done
echo 1 >/proc/sys/net/ipv4/ip_forward
: >/etc/resolv.conf

mount --make-rshared /
mkdir -p /dev/pts /dev/shm
mount -t devpts devpts /dev/pts
for directory in /var/lib/containerd /var/lib/kubelet /var/lib/cni /var/log; do
    mkdir -p "$directory"
    mount -t tmpfs tmpfs "$directory"
done

containerd --config containerd.toml --log-level warn &
"$prefix/bin/kube-proxy" --kubeconfig kubeconfig --cluster-cidr 10.244.0.0/16 --proxy-mode iptables &
until [ -S /run/containerd/containerd.sock ]; do sleep 1; done
for archive in image.tar more.tar; do
    ctr --connect-timeout 5m --namespace k8s.io images import "$archive"
done
exec "$prefix/bin/kubelet" --config kubelet.json --kubeconfig kubeconfig --node-ip "192.0.2.1$n"
