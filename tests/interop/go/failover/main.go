// Command failover writes, reads and watches through the official client while a Rust test fences a member.
// Its arguments are the endpoints. It ends once the key "stop" exists, and prints the most writes that one
// caller has lost. A failed read, or an event that is lost or repeated, ends it at once.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"slices"
	"sync"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
)

const callers = 8

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// call has one call in flight at a time, on a client of its own. It returns how many of its writes failed.
func call(endpoints []string, key string) int {
	ctx := context.Background()
	client := must(clientv3.New(clientv3.Config{Endpoints: endpoints, Logger: zap.NewNop()}))
	defer client.Close()
	first := must(client.Put(ctx, key, "v")).Header.Revision
	changes := client.Watch(ctx, key, clientv3.WithRev(first))

	lost := 0
	var seenVersion, seenRevision int64
	for must(client.Get(ctx, "stop")).Count == 0 {
		written, err := client.Put(ctx, key, "v")
		if err != nil {
			log.Printf("lost a write of %s: %v", key, err)
			lost++
			continue
		}
		for seenRevision < written.Header.Revision {
			answer, isOpen := <-changes
			if !isOpen || answer.Err() != nil {
				log.Fatalf("the watch of %s has ended: %v", key, answer.Err())
			}
			for _, event := range answer.Events {
				if event.Kv.Version != seenVersion+1 {
					log.Fatalf("version %d of %s came after version %d", event.Kv.Version, key, seenVersion)
				}
				seenVersion, seenRevision = event.Kv.Version, event.Kv.ModRevision
			}
		}
	}
	return lost
}

func main() {
	lost := make([]int, callers)
	var running sync.WaitGroup
	for caller := range callers {
		running.Go(func() { lost[caller] = call(os.Args[1:], fmt.Sprintf("caller/%d", caller)) })
	}
	running.Wait()
	fmt.Println("most calls lost by one caller:", slices.Max(lost))
}
