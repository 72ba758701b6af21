exec 2>&1
declare -A terminals
trap 'exec 2>/dev/null; kill -9 $(jobs -p); wait' EXIT

# Runs a command "in another terminal" of this name, whose output goes to NAME.out.
terminal() {
    local name=$1
    shift
    : >"$name.out"
    "$@" >"$name.out" 2>&1 <&0 &
    terminals[$name]=$!
}

# Repeats a command until it succeeds, for about a minute.
eventually() {
    local deadline=$((SECONDS + 60))
    until "$@" >attempt.out 2>&1; do
        ((SECONDS < deadline)) || break
        sleep 0.05
    done
    cat attempt.out
    ((SECONDS < deadline))
}

# Waits until a terminal has printed some text, and shows all that it has.
shows() { eventually grep -qF -- "$2" "$1.out"; cat "$1.out"; }
ready() { for name; do eventually grep -q 'ready to serve client requests' "$name.out" || cat "$name.out"; done; }
close() { for name; do kill "${terminals[$name]}"; wait "${terminals[$name]}" 2>/dev/null; done; true; }

# Makes PORT and PEER_PORT the defaults of a bare etcd and etcdctl.
default_ports() {
    export ETCD_LISTEN_CLIENT_URLS=http://localhost:$1 ETCD_ADVERTISE_CLIENT_URLS=http://localhost:$1
    export ETCD_LISTEN_PEER_URLS=http://localhost:$2 ETCDCTL_ENDPOINTS=127.0.0.1:$1
}

# `trio PROGRAM NAME FLAGS...` starts s1, s2 or s3 of one cluster.
declare -A client_ports=([s1]=2379 [s2]=22379 [s3]=32379) peer_ports=([s1]=2380 [s2]=22380 [s3]=32380)
TRIO=s1=http://127.0.0.1:2380,s2=http://127.0.0.1:22380,s3=http://127.0.0.1:32380
trio() {
    local client=http://127.0.0.1:${client_ports[$2]} peer=http://127.0.0.1:${peer_ports[$2]}
    terminal "$2" "$1" --name "$2" --data-dir "$2" --listen-client-urls "$client" --advertise-client-urls "$client" \
        --listen-peer-urls "$peer" --initial-advertise-peer-urls "$peer" --initial-cluster "$TRIO" "${@:3}"
}
id_of() { etcdctl member list | grep ", $1," | cut -d, -f1; }
at() { ETCDCTL_ENDPOINTS=127.0.0.1:$1 "${@:2}"; }
