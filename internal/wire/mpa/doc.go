// Package mpa encodes and decodes Marker PDU Aligned framing (RFC 5044) and its
// enhanced handshake (RFC 6581). MPA is the layer of iWARP that divides a TCP
// stream into frames. The optional markers are not supported.
//
// handshake.go has the Request and the Reply that open a connection. fpdu.go has
// the frames that follow, which MPA calls FPDUs. The content of a frame is a ULPDU
// (upper layer protocol data unit), which is one DDP segment.
//
// The package has no state and does no I/O.
package mpa
