ctl put a 1
ctl put a 2 --prev-kv
ctl put --lease=1f b/1 'two words' --prev-kv=false
ctl put b/1 --ignore-value --ignore-lease --prev-kv
ctl put -- b/2 -dash
ctl put b/3 ''
printf 'line\n\0\377"é\302\240' | ctl put "$(printf 'b/\376\t')"
ctl put c 3 --lease 99
ctl put '' x
ctl put c </dev/null
ctl put c 3 --ignore-value
ctl put end 0
ctl get a
ctl get missing
ctl get a --rev 2
ctl get a --rev 9999
ctl get a c --limit 2
ctl get --prefix b/ --order descend
ctl get --prefix b/ --sort-by VALUE --consistency=s
ctl get --prefix '' --sort-by modify --order DESCEND --keys-only
ctl get --from-key b --print-value-only
ctl get --from-key '' --count-only
ctl get --from-key '' --stream --limit 3
ctl get a z --min-mod-rev 4 --max-mod-rev 7 --min-create-rev 5 --max-create-rev 6
ctl get a z --min-mod-rev 4 --max-mod-rev 3
ctl get a b --prefix
ctl get a --keys-only --count-only
ctl get a --order sideways
ctl get a --consistency eventual
ctl get a --limit many
ctl get
ETCDCTL_DIAL_TIMEOUT=1s ctl get a --dial-timeout 1s
ctl del a --prev-kv
ctl del missing
ctl del b/1 b/3 --range --prev-kv
ctl del a b c
ctl watch --prefix '' --rev 2 --prev-kv -- sh -c "$UNTIL_END"
ETCDCTL_WATCH_KEY=b ETCDCTL_WATCH_RANGE_END=f ctl watch --rev 5 -- sh -c "$UNTIL_END"
ctl watch z a
ctl watch
ctl del --prefix b
ctl del --from-key ''
ctl put a 1 >/dev/null; ctl put -w simple b 2 --lease 1f
printf 'value("a") = "1"\nver("b") > "0"\n\nput c "x\\ty\\xff" --prev-kv\nget a c\ndel b\n\nput d 1\n\n' | ctl txn
printf 'm("a") < "2"\ncreate("a b") != "0"\n\n\nget --prefix \047\047 --limit 1\n\n' | ctl txn -i
printf '\n\n\n' | ctl txn --interactive
printf '\nput a 1\nput a 2\n\n\n' | ctl txn
printf '\nput a 1\n' | ctl txn
printf '\ndelete a\n\n\n' | ctl txn
printf 'size("a") = "1"\n\n\n\n' | ctl txn
printf 'mod(a) = 1\n\n\n\n' | ctl txn
ctl txn a
ctl del --prefix ''
