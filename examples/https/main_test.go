package main

import (
	"bytes"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

func selfSigned(t *testing.T) (certFile, keyFile string) {
	save := func(kind string, der []byte, err error) string {
		require.NoError(t, err)
		name := filepath.Join(t.TempDir(), "file.pem")
		require.NoError(t, os.WriteFile(name, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600))
		return name
	}
	public, private, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	cert, certErr := x509.CreateCertificate(rand.Reader, template, template, public, private)
	key, keyErr := x509.MarshalPKCS8PrivateKey(private)
	return save("CERTIFICATE", cert, certErr), save("PRIVATE KEY", key, keyErr)
}

func TestFetch(t *testing.T) {
	dir, content := t.TempDir(), conntest.Bytes(1, 3<<20)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "file"), content, 0o600))
	cert, key := selfSigned(t)
	l, err := conn.Listen("rdma", "127.0.0.1:0")
	require.NoError(t, err)
	served := make(chan error)
	go func() { served <- serve(l, dir, cert, key) }()

	url := "https://" + l.Addr().String()
	for want, http1 := range map[string]bool{"HTTP/1.1": true, "HTTP/2.0": false} {
		var got bytes.Buffer
		protocol, err := fetch(&got, url+"/file", cert, http1)
		require.NoError(t, err)
		require.Equal(t, want, protocol)
		conntest.RequireStream(t, &got, content)
	}
	_, err = fetch(new(bytes.Buffer), url+"/missing", cert, false)
	require.ErrorContains(t, err, "404")

	require.NoError(t, l.Close())
	require.ErrorIs(t, <-served, net.ErrClosed)
}
