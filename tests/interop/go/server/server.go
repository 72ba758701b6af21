// Package server runs the program named by $SERVER, which is retcd or etcd, for one test. If $PROXY names
// a program too, clients go through its gRPC proxy.
package server

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
)

// Server listens on Unix sockets of its own, so tests never compete for a port.
type Server struct {
	t        *testing.T
	dir      string
	flags    []string
	endpoint string
	process  *exec.Cmd
}

// Start returns once the server is healthy. It is killed when the test ends.
func Start(t *testing.T, flags ...string) *Server {
	// t.TempDir would make too long a socket path.
	dir, err := os.MkdirTemp("", "retcd")
	if err != nil {
		t.Fatal(err)
	}
	s := &Server{t: t, dir: dir, flags: flags}
	s.endpoint = "unix://" + s.socket()
	t.Cleanup(func() {
		s.kill()
		if log, _ := os.ReadFile(filepath.Join(dir, "log")); t.Failed() {
			t.Logf("the server's log:\n%s", log)
		}
		os.RemoveAll(dir)
	})
	s.start()
	if proxy := os.Getenv("PROXY"); proxy != "" {
		s.startProxy(proxy)
	}
	return s
}

// startProxy puts a gRPC proxy between the server and its clients. It stays up through a Crash.
func (s *Server) startProxy(program string) {
	s.endpoint = "unix://" + filepath.Join(s.dir, "proxy:1")
	proxy := exec.Command(program, "grpc-proxy", "start", "--endpoints=unix://"+s.socket(), "--listen-addr=unix://proxy:1")
	proxy.Dir = s.dir
	if err := proxy.Start(); err != nil {
		s.t.Fatalf("cannot run $PROXY: %v", err)
	}
	s.t.Cleanup(func() {
		proxy.Process.Kill()
		proxy.Wait()
	})
	s.waitFor("proxy:1")
}

// Config is for a client of this server.
func (s *Server) Config() clientv3.Config {
	return clientv3.Config{Endpoints: []string{s.endpoint}, DialTimeout: time.Minute, Logger: zap.NewNop()}
}

// Client is closed when the test ends.
func (s *Server) Client() *clientv3.Client {
	client, err := clientv3.New(s.Config())
	if err != nil {
		s.t.Fatal(err)
	}
	s.t.Cleanup(func() { client.Close() })
	return client
}

// Crash kills the server and starts it again.
func (s *Server) Crash() {
	s.kill()
	s.start()
}

func (s *Server) socket() string {
	return filepath.Join(s.dir, "client:1")
}

func (s *Server) start() {
	log, err := os.OpenFile(filepath.Join(s.dir, "log"), os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o600)
	if err != nil {
		s.t.Fatal(err)
	}
	defer log.Close()
	flags := "--listen-client-urls=unix://client:1 --advertise-client-urls=unix://client:1 --listen-peer-urls=unix://peer:1 " +
		"--heartbeat-interval=10 --election-timeout=100 --bcrypt-cost=4"
	s.process = exec.Command(os.Getenv("SERVER"), append(strings.Fields(flags), s.flags...)...)
	s.process.Dir, s.process.Stderr = s.dir, log
	if err := s.process.Start(); err != nil {
		s.t.Fatalf("cannot run $SERVER: %v", err)
	}
	s.waitFor("client:1")
}

func (s *Server) waitFor(socket string) {
	path := filepath.Join(s.dir, socket)
	for deadline := time.Now().Add(time.Minute); health(path) != nil; time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			s.t.Fatal(health(path))
		}
	}
}

func health(socket string) error {
	dial := func(context.Context, string, string) (net.Conn, error) { return net.Dial("unix", socket) }
	client := http.Client{Transport: &http.Transport{DialContext: dial, DisableKeepAlives: true}, Timeout: 5 * time.Second}
	response, err := client.Get("http://localhost/health")
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("/health says %s", response.Status)
	}
	return nil
}

func (s *Server) kill() {
	if s.process.Process != nil {
		s.process.Process.Kill()
		s.process.Wait()
	}
}
