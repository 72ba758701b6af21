~ctl lease grant 5000
ctl lease grant 99999999999
ctl lease grant soon
plain lease list | tail -n +2 | grep -v '^0*1f$' | while read id; do ctl lease revoke $id >/dev/null; done
ctl lease list
ctl lease keep-alive --once 1f
plain put leased 1 --lease 1f
~ctl lease timetolive 1f --keys
ctl lease timetolive 99
ctl lease timetolive xyz
ctl lease keep-alive --once 99
ctl lease keep-alive 99
ctl lease revoke 99
curl -so /dev/null "$ETCDCTL_ENDPOINTS/v3/lease/grant" -d '{"ID":"32","TTL":"500"}'; ctl lease revoke 20
ctl member list
ctl member list --consistency s
ctl member list --consistency x
ctl member add new
ctl member add new other --peer-urls $SPARE_URL
~next_second; ctl member add new --peer-urls $SPARE_URL --learner
~ctl member list
ctl member promote $(id_of unstarted)
~ctl member update $(id_of unstarted) --peer-urls $SPARE_URL
~ctl member remove $(id_of unstarted)
ctl member update $(id_of started) --peer-urls $PEER_URL
ctl member remove 1
ctl member promote
ctl move-leader $(id_of started)
ctl move-leader 1
ctl move-leader me
~ctl endpoint health
~ctl endpoint --cluster status
ctl endpoint hashkv --cluster
ctl endpoint hashkv --rev 999999
ctl alarm list
raise 7; ctl alarm list
~ctl endpoint health
ctl alarm disarm
ctl alarm disarm now
~ctl defrag --cluster
ctl downgrade validate 3.6
ctl downgrade validate 3.4
ctl downgrade validate
ctl snapshot save backup && "$ETCDUTL" snapshot status backup | cut -d, -f2,3
ETCDCTL_ENDPOINTS=$ETCDCTL_ENDPOINTS,$ETCDCTL_ENDPOINTS ctl snapshot save backup
ctl compact 99999
ctl compact soon
ctl check perf --load xxl
ctl check datascale --prefix lease
ctl make-mirror --dest-prefix a --no-dest-prefix $ETCDCTL_ENDPOINTS
ctl nonsense
~ctl version | head -n 2
