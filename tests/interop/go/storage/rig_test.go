package storage

import (
	"context"
	"errors"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/kubernetes"
	"k8s.io/apimachinery/pkg/api/apitesting"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apiserver/pkg/apis/example"
	examplev1 "k8s.io/apiserver/pkg/apis/example/v1"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/etcd3"
	conformance "k8s.io/apiserver/pkg/storage/testing"
	"k8s.io/apiserver/pkg/storage/value"
	"k8s.io/utils/clock"

	"retcd/interop/server"
)

// A rig is the apiserver's own etcd store, on a fresh server.
type rig struct {
	storage.Interface
	client      *kubernetes.Client
	lists       *conformance.KubernetesRecorder
	codec       runtime.Codec
	transformer *replaceable
}

// The store keeps its transformer private, so it gets one whose insides can be replaced.
type replaceable struct {
	current atomic.Pointer[value.Transformer]
	failing atomic.Bool
}

func newRig(t *testing.T) *rig {
	client, err := kubernetes.New(server.Start(t, "--watch-progress-notify-interval=1s").Config())
	check(t, err)
	t.Cleanup(func() { client.Close() })
	scheme := runtime.NewScheme()
	metav1.AddToGroupVersion(scheme, metav1.SchemeGroupVersion)
	check(t, errors.Join(example.AddToScheme(scheme), examplev1.AddToScheme(scheme)))

	r := &rig{client: client, lists: conformance.NewKubernetesRecorder(client.Kubernetes), transformer: &replaceable{}}
	r.codec = apitesting.TestCodec(serializer.NewCodecFactory(scheme), examplev1.SchemeGroupVersion)
	r.transformer.set(conformance.NewPrefixTransformer([]byte("test!"), false))
	client.KV, client.Kubernetes = conformance.NewKVRecorder(client.KV, r.lists), r.lists

	compactor, versioner := etcd3.NewCompactor(client.Client, 0, clock.RealClock{}, nil), storage.APIObjectVersioner{}
	t.Cleanup(compactor.Stop)
	leases := etcd3.NewDefaultLeaseManagerConfig()
	leases.ReuseDurationSeconds = 1
	pod, pods := func() runtime.Object { return &example.Pod{} }, func() runtime.Object { return &example.PodList{} }
	store, err := etcd3.New(client, compactor, r.codec, pod, pods, "", "/pods/", schema.GroupResource{Resource: "pods"},
		r.transformer, leases, etcd3.NewDefaultDecoder(r.codec, versioner), versioner)
	check(t, err)
	t.Cleanup(store.Close)
	r.Interface = store
	return r
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (r *rig) UpdateTransformer(modify conformance.TransformerModifier) func() {
	before := *r.transformer.current.Load()
	r.transformer.set(modify(before))
	return func() { r.transformer.set(before) }
}

func (r *rig) UpdatePrefixTransformer(modify conformance.PrefixTransformerModifier) func() {
	return r.UpdateTransformer(func(value.Transformer) value.Transformer {
		return modify(conformance.NewPrefixTransformer([]byte("test!"), false))
	})
}

func (r *rig) write(ctx context.Context, t *testing.T) int64 {
	written, err := r.client.KV.Put(ctx, "elsewhere", "")
	check(t, err)
	return written.Header.Revision
}

func (r *rig) compact(ctx context.Context, t *testing.T, resourceVersion string) {
	revision, err := strconv.ParseInt(resourceVersion, 10, 64)
	check(t, err)
	// The first try only learns the version of the key by which apiservers take turns.
	for version, done := int64(0), int64(0); done != revision; {
		version, _, done, err = etcd3.Compact(ctx, r.client.Client, version, revision)
		check(t, err)
	}
	for r.CompactRevision() != revision {
		check(t, ctx.Err())
		time.Sleep(20 * time.Millisecond)
	}
}

func (r *rig) isStored(ctx context.Context, t *testing.T, key string) {
	if found, err := r.client.KV.Get(ctx, key); err != nil || found.Count != 1 {
		t.Fatalf("%s is not stored: %v", key, err)
	}
}

func (r *rig) keys(ctx context.Context) (keys []string, err error) {
	found, err := r.client.KV.Get(ctx, "/pods/", clientv3.WithPrefix(), clientv3.WithKeysOnly())
	for i := 0; err == nil && i < len(found.Kvs); i++ {
		keys = append(keys, string(found.Kvs[i].Key))
	}
	return keys, err
}

func (r *replaceable) set(transformer value.Transformer) {
	r.current.Store(&transformer)
}

func (r *replaceable) TransformFromStorage(ctx context.Context, data []byte, about value.Context) ([]byte, bool, error) {
	if r.failing.Load() {
		return nil, false, errors.New("told to fail")
	}
	return (*r.current.Load()).TransformFromStorage(ctx, data, about)
}

func (r *replaceable) TransformToStorage(ctx context.Context, data []byte, about value.Context) ([]byte, error) {
	return (*r.current.Load()).TransformToStorage(ctx, data, about)
}
