~held lock name
~ctl lock name --ttl 500 -- sh -c 'echo $ETCD_LOCK_KEY'
ctl lock name -- sh -c 'echo $ETCD_LOCK_REV; exit 7'
ctl lock name no-such-program
ctl lock
~held elect office me
plain put office/1 incumbent; held elect office -l
plain del office/1
ctl elect office
ctl elect office me --listen
held lease keep-alive 1f
plain put from/a 1; run_until '[ "$(plain get to/a)" ]' make-mirror --prefix from/ --dest-prefix to/ $ETCDCTL_ENDPOINTS
plain get --prefix to/; plain del --prefix to/
plain put from/b 2 >/dev/null; rev=$(plain get x -w fields | sed -n 's/"Revision" : //p'); plain del from/b; plain put from/c 3; run_until '[ "$(plain get to/c)" ]' make-mirror --rev $rev --prefix from/ --dest-prefix to/ $ETCDCTL_ENDPOINTS
plain get --prefix to/; plain del --prefix to/; plain del from/c
