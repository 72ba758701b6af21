// Command load is the benchmark's second opinion: puts or gets through the official client.
// Its arguments are an endpoint, "put" or "get", and a duration. It prints how many calls it made.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

const connections, inFlight = 20, 25

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	ctx, value := context.Background(), strings.Repeat("v", 256)
	end := time.Now().Add(must(time.ParseDuration(os.Args[3])))
	var calls atomic.Int64
	var callers sync.WaitGroup
	for connection := range connections {
		client := must(clientv3.New(clientv3.Config{Endpoints: os.Args[1:2]}))
		for caller := range inFlight {
			key := fmt.Sprintf("/load/%058d", connection*inFlight+caller)
			callers.Go(func() {
				must(client.Put(ctx, key, value))
				for calls.Add(1); time.Now().Before(end); calls.Add(1) {
					if os.Args[2] == "put" {
						must(client.Put(ctx, key, value))
					} else if got := must(client.Get(ctx, key)).Kvs; len(got) != 1 || string(got[0].Value) != value {
						log.Fatalf("%s reads as %v", key, got)
					}
				}
			})
		}
	}
	callers.Wait()
	fmt.Println(calls.Load())
}
