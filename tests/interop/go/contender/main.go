// Command contender uses the Go client's recipes while a Rust test uses the same ones.
// Its arguments are an endpoint and a number of rounds.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"strconv"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	recipe "go.etcd.io/etcd/client/v3/experimental/recipes"
	"go.etcd.io/etcd/client/v3/naming/endpoints"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

// increment loses counts unless the caller is alone.
func increment(ctx context.Context, client *clientv3.Client, key string) {
	count := 0
	for _, pair := range must(client.Get(ctx, key)).Kvs {
		count = must(strconv.Atoi(string(pair.Value)))
	}
	must(client.Put(ctx, key, strconv.Itoa(count+1)))
}

func main() {
	time.AfterFunc(2*time.Minute, func() { log.Fatal("the contender is stuck") })
	ctx, rounds := context.Background(), must(strconv.Atoi(os.Args[2]))
	client := must(clientv3.New(clientv3.Config{Endpoints: os.Args[1:2]}))
	session := must(concurrency.NewSession(client))

	mutex := concurrency.NewMutex(session, "mutex")
	for range rounds {
		check(mutex.Lock(ctx))
		increment(ctx, client, "mutex")
		check(mutex.Unlock(ctx))
	}
	rw := recipe.NewRWMutex(session, "rw")
	for range rounds {
		check(rw.Lock())
		increment(ctx, client, "rw")
		check(rw.Unlock())
	}

	ranked, registry := recipe.NewPriorityQueue(client, "ranked"), must(endpoints.NewManager(client, "service"))
	fmt.Println(must(recipe.NewQueue(client, "to-go").Dequeue()), must(ranked.Dequeue()), must(registry.List(ctx))["service/rust"].Addr)
	check(recipe.NewQueue(client, "to-rust").Enqueue("plain"))
	check(ranked.Enqueue("last", 10))
	check(registry.AddEndpoint(ctx, "service/go", endpoints.Endpoint{Addr: "go:1"}))
}
