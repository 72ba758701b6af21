// The Go side of the comparison with retcd-bolt.
//
//	driver run FILE PAGE_SIZE STORE_FREELIST < script
//	driver bench DIR KEYS
package main

import (
	"log"
	"os"
	"strconv"
)

func main() {
	switch args := os.Args[1:]; {
	case len(args) == 4 && args[0] == "run":
		runScript(args[1], must(strconv.Atoi(args[2])), must(strconv.ParseBool(args[3])))
	case len(args) == 3 && args[0] == "bench":
		bench(args[1], must(strconv.ParseUint(args[2], 10, 64)))
	default:
		log.Fatal("usage: driver run FILE PAGE_SIZE STORE_FREELIST | driver bench DIR KEYS")
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}
