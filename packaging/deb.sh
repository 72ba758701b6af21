# retcd, which installs beside etcd, and retcd-etcd-names, which takes its place.

# deb ROOT NAME FIELDS...
deb() {
    mkdir -p "$1/DEBIAN"
    printf '%s\n' "Package: $2" "Version: $version" "Architecture: $(dpkg --print-architecture)" "Section: database" \
        "Priority: optional" "Maintainer: The retcd project" "${@:3}" >"$1/DEBIAN/control"
    dpkg-deb --root-owner-group -Zgzip --build "$1" "$dist/${2}_${version}_$(dpkg --print-architecture).deb" >/dev/null
}

make_debs() {
    local root=$work/deb names=$work/deb-names glibc
    mkdir -p "$root" "$names/usr/bin"
    cp -a "$1" "$root/usr"
    install -Dm644 packaging/retcd.service -t "$root/lib/systemd/system"
    install -Dm755 packaging/postinst -t "$root/DEBIAN"
    glibc=$(grep -aoh 'GLIBC_2\.[0-9]\+' "$1"/bin/* | sort -V | tail -1)
    deb "$root" retcd "Depends: libc6 (>= ${glibc#GLIBC_}), libgcc-s1, passwd" \
        "Description: etcd, rebuilt in Rust on etcd's own files" " The server, its command-line client, and the offline tools."

    link_as_etcd "$names/usr/bin"
    deb "$names" retcd-etcd-names "Depends: retcd (= $version)" "Provides: etcd-server, etcd-client" \
        "Conflicts: etcd-server, etcd-client" "Description: retcd under the names etcd, etcdctl and etcdutl" \
        " Links for scripts and unit files that were written for etcd."
}
