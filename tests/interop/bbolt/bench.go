package main

import (
	"encoding/binary"
	"fmt"
	"path/filepath"
	"time"

	bolt "go.etcd.io/bbolt"
)

// The workloads of ../src/timing.rs, which says what they are.
const (
	randomDivisor = 5
	batchKeys     = 10_000
	valueBytes    = 256
	scans         = 10
)

var name = []byte("key")

// bench prints the nanoseconds for one key in each workload.
func bench(dir string, keys uint64) {
	ordered, random := open(dir, "go-ordered"), open(dir, "go-random")
	value := make([]byte, valueBytes)
	measure(keys, func() {
		write(ordered, keys, 0.9, func(bucket *bolt.Bucket, n uint64) error { return bucket.Put(key(n), value) })
	})
	measure(keys/randomDivisor, func() {
		write(random, keys/randomDivisor, 0.5, func(bucket *bolt.Bucket, n uint64) error { return bucket.Put(key(scatter(n)), value) })
	})
	check(ordered.View(func(tx *bolt.Tx) error {
		read(tx.Bucket(name), keys)
		return nil
	}))
	measure(keys, func() {
		write(ordered, keys, 0.9, func(bucket *bolt.Bucket, n uint64) error {
			if n%10 == 0 {
				return nil
			}
			return bucket.Delete(key(n))
		})
	})
}

// open takes etcd's settings, which are bbolt's fastest that still sync.
func open(dir, file string) *bolt.DB {
	options := bolt.Options{NoFreelistSync: true, FreelistType: bolt.FreelistMapType, InitialMmapSize: 10 << 30}
	return must(bolt.Open(filepath.Join(dir, file), 0o600, &options))
}

func write(db *bolt.DB, count uint64, fillPercent float64, change func(*bolt.Bucket, uint64) error) {
	for first := uint64(0); first < count; first += batchKeys {
		check(db.Update(func(tx *bolt.Tx) error {
			bucket := must(tx.CreateBucketIfNotExists(name))
			bucket.FillPercent = fillPercent
			for n := first; n < min(count, first+batchKeys); n++ {
				check(change(bucket, n))
			}
			return nil
		}))
	}
}

func read(bucket *bolt.Bucket, keys uint64) {
	total := 0
	measure(keys, func() {
		sought := key(0)
		for n := range keys {
			binary.BigEndian.PutUint64(sought, scatter(n)%keys)
			total += len(bucket.Get(sought))
		}
	})
	measure(keys*scans, func() {
		for range scans {
			cursor := bucket.Cursor()
			for key, value := cursor.First(); key != nil; key, value = cursor.Next() {
				total += len(value)
			}
		}
	})
	if uint64(total) != keys*(1+scans)*valueBytes {
		panic("values are missing")
	}
}

func measure(count uint64, work func()) {
	start := time.Now()
	work()
	fmt.Println(float64(time.Since(start).Nanoseconds()) / float64(count))
}

func key(n uint64) []byte {
	key := make([]byte, 17)
	binary.BigEndian.PutUint64(key, n)
	return key
}

func scatter(n uint64) uint64 {
	return n * 0x9e3779b97f4a7c15 >> 8
}
