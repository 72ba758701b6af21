# An OCI image layout in a tar file: the programs, and the C libraries that they load.

# blob MEDIA_TYPE: stores its input, and prints the descriptor.
blob() {
    local file digest
    file=$(mktemp -p "$work")
    cat >"$file"
    digest=$(sha256sum "$file" | cut -d' ' -f1)
    jq -nc --arg type "application/vnd.oci.image.$1" --arg digest "sha256:$digest" --argjson size "$(stat -c%s "$file")" \
        '{mediaType: $type, $digest, $size}'
    install -m644 "$file" "$work/image/blobs/sha256/$digest"
}

make_image() {
    local root=$work/root tag=$etcd_version-retcd.${RETCD_IMAGE_REVISION:-1} library layer config manifest
    mkdir -p "$root"/{usr/local,etc,tmp,proc,dev,var/lib/etcd} "$work/image/blobs/sha256"
    chmod 1777 "$root/tmp"
    cp -a "$1/bin" "$root/usr/local"
    install -D -m644 -t "$root/usr/share/doc/retcd" "$1"/share/doc/retcd/{copyright,third-party-licenses.gz}
    link_as_etcd "$root/usr/local/bin"
    for library in $(ldd "$1"/bin/* | grep -oP '\s\K/\S+(?= \()' | sort -u); do install -D "$library" "$root$library"; done
    echo 'hosts: files dns' >"$root/etc/nsswitch.conf"
    pack "$root" -f "$work/layer.tar" .

    layer=$(gzip -n <"$work/layer.tar" | blob layer.v1.tar+gzip)
    config=$(jq -nc --arg architecture "$(dpkg --print-architecture)" --arg minor "${etcd_version%.*}" \
        --arg layer "sha256:$(sha256sum "$work/layer.tar" | cut -d' ' -f1)" '{
            $architecture, os: "linux", rootfs: {type: "layers", diff_ids: [$layer]},
            config: {
                Env: ["PATH=/usr/local/bin", "RETCD_NEW_CLUSTER_VERSION=\($minor)"], Cmd: ["/usr/local/bin/etcd"],
                WorkingDir: "/var/lib/etcd", ExposedPorts: {"2379/tcp": {}, "2380/tcp": {}}
            }
        }' | blob config.v1+json)
    manifest=$(jq -nc --argjson config "$config" --argjson layer "$layer" \
        '{schemaVersion: 2, mediaType: "application/vnd.oci.image.manifest.v1+json", $config, layers: [$layer]}' | blob manifest.v1+json)
    jq -nc --argjson manifest "$manifest" --arg tag "$tag" '{schemaVersion: 2, manifests: [$manifest + {annotations:
        {"org.opencontainers.image.ref.name": $tag, "io.containerd.image.name": "localhost/retcd/etcd:\($tag)"}}]}' >"$work/image/index.json"
    echo '{"imageLayoutVersion":"1.0.0"}' >"$work/image/oci-layout"
    pack "$work/image" -f "$dist/etcd-$tag.oci.tar" blobs index.json oci-layout
}
