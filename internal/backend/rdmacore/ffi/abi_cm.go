package ffi

import "structs"

// This file mirrors <rdma/rdma_cma.h> and <infiniband/sa.h>. The package comment
// has the rules.

// A PathRec is a struct ibv_sa_path_rec, the path of a resolved route. Its byte
// arrays are big-endian.
type PathRec struct {
	_            structs.HostLayout
	_            [0]uint64
	DGID         [16]byte `c:"dgid"`
	SGID         [16]byte `c:"sgid"`
	DLID         [2]byte  `c:"dlid"`
	SLID         [2]byte  `c:"slid"`
	_            int32
	FlowLabel    [4]byte `c:"flow_label"`
	HopLimit     uint8   `c:"hop_limit"`
	TrafficClass uint8   `c:"traffic_class"`
	_            [8]byte
	PKey         [2]byte `c:"pkey"`
	SL           uint8   `c:"sl"`
	_            uint8
	MTU          uint8 `c:"mtu"`
	_            uint8
	Rate         uint8 `c:"rate"`
	_            uint8
	Lifetime     uint8 `c:"packet_life_time"`
}

// A PathData is a struct ibv_path_data, the value of [OptionPath]. It holds a
// PathRecord as it is on the wire.
type PathData struct {
	_            structs.HostLayout
	Flags        uint32 `c:"flags"`
	_            uint32
	_            uint64
	DGID         [16]byte `c:"path.dgid"`
	SGID         [16]byte `c:"path.sgid"`
	DLID         [2]byte  `c:"path.dlid"`
	SLID         [2]byte  `c:"path.slid"`
	FlowAndHops  [4]byte  `c:"path.flowlabel_hoplimit"`
	TrafficClass uint8    `c:"path.tclass"`
	Reversible   uint8    `c:"path.reversible_numpath"`
	PKey         [2]byte  `c:"path.pkey"`
	ClassAndSL   [2]byte  `c:"path.qosclass_sl"`
	MTU          uint8    `c:"path.mtu"`
	Rate         uint8    `c:"path.rate"`
	Lifetime     uint8    `c:"path.packetlifetime"`
	_            [7]byte
}

// An EventChannel is a struct rdma_event_channel, which delivers CMEvents.
type EventChannel struct {
	_  structs.HostLayout
	FD int32 `c:"fd"`
}

// A Sockaddr is a struct sockaddr_storage.
type Sockaddr [128]byte

// A CMID is a struct rdma_cm_id, the connection manager's equivalent of a socket.
type CMID struct {
	_        structs.HostLayout
	Verbs    *Context `c:"verbs"`
	_        [3]uintptr
	Local    Sockaddr `c:"route.addr.src_storage"`
	Remote   Sockaddr `c:"route.addr.dst_storage"`
	SGID     [16]byte `c:"route.addr.addr.ibaddr.sgid"`
	DGID     [16]byte `c:"route.addr.addr.ibaddr.dgid"`
	PKey     [2]byte  `c:"route.addr.addr.ibaddr.pkey"`
	Path     *PathRec `c:"route.path_rec"`
	NumPaths int32    `c:"route.num_paths"`
	_        [2]uint32
	Port     uint8 `c:"port_num"`
}

// A connParam is a struct rdma_conn_param. See [ConnParam].
type connParam struct {
	_              structs.HostLayout
	Data           uintptr `c:"private_data"`
	DataLen        uint8   `c:"private_data_len"`
	ResponderDepth uint8   `c:"responder_resources"`
	InitiatorDepth uint8   `c:"initiator_depth"`
	FlowControl    uint8   `c:"flow_control"`
	Retries        uint8   `c:"retry_count"`
	RNRRetries     uint8   `c:"rnr_retry_count"`
	QPN            uint32  `c:"qp_num"`
}

// A CMEvent is a struct rdma_cm_event.
type CMEvent struct {
	_              structs.HostLayout
	ID             *CMID     `c:"id"`
	Listener       *CMID     `c:"listen_id"`
	Type           EventType `c:"event"`
	Status         int32     `c:"status"`
	Data           *byte     `c:"param.conn.private_data,param.ud.private_data"`
	DataLen        uint8     `c:"param.conn.private_data_len,param.ud.private_data_len"`
	ResponderDepth uint8     `c:"param.conn.responder_resources"`
	InitiatorDepth uint8     `c:"param.conn.initiator_depth"`
	FlowControl    uint8     `c:"param.conn.flow_control"`
	AH             AHAttr    `c:"param.ud.ah_attr"`
	QPN            uint32    `c:"param.ud.qp_num"`
	QKey           uint32    `c:"param.ud.qkey"`
}

// An EventType is a type of connection manager event.
type EventType uint32

// The types of connection manager event.
const (
	EventAddrResolved    EventType = 0  // RDMA_CM_EVENT_ADDR_RESOLVED
	EventAddrError       EventType = 1  // RDMA_CM_EVENT_ADDR_ERROR
	EventRouteResolved   EventType = 2  // RDMA_CM_EVENT_ROUTE_RESOLVED
	EventRouteError      EventType = 3  // RDMA_CM_EVENT_ROUTE_ERROR
	EventConnectRequest  EventType = 4  // RDMA_CM_EVENT_CONNECT_REQUEST
	EventConnectResponse EventType = 5  // RDMA_CM_EVENT_CONNECT_RESPONSE
	EventConnectError    EventType = 6  // RDMA_CM_EVENT_CONNECT_ERROR
	EventUnreachable     EventType = 7  // RDMA_CM_EVENT_UNREACHABLE
	EventRejected        EventType = 8  // RDMA_CM_EVENT_REJECTED
	EventEstablished     EventType = 9  // RDMA_CM_EVENT_ESTABLISHED
	EventDisconnected    EventType = 10 // RDMA_CM_EVENT_DISCONNECTED
	EventDeviceRemoval   EventType = 11 // RDMA_CM_EVENT_DEVICE_REMOVAL
	EventAddrChange      EventType = 14 // RDMA_CM_EVENT_ADDR_CHANGE
)

// The port spaces, each of which has its own port numbers.
const (
	PortSpaceIB  = 0x013f // RDMA_PS_IB
	PortSpaceTCP = 0x0106 // RDMA_PS_TCP
	PortSpaceUDP = 0x0111 // RDMA_PS_UDP
)

// UDPQKey is the Q_Key of every datagram queue pair in [PortSpaceUDP].
const UDPQKey = 0x01234567 // RDMA_UDP_QKEY

// The levels and names of the options of a CMID.
const (
	LevelID          = 0 // RDMA_OPTION_ID
	LevelIB          = 1 // RDMA_OPTION_IB
	OptionTOS        = 0 // RDMA_OPTION_ID_TOS
	OptionAckTimeout = 3 // RDMA_OPTION_ID_ACK_TIMEOUT
	OptionPath       = 1 // RDMA_OPTION_IB_PATH
)

// PrimaryPath is the flags of a PathData that is used in both directions.
const PrimaryPath = 0x2b // IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL
