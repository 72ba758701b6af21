// Checks that a history of calls on registers is linearizable. It reads a JSON array of calls from
// its standard input, and prints Ok, Illegal or Unknown.
package main

import (
	"encoding/json"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/anishathalye/porcupine"
)

// A call whose outcome the client never learnt has Known false and an End after all others.
type call struct {
	Client     int
	Key        string
	Kind       string // get, put or swap
	Value      string // what was read, or is to be written
	Expected   string // what a swap must find
	Swapped    bool
	Known      bool
	Start, End int64
}

func step(state, input, _ any) (bool, any) {
	held, c := state.(string), input.(call)
	switch {
	case c.Kind == "get":
		return held == c.Value, held
	case c.Kind == "put":
		return true, c.Value
	case held == c.Expected:
		return c.Swapped || !c.Known, c.Value
	default:
		return !c.Swapped, held
	}
}

func byKey(history []porcupine.Operation) (parts [][]porcupine.Operation) {
	keys := map[string][]porcupine.Operation{}
	for _, operation := range history {
		key := operation.Input.(call).Key
		keys[key] = append(keys[key], operation)
	}
	for _, part := range keys {
		parts = append(parts, part)
	}
	return parts
}

func main() {
	var calls []call
	if err := json.NewDecoder(os.Stdin).Decode(&calls); err != nil {
		log.Fatal(err)
	}
	var history []porcupine.Operation
	for _, c := range calls {
		history = append(history, porcupine.Operation{ClientId: c.Client, Input: c, Call: c.Start, Return: c.End})
	}
	model := porcupine.Model{Partition: byKey, Init: func() any { return "" }, Step: step}
	fmt.Println(porcupine.CheckOperationsTimeout(model, history, time.Minute))
}
