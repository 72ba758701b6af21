package main

import (
	"bufio"
	"encoding/hex"
	"fmt"
	"os"
	"strings"

	bolt "go.etcd.io/bbolt"
)

// runScript answers each line with one line. ../src/script.rs describes the language.
func runScript(path string, pageSize int, storeFreelist bool) {
	options := bolt.Options{PageSize: pageSize, NoFreelistSync: !storeFreelist, NoSync: true}
	db := must(bolt.Open(path, 0o600, &options))
	tx := must(db.Begin(true))
	lines, out := bufio.NewScanner(os.Stdin), bufio.NewWriter(os.Stdout)
	lines.Buffer(nil, 1<<24)
	for lines.Scan() {
		answer := "ok"
		switch words := strings.Split(lines.Text(), " "); words[0] {
		case "commit":
			check(tx.Commit())
			tx = must(db.Begin(true))
		case "rollback":
			check(tx.Rollback())
			tx = must(db.Begin(true))
		case "dump":
			answer = dump(tx.Cursor().Bucket())
		default:
			answer = "no bucket"
			if bucket := enter(tx, words[1]); bucket != nil {
				answer = apply(bucket, words[0], must(hex.DecodeString(words[2])), must(hex.DecodeString(words[3])))
			}
		}
		fmt.Fprintln(out, answer)
	}
	check(lines.Err())
	check(tx.Rollback())
	check(db.Close())
	check(out.Flush())
}

func enter(tx *bolt.Tx, path string) *bolt.Bucket {
	bucket := must(tx.CreateBucketIfNotExists([]byte(path[:1])))
	for i := 1; i < len(path) && bucket != nil; i++ {
		bucket = bucket.Bucket([]byte(path[i : i+1]))
	}
	return bucket
}

func apply(bucket *bolt.Bucket, verb string, key, value []byte) string {
	switch verb {
	case "put":
		return outcome(bucket.Put(key, value))
	case "delete":
		return outcome(bucket.Delete(key))
	case "create":
		_, err := bucket.CreateBucket(key)
		return outcome(err)
	case "drop":
		return outcome(bucket.DeleteBucket(key))
	case "get":
		if value := bucket.Get(key); value != nil {
			return hex.EncodeToString(value)
		}
		return "none"
	case "seek":
		cursor := bucket.Cursor()
		first, _ := cursor.Seek(key)
		return stroll(first, cursor.Next)
	case "last":
		cursor := bucket.Cursor()
		last, _ := cursor.Last()
		return stroll(last, cursor.Prev)
	case "sequence":
		return fmt.Sprint(must(bucket.NextSequence()))
	case "fill":
		bucket.FillPercent = float64(key[0]) / 100
		return "ok"
	}
	panic("unknown verb " + verb)
}

func outcome(err error) string {
	if err != nil {
		return "refused"
	}
	return "ok"
}

func stroll(key []byte, step func() ([]byte, []byte)) string {
	var keys []string
	for ; key != nil && len(keys) < 20; key, _ = step() {
		keys = append(keys, hex.EncodeToString(key))
	}
	return strings.Join(keys, ",")
}

func dump(bucket *bolt.Bucket) string {
	var items []string
	check(bucket.ForEach(func(key, value []byte) error {
		if nested := bucket.Bucket(key); nested != nil {
			items = append(items, fmt.Sprintf("%x:%s", key, dump(nested)))
		} else {
			items = append(items, fmt.Sprintf("%x=%x", key, value))
		}
		return nil
	}))
	return fmt.Sprintf("%d{%s}", bucket.Sequence(), strings.Join(items, ","))
}
