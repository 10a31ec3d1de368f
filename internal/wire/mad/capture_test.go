package mad_test

import (
	"bytes"
	"cmp"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/google/gopacket"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/wire/dissect"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
)

// goldenFile has what tshark 4.0 shows for the captures, one datagram on each line.
// "go test -tags lab -run Tshark -update" rewrites it.
const goldenFile = "testdata/tshark.golden"

// ours names the capture of this package's output. The other captures are from Linux.
const ours = "ours.pcap"

func captures(t testing.TB) map[string][]byte {
	t.Helper()
	names, err := filepath.Glob("testdata/*.pcap")
	require.NoError(t, err)
	require.Len(t, names, 7)
	all := map[string][]byte{}
	for _, name := range names {
		all[filepath.Base(name)], err = os.ReadFile(name)
		require.NoError(t, err)
	}
	var buf bytes.Buffer
	require.NoError(t, dissect.WriteMADs(&buf, netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2"), samples(t, 2)))
	all[ours] = buf.Bytes()
	return all
}

// samples encodes each kind of message n times, with random data in every field.
func samples(t testing.TB, n int) [][]byte {
	t.Helper()
	noise := rand.NewChaCha8([32]byte{})
	var all [][]byte
	for i := range n {
		ip := []mad.IPHeader{
			{Source: netip.MustParseAddrPort("192.0.2.1:40000"), Destination: netip.MustParseAddr("192.0.2.2")},
			{Source: netip.MustParseAddrPort("[2001:db8::1]:50000"), Destination: netip.MustParseAddr("2001:db8::2")},
		}[i%2]
		for attr := range uint16(9) {
			b := make([]byte, mad.Size)
			_, _ = noise.Read(b)
			mad.Header{BaseVersion: 1, Class: mad.ClassCM, ClassVersion: 2, Method: mad.MethodSend, Attribute: mad.AttrREQ + attr}.Put(b)
			_, msg, err := mad.Decode(b)
			require.NoError(t, err)
			switch m := msg.(type) {
			case *mad.REQ:
				// In an IPv4 packet tshark shows only the ends of these GIDs.
				m.Primary.LocalGID, m.Primary.RemoteGID = netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")
				m.Service = mad.SpaceTCP.Service(7471)
				ip.Put(m.Data[:])
			case *mad.SIDRReq:
				m.Service = mad.SpaceUDP.Service(7471)
				ip.Put(m.Data[:])
			}
			all = append(all, mad.Encode(noise.Uint64(), msg))
		}
	}
	return all
}

func read(t testing.TB, capture []byte) []gopacket.Packet {
	t.Helper()
	packets, err := dissect.ReadCapture(bytes.NewReader(capture))
	require.NoError(t, err)
	return packets
}

// golden returns tshark's fields by "capture:frame", in the form of dissect's.
func golden(t *testing.T) map[string]map[string]string {
	t.Helper()
	text, err := os.ReadFile(goldenFile)
	require.NoError(t, err)
	rename := strings.NewReplacer("gid_ipv4", "gid", "ip4", "ip", "ip6", "ip", "req.remoteqpneecn", "dreq.remoteqpn")
	all := map[string]map[string]string{}
	for line := range strings.Lines(string(text)) {
		words := strings.Fields(line)
		all[words[0]] = map[string]string{}
		for _, word := range words[1:] {
			name, value, _ := strings.Cut(word, "=")
			if addr, err := netip.ParseAddr(value); err == nil && strings.HasSuffix(name, "ip4") {
				value = hex(addr.AsSlice())
			} else if err == nil {
				value = hex(addr)
			} else if strings.HasSuffix(name, "lid") {
				n, err := strconv.Atoi(value)
				require.NoError(t, err)
				value = hex(n)
			}
			all[words[0]][rename.Replace(name)] = cmp.Or(strings.TrimLeft(value, "0x"), "0")
		}
	}
	return all
}

// asTshark returns the fields that tshark 4.0 shows, as it shows them.
func asTshark(t *testing.T, fields map[string]string) map[string]string {
	t.Helper()
	fields = maps.Clone(fields)
	maps.DeleteFunc(fields, func(name, _ string) bool {
		return strings.HasPrefix(name, "cm.mra") || strings.HasPrefix(name, "cm.sidr")
	})
	// tshark drops the flow label's last byte, and reads the rate from the label's first byte.
	for _, path := range []string{"cm.req.prim_", "cm.req.alt_"} {
		if text, ok := fields[path+"flowlabel"]; ok {
			label, err := strconv.ParseUint(text, 16, 20)
			require.NoError(t, err)
			fields[path+"flowlabel"], fields[path+"pktrate"] = hex(label>>8), hex(label>>12&0x3f)
		}
	}
	return fields
}

func TestCapturesDecodeAlikeAndEncodeBack(t *testing.T) {
	shown := golden(t)
	kinds := map[string]int{}
	for name, capture := range captures(t) {
		for i, p := range read(t, capture) {
			layer, ok := p.Layer(dissect.LayerTypeMAD).(*dissect.MAD)
			if !ok {
				continue
			}
			frame := fmt.Sprintf("%s:%d", name, i+1)
			got := fields(t, layer.Contents)
			assert.Equal(t, layer.Fields, got, "%s against gopacket", frame)
			assert.Equal(t, shown[frame], asTshark(t, got), "%s against tshark", frame)
			delete(shown, frame)

			tid, msg, err := mad.Decode(layer.Contents)
			require.NoError(t, err)
			assert.Equal(t, layer.Contents, mad.Encode(tid, msg), frame)
			if name != ours {
				kinds[layer.Kind]++
			}
		}
	}
	assert.Empty(t, shown, "datagrams that only tshark found")
	assert.Equal(t, map[string]int{"REQ": 6, "REJ": 1, "REP": 5, "RTU": 5, "DREQ": 6, "DREP": 5, "SIDR_REQ": 1, "SIDR_REP": 1}, kinds)
}

func TestCapturedICRCsVerify(t *testing.T) {
	for name, capture := range captures(t) {
		if name == ours {
			continue
		}
		for i, p := range read(t, capture) {
			bth, ok := p.Layer(dissect.LayerTypeBTH).(*dissect.BTH)
			require.True(t, ok, "%s:%d", name, i+1)
			assert.Equal(t, bth.ICRC, dissect.ICRC(p), "%s:%d", name, i+1)
			bth.Contents[11] ^= 1
			assert.NotEqual(t, bth.ICRC, dissect.ICRC(p), "%s:%d with another PSN", name, i+1)
		}
	}
}

// tshark does not decode SIDR, so the packets that follow it are used to check it.
func TestCapturedSIDRNamesTheQueuePairThatIsThenUsed(t *testing.T) {
	packets := read(t, captures(t)["roce-udaddy.pcap"])
	decode := func(i int) mad.Message {
		_, m, err := mad.Decode(packets[i].Layer(dissect.LayerTypeMAD).LayerContents())
		require.NoError(t, err)
		return m
	}
	req, rep := decode(0).(*mad.SIDRReq), decode(1).(*mad.SIDRRep)
	data := packets[2].Layer(dissect.LayerTypeBTH).(*dissect.BTH)
	assert.Equal(t, &mad.SIDRRep{RequestID: req.RequestID, Service: req.Service, QPN: data.DestQP, QKey: data.QKey}, rep)
	_, ok := req.Service.Port(mad.SpaceUDP)
	assert.True(t, ok)

	ip, err := mad.ParseIPHeader(req.Data[:])
	require.NoError(t, err)
	src, dst := packets[0].NetworkLayer().NetworkFlow().Endpoints()
	assert.Equal(t, []string{src.String(), dst.String()}, []string{ip.Source.Addr().String(), ip.Destination.String()})
	again := bytes.Repeat([]byte{0xff}, mad.IPHeaderSize)
	ip.Put(again)
	assert.Equal(t, req.Data[:mad.IPHeaderSize], again)
}

func TestEveryFieldLiesWhereGopacketFindsIt(t *testing.T) {
	for _, b := range samples(t, 50) {
		layer := gopacket.NewPacket(b, dissect.LayerTypeMAD, gopacket.Default).Layer(dissect.LayerTypeMAD).(*dissect.MAD)
		require.Equal(t, layer.Fields, fields(t, b))
	}
}
