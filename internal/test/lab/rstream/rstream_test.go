package rstream_test

import (
	"bytes"
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/lab/rstream"
)

func TestVerification(t *testing.T) {
	test := rstream.Test{Size: 100, Count: 3, Iterations: 2, Verify: true}
	stream := make([]byte, 16+600)
	for i := range stream {
		stream[i] = byte(i)
	}
	serve := func(input []byte) ([]byte, error) {
		var output bytes.Buffer
		_, err := test.Server(struct {
			io.Reader
			io.Writer
		}{bytes.NewReader(input), &output})
		return output.Bytes(), err
	}

	output, err := serve(stream)
	require.NoError(t, err)
	require.Equal(t, stream, output)

	_, err = serve(stream[:len(stream)-1])
	require.ErrorIs(t, err, io.ErrUnexpectedEOF)

	stream[500]++
	_, err = serve(stream)
	require.EqualError(t, err, "wrong data in the message at byte 416")
}

func TestElapsed(t *testing.T) {
	const header = "name      bytes   xfers   iters   total       time     Gb/sec    usec/xfer\n"
	test := rstream.Test{Size: 64, Count: 1, Iterations: 100}
	elapsed, err := test.Elapsed(header + "custom    64      1       100     12k         0.05s      0.00     250.50\n")
	require.NoError(t, err)
	require.Equal(t, 50100*time.Microsecond, elapsed)

	_, err = test.Elapsed(header + "data verification failed byte 16\n")
	require.ErrorContains(t, err, "verification failed")
}
