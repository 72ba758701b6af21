// The official Go client, and its recipes, against $SERVER.
package client

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"strconv"
	"sync"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"go.etcd.io/etcd/client/v3/mirror"
	"go.etcd.io/etcd/client/v3/namespace"
	"go.etcd.io/etcd/client/v3/snapshot"
	"go.uber.org/zap"
	"google.golang.org/grpc/health/grpc_health_v1"

	"retcd/interop/server"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func expect(t *testing.T, got, want any) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("got %v, want %v", got, want)
	}
}

func setUp(t *testing.T, flags ...string) (context.Context, *server.Server, *clientv3.Client) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	s := server.Start(t, flags...)
	return ctx, s, s.Client()
}

func pairs(response *clientv3.GetResponse) (all []string) {
	for _, kv := range response.Kvs {
		all = append(all, fmt.Sprintf("%s=%s", kv.Key, kv.Value))
	}
	return all
}

func TestKeysAndErrorsByValue(t *testing.T) {
	ctx, _, c := setUp(t)
	for _, pair := range [][2]string{{"a", "3"}, {"b", "1"}, {"c", "2"}, {"a", "4"}} {
		must(c.Put(ctx, pair[0], pair[1]))
	}
	byValue := clientv3.WithSort(clientv3.SortByValue, clientv3.SortDescend)
	expect(t, pairs(must(c.Get(ctx, "", clientv3.WithPrefix(), byValue, clientv3.WithLimit(2)))), []string{"a=4", "c=2"})
	expect(t, pairs(must(c.Get(ctx, "a", clientv3.WithRev(2)))), []string{"a=3"})

	swap := func() bool {
		return must(c.Txn(ctx).If(clientv3.Compare(clientv3.Value("b"), "=", "1")).Then(clientv3.OpPut("b", "5")).Commit()).Succeeded
	}
	expect(t, []bool{swap(), swap()}, []bool{true, false})
	expect(t, must(c.Delete(ctx, "b", clientv3.WithFromKey())).Deleted, int64(2))

	must(c.Compact(ctx, 4))
	_, compacted := c.Get(ctx, "a", clientv3.WithRev(2))
	_, future := c.Get(ctx, "a", clientv3.WithRev(99))
	_, large := c.Put(ctx, "a", string(make([]byte, 1_600_000)))
	expect(t, []error{compacted, future, large}, []error{rpctypes.ErrCompacted, rpctypes.ErrFutureRev, rpctypes.ErrRequestTooLarge})
}

func TestAWatchResumesAfterACrash(t *testing.T) {
	ctx, s, c := setUp(t)
	events := c.Watch(clientv3.WithRequireLeader(ctx), "k", clientv3.WithPrevKV(), clientv3.WithRev(1))
	for value := range 3 {
		must(s.Client().Put(ctx, "k", strconv.Itoa(value)))
		event := (<-events).Events[0]
		expect(t, []any{string(event.Kv.Value), event.PrevKv != nil}, []any{strconv.Itoa(value), value > 0})
		s.Crash()
	}
	must(s.Client().Compact(ctx, 3))
	late := <-c.Watch(ctx, "k", clientv3.WithRev(2))
	expect(t, late.Err(), rpctypes.ErrCompacted)
}

func TestALeaseLivesWhileItIsRenewed(t *testing.T) {
	ctx, _, c := setUp(t)
	lease := must(c.Grant(ctx, 2)).ID
	events := c.Watch(ctx, "k", clientv3.WithRev(must(c.Put(ctx, "k", "v", clientv3.WithLease(lease))).Header.Revision+1))
	renewing, stop := context.WithCancel(ctx)
	renewals := must(c.KeepAlive(renewing, lease))
	for range 5 {
		expect(t, (<-renewals).TTL, int64(2))
	}
	expect(t, must(c.TimeToLive(ctx, lease, clientv3.WithAttachedKeys())).Keys, [][]byte{[]byte("k")})
	stop()
	expect(t, (<-events).Events[0].Type, clientv3.EventTypeDelete)
	_, err := c.KeepAliveOnce(ctx, lease)
	expect(t, err, rpctypes.ErrLeaseNotFound)
}

// Each of several clients adds one to a counter ten times.
func count(t *testing.T, add func(context.Context, *clientv3.Client)) {
	ctx, s, c := setUp(t)
	must(c.Put(ctx, "n", "0"))
	var clients sync.WaitGroup
	for range 5 {
		own := s.Client()
		clients.Go(func() {
			for range 10 {
				add(ctx, own)
			}
		})
	}
	clients.Wait()
	expect(t, pairs(must(c.Get(ctx, "n"))), []string{"n=50"})
}

func next(number string) string {
	return strconv.Itoa(must(strconv.Atoi(number)) + 1)
}

