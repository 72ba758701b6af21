# The programs with their manual pages, completions and docs, laid out as under /usr.

# help_of PROGRAM COMMAND...: the help of a command, then of each below it.
help_of() {
    local help command
    help=$("$programs/$1" "${@:2}" --help 2>/dev/null)
    printf '.SH "%s"\n.nf\n%s\n.fi\n' "$*" "$(sed 's/\\/\\e/g; s/-/\\-/g; s/^/\\\&/' <<<"$help")"
    for command in $(sed -n '/^Commands:/,/^$/s/^  \([a-z-]\+\).*/\1/p' <<<"$help" | grep -vx help); do
        help_of "$@" "$command"
    done
}

# The licence of each crate that is compiled in, with the texts that it carries: most ask to go with a binary.
third_party_licenses() {
    local linked name version license manifest
    linked=$(cargo tree --locked -p retcd-server -p retcd-tools --edges normal,no-proc-macro --prefix none)
    cargo metadata --locked --format-version 1 --filter-platform "$(rustc --print host-tuple)" |
        jq -r '.packages[] | select(.source) | [.name, .version, .license, .manifest_path] | @tsv' |
        while IFS=$'\t' read -r name version license manifest; do
            grep -qxF "$name v$version" <<<"$linked" || continue
            printf '\n==== %s %s: %s\n\n' "$name" "$version" "$license"
            find "$(dirname "$manifest")" -type f -iregex '.*/\(licen[cs]e\|copying\|notice\)[^/]*' ! -name '*.rs' -print0 |
                sort -z | xargs -0r cat
        done
}

make_prefix() {
    local share=$1/share name
    mkdir -p "$1/bin" "$share"/{man/man1,doc/retcd,bash-completion/completions,zsh/vendor-completions,fish/vendor_completions.d}
    local -A summaries=([retcd]="an etcd server" [retcdctl]="talks to an etcd cluster" [retcdutl]="inspects and repairs etcd's files")
    for name in "${!summaries[@]}"; do
        install -s "$programs/$name" "$1/bin"
        {
            printf '.TH %s 1 "" "retcd %s"\n.SH NAME\n%s \\- %s\n' "${name^^}" "$version" "$name" "${summaries[$name]}"
            help_of "$name"
            printf '.SH SEE ALSO\n/usr/share/doc/retcd/README.md\n'
        } | gzip -9n >"$share/man/man1/$name.1.gz"
    done
    for name in retcdctl retcdutl; do
        "$programs/$name" completion bash >"$share/bash-completion/completions/$name"
        "$programs/$name" completion zsh >"$share/zsh/vendor-completions/_$name"
        "$programs/$name" completion fish >"$share/fish/vendor_completions.d/$name.fish"
    done
    echo "complete -o default -W '$("$programs/retcd" --help | grep -oP '^  \K--[a-z0-9-]+' | xargs)' retcd" \
        >"$share/bash-completion/completions/retcd"
    cp -r README.md docs scripts "$share/doc/retcd"
    cp LICENSE "$share/doc/retcd/copyright"
    third_party_licenses | gzip -9n >"$share/doc/retcd/third-party-licenses.gz"
}
