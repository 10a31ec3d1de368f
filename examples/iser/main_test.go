package main

import (
	"bytes"
	"context"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

// A turn is a fake target's response to a request whose text contains expect.
type turn struct {
	expect string
	header
	text string
}

func list(t *testing.T, turns ...turn) (string, error) {
	address := conntest.ServeEndpoint(t, func(ctx context.Context, req *conn.EndpointRequest) error {
		ep, err := req.Accept(ctx, conn.EndpointConfig{})
		if err != nil {
			return err
		}
		defer ep.Close()
		for _, turn := range turns {
			message := make([]byte, 4096)
			n, err := ep.Receive(ctx, message)
			if err != nil {
				return err
			}
			request, text, err := decode(message[:n])
			if err != nil || !strings.Contains(text, turn.expect) {
				t.Errorf("got %q (%v), want %q", text, err, turn.expect)
			}
			turn.Opcode, turn.Task = turn.Opcode|response, request.Task
			if err := ep.Send(ctx, turn.encode(turn.text)...); err != nil {
				return err
			}
		}
		return nil
	})
	var out strings.Builder
	err := listTargets(t.Context(), new(conn.Dialer), "iwarp", address, defaultName, &out)
	return out.String(), err
}

func TestListTargets(t *testing.T) {
	out, err := list(t,
		turn{"SessionType=Discovery", header{Opcode: opLogin}, "RDMAExtensions=Yes\x00HeaderDigest=None,CRC32C\x00"},
		turn{"HeaderDigest=None\x00", header{Opcode: opLogin, Flags: flagFinal | fullFeature}, ""},
		turn{"SendTargets=All", header{Opcode: opText}, "TargetName=iqn.a\x00TargetAddress=10.0.0.1:3260,1\x00Target"},
		turn{"", header{Opcode: opText, Flags: flagFinal}, "Name=iqn.\x1b\x00"},
		turn{"", header{Opcode: opLogout}, ""},
	)
	require.NoError(t, err)
	require.Equal(t, "\"iqn.a\"\n  at \"10.0.0.1:3260,1\"\n\"iqn.\\x1b\"\n", out)
}

func TestLoginFails(t *testing.T) {
	_, err := list(t, turn{header: header{Opcode: opLogin, Status: 0x0201}})
	require.ErrorContains(t, err, "refused the login with status 0x0201")
	_, err = list(t, turn{header: header{Opcode: opText}})
	require.ErrorContains(t, err, "opcode 0x24 in place of 0x23")
}

func FuzzDecode(f *testing.F) {
	f.Add(bytes.Join(header{Opcode: opText}.encode("a=b\x00c"), nil))
	f.Add(header{}.encode("text that is missing")[0])
	f.Fuzz(func(t *testing.T, message []byte) {
		if _, text, err := decode(message); err == nil {
			require.True(t, bytes.HasPrefix(message[headerLen:], []byte(text)))
			for key, value := range parsePairs(text) {
				require.Contains(t, text, key+"="+value)
			}
		}
	})
}