func TestAMutexExcludes(t *testing.T) {
	count(t, func(ctx context.Context, c *clientv3.Client) {
		session := must(concurrency.NewSession(c))
		defer session.Close()
		must(0, concurrency.NewMutex(session, "lock").Lock(ctx))
		must(c.Put(ctx, "n", next(string(must(c.Get(ctx, "n")).Kvs[0].Value))))
	})
}

func TestTransactionalMemoryLosesNoUpdate(t *testing.T) {
	count(t, func(_ context.Context, c *clientv3.Client) {
		must(concurrency.NewSTM(c, func(memory concurrency.STM) error {
			memory.Put("n", next(memory.Get("n")))
			return nil
		}))
	})
}

func TestAnElectionPassesToTheNextInLine(t *testing.T) {
	ctx, _, c := setUp(t)
	first, second := must(concurrency.NewSession(c)), must(concurrency.NewSession(c))
	election := concurrency.NewElection(second, "office")
	leaders, elected := election.Observe(ctx), make(chan error)
	must(0, concurrency.NewElection(first, "office").Campaign(ctx, "ann"))
	expect(t, string((<-leaders).Kvs[0].Value), "ann")
	go func() { elected <- election.Campaign(ctx, "bob") }()
	must(0, first.Close())
	expect(t, <-elected, nil)
	expect(t, string((<-leaders).Kvs[0].Value), "bob")
}

func TestANamespaceSeesOnlyItsKeys(t *testing.T) {
	ctx, _, c := setUp(t)
	kv, events := namespace.NewKV(c.KV, "mine/"), namespace.NewWatcher(c.Watcher, "mine/").Watch(ctx, "", clientv3.WithPrefix(), clientv3.WithRev(1))
	must(c.Put(ctx, "other", "1"))
	must(kv.Put(ctx, "k", "2"))
	expect(t, pairs(must(kv.Get(ctx, "", clientv3.WithFromKey()))), []string{"k=2"})
	expect(t, pairs(must(c.Get(ctx, "", clientv3.WithPrefix()))), []string{"mine/k=2", "other=1"})
	expect(t, string((<-events).Events[0].Kv.Key), "k")
}

func TestAMirrorGetsTheBaseAndThenTheUpdates(t *testing.T) {
	ctx, _, c := setUp(t)
	for n := range 2500 {
		must(c.Put(ctx, fmt.Sprintf("m/%04d", n), "v"))
	}
	syncer, copied := mirror.NewSyncer(c, "m/", 0), 0
	pages, failures := syncer.SyncBase(ctx)
	must(c.Put(ctx, "m/late", "v"))
	for page := range pages {
		copied += len(page.Kvs)
	}
	expect(t, []any{copied, <-failures}, []any{2500, nil})
	expect(t, string((<-syncer.SyncUpdates(ctx)).Events[0].Kv.Key), "m/late")
}

func TestASnapshotHoldsTheLastWriteAndItsHash(t *testing.T) {
	ctx, s, c := setUp(t)
	must(c.Put(ctx, "k", "the very last write"))
	path := filepath.Join(t.TempDir(), "backup.db")
	expect(t, must(snapshot.SaveWithVersion(ctx, zap.NewNop(), s.Config(), path)), "3.7.0")
	saved := must(os.ReadFile(path))
	db, trailer := saved[:len(saved)-sha256.Size], saved[len(saved)-sha256.Size:]
	expect(t, [sha256.Size]byte(trailer), sha256.Sum256(db))
	expect(t, bytes.Contains(db, []byte("the very last write")), true)
}

func TestAClientLogsInAgainWhenItsTokenIsGone(t *testing.T) {
	ctx, s, c := setUp(t)
	must(c.UserAdd(ctx, "root", "secret"))
	must(c.UserGrantRole(ctx, "root", "root"))
	must(c.AuthEnable(ctx))
	config := s.Config()
	config.Username, config.Password = "root", "secret"
	root := must(clientv3.New(config))
	defer root.Close()
	must(root.Put(ctx, "k", "v"))
	s.Crash()
	expect(t, pairs(must(root.Get(ctx, "k"))), []string{"k=v"})
	_, err := c.Get(ctx, "k")
	expect(t, errors.Is(err, rpctypes.ErrUserEmpty), true)
}

func TestTheHealthService(t *testing.T) {
	ctx, _, c := setUp(t)
	health, serving := grpc_health_v1.NewHealthClient(c.ActiveConnection()), grpc_health_v1.HealthCheckResponse_SERVING
	expect(t, must(health.Check(ctx, &grpc_health_v1.HealthCheckRequest{})).Status, serving)
	expect(t, must(must(health.Watch(ctx, &grpc_health_v1.HealthCheckRequest{})).Recv()).Status, serving)
}
