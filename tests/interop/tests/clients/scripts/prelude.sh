ctl() { timeout 60 "$CTL" $FORMAT "$@"; }
plain() { timeout 60 "$CTL" "$@"; }

# Runs a command that has no end of its own until a condition holds, and then terminates it.
run_until() {
    condition=$1
    shift
    : >held
    "$CTL" $FORMAT "$@" >held &
    tries=0
    until eval "$condition" || [ $((tries += 1)) -gt 3000 ]; do sleep 0.02; done
    kill $!
    wait $!
    code=$?
    cat held
    return $code
}
# etcdctl prints some answers in several writes, so the first byte is not the end of one.
held() { run_until '[ -s held ] && sleep 0.3' "$@"; }

raise() {
    curl -so /dev/null "$ETCDCTL_ENDPOINTS/v3/maintenance/alarm" -d "{\"action\":\"ACTIVATE\",\"memberID\":\"$1\",\"alarm\":\"NOSPACE\"}"
}
# etcd makes a member's id of its URL and the time in seconds, and refuses an id that was removed.
next_second() { sleep 1; }
id_of() { plain member list | sed -n "/, $1, /s/,.*//p"; }

# A watch ends when its command meets the key `end`.
UNTIL_END='echo "$ETCD_WATCH_REVISION $ETCD_WATCH_EVENT_TYPE $ETCD_WATCH_KEY $ETCD_WATCH_VALUE"; [ "$ETCD_WATCH_KEY" != \"end\" ]'

# Whether it passes depends on the machine, so each verdict is cut down to its subject.
check_perf() {
    timeout 200 "$CTL" check perf "$@" >verdict
    case "$? $(tail -1 verdict)" in "0 PASS" | "1 FAIL") ;; *) cat verdict ;; esac
    sed -E '/^(PASS|FAIL)$/d; s/^(PASS|FAIL): //; s/ (is|too low:|too high:|too long:)//' verdict
}
